//! Transfers between the processes of one node that have no MPI, over a Unix socket for each pair.
//!
//! They set up shared memory and carry notices, so they are made for simplicity. A thread reads every frame as it comes, and hands it to
//! the matching that [threads](super::threads) use.
//!
//! No socket ever blocks, because a sender may hold its link's lock, and the other process may be stopped. A send writes what its socket
//! takes, and leaves a copy of the rest to the thread. The thread keeps half a frame until more comes, and serves the others meanwhile.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{mem, slice, thread};

use allcomm_shm::{Claim, Offer, SocketName};
use allcomm_types::{Error, ErrorKind, Result, lock, zeroed_vec};
use bytemuck::{Pod, Zeroable};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use super::threads::{Fabric, Key};
use crate::model::mismatch::RankList;
use crate::sys::exit::abort_on_panic;
use crate::sys::interrupt;

/// The longest that [`Switch::catch_up`] waits, since another rank may send without a pause.
const CATCH_UP: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Frame {
    context: u64,
    len: u64,
    tag: i32,
    /// In the communicator.
    from: u32,
}

/// The end of a frame, for which its socket had no room.
#[derive(Debug)]
struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    /// Dropping it completes the send.
    _pending: Arc<()>,
}

/// A send, which needs the caller's memory no more. It is complete once it is all with the kernel, and so outlives this process.
#[derive(Debug, Default)]
pub(crate) struct Sending(Weak<()>);

impl Sending {
    pub fn is_complete(&self) -> bool {
        self.0.strong_count() == 0
    }
}

#[derive(Debug)]
struct Peer {
    stream: UnixStream,
    /// The oldest first. Whoever writes to the socket holds this lock.
    unsent: Mutex<VecDeque<Unsent>>,
}

impl Peer {
    fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, unsent: Mutex::default() })
    }

    /// Writes as much as the socket takes, and returns how much that is. What is for a rank that has gone counts as written.
    fn write(&self, parts: &[IoSlice]) -> io::Result<usize> {
        match net::sendmsg(&self.stream, parts, &mut Default::default(), SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(parts.iter().map(|part| part.len()).sum()),
            written => Ok(written?),
        }
    }

    fn flush(&self) -> io::Result<()> {
        let mut unsent = lock(&self.unsent);
        while let Some(oldest) = unsent.front_mut() {
            oldest.written += self.write(&[IoSlice::new(&oldest.bytes[oldest.written..])])?;
            if oldest.written < oldest.bytes.len() {
                break;
            }
            unsent.pop_front();
        }
        Ok(())
    }

    /// Ends the connection, which both ranks' threads then see.
    fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// The frame that is coming from one peer.
struct Arriving {
    frame: Frame,
    /// There is none until the frame's own bytes have come.
    body: Option<Vec<u8>>,
    /// How many bytes have come of the body, or else of the frame.
    filled: usize,
}

impl Arriving {
    fn new() -> Self {
        Self { frame: Frame::zeroed(), body: None, filled: 0 }
    }

