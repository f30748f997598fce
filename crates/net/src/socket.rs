//! Small operations on sockets and addresses.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use allcomm_types::units::{normalize, parse_duration};
use allcomm_types::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send, sockopt};
use rustix::process::{Resource, getrlimit, setrlimit};

/// How long a host may be out of reach before its processes count as dead.
pub const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_secs(8);

/// The kernel sends this many probes in that time, so losing a few does no harm.
const PROBES: u32 = 8;

/// Linux takes the time between probes in whole seconds, and up to this many.
const PROBE_PERIODS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(32_767)];

/// How long a host may be out of reach, which `ALLCOMM_LINK_TIMEOUT` sets. `None` is for ever.
pub fn link_timeout() -> Result<Option<Duration>> {
    const VARIABLE: &str = "ALLCOMM_LINK_TIMEOUT";
    let text = std::env::var_os(VARIABLE).unwrap_or_default();
    let text = text.to_string_lossy();
    let [shortest, _] = PROBE_PERIODS;
    match normalize(&text).as_str() {
        "" => Ok(Some(DEFAULT_LINK_TIMEOUT)),
        "none" => Ok(None),
        given => match parse_duration(given) {
            Some(limit) if limit >= shortest => Ok(Some(limit)),
            _ => Err(Error::invalid(format!(
                "{VARIABLE} is {text:?}, but accepts a time from {shortest:?}, such as 30s or 2min, or none"
            ))),
        },
    }
}

/// Has the kernel fail the connection once the other host has not answered for `limit`.
///
/// The other kernel answers by itself. So a process that is busy, or stopped in a debugger, stays alive.
pub fn keep_alive(stream: impl AsFd, limit: Duration) -> io::Result<()> {
    let stream = stream.as_fd();
    let [shortest, longest] = PROBE_PERIODS;
    let period = (limit / PROBES).clamp(shortest, longest);
    sockopt::set_tcp_keepidle(stream, period)?;
    sockopt::set_tcp_keepintvl(stream, period)?;
    // This takes the place of a count of probes, and also bounds the wait for data to be acknowledged.
    sockopt::set_tcp_user_timeout(stream, limit.as_millis().min(i32::MAX as u128) as u32)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// Raises the process's soft limit on descriptors, which is often 1024, by `count`.
pub fn make_room_for_sockets(count: usize) {
    let mut limit = getrlimit(Resource::Nofile);
    let Some(soft) = limit.current else { return };
    let wanted = soft.saturating_add(count as u64);
    limit.current = Some(limit.maximum.map_or(wanted, |hard| wanted.min(hard)));
    // If this fails, the sockets that can't be opened will say so.
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Looks up an `address`. IPv4 comes first, since a name's IPv6 address is often one that nothing listens on.
pub fn resolve(address: impl ToSocketAddrs) -> io::Result<SocketAddr> {
    let found = address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "the name has no address"))
}

/// Writes all the `bytes`, without the SIGPIPE that a closed connection would raise in a C or Fortran program.
pub(crate) fn send_all(socket: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match send(&socket, bytes, SendFlags::NOSIGNAL) {
            Ok(len) => bytes = &bytes[len..],
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Sleeps until one of the `sockets` can be read or has failed, a signal comes, or the `limit` passes.
pub(crate) fn wait_readable<'a>(sockets: impl Iterator<Item = BorrowedFd<'a>>, limit: Duration) {
    let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
    let mut watched = Vec::from_iter(sockets.map(watch));
    // After an error the caller looks at its sockets and comes back, as it does after any other outcome.
    let _ = poll(&mut watched, Timespec::try_from(limit).ok().as_ref());
}
