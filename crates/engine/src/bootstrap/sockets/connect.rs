//! Connecting every pair of ranks by a Unix socket. The later rank of a pair connects, and says who it is.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use allcomm_shm::{Claim, Offer, SocketName};
use allcomm_types::{Error, Result};

use crate::model::mismatch::RankList;
use crate::progress::waits::blame::{Blame, Stalled};
use crate::progress::waits::clock::Clock;
use crate::progress::waits::deadline::Deadline;
use crate::sys::limits::Limits;

/// A socket to each of the ranks that listen under those `names`, and `None` for this `rank` itself.
pub(super) fn connect_all(
    listener: &Offer,
    rank: usize,
    names: &[SocketName],
    timeout: Option<Duration>,
) -> Result<Vec<Option<UnixStream>>> {
    let mut wait = Wait { timeout, clock: Clock::default(), deadline: Deadline::default() };
    let mut streams = Vec::from_iter(names.iter().map(|_| None));
    for (earlier, &name) in names[..rank].iter().enumerate() {
        // That rank's queue may be full. It empties it once it has connected to the ranks before it, as rank 0 has from the start.
        let mut stream = loop {
            match Claim::new(name).map_err(|error| error.during(format_args!("rank {earlier}")))? {
                Some(claim) => break UnixStream::from(claim),
                None => wait.pause_for(&[earlier])?,
            }
        };
        // A new socket has room for this, so the write doesn't block.
        stream.write_all(&(rank as u32).to_le_bytes()).map_err(failed)?;
        streams[earlier] = Some(stream);
    }
    let mut absent = Vec::from_iter(rank + 1..names.len());
    while !absent.is_empty() {
        let Some(mut stream) = listener.accept()? else {
            wait.pause_for(&absent)?;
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

/// The wait for all connections.
struct Wait {
    timeout: Option<Duration>,
    clock: Clock,
    deadline: Deadline,
}

impl Wait {
    /// Takes one turn of waiting for the `absent` ranks.
    fn pause_for(&mut self, absent: &[usize]) -> Result<()> {
        self.clock.tick();
        let limits = Limits { warn_after: None, timeout: self.timeout };
        self.deadline.enforce(limits, self.clock.waited, None, |_| Blame {
            ranks: absent.to_vec(),
            ..Blame::new(Stalled::Connecting, RankList(absent).to_string())
        })?;
        self.clock.check_signals()?;
        self.clock.back_off();
        Ok(())
    }
}
