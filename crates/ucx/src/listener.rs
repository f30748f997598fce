//! Accepting connections.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, ptr};

use allcomm_types::{Error, Result};
use rustix::net::SocketAddrAny;

use crate::driver::{Driver, Task};
use crate::sys::{self, check, ucp};
use crate::wire::Peer;
use crate::worker::{Worker, with_address};
use crate::{Endpoint, Ucx, lock};

/// Clients beyond this many that have yet to be accepted are turned away.
const BACKLOG: usize = 128;

/// Takes connections on one address. Dropping it stops that, and leaves accepted endpoints as they are.
pub struct Listener {
    driver: Arc<Driver<Door>>,
    address: SocketAddr,
}

type Requests = Mutex<Vec<usize>>;

struct Door {
    ucx: Ucx,
    /// The worker, and UCX's listener on it.
    open: Option<(Worker, usize)>,
    requests: Arc<Requests>,
    waiting: VecDeque<Result<Endpoint>>,
}

unsafe extern "C" fn on_request(request: sys::ucp_conn_request_h, requests: *mut c_void) {
    // SAFETY: the list outlives the listener.
    lock(unsafe { &*requests.cast::<Requests>() }).push(request as usize);
}

impl Door {
    fn shut(&mut self) {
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

impl Drop for Door {
    fn drop(&mut self) {
        self.shut();
    }
}

impl Task for Door {
    fn advance(&mut self) -> bool {
        let Some((worker, listener)) = &mut self.open else { return false };
        let moved = worker.progress();
        let requests = std::mem::take(&mut *lock(&self.requests));
        for &request in &requests {
            let endpoint = (self.waiting.len() < BACKLOG).then(|| Worker::new(self.ucx.context));
            match endpoint {
                // A client that gives up at once is no failure of the listener's.
                Some(Ok(own)) => self.waiting.extend(
                    Endpoint::new(&self.ucx, own, Peer::Requesting(request as _)).ok().map(Ok),
                ),
                refused => {
                    // SAFETY: the listener and the request are live.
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

    fn patience(&self) -> Option<Duration> {
        None
    }
}

impl Listener {
    pub(crate) fn new(ucx: &Ucx, address: SocketAddr) -> Result<Self> {
        let (worker, requests) = (Worker::new(ucx.context)?, Arc::<Requests>::default());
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
            // SAFETY: the worker is live, and `listener` can be written.
            check(
                unsafe { ucp().ucp_listener_create(worker.handle(), &params, &mut listener) },
                "UCX refused",
            )
        })?;
        let door = Door {
            ucx: ucx.clone(),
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
        Ok(Self { driver: Driver::start(door)?, address })
    }

    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next client. Up to 128 can connect, and send, before they are accepted.
    pub async fn accept(&self) -> Result<Endpoint> {
        self.driver.until(|door| door.waiting.pop_front()).await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.driver.hand_over(Door::shut);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}
