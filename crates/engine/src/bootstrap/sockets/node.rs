//! Connecting every pair of a node's ranks by a Unix socket. The later rank of a pair connects, and says who it is.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use allcomm_shm::{Claim, Offer};
use allcomm_types::{Error, Result};

use super::address::Address;
use super::wait::Wait;
use crate::model::mismatch::RankList;

/// A socket for each of the ranks at those `addresses` that is on the node of `rank`, but for that rank itself.
pub(super) fn connect(
    listener: &Offer,
    rank: usize,
    addresses: &[Address],
    timeout: Option<Duration>,
) -> Result<Vec<Option<UnixStream>>> {
    let mut wait = Wait::new(timeout);
    let is_near = |other: &usize| addresses[*other].node == addresses[rank].node;
    let mut streams = Vec::from_iter(addresses.iter().map(|_| None));
    for earlier in (0..rank).filter(is_near) {
        // That rank's queue may be full. It empties it once it has connected to the ranks before it, as the first has from the start.
        let mut stream = loop {
            let claim = Claim::new(addresses[earlier].name);
            match claim.map_err(|error| error.during(format_args!("rank {earlier}")))? {
                Some(claim) => break UnixStream::from(claim),
                None => wait.pause_for(&[earlier], || RankList(&[earlier]).to_string())?,
            }
        };
        // A new socket has room for this, so the write doesn't block.
        stream.write_all(&(rank as u32).to_le_bytes()).map_err(failed)?;
        streams[earlier] = Some(stream);
    }
    let mut absent = Vec::from_iter((rank + 1..addresses.len()).filter(is_near));
    while !absent.is_empty() {
        let Some(mut stream) = listener.accept()? else {
            wait.pause_for(&absent, || RankList(&absent).to_string())?;
            continue;
        };
        let later = read_rank(&mut stream, timeout).map_err(failed)?;
        let Ok(index) = absent.binary_search(&later) else {
            return Err(Error::invalid("two processes have been given the same rank"));
        };
        absent.remove(index);
        streams[later] = Some(stream);
    }
    Ok(streams)
}

fn read_rank(stream: &mut UnixStream, timeout: Option<Duration>) -> io::Result<usize> {
    let mut bytes = [0; size_of::<u32>()];
    stream.set_read_timeout(timeout)?;
    stream.read_exact(&mut bytes)?;
    Ok(u32::from_le_bytes(bytes) as usize)
}

fn failed(error: io::Error) -> Error {
    Error::io("connecting the ranks over Unix sockets", error)
}
