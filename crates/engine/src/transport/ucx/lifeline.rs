//! The socket by which a rank knows that another is alive.

use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use allcomm_net::NotInherited;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, sockopt};

/// A socket to one other rank, which doesn't block. Once the ranks are connected it carries only [rings](Self::ring).
#[derive(Debug)]
pub(crate) enum Lifeline {
    /// The other rank is on this node.
    Unix(NotInherited<UnixStream>),
    /// The other rank is on that `host`. The `route` names both ends, as in "from 10.0.0.1 to 10.0.0.2".
    Tcp { stream: NotInherited<TcpStream>, route: String, host: IpAddr },
}

impl Lifeline {
    pub fn near(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self::Unix(NotInherited::new(stream)))
    }

    pub fn far(stream: NotInherited<TcpStream>) -> io::Result<Self> {
        let host = stream.peer_addr()?.ip();
        let route = format!("from {} to {host}", stream.local_addr()?.ip());
        Ok(Self::Tcp { stream, route, host })
    }

    /// Where it leads, for a message.
    pub fn route(&self) -> &str {
        match self {
            Self::Unix(_) => "inside this node",
            Self::Tcp { route, .. } => route,
        }
    }

    /// The other rank's host, unless that is this one.
    pub(super) fn host(&self) -> Option<IpAddr> {
        match self {
            Self::Unix(_) => None,
            Self::Tcp { host, .. } => Some(*host),
        }
    }

    /// Has the kernel stop probing the other host on this socket, and returns whether it was doing so.
    pub(super) fn pause_probes(&self) -> bool {
        let was_probing = sockopt::socket_keepalive(self).unwrap_or(false);
        was_probing && sockopt::set_socket_keepalive(self, false).is_ok()
    }

    pub(super) fn resume_probes(&self) {
        // This fails only if the connection has ended, which the watcher is about to see.
        let _ = sockopt::set_socket_keepalive(self, true);
        // The kernel counts its limit from the last thing that it has heard, so one lost probe would use that up.
        self.ring();
    }

    /// Wakes the other rank's watcher, which has a control message to answer.
    pub(super) fn ring(&self) {
        // A full socket has enough rings in it, and this rank's watcher will notice a broken one.
        let _ = net::send(self, &[0], SendFlags::NOSIGNAL);
    }

    /// Reads the rings that have come. It fails if the socket has closed, with `UnexpectedEof` if that was done in order.
    pub(super) fn drain(&self) -> io::Result<()> {
        match net::recv(self, &mut [0; 256], RecvFlags::empty()) {
            Ok((0, _)) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Ends the connection, which both ranks' watchers then see.
    pub(super) fn cut(&self) {
        // This fails only if the connection has ended already.
        let _ = net::shutdown(self, Shutdown::Both);
    }
}

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Unix(stream) => stream.as_fd(),
            Self::Tcp { stream, .. } => stream.as_fd(),
        }
    }
}
