//! One rank's UCX worker, its endpoints and its requests. Every call into UCX is made here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allcomm_net::interface::Interface;
use allcomm_types::{Error, Result};
use allcomm_ucx_sys::bindings::{self as sys, ucs_status_t};
use allcomm_ucx_sys::{
    Callers, Connections, Endpoint, Health, Request, Started, Waking, Worker, check, ucp,
};
use rustc_hash::FxHashSet;

use super::settings;
use super::tags::{ANY_SENDER, CONTROL, EXACT, MAX_RANKS, Tags};

/// The most times that one call has the worker progress, so that a stream of data can't keep the lock from others.
const MOST_STEPS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    Receive,
}

/// How a request has ended: with the number of bytes that it has received, or with one of UCX's codes.
pub(super) type Completion = Result<usize, ucs_status_t>;

/// A rank's use of UCX for one job. Dropping it ends every transfer, after which UCX touches none of their memory.
#[derive(Debug)]
pub(crate) struct Session {
    worker: Worker,
    pub(super) rank: usize,
    pub(super) tags: Tags,
    /// One for each of the job's ranks, once they are [connected](Self::connect).
    peers: Vec<Peer>,
    /// The requests that have yet to be freed.
    requests: FxHashSet<Request>,
    /// The fences that have not been answered, by the rank that they went to.
    fences: BTreeMap<usize, Request>,
    /// How often progress has found something to do.
    pub(super) activity: u64,
}

#[derive(Debug)]
struct Peer {
    /// This is `None` once it has been closed.
    endpoint: Option<Endpoint>,
    health: Arc<Health>,
    /// The code with which a transfer first failed, or else `UCS_OK`.
    failure: ucs_status_t,
}

impl Peer {
    /// The endpoint, or the code of the reason that nothing can be sent. UCX would keep a send on an endpoint that has failed,
    /// and abort when that is closed.
    #[inline]
    fn working_endpoint(&self) -> Result<&Endpoint, ucs_status_t> {
        match self.health.status() {
            sys::UCS_OK => self.endpoint.as_ref().ok_or(sys::UCS_ERR_NOT_CONNECTED),
            status => Err(status),
        }
    }
}

/// Describes a buffer as the host's, which spares UCX asking the GPU's driver.
fn on_host(flags: u32) -> sys::ucp_request_param_t {
    sys::ucp_request_param_t {
        op_attr_mask: flags | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
        memory_type: sys::UCS_MEMORY_TYPE_HOST,
        ..Default::default()
    }
}

impl Session {
    /// Starts UCX for one of so many `ranks`, which share the `key`. TCP goes through the `interface`.
    pub fn new(rank: usize, ranks: usize, key: u64, interface: &Interface) -> Result<Self> {
        if ranks > MAX_RANKS {
            let message = format!("without MPI there can be {MAX_RANKS} ranks, not {ranks}");
            return Err(Error::invalid(message));
        }
        let context = settings::config(interface)?.start(Waking::Polled, ranks)?;
        Ok(Self {
            worker: Worker::new(&context)?,
            rank,
            tags: Tags { key },
            peers: Vec::new(),
            requests: FxHashSet::default(),
            fences: BTreeMap::new(),
            activity: 0,
        })
    }

    /// What the other ranks need to connect to this one.
    pub fn address(&mut self) -> Result<Vec<u8>> {
        self.worker.address()
    }

    /// Starts to connect to the next rank, from rank 0 on. This rank itself has its turn too.
    ///
    /// # Safety
    /// `address` is what that rank's [`address`](Self::address) has returned.
    pub unsafe fn connect(&mut self, address: &[u8]) -> Result<()> {
        let health = Arc::<Health>::default();
        let is_self = self.peers.len() == self.rank;
        // UCX's transport inside one worker is among those that can't report a failure.
        let reports_to = if is_self { None } else { Some(health.clone()) };
        // SAFETY: the caller vouches for the address.
        let endpoint = Some(unsafe { self.worker.connect(address, reports_to) }?);
        self.peers.push(Peer { endpoint, health, failure: sys::UCS_OK });
        Ok(())
    }

