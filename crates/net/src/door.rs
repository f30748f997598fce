//! A TCP listener that lets in only those who prove a secret.

use std::collections::VecDeque;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::fork::NotInherited;
use crate::handshake::ServerHandshake;
use crate::secret::Secret;
use crate::socket::wait_readable;

/// The most connections that may be proving the secret at once. Later ones wait in the kernel's queue.
const MOST_WAITING: usize = 256;

/// When there are that many, one that has had this long makes way, so silent strangers can't keep everybody out.
const TIME_IN_A_CROWD: Duration = Duration::from_secs(2);

/// Even with room to spare, one that has had this long is dropped. A client needs one round trip.
const LONGEST_TIME: Duration = Duration::from_secs(300);

/// A listener, and the connections that have yet to prove the secret. Nothing here blocks but [`wait`](Self::wait).
#[derive(Debug)]
pub struct Door {
    listener: NotInherited<TcpListener>,
    address: SocketAddr,
    /// The oldest comes first.
    waiting: VecDeque<Unproven>,
}

#[derive(Debug)]
struct Unproven {
    stream: NotInherited<TcpStream>,
    handshake: ServerHandshake,
    since: Instant,
}

/// A client that has proved the secret.
#[derive(Debug)]
pub struct Visitor {
    /// Its connection, which doesn't block.
    pub stream: NotInherited<TcpStream>,
    /// The number that it gave its [`Dial`](crate::Dial).
    pub id: u64,
}

impl Door {
    /// Listens at `address`. A port of 0 lets the kernel pick one.
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        // All of a job's ranks may come at once. The kernel cuts this down to the longest queue that it allows.
        rustix::net::listen(&listener, i32::MAX)?;
        let address = listener.local_addr()?;
        Ok(Self { listener: NotInherited::new(listener), address, waiting: VecDeque::new() })
    }

    /// Its address, with the port that was picked.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the next client that has proved the `secret`, if one has. Those that fail to are dropped in silence.
    pub fn admit(&mut self, secret: &Secret) -> io::Result<Option<Visitor>> {
        let mut index = 0;
        while let Some(Unproven { stream, handshake, .. }) = self.waiting.get_mut(index) {
            let outcome = handshake.advance(stream, secret);
            if let Ok(None) = outcome {
                index += 1;
                continue;
            }
            let Unproven { stream, .. } = self.waiting.remove(index).expect("it is there");
            if let Ok(Some(id)) = outcome {
                return Ok(Some(Visitor { stream, id }));
            }
        }
        self.waiting.retain(|unproven| unproven.since.elapsed() < LONGEST_TIME);
        self.challenge_newcomers()?;
        Ok(None)
    }

    fn has_room(&self) -> bool {
        self.waiting.len() < MOST_WAITING || self.waiting[0].since.elapsed() > TIME_IN_A_CROWD
    }

    fn challenge_newcomers(&mut self) -> io::Result<()> {
        for _ in 0..MOST_WAITING {
            if !self.has_room() {
                break;
            }
            let stream = match self.listener.accept() {
                Ok((stream, _)) => NotInherited::new(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if is_out_of_resources(&error) => return Err(error),
                // Linux reports a failure of the new connection as one of the call.
                Err(_) => continue,
            };
            if self.waiting.len() == MOST_WAITING {
                self.waiting.pop_front();
            }
            if let Ok(handshake) = begin(&stream) {
                self.waiting.push_back(Unproven { stream, handshake, since: Instant::now() });
            }
        }
        Ok(())
    }

    /// The sockets that become readable when [`admit`](Self::admit) has something to do. While a crowd is waiting the
    /// listener is not among them, so a caller must also come back every second or so.
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let listener = if self.has_room() { Some(self.listener.as_fd()) } else { None };
        self.waiting.iter().map(|unproven| unproven.stream.as_fd()).chain(listener)
    }

    /// Sleeps until [`admit`](Self::admit) may have something to do, for at most `limit`.
    pub fn wait(&self, limit: Duration) {
        wait_readable(self.sockets(), limit.min(TIME_IN_A_CROWD));
    }
}

impl Drop for Door {
    /// Frees the port at once. Closing the socket doesn't, for as long as another thread is polling it.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read);
    }
}

fn begin(stream: &TcpStream) -> io::Result<ServerHandshake> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    ServerHandshake::begin(stream)
}

fn is_out_of_resources(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}
