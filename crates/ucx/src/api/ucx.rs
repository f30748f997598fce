//! Starts UCX, and makes listeners and endpoints.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};

use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::api::call;
use crate::api::endpoint::Endpoint;
use crate::api::listener::Listener;
use crate::model::options::Options;
use crate::protocol::handshake::Setup;
use crate::sys::process::check_process;
use crate::transport::context::Contexts;

/// A handle on UCX, from which listeners and endpoints are made. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Ucx {
    setup: Arc<Setup>,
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
    /// `InvalidArgument` for a blank token, for a bad `ALLCOMM_LINK_TIMEOUT`, and in a forked child of a
    /// process that has called this.
    pub fn init(options: Options) -> Result<Self> {
        static CONTEXTS: Mutex<Option<&'static Contexts>> = Mutex::new(None);
        check_process()?;
        let token = options.secret()?;
        let link_timeout = allcomm_net::link_timeout()?;
        let mut started = lock(&CONTEXTS);
        let contexts = match *started {
            Some(contexts) => contexts,
            None => *started.insert(Box::leak(Box::new(Contexts::new(&options)?))),
        };
        drop(started);
        if !options.transport.is_empty() && options.transport != contexts.transport {
            let first = &contexts.transport;
            return Err(Error::invalid(format!(
                "UCX has already been started, with the options {first:?}"
            )));
        }
        let options = Arc::new(options);
        Ok(Self { setup: Arc::new(Setup { contexts, options, token, link_timeout }) })
    }

    /// The library's version, such as `1.13.1`.
    pub fn version(&self) -> String {
        allcomm_ucx_sys::version().into()
    }

    /// Whether device frames go straight to UCX, rather than through pinned memory.
    pub fn is_device_direct(&self) -> bool {
        self.setup.contexts.direct.is_some()
    }

    /// Listens on `address`. Port 0 picks a free one. Only clients with the same [token](Options::token) get in.
    ///
    /// # Errors
    /// `InvalidArgument` if there is no token, and the address is not a loopback one.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let &address = resolve(address)?.first().ok_or_else(no_address)?;
        Listener::new(self.setup.clone(), address)
            .map_err(|error| error.during(format!("listening on {address}")))
    }

    /// Connects to a listener, trying each address of a name in turn. Looking a name up blocks the thread.
    ///
    /// # Errors
    /// `Unavailable` if the connection is refused, and `Timeout` if no listener answers within
    /// [`Options::connect_timeout`]. `InvalidArgument` if the listener has another [token](Options::token), and
    /// `PeerFailed` if it runs a release with another protocol.
    pub fn connect<A: ToSocketAddrs>(
        &self,
        address: A,
    ) -> impl Future<Output = Result<Endpoint>> + use<A> {
        let setup = self.setup.clone();
        let addresses = resolve(address);
        async move {
            let mut failures = Vec::new();
            for address in addresses? {
                match call::connect(&setup, address).await {
                    Ok(endpoint) => return Ok(endpoint),
                    Err(error) => failures.push(error.during(format!("connecting to {address}"))),
                }
            }
            // A closed port at one of a name's addresses says less than a wrong token at another.
            let most_telling =
                failures.into_iter().min_by_key(|error| error.kind() == ErrorKind::Unavailable);
            Err(most_telling.unwrap_or_else(no_address))
        }
    }
}