    /// Says which of the `connections` this rank has made to `peer`, for that rank's [`seal`](Self::seal).
    pub fn name_calls(&self, peer: usize, connections: &Connections) -> Vec<u8> {
        let endpoint = self.peers[peer].endpoint.as_ref();
        endpoint.map_or_else(Vec::new, |endpoint| endpoint.name_calls(connections))
    }

    /// Lets nobody else connect, and notes which of the `connections` lead to each rank, given the `calls` that it has named.
    /// Every rank's fences must have been answered.
    pub fn seal(&mut self, connections: &Connections, calls: &[Vec<u8>]) {
        self.worker.seal();
        for (peer, calls) in self.peers.iter_mut().zip(calls) {
            if let Some(endpoint) = &mut peer.endpoint {
                self.worker.find_sockets(endpoint, connections, Callers::Named(calls));
            }
        }
    }

    /// The transports and the devices that lead to `peer`.
    pub fn transports(&mut self, peer: usize) -> BTreeSet<String> {
        let Some(endpoint) = &self.peers[peer].endpoint else { return BTreeSet::new() };
        // SAFETY: the endpoint is this worker's.
        unsafe { self.worker.transports(endpoint) }
    }

    /// Fails if UCX has found that its connection to `peer` is broken.
    pub fn check_peer(&self, peer: usize) -> Result<()> {
        let Peer { health, failure, .. } = &self.peers[peer];
        check(health.status(), "UCX").and(check(*failure, "UCX"))
    }

    /// Ends the connection to `peer`, because a transfer has failed with that `status`.
    pub(super) fn note_failure(&mut self, peer: usize, status: ucs_status_t) {
        if self.peers[peer].failure == sys::UCS_OK {
            self.peers[peer].failure = status;
        }
        self.disconnect(peer);
    }

    #[inline]
    pub(super) fn is_connected(&self, peer: usize) -> bool {
        self.peers[peer].endpoint.is_some()
    }

    /// Throws away what has come under a `tag` from any rank, and has not been received.
    pub(super) fn discard(&mut self, tag: u64) {
        self.worker.discard(tag, ANY_SENDER);
    }

    /// Closes the endpoint to `peer`, which ends its transfers as the worker progresses.
    pub(super) fn disconnect(&mut self, peer: usize) {
        if peer != self.rank
            && let Some(endpoint) = self.peers[peer].endpoint.take()
        {
            // SAFETY: the endpoint is this worker's, and those to other ranks have a `Health`.
            unsafe { self.worker.close(endpoint) };
        }
    }

    /// Moves transfers on, and returns whether anything happened.
    #[inline]
    pub(super) fn progress(&mut self) -> bool {
        let has_moved = self.worker.progress();
        self.activity += u64::from(has_moved);
        has_moved
    }

    /// Reads what has arrived, and obeys the control messages in it. Returns whether anything happened.
    pub fn serve(&mut self) -> bool {
        let steps = (0..MOST_STEPS).take_while(|_| self.progress()).count();
        while let Some(control) = self.worker.probe(CONTROL, CONTROL) {
            self.worker.discard(control & !CONTROL, EXACT);
            self.worker.discard(control, EXACT);
        }
        steps > 0
    }

    /// Lists the request of a call that has just been made, if it has one.
    #[inline]
    fn started(&mut self, pointer: sys::ucs_status_ptr_t) -> Started {
        let started = Started::of(pointer);
        if let Started::UnderWay(request) = started {
            self.requests.insert(request);
        }
        started
    }

