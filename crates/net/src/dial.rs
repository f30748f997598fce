//! Connecting to a [`Door`](crate::Door).

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::fork::NotInherited;
use crate::handshake::ClientHandshake;
use crate::secret::Secret;
use crate::socket::wait_readable;

/// A connection that is being made. Its socket becomes readable when [`advance`](Self::advance) has something to do.
///
/// An error of the kind `PermissionDenied` means that the two ends have different secrets, and `InvalidData` that the other
/// end is no door.
#[derive(Debug)]
pub struct Dial {
    stream: NotInherited<TcpStream>,
    handshake: ClientHandshake,
}

impl Dial {
    /// Starts to connect to the door at `address`, which will know this client by its `id`. It never blocks.
    pub fn start(address: SocketAddr, id: u64) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let stream = TcpStream::from(net::socket_with(family, SocketType::STREAM, flags, None)?);
        stream.set_nodelay(true)?;
        match net::connect(&stream, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(Self { stream: NotInherited::new(stream), handshake: ClientHandshake::new(id) })
    }

    /// Returns whether both ends have now proved the `secret`. It never blocks.
    pub fn advance(&mut self, secret: &Secret) -> io::Result<bool> {
        // The server speaks first, so a read also tells whether the connection has been made or has failed.
        self.handshake.advance(&self.stream, secret)
    }

    /// Takes the connection, which doesn't block, once [`advance`](Self::advance) has returned true.
    pub fn into_stream(self) -> NotInherited<TcpStream> {
        self.stream
    }

    /// Waits up to `limit` for both ends to prove the `secret`, and takes the connection.
    pub fn finish(
        mut self,
        secret: &Secret,
        limit: Duration,
    ) -> io::Result<NotInherited<TcpStream>> {
        let start = Instant::now();
        while !self.advance(secret)? {
            let Some(left) = limit.checked_sub(start.elapsed()) else {
                let message = format!("no answer came in {limit:?}");
                return Err(io::Error::new(io::ErrorKind::TimedOut, message));
            };
            wait_readable([self.as_fd()].into_iter(), left);
        }
        Ok(self.stream)
    }
}

impl AsFd for Dial {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
