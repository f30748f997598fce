//! Passing a segment to the node's other ranks over a Unix socket.
//!
//! No call here blocks. The caller puts a barrier between the four stages, and so decides how long
//! to wait and what a failure on one rank means for the others:
//!
//! 1. the owner makes an [`Offer`], and sends its [`SocketName`] to the others;
//! 2. each of them makes a [`Claim`];
//! 3. the owner [serves](Offer::serve) the claims;
//! 4. each of the others [takes](Claim::take) its segment.
//!
//! The kernel queues only about `net.core.somaxconn` claims, which is 128 on older systems. Ranks that
//! find the queue full go through stages 2 to 4 again.
//!
//! The socket's name is abstract, so it vanishes with the process. Any local user can connect to such
//! a name, so both ends check that the other runs as the same user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use allcomm_types::{Error, Result};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::segment::Segment;

/// The random name of an [`Offer`].
pub type SocketName = [u8; 16];

/// The end of a handover on the rank that owns the segment.
#[derive(Debug)]
pub struct Offer {
    listener: OwnedFd,
    name: SocketName,
}

impl Offer {
    /// Starts to listen.
    pub fn new() -> Result<Self> {
        let listen = || -> io::Result<Self> {
            let listener = socket()?;
            let mut name = SocketName::default();
            rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())?;
            net::bind(&listener, &address(name)?)?;
            net::listen(&listener, libc::SOMAXCONN)?;
            Ok(Self { listener, name })
        };
        listen().map_err(|error| Error::io("opening a Unix socket to share memory", error))
    }

    /// What the other ranks need for a [`Claim`].
    pub fn name(&self) -> SocketName {
        self.name
    }

    /// Sends `segment` to every claim made so far.
    pub fn serve(&self, segment: &Segment) -> Result<()> {
        let failed = |error| Error::io("sending shared memory over a Unix socket", error);
        while let Some(peer) = self.accept()? {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let files = [segment.file()];
            control.push(SendAncillaryMessage::ScmRights(&files));
            net::sendmsg(&peer, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
                .map_err(failed)?;
        }
        Ok(())
    }

    /// Returns the socket of the next claim that has been made, if any. The claims of other users are closed.
    pub fn accept(&self) -> Result<Option<UnixStream>> {
        loop {
            match net::accept_with(&self.listener, SocketFlags::CLOEXEC) {
                Ok(peer) if check_same_user(&peer).is_ok() => return Ok(Some(peer.into())),
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(None),
                Err(error) => return Err(Error::io("accepting on a Unix socket", error)),
            }
        }
    }
}

/// The end of a handover on a rank that wants the segment.
#[derive(Debug)]
pub struct Claim(OwnedFd);

impl Claim {
    /// Connects to the offer, or returns `None` if the owner must first accept earlier claims.
    pub fn new(name: SocketName) -> Result<Option<Self>> {
        let connect = || -> io::Result<Option<Self>> {
            let owner = socket()?;
            match net::connect(&owner, &address(name)?) {
                Err(Errno::AGAIN) => return Ok(None),
                connected => connected?,
            }
            check_same_user(&owner)?;
            Ok(Some(Self(owner)))
        };
        connect().map_err(|error| Error::io("connecting over a Unix socket", error))
    }

    /// Maps the segment that the owner has served.
    pub fn take(self) -> Result<Segment> {
        const DOING: &str = "receiving shared memory over a Unix socket";
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
        .map_err(|error| Error::io(DOING, error))?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        // The kernel drops a descriptor for which this process has no room.
        Segment::map(file.ok_or_else(|| Error::io(DOING, Errno::MFILE))?)
    }
}

impl From<Claim> for UnixStream {
    fn from(claim: Claim) -> Self {
        claim.0.into()
    }
}

fn socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

fn address(name: SocketName) -> rustix::io::Result<SocketAddrUnix> {
    let name = format!("allcomm-{:032x}", u128::from_le_bytes(name));
    SocketAddrUnix::new_abstract_name(name.as_bytes())
}

/// Fails unless the process at the other end of a socket runs as the same user as this one.
fn check_same_user(peer: &OwnedFd) -> io::Result<()> {
    // rustix's wrapper assumes a non-zero pid, which a peer in another pid namespace doesn't have.
    let mut credentials = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let fd = std::os::fd::AsRawFd::as_raw_fd(peer);
    let out = (&raw mut credentials).cast();
    // SAFETY: `SO_PEERCRED` writes a `ucred`, and `len` is its size.
    if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } != 0 {
        return Err(io::Error::last_os_error());
    }
    if credentials.uid != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other("it runs as another user"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_maps_the_owners_memory_and_outlives_it() {
        let segment = Segment::create(4096).unwrap();
        let offer = Offer::new().unwrap();
        let claim = Claim::new(offer.name()).unwrap().unwrap();
        offer.serve(&segment).unwrap();
        // SAFETY: the segment is 4096 bytes long, and nothing else uses it.
        unsafe { segment.as_ptr().add(4095).write(7) };
        drop(segment);
        let theirs = claim.take().unwrap();
        assert_eq!(theirs.size(), 4096);
        // SAFETY: the mapping is 4096 bytes long, and its only writer is gone.
        assert_eq!(unsafe { theirs.as_ptr().add(4095).read() }, 7);
    }

    #[test]
    fn a_claim_that_is_never_served_fails_without_waiting() {
        let offer = Offer::new().unwrap();
        let name = offer.name();
        let claim = Claim::new(name).unwrap().unwrap();
        assert!(claim.take().unwrap_err().to_string().contains("receiving shared memory"));
        drop(offer);
        assert!(Claim::new(name).unwrap_err().to_string().contains("connecting"));
    }
}