    /// Reads what has come, and returns the frame and its body if they are now whole.
    fn read(&mut self, mut stream: &UnixStream) -> io::Result<Option<(Frame, Vec<u8>)>> {
        loop {
            let room = match &mut self.body {
                Some(body) => &mut body[self.filled..],
                None => &mut bytemuck::bytes_of_mut(&mut self.frame)[self.filled..],
            };
            if room.is_empty() {
                self.filled = 0;
                if let Some(body) = self.body.take() {
                    return Ok(Some((self.frame, body)));
                }
                self.body = Some(zeroed_vec(self.frame.len as usize).map_err(io::Error::other)?);
                continue;
            }
            match stream.read(room) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.filled += len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}

/// One rank's sockets.
#[derive(Debug)]
pub(crate) struct Switch {
    /// By rank in the job.
    peers: Vec<Option<Peer>>,
    /// Tells the thread that there is something to write, or somebody to catch up for.
    wakeup: OwnedFd,
    /// The thread drops these once it has read all that there is. `None` once it has ended.
    catching_up: Mutex<Option<Vec<mpsc::Sender<()>>>>,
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
            // A new socket has room for this.
            stream.write_all(&(rank as u32).to_le_bytes()).map_err(failed)?;
            peers[earlier] = Some(Peer::new(stream).map_err(failed)?);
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
                let later = absent.iter().find(|&&it| it == u32::from_le_bytes(later) as usize);
                let twice = || Error::invalid("two processes have been given the same rank");
                peers[*later.ok_or_else(twice)?] = Some(Peer::new(stream).map_err(failed)?);
            } else {
                pause_for(&absent, start, timeout)?;
            }
        }
        Self::start(peers)
    }

    fn start(peers: Vec<Option<Peer>>) -> Result<Arc<Self>> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::io("making an eventfd", error))?;
        let switch = Arc::new(Self {
            peers,
            wakeup,
            catching_up: Mutex::new(Some(Vec::new())),
            arrivals: Fabric::new(1),
            lost: Mutex::default(),
        });
        let reader = switch.clone();
        let spawned = thread::Builder::new()
            .name("allcomm-sockets".into())
            .spawn(move || abort_on_panic(|| reader.serve()));
        spawned.map(|_| switch).map_err(|error| Error::io("starting a thread", error))
    }

    /// Reads and writes until all sockets have closed.
    fn serve(&self) {
        let peers = self.peers.iter().enumerate();
        let mut open = Vec::from_iter(
            peers.filter_map(|(rank, peer)| Some((rank, peer.as_ref()?, Arriving::new()))),
        );
        let mut catching_up = Vec::new();
        while !open.is_empty() {
            catching_up.extend(lock(&self.catching_up).iter_mut().flat_map(mem::take));
            let mut watched = vec![PollFd::new(&self.wakeup, PollFlags::IN)];
            for &(_, peer, _) in &open {
                let mut wanted = PollFlags::IN;
                wanted.set(PollFlags::OUT, !lock(&peer.unsent).is_empty());
                watched.push(PollFd::new(&peer.stream, wanted));
            }
            // A signal leaves no events.
            let at_once = Timespec::default();
            if poll(&mut watched, (!catching_up.is_empty()).then_some(&at_once)) == Ok(0) {
                catching_up.clear();
            }
            if !watched[0].revents().is_empty() {
                let _ = rustix::io::read(&self.wakeup, &mut [0; size_of::<u64>()]);
            }
            let mut events = watched[1..].iter().map(PollFd::revents);
            open.retain_mut(|(rank, peer, arriving)| {
                let is_quiet = events.next().is_some_and(|it| it.is_empty());
                if is_quiet || self.serve_one(peer, arriving).is_ok() {
                    return true;
                }
                peer.close();
                lock(&peer.unsent).clear();
                lock(&self.lost).push(*rank as u32);
                false
            });
        }
        *lock(&self.catching_up) = None;
    }

    fn wake_thread(&self) {
        // It fails only if the thread has been woken 2^64 times since it last looked.
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    /// Waits until all whole frames that are in the sockets now are among the arrivals.
    pub fn catch_up(&self) {
        let (sender, receiver) = mpsc::channel();
        match &mut *lock(&self.catching_up) {
            Some(waiting) => waiting.push(sender),
            None => return,
        }
        self.wake_thread();
        let _ = receiver.recv_timeout(CATCH_UP);
    }

    fn serve_one(&self, peer: &Peer, arriving: &mut Arriving) -> io::Result<()> {
        if let Some((frame, body)) = arriving.read(&peer.stream)? {
            self.arrivals.deliver(frame.from as usize, (frame.context, frame.tag), body);
        }
        peer.flush()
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
    ) -> Result<Sending> {
        // SAFETY: the caller's promise.
        let bytes = if len == 0 { &[] } else { unsafe { slice::from_raw_parts(src, len) } };
        let Some(peer) = &self.peers[to] else {
            self.arrivals.deliver(from, key, bytes.to_vec());
            return Ok(Sending::default());
        };
        let frame = Frame { context: key.0, len: len as u64, tag: key.1, from: from as u32 };
        self.write_or_keep(peer, [bytemuck::bytes_of(&frame), bytes]).map_err(|error| {
            // Half a frame may have gone.
            peer.close();
            Error::io(&format!("sending to rank {to} of the job"), error)
        })
    }

    fn write_or_keep(&self, peer: &Peer, parts: [&[u8]; 2]) -> io::Result<Sending> {
        let mut parts = parts.map(IoSlice::new);
        let mut rest = &mut parts[..];
        let mut unsent = lock(&peer.unsent);
        if unsent.is_empty() {
            let written = peer.write(rest)?;
            IoSlice::advance_slices(&mut rest, written);
            if rest.is_empty() {
                return Ok(Sending::default());
            }
            // The thread next looks at the queue once the lock is free.
            self.wake_thread();
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(rest.iter().map(|part| part.len()).sum())?;
        for part in rest {
            bytes.extend_from_slice(part);
        }
        let pending = Arc::new(());
        let sending = Sending(Arc::downgrade(&pending));
        unsent.push_back(Unsent { bytes, written: 0, _pending: pending });
        Ok(sending)
    }

    /// Closes the sockets, which ends the thread.
    pub fn shut(&self) {
        self.peers.iter().flatten().for_each(Peer::close);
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

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: Key = (7, 3);

    fn eventually(what: &str, has_happened: impl Fn() -> bool) {
        let start = Instant::now();
        while !has_happened() {
            assert!(start.elapsed() < Duration::from_secs(30), "{what}");
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn send(switch: &Switch, from: usize, to: usize, bytes: &[u8]) -> Sending {
        // SAFETY: the slice is borrowed for the call.
        unsafe { switch.send((from, to, KEY), bytes.as_ptr(), bytes.len()) }.unwrap()
    }

    fn receive(switch: &Switch, from: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: the vector outlives the transfer, and is not used meanwhile.
        let transfer =
            unsafe { switch.arrivals.start(false, (Some(from), 0, KEY), bytes.as_mut_ptr(), len) };
        eventually("the frame arrives", || transfer.moved() == Some(len));
        bytes
    }

    /// Rank 1 is like a process that is stopped in the middle of a frame, and later goes on.
    #[test]
    fn a_stopped_rank_holds_up_neither_a_send_nor_other_ranks() {
        let peer = |stream| Some(Peer::new(stream).unwrap());
        let (to_stopped, mut stopped) = UnixStream::pair().unwrap();
        let (to_third, from_third) = UnixStream::pair().unwrap();
        let first = Switch::start(vec![None, peer(to_stopped), peer(to_third)]).unwrap();
        let third = Switch::start(vec![peer(from_third), None, None]).unwrap();

        let frame = Frame { context: KEY.0, len: 2, tag: KEY.1, from: 1 };
        stopped.write_all(&[bytemuck::bytes_of(&frame), &[5]].concat()).unwrap();
        let long = Vec::from_iter((0..4 << 20).map(|index| (index % 251) as u8));
        let sends = [send(&first, 0, 1, &long), send(&first, 0, 1, &[]), send(&first, 0, 1, &[9])];
        send(&third, 2, 0, &long);
        assert!(receive(&first, 2, long.len()) == long);
        assert!(!sends.iter().any(Sending::is_complete));

        stopped.write_all(&[6]).unwrap();
        let second = Switch::start(vec![peer(stopped), None, None]).unwrap();
        assert!(receive(&second, 0, long.len()) == long);
        assert_eq!(receive(&second, 0, 0), []);
        assert_eq!(receive(&second, 0, 1), [9]);
        assert_eq!(receive(&first, 1, 2), [5, 6]);
        eventually("the sends complete", || sends.iter().all(Sending::is_complete));
        first.shut();
    }

    #[test]
    fn catching_up_delivers_what_has_been_written() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let switch = Switch::start(vec![None, Some(Peer::new(ours).unwrap())]).unwrap();
        let frames = [Frame { context: KEY.0, len: 0, tag: KEY.1, from: 1 }; 1000];
        theirs.write_all(bytemuck::cast_slice(&frames)).unwrap();
        switch.catch_up();
        for _ in frames {
            // SAFETY: an empty receive touches no memory.
            let transfer =
                unsafe { switch.arrivals.start(false, (Some(1), 0, KEY), [].as_ptr(), 0) };
            assert_eq!(transfer.moved(), Some(0));
        }
    }

    #[test]
    fn a_send_that_waits_ends_with_its_peer() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let switch = Switch::start(vec![None, Some(Peer::new(ours).unwrap())]).unwrap();
        let sending = send(&switch, 0, 1, &vec![0; 4 << 20]);
        assert!(!sending.is_complete());
        drop(theirs);
        eventually("the peer is lost", || *lock(&switch.lost) == [1]);
        assert!(sending.is_complete() && send(&switch, 0, 1, &[1]).is_complete());
    }
}
