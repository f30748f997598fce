//! Accepting connections.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, ptr};

use allcomm_types::{Error, Result, lock};
use rustix::net::SocketAddrAny;

use crate::api::endpoint::Endpoint;
use crate::model::options::Options;
use crate::progress::{Progress, Task};
use crate::protocol::connection::Connection;
use crate::sys::{self, check, descriptors, ucp, with_address};
use crate::transport::channel::Peer;
use crate::transport::context::Context;
use crate::transport::worker::Worker;

/// Clients beyond this many that have yet to be accepted are turned away.
const BACKLOG: usize = 128;

/// Takes connections on one address. Dropping it stops that, and leaves accepted endpoints as they are.
pub struct Listener {
    progress: Arc<Progress<Acceptor>>,
    address: SocketAddr,
}

type Requests = Mutex<Vec<usize>>;

struct Acceptor {
    context: &'static Context,
    options: Arc<Options>,
    /// The worker, and UCX's listener on it.
    open: Option<(Worker, usize)>,
    requests: Arc<Requests>,
    waiting: VecDeque<Result<Endpoint>>,
}

unsafe extern "C" fn on_request(request: sys::ucp_conn_request_h, requests: *mut c_void) {
    // SAFETY: `Listener::new` passed this pointer, and the list is dropped only after UCX's listener.
    lock(unsafe { &*requests.cast::<Requests>() }).push(request as usize);
}

impl Acceptor {
    fn close(&mut self) {
        if let Some((_worker, listener)) = self.open.take() {
            // SAFETY: the listener is live, and so is each request that has not been answered.
            unsafe {
                for request in std::mem::take(&mut *lock(&self.requests)) {
                    ucp().ucp_listener_reject(listener as _, request as _);
                }
                ucp().ucp_listener_destroy(listener as _);
            }
        }
        self.waiting.clear();
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.close();
    }
}

impl Task for Acceptor {
    fn advance(&mut self) -> bool {
        let Some((worker, listener)) = &mut self.open else { return false };
        let moved = worker.progress();
        let requests = std::mem::take(&mut *lock(&self.requests));
        for &request in &requests {
            let own = (self.waiting.len() < BACKLOG).then(|| Worker::new(self.context));
            match own {
                Some(Ok(own)) => {
                    let peer = Peer::Requesting(request as _);
                    // SAFETY: the request has just left the list, so nothing else answers it.
                    let connection =
                        unsafe { Connection::new(self.context, &self.options, own, peer) };
                    // A client that gives up at once is no failure of the listener's.
                    self.waiting.extend(connection.and_then(Endpoint::start).ok().map(Ok));
                }
                refused => {
                    // SAFETY: the listener is open, and nothing has answered the request.
                    unsafe { ucp().ucp_listener_reject(*listener as _, request as _) };
                    self.waiting.extend(refused.and_then(Result::err).map(Err));
                }
            }
        }
        moved || !requests.is_empty()
    }

    fn worker(&mut self) -> Option<&mut Worker> {
        self.open.as_mut().map(|(worker, _)| worker)
    }

    fn poll_timeout(&self) -> Option<Duration> {
        None
    }
}

impl Listener {
    pub(crate) fn new(
        context: &'static Context,
        options: Arc<Options>,
        address: SocketAddr,
    ) -> Result<Self> {
        let worker = Worker::new(context)?;
        let requests = Arc::<Requests>::default();
        let mut listener = ptr::null_mut();
        with_address(address, |sockaddr| {
            let fields = sys::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR
                | sys::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
            let conn_handler = sys::ucp_listener_conn_handler_t {
                cb: Some(on_request),
                arg: Arc::as_ptr(&requests) as _,
            };
            let params = sys::ucp_listener_params_t {
                field_mask: fields.into(),
                sockaddr,
                conn_handler,
                ..Default::default()
            };
            let _turn = descriptors::opening();
            check(
                // SAFETY: the worker and the list outlive UCX's listener, and `listener` can be written.
                unsafe { ucp().ucp_listener_create(worker.handle(), &params, &mut listener) },
                "UCX refused",
            )
        })?;
        let acceptor = Acceptor {
            context,
            options,
            open: Some((worker, listener as usize)),
            requests,
            waiting: VecDeque::new(),
        };
        let field_mask = sys::UCP_LISTENER_ATTR_FIELD_SOCKADDR.into();
        let mut attributes = sys::ucp_listener_attr_t { field_mask, ..Default::default() };
        // SAFETY: the listener is live, and the query fills a whole address.
        let bound = unsafe {
            check(ucp().ucp_listener_query(listener, &mut attributes), "asking for the port")?;
            SocketAddrAny::read(
                (&raw const attributes.sockaddr).cast(),
                size_of_val(&attributes.sockaddr) as _,
            )
        };
        let address = bound.try_into().map_err(|error| Error::io("reading the port", error))?;
        Ok(Self { progress: Progress::start(acceptor)?, address })
    }

    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next client. Up to 128 can connect, and send, before they are accepted.
    pub async fn accept(&self) -> Result<Endpoint> {
        self.progress.until(|acceptor| acceptor.waiting.pop_front()).await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.progress.update_and_wake(Acceptor::close);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}
