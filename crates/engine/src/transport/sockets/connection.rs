//! Writing frames to one socket and reading them from it, without ever blocking.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, Weak};

use allcomm_net::NotInherited;
use allcomm_types::{Result, lock, zeroed_vec};
use bytemuck::{Pod, Zeroable};
use rustix::io::Errno;
use rustix::net::{self, SendFlags};

use crate::transport::interface::Pending;

/// What goes in front of the bytes of each transfer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Frame {
    pub context: u64,
    pub len: u64,
    pub tag: i32,
    /// The sender's rank in its group.
    pub from: u32,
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
pub(super) struct Sending(Weak<()>);

impl Sending {
    pub fn is_complete(&self) -> bool {
        self.0.strong_count() == 0
    }
}

impl Pending for Sending {
    fn test(&mut self) -> Result<bool> {
        Ok(self.is_complete())
    }
}

/// The socket to one other rank.
#[derive(Debug)]
pub(super) struct Connection {
    pub stream: NotInherited<UnixStream>,
    /// What the socket has had no room for, the oldest first. Whoever writes to the socket holds this lock.
    unsent: Mutex<VecDeque<Unsent>>,
}

impl Connection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream: NotInherited::new(stream), unsent: Mutex::default() })
    }

    /// Writes as much as the socket takes, and returns how much that is. What is for a rank that has gone counts as written.
    fn write(&self, parts: &[IoSlice]) -> io::Result<usize> {
        match net::sendmsg(&self.stream, parts, &mut Default::default(), SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(parts.iter().map(|part| part.len()).sum()),
            written => Ok(written?),
        }
    }

    /// Sends the `parts` of a frame, and keeps a copy of what the socket has no room for. If nothing was kept before, it
    /// calls `on_backlog`.
    pub fn send(&self, parts: [&[u8]; 2], on_backlog: impl FnOnce()) -> io::Result<Sending> {
        let mut parts = parts.map(IoSlice::new);
        let mut rest = &mut parts[..];
        let mut unsent = lock(&self.unsent);
        if unsent.is_empty() {
            let written = self.write(rest)?;
            IoSlice::advance_slices(&mut rest, written);
            if rest.is_empty() {
                return Ok(Sending::default());
            }
            // Whoever this wakes can look at the queue only once the lock is free.
            on_backlog();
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

    pub fn has_unsent(&self) -> bool {
        !lock(&self.unsent).is_empty()
    }

    /// Completes the sends that are waiting, for a rank that has gone.
    pub fn drop_unsent(&self) {
        lock(&self.unsent).clear();
    }

    /// Writes as much of what was kept as the socket takes.
    pub fn flush(&self) -> io::Result<()> {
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
    pub fn close(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// The frame that is coming from one peer.
pub(super) struct Arriving {
    frame: Frame,
    /// The body is allocated once the frame's own bytes have come.
    body: Option<Vec<u8>>,
    /// How many bytes have come of the body, or else of the frame.
    filled: usize,
}

impl Arriving {
    pub fn new() -> Self {
        Self { frame: Frame::zeroed(), body: None, filled: 0 }
    }

    /// Reads what has come, and returns the frame and its body if they are now whole.
    pub fn read(&mut self, mut stream: &UnixStream) -> io::Result<Option<(Frame, Vec<u8>)>> {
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
