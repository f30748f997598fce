//! The TCP ports on which a worker listens.
//!
//! UCX drops a connection there that doesn't begin with its magic number, but trusts any that does. It has no setting to
//! stop listening, and doesn't say which its sockets are. So we note the listening sockets that appear while a worker is
//! made, and once its peers have connected we have UCX stop watching those. A stranger's connection is then never read.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::{fs, io};

use allcomm_types::lock;

use crate::library::ucp;

/// The folder that lists this process's descriptors.
const DESCRIPTORS: &str = "/proc/self/fd";

/// This is held while a worker is made, sealed or destroyed, so that none is given another's sockets.
static TURN: Mutex<()> = Mutex::new(());

/// The listening sockets of one worker.
#[derive(Debug)]
pub(crate) struct Ports(Vec<Socket>);

/// A listening socket. Another thread may close one of its own at any time, and a worker then be given that descriptor. So
/// only the inode tells two apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Socket {
    descriptor: RawFd,
    inode: u64,
}

impl Socket {
    fn listening_at(descriptor: RawFd) -> Option<Self> {
        if !is_listening(descriptor) {
            return None;
        }
        let inode = fs::metadata(format!("{DESCRIPTORS}/{descriptor}")).ok()?.ino();
        Some(Self { descriptor, inode })
    }
}

impl Ports {
    /// Runs `make_worker`, and notes the sockets on which it has begun to listen.
    pub fn opened_by<T>(make_worker: impl FnOnce() -> T) -> io::Result<(T, Self)> {
        let _turn = lock(&TURN);
        let before = listening_sockets(fs::read_dir(DESCRIPTORS)?);
        // The folder is opened now and read later, since the worker may take the last free descriptor.
        let listing = fs::read_dir(DESCRIPTORS)?;
        let made = make_worker();
        Ok((made, Self(listening_sockets(listing).difference(&before).copied().collect())))
    }

    /// Runs `destroy_worker`.
    pub fn closed_by(destroy_worker: impl FnOnce()) {
        let _turn = lock(&TURN);
        destroy_worker();
    }

    /// Has UCX accept no more connections.
    pub fn ignore_newcomers(&mut self) {
        const NO_EVENTS: u8 = 0;
        let _turn = lock(&TURN);
        for socket in self.0.drain(..) {
            if Socket::listening_at(socket.descriptor) != Some(socket) {
                continue;
            }
            // SAFETY: any number may be passed. One that another thread has opened meanwhile is unknown to UCX, which
            // then returns an error and does nothing.
            unsafe { ucp().ucs_async_modify_handler(socket.descriptor, NO_EVENTS) };
        }
    }
}

/// The listening sockets in a `listing` of this process's descriptors.
fn listening_sockets(listing: fs::ReadDir) -> BTreeSet<Socket> {
    let entries = listing.flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    descriptors.filter_map(Socket::listening_at).collect()
}

fn is_listening(descriptor: RawFd) -> bool {
    let mut listens: c_int = 0;
    let mut len = size_of::<c_int>() as libc::socklen_t;
    let out = (&raw mut listens).cast();
    // SAFETY: the option is an `int`, and `len` is its size. The call fails for what is closed or no socket.
    unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, out, &mut len) };
    listens != 0
}