    /// Starts a send.
    ///
    /// # Safety
    /// The bytes stay valid and unchanged until the request is complete, or the session is dropped.
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        to: usize,
        tag: u64,
        src: *const u8,
        len: usize,
    ) -> Started {
        let endpoint = match self.peers[to].working_endpoint() {
            Ok(endpoint) => endpoint,
            Err(status) => return Started::Failed(status),
        };
        // SAFETY: the endpoint is open, and the caller keeps the bytes for as long as UCX may read them.
        self.started(unsafe {
            ucp().ucp_tag_send_nbx(endpoint.as_ptr(), src.cast(), len, tag, &on_host(0))
        })
    }

    /// Starts a receive of a transfer whose tag equals `tag` in the bits of `mask`. It is never done at once.
    ///
    /// # Safety
    /// The bytes stay valid and unused until the request is complete, or the session is dropped.
    #[inline]
    pub(super) unsafe fn receive(
        &mut self,
        tag: u64,
        mask: u64,
        dst: *mut u8,
        len: usize,
    ) -> Started {
        let params = on_host(sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        let worker = self.worker.as_ptr();
        // SAFETY: the worker is live, and the caller lends the bytes for as long as UCX may write them.
        self.started(unsafe { ucp().ucp_tag_recv_nbx(worker, dst.cast(), len, tag, mask, &params) })
    }

    /// Frees a `request` if it is complete, and then says how it has ended.
    ///
    /// # Safety
    /// The request is this session's, goes in that `direction`, and has not been found complete before.
    #[inline]
    pub(super) unsafe fn take_if_complete(
        &mut self,
        request: Request,
        direction: Direction,
    ) -> Option<Completion> {
        let mut info = sys::ucp_tag_recv_info_t::default();
        // SAFETY: the caller's request is live and of that kind, and `info` can be written.
        let status = unsafe {
            match direction {
                Direction::Send => ucp().ucp_request_check_status(request.as_ptr()),
                Direction::Receive => ucp().ucp_tag_recv_request_test(request.as_ptr(), &mut info),
            }
        };
        if status == sys::UCS_INPROGRESS {
            return None;
        }
        self.free(request);
        Some(if status == sys::UCS_OK { Ok(info.length) } else { Err(status) })
    }

    /// Gives a `request` back to UCX, which keeps it until it is complete.
    #[inline]
    fn free(&mut self, request: Request) {
        if self.requests.remove(&request) {
            // SAFETY: it was listed, so it is live and has not been freed.
            unsafe { ucp().ucp_request_free(request.as_ptr()) };
        }
    }

    /// Completes a receive that nothing has matched yet. It does nothing to any other request.
    pub(super) fn cancel(&mut self, request: Request) {
        if self.requests.contains(&request) {
            // SAFETY: it is listed, so it is live and this worker's.
            unsafe { ucp().ucp_request_cancel(self.worker.as_ptr(), request.as_ptr()) };
        }
    }

    /// Asks rank `to` to throw away what this one has sent under `tag`, unless a receive has matched it.
    pub(super) fn ask_to_discard(&mut self, to: usize, tag: u64) {
        // SAFETY: an empty send reads no memory.
        let started = unsafe { self.send(to, CONTROL | tag, std::ptr::dangling(), 0) };
        if let Started::UnderWay(request) = started {
            self.free(request);
        }
    }

    /// Sends a fence to every other rank that is still connected, unless one is on its way.
    pub fn send_fences(&mut self) {
        let tag = self.tags.fence(self.rank);
        for to in 0..self.peers.len() {
            if to == self.rank || self.fences.contains_key(&to) {
                continue;
            }
            let Ok(endpoint) = self.peers[to].working_endpoint() else { continue };
            let nothing = std::ptr::dangling();
            // SAFETY: the endpoint is open, and an empty send reads no memory. It is complete once it has been received.
            let sent = unsafe {
                ucp().ucp_tag_send_sync_nbx(endpoint.as_ptr(), nothing, 0, tag, &on_host(0))
            };
            match self.started(sent) {
                Started::Done => {}
                Started::UnderWay(request) => drop(self.fences.insert(to, request)),
                Started::Failed(status) => self.note_failure(to, status),
            }
        }
    }

    /// The ranks whose fences have neither been answered nor failed.
    pub fn unanswered_fences(&mut self) -> Vec<usize> {
        for (to, request) in std::mem::take(&mut self.fences) {
            // SAFETY: a fence is a send, and is listed only until it is found complete.
            match unsafe { self.take_if_complete(request, Direction::Send) } {
                None => drop(self.fences.insert(to, request)),
                Some(Ok(_)) => {}
                Some(Err(status)) => self.note_failure(to, status),
            }
        }
        self.fences.keys().copied().collect()
    }
}

impl Drop for Session {
    /// Ends and frees all requests before the worker goes, or UCX would warn of each.
    fn drop(&mut self) {
        for peer in 0..self.peers.len() {
            self.disconnect(peer);
        }
        for request in self.requests.clone() {
            self.cancel(request);
            self.free(request);
        }
        self.serve();
    }
}
