//! Warns of a UCX that was built with assertions, in which stray bytes at a listener abort the process.
//!
//! The assertion is in UCX's own thread, before any callback of ours, so nothing here can prevent it. It
//! depends on the build and not on the version, and no call reports it, so we look for its text.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Once;

const ASSERTION: &[u8] = b"comm_ctx.offset <= cep->comm_ctx.length";

/// Returns the path of the loaded `libuct`, if it has the assertion.
pub(super) fn affected_library() -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libuct.so"))?;
    let path = &line[line.find('/')?..];
    let bytes = std::fs::read(path).ok()?;
    bytes.windows(ASSERTION.len()).any(|text| text == ASSERTION).then(|| path.into())
}

/// Prints the warning, once in a process, and only for an address that other hosts can reach.
pub(crate) fn warn_if_exposed(address: SocketAddr) {
    static WARNED: Once = Once::new();
    if address.ip().to_canonical().is_loopback() {
        return;
    }
    WARNED.call_once(|| {
        let Some(path) = affected_library() else { return };
        let _ = writeln!(
            std::io::stderr(),
            "allcomm-ucx: warning: {path} was built with assertions, so stray bytes sent to \
             {address} can abort this process; use a UCX built with --disable-assertions, or keep \
             other programs from the port"
        );
    });
}
