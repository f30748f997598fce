//! Warns of a UCX that was built with assertions, in which stray bytes at a listener abort the process.
//!
//! The assertion is in UCX's own thread, before any callback of ours, so nothing here can prevent it. It
//! depends on the build and not on the version, and no call reports it, so we look for its text.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Once;

const ASSERTION: &[u8] = b"comm_ctx.offset <= cep->comm_ctx.length";

/// The path of the loaded `libuct`, if it has the assertion.
fn affected_library() -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libuct.so"))?;
    let path = &line[line.find('/')?..];
    let bytes = std::fs::read(path).ok()?;
    bytes.windows(ASSERTION.len()).any(|text| text == ASSERTION).then(|| path.into())
}

/// Once a process, and only for an address that other hosts can reach.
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

#[test]
fn the_warning_is_for_the_builds_that_abort() {
    use std::os::unix::process::ExitStatusExt;

    let options = crate::options::Options::new().transport("NET_DEVICES", "lo");
    let ucx = crate::context::Ucx::init(options).unwrap();
    if std::env::var_os("STRAY_BYTES").is_some() {
        // SAFETY: it only reads the limit, which keeps the abort from leaving a core file.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
        let listener = ucx.listen("127.0.0.1:0").unwrap();
        let mut stray = std::net::TcpStream::connect(listener.local_addr()).unwrap();
        stray.write_all(&[0; 64]).unwrap();
        return std::thread::sleep(std::time::Duration::from_secs(3));
    }
    let mut child = std::process::Command::new("timeout");
    child.arg("60").arg(std::env::current_exe().unwrap()).env("STRAY_BYTES", "1");
    let status = child.arg(std::thread::current().name().unwrap()).output().unwrap().status;
    match affected_library() {
        Some(_) => assert_eq!(status.signal(), Some(libc::SIGABRT)),
        None => assert!(status.success(), "{status}"),
    }
}
