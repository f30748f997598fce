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
use crate::progress::{Progress, StateMachine};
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

/// The connection requests that UCX has reported, and that nothing has answered.
type Requests = Mutex<Vec<usize>>;

/// Answers connection requests, and keeps their endpoints until the user accepts them.
struct Acceptor {
    context: &'static Context,
    options: Arc<Options>,
    /// This is `None` once the listener has been dropped.
    open: Option<OpenListener>,
    requests: Arc<Requests>,
    waiting: VecDeque<Result<Endpoint>>,
}

/// UCX's listener, and the worker that it is on.
struct OpenListener {
    worker: Worker,
    handle: usize,
}

impl OpenListener {
    /// # Safety
    /// The request came from this listener, and is unanswered.
    unsafe fn reject(&self, request: usize) {
        // SAFETY: the listener is live, and the caller's request is one of its unanswered ones.
        unsafe { ucp().ucp_listener_reject(self.handle as _, request as _) };
    }

    /// Returns the address that it is bound to.
    fn address(&self) -> Result<SocketAddr> {
        let field_mask = sys::UCP_LISTENER_ATTR_FIELD_SOCKADDR.into();
        let mut attributes = sys::ucp_listener_attr_t { field_mask, ..Default::default() };
        // SAFETY: the listener is live, and the attributes can be written.
        let status = unsafe { ucp().ucp_listener_query(self.handle as _, &mut attributes) };
        check(status, "asking for the port")?;
        let storage = &attributes.sockaddr;
        // SAFETY: the query has filled the storage with a whole address.
        let bound = unsafe {
            SocketAddrAny::read(ptr::from_ref(storage).cast(), size_of_val(storage) as _)
        };
        bound.try_into().map_err(|error| Error::io("reading the port", error))
    }
}

/// # Safety
/// `requests` points to a live list of [`Requests`].
unsafe extern "C" fn on_request(request: sys::ucp_conn_request_h, requests: *mut c_void) {
    // SAFETY: `Acceptor::open` gave UCX this pointer, and the list is dropped only after UCX's listener.
    lock(unsafe { &*requests.cast::<Requests>() }).push(request as usize);
}

impl Acceptor {
    fn open(context: &'static Context, options: Arc<Options>, address: SocketAddr) -> Result<Self> {
        let worker = Worker::new(context)?;
        let requests = Arc::<Requests>::default();
        let fields =
            sys::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | sys::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
        let conn_handler = sys::ucp_listener_conn_handler_t {
            cb: Some(on_request),
            arg: Arc::as_ptr(&requests) as _,
        };
        let mut handle = ptr::null_mut();
        let status = with_address(address, |sockaddr| {
            let params = sys::ucp_listener_params_t {
                field_mask: fields.into(),
                sockaddr,
                conn_handler,
                ..Default::default()
            };
            let _turn = descriptors::opening();
            // SAFETY: the worker and the list outlive UCX's listener, and `handle` can be written.
            unsafe { ucp().ucp_listener_create(worker.handle(), &params, &mut handle) }
        });
        check(status, "UCX refused")?;
        let open = Some(OpenListener { worker, handle: handle as usize });
        Ok(Self { context, options, open, requests, waiting: VecDeque::new() })
    }

    /// Makes an endpoint for a connection request, or turns that away.
    ///
    /// # Safety
    /// The request came from this acceptor's listener, and is unanswered.
    unsafe fn answer(&mut self, request: usize) {
        let Some(listener) = &self.open else { return };
        if self.waiting.len() >= BACKLOG {
            // SAFETY: the caller's request is this listener's, and unanswered.
            return unsafe { listener.reject(request) };
        }
        let worker = match Worker::new(self.context) {
            Ok(worker) => worker,
            Err(error) => {
                // SAFETY: the caller's request is this listener's, and unanswered.
                unsafe { listener.reject(request) };
                return self.waiting.push_back(Err(error));
            }
        };
        let peer = Peer::Requesting(request as _);
        // SAFETY: the caller's request is unanswered.
        let connection = unsafe { Connection::new(self.context, &self.options, worker, peer) };
        // A client that gives up at once is no failure of the listener's.
        if let Ok(endpoint) = connection.and_then(Endpoint::start) {
            self.waiting.push_back(Ok(endpoint));
        }
    }

    fn close(&mut self) {
        if let Some(listener) = self.open.take() {
            let requests = std::mem::take(&mut *lock(&self.requests));
            for request in requests {
                // SAFETY: the request has just left this listener's list, so nothing else answers it.
                unsafe { listener.reject(request) };
            }
            // SAFETY: the listener is live, and is not used again. Its worker is dropped after it.
            unsafe { ucp().ucp_listener_destroy(listener.handle as _) };
        }
        self.waiting.clear();
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.close();
    }
}

impl StateMachine for Acceptor {
    fn advance(&mut self) -> bool {
        let Some(worker) = self.worker() else { return false };
        let moved = worker.progress();
        let requests = std::mem::take(&mut *lock(&self.requests));
        for &request in &requests {
            // SAFETY: the request has just left this listener's list, so nothing else answers it.
            unsafe { self.answer(request) };
        }
        moved || !requests.is_empty()
    }

    fn worker(&mut self) -> Option<&mut Worker> {
        self.open.as_mut().map(|listener| &mut listener.worker)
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
        let acceptor = Acceptor::open(context, options, address)?;
        let address = acceptor.open.as_ref().expect("it has just been opened").address()?;
        Ok(Self { progress: Progress::start(acceptor)?, address })
    }

    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next client. Up to 128 can connect, and send, before they are accepted.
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
