//! The TCP sockets of this process, among which are UCX's. UCX doesn't say which those are.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

/// The folder that lists this process's descriptors.
const DESCRIPTORS: &str = "/proc/self/fd";

/// A socket that somebody else owns. Another thread may close one of its own at any time, and UCX then be given that
/// descriptor. So only the inode tells two apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Socket {
    pub descriptor: RawFd,
    inode: u64,
    pub local: SocketAddr,
    /// This is `None` unless the socket is connected.
    pub remote: Option<SocketAddr>,
}

/// The stream at a `descriptor`, which is never closed through this.
fn borrow(descriptor: RawFd) -> ManuallyDrop<TcpStream> {
    // SAFETY: the stream is never dropped, and a call on a descriptor that is closed or no socket only fails.
    ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(descriptor) })
}

fn inode_at(descriptor: RawFd) -> Option<u64> {
    Some(fs::metadata(format!("{DESCRIPTORS}/{descriptor}")).ok()?.ino())
}

impl Socket {
    fn at(descriptor: RawFd) -> Option<Self> {
        let stream = borrow(descriptor);
        let local = stream.local_addr().ok()?;
        let inode = inode_at(descriptor)?;
        Some(Self { descriptor, inode, local, remote: stream.peer_addr().ok() })
    }

    /// Whether its descriptor still stands for it.
    pub fn is_open(&self) -> bool {
        inode_at(self.descriptor) == Some(self.inode)
    }

    pub fn is_listening(&self) -> bool {
        let mut listens: c_int = 0;
        let mut len = size_of::<c_int>() as libc::socklen_t;
        let out = (&raw mut listens).cast();
        // SAFETY: the option is an `int`, and `len` is its size. The call fails for what is closed or no socket.
        unsafe {
            libc::getsockopt(self.descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, out, &mut len)
        };
        listens != 0
    }

    /// Whether the kernel takes no more bytes for it just now.
    pub fn is_full(&self) -> bool {
        let mut asked = libc::pollfd { fd: self.descriptor, events: libc::POLLOUT, revents: 0 };
        // SAFETY: the list has one entry, and any descriptor may be asked about.
        unsafe { libc::poll(&mut asked, 1, 0) == 0 }
    }

    /// Has its owner read the end of the stream after what has come, if the socket is still open. The owner must not close it
    /// meanwhile.
    pub fn end_reading(&self) {
        if self.is_open() {
            // This fails only if the connection has ended already.
            let _ = borrow(self.descriptor).shutdown(Shutdown::Read);
        }
    }
}

/// The folder of this process's descriptors, which has been opened and not yet read.
pub(crate) struct Listing(fs::ReadDir);

impl Listing {
    pub fn open() -> io::Result<Self> {
        fs::read_dir(DESCRIPTORS).map(Self)
    }

    /// The sockets that have IP addresses.
    pub fn sockets(self) -> impl Iterator<Item = Socket> {
        let entries = self.0.flatten();
        let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        descriptors.filter_map(Socket::at)
    }
}

/// The TCP connections that this process had at one moment.
pub struct Connections(pub(crate) Vec<Socket>);

impl Connections {
    /// Lists them, which takes a few system calls for each descriptor.
    pub fn list() -> io::Result<Self> {
        let sockets = Listing::open()?.sockets();
        Ok(Self(sockets.filter(|socket| socket.remote.is_some()).collect()))
    }
}

/// Writes `addresses` as one line of text, without its end.
pub(crate) fn format_addresses(addresses: impl Iterator<Item = SocketAddr>) -> Vec<u8> {
    Vec::from_iter(addresses.map(|address| address.to_string())).join(" ").into_bytes()
}

/// The addresses in a `line` from [`format_addresses`].
pub(crate) fn parse_addresses(line: &[u8]) -> Vec<SocketAddr> {
    String::from_utf8_lossy(line).split(' ').filter_map(|word| word.parse().ok()).collect()
}
