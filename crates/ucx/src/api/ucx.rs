//! Starts UCX, and makes listeners and endpoints.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};

use allcomm_types::{Error, Result, lock};

use crate::api::assertions::warn_if_exposed;
use crate::api::endpoint::Endpoint;
use crate::api::listener::Listener;
use crate::model::options::Options;
use crate::sys::{self, process::check_process};
use crate::transport::context::Context;

/// A handle on UCX, from which listeners and endpoints are made. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Ucx {
    context: &'static Context,
    options: Arc<Options>,
}

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    check_process()?;
    let all =
        address.to_socket_addrs().map_err(|error| Error::io("resolving the address", error))?;
    Ok(all.collect())
}

fn no_address() -> Error {
    Error::invalid("the address resolves to nothing")
}

impl Ucx {
    /// Loads and starts UCX, which happens once a process. A later call must give the same transport
    /// options or none, and can't bring a GPU whose memory UCX takes directly; all else may differ.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable), naming the library, if UCX is not installed.
    /// `InvalidArgument` in a forked child of a process that has called this.
    pub fn init(options: Options) -> Result<Self> {
        static CONTEXT: Mutex<Option<&'static Context>> = Mutex::new(None);
        check_process()?;
        let mut started = lock(&CONTEXT);
        let context = match *started {
            Some(context) => context,
            None => *started.insert(Box::leak(Box::new(Context::new(&options)?))),
        };
        drop(started);
        if !options.transport.is_empty() && options.transport != context.transport {
            let first = &context.transport;
            return Err(Error::invalid(format!(
                "UCX has already been started, with the options {first:?}"
            )));
        }
        Ok(Self { context, options: Arc::new(options) })
    }

    /// The library's version, such as `1.13.1`.
    pub fn version(&self) -> String {
        sys::version().into()
    }

    /// Whether device frames go straight to UCX, rather than through pinned memory.
    pub fn is_device_direct(&self) -> bool {
        self.context.direct.is_some()
    }

    /// Listens on `address`. Port 0 picks a free one.
    ///
    /// If UCX was built with assertions, stray bytes at the port can abort the process. The first listener
    /// that is not on loopback then prints a warning.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let &address = resolve(address)?.first().ok_or_else(no_address)?;
        let listener = Listener::new(self.context, self.options.clone(), address)
            .map_err(|error| error.during(format!("listening on {address}")))?;
        warn_if_exposed(listener.local_addr());
        Ok(listener)
    }

    /// Connects to a listener, trying each address of a name in turn. Looking a name up blocks the thread.
    ///
    /// # Errors
    /// `Unavailable` if the connection is refused, and `Timeout` if no listener answers within
    /// [`Options::connect_timeout`].
    pub fn connect<A: ToSocketAddrs>(
        &self,
        address: A,
    ) -> impl Future<Output = Result<Endpoint>> + use<A> {
        let ucx = self.clone();
        let addresses = resolve(address);
        async move {
            let mut failure = no_address();
            for address in addresses? {
                match Endpoint::connect(ucx.context, &ucx.options, address).await {
                    Ok(endpoint) => return Ok(endpoint),
                    Err(error) => failure = error.during(format!("connecting to {address}")),
                }
            }
            Err(failure)
        }
    }
}

#[test]
fn the_warning_is_for_the_builds_that_abort() {
    use std::io::Write;
    use std::os::unix::process::ExitStatusExt;

    use crate::api::assertions::affected_library;

    let options = Options::new().transport("NET_DEVICES", "lo");
    let ucx = Ucx::init(options).unwrap();
    if std::env::var_os("STRAY_BYTES").is_some() {
        // SAFETY: the call only reads the struct. The limit keeps the abort from leaving a core file.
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
