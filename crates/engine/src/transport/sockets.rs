//! Transfers between the processes of one node that have no MPI, over a Unix socket for each pair.
//!
//! They set up shared memory and carry notices, so they are made for simplicity. A send writes a frame and is then complete. A
//! thread reads every frame as it comes, and hands it to the matching that [threads](super::threads) use.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{slice, thread};

use allcomm_shm::{Claim, Offer, SocketName};
use allcomm_types::{Error, ErrorKind, Result, lock};
use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, poll};

use super::threads::{Fabric, Key};
use crate::model::mismatch::RankList;
use crate::sys::interrupt;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    context: u64,
    len: u64,
    tag: i32,
    /// In the communicator.
    from: u32,
}

/// One rank's sockets.
#[derive(Debug)]
pub(crate) struct Switch {
    /// By rank in the job, each with the lock of its writers.
    peers: Vec<Option<(UnixStream, Mutex<()>)>>,
    /// With one table, this rank's.
    pub arrivals: Arc<Fabric>,
    /// The ranks whose sockets have closed, in that order.
    pub lost: Mutex<Vec<u32>>,
}

impl Switch {
    /// Connects to the ranks before this one, which listen under those `names`, and waits for the later ones to connect.
    pub fn connect(
        listener: &Offer,
        (rank, names): (usize, &[SocketName]),
        timeout: Option<Duration>,
    ) -> Result<Arc<Self>> {
        let failed = |error| Error::io("connecting the ranks over Unix sockets", error);
        let prepare = |stream: &UnixStream| {
            stream.set_nonblocking(false).and(stream.set_write_timeout(timeout)).map_err(failed)
        };
        let mut peers = Vec::from_iter(names.iter().map(|_| None));
        let start = Instant::now();
        for (earlier, &name) in names[..rank].iter().enumerate() {
            // Its queue may be full. It empties that once it has connected to the ranks before it, as rank 0 has from the start.
            let mut stream = loop {
                match Claim::new(name)
                    .map_err(|error| error.during(format_args!("rank {earlier}")))?
                {
                    Some(claim) => break UnixStream::from(claim),
                    None => pause_for(&[earlier], start, timeout)?,
                }
            };
            prepare(&stream)?;
            stream.write_all(&(rank as u32).to_le_bytes()).map_err(failed)?;
            peers[earlier] = Some((stream, Mutex::new(())));
        }
        loop {
            let absent = Vec::from_iter((rank + 1..names.len()).filter(|&it| peers[it].is_none()));
            if absent.is_empty() {
                break;
            }
            if let Some(mut stream) = listener.accept()? {
                let mut later = [0; 4];
                stream
                    .set_read_timeout(timeout)
                    .and_then(|()| stream.read_exact(&mut later))
                    .map_err(failed)?;
                prepare(&stream)?;
                let later = absent.iter().find(|&&it| it == u32::from_le_bytes(later) as usize);
                let twice = || Error::invalid("two processes have been given the same rank");
                peers[*later.ok_or_else(twice)?] = Some((stream, Mutex::new(())));
            } else {
                pause_for(&absent, start, timeout)?;
            }
        }
        let switch = Arc::new(Self { peers, arrivals: Fabric::new(1), lost: Mutex::default() });
        let reader = switch.clone();
        let spawned =
            thread::Builder::new().name("allcomm-sockets".into()).spawn(move || reader.serve());
        spawned.map(|_| switch).map_err(|error| Error::io("starting a thread", error))
    }

    /// Reads until all sockets have closed.
    fn serve(&self) {
        let peers = self.peers.iter().enumerate();
        let mut open = Vec::from_iter(peers.filter_map(|(rank, it)| Some((rank, &it.as_ref()?.0))));
        while !open.is_empty() {
            let mut events = Vec::from_iter(open.iter().map(|it| PollFd::new(it.1, PollFlags::IN)));
            // A signal leaves no events.
            let _ = poll(&mut events, None);
            let mut events = events.iter().map(PollFd::revents);
            open.retain(|&(rank, stream)| {
                let is_open =
                    events.next().is_some_and(|it| it.is_empty()) || self.read(stream).is_ok();
                if !is_open {
                    lock(&self.lost).push(rank as u32);
                }
                is_open
            });
        }
    }

    fn read(&self, mut stream: &UnixStream) -> io::Result<()> {
        let mut frame = Frame::zeroed();
        stream.read_exact(bytemuck::bytes_of_mut(&mut frame))?;
        let mut bytes = vec![0; frame.len as usize];
        stream.read_exact(&mut bytes)?;
        self.arrivals.deliver(frame.from as usize, (frame.context, frame.tag), bytes);
        Ok(())
    }

    /// Sends to the job's rank `to`. What is for a rank that has gone is dropped, and whoever waits for that rank finds out.
    ///
    /// # Safety
    /// The bytes can be read, and nothing writes them meanwhile.
    pub unsafe fn send(
        &self,
        (from, to, key): (usize, usize, Key),
        src: *const u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let bytes = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(src, len) } };
        let Some((stream, writers)) = &self.peers[to] else {
            self.arrivals.deliver(from, key, bytes.to_vec());
            return Ok(());
        };
        let frame = Frame { context: key.0, len: len as u64, tag: key.1, from: from as u32 };
        let (mut parts, _turn) =
            ([bytemuck::bytes_of(&frame), bytes].map(IoSlice::new), lock(writers));
        let mut rest = &mut parts[..];
        while !rest.is_empty() {
            use rustix::{io::Errno, net};
            match net::sendmsg(stream, rest, &mut Default::default(), net::SendFlags::NOSIGNAL) {
                Ok(sent) => IoSlice::advance_slices(&mut rest, sent),
                Err(Errno::INTR) => {}
                Err(Errno::PIPE | Errno::CONNRESET) => break,
                Err(error) => {
                    // Half a frame may have gone.
                    let _ = stream.shutdown(Shutdown::Both);
                    return Err(Error::io(&format!("sending to rank {to} of the job"), error));
                }
            }
        }
        Ok(())
    }

    /// Closes the sockets, which ends the thread.
    pub fn shut(&self) {
        self.peers.iter().flatten().for_each(|(stream, _)| _ = stream.shutdown(Shutdown::Both));
    }
}

/// One turn of a wait for the `absent` ranks to connect, which began at `start`.
fn pause_for(absent: &[usize], start: Instant, timeout: Option<Duration>) -> Result<()> {
    if let Some(limit) = timeout.filter(|&limit| start.elapsed() > limit) {
        let ranks = RankList(absent);
        let message = format!("gave up after {limit:?} of waiting for {ranks} to connect");
        return Err(Error::new(ErrorKind::Timeout, message).blaming(absent.iter().copied()));
    }
    interrupt::check()?;
    thread::sleep((start.elapsed() / 16).min(interrupt::PERIOD));
    Ok(())
}
