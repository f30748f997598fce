//! A link's transfers as futures.
//!
//! These futures belong to a connection, never to a user. It polls them under its lock,
//! with no waker, and drops an unfinished one only after the worker is gone.
//!
//! UCX fails the receives of an endpoint that is closed, but over TCP it goes on reading the socket, and may yet write a late
//! PUT to such a receive's buffer. That happens only as the worker progresses. So a channel that has ended *halts* once UCX
//! has given up its transfers: its worker never progresses again. A receive that has failed keeps its buffer until then.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use allcomm_device::Device;
use allcomm_types::{Error, ErrorKind, Result};
use allcomm_ucx_sys::{Endpoint, Health, Started, Worker, bindings as sys, check, ucp};

use crate::model::header::cut_short;

/// A receive takes only transfers whose tag is its own in every bit.
const WHOLE_TAG: u64 = u64::MAX;

/// What a transfer holds. Its tag is this number, XORed with the channel's key.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// A run of headers and inline frames.
    Packet,
    /// A piece of any other frame.
    Piece,
    /// This is sent synchronously after all else. Its receive is always posted, so it ends once all else is there.
    CloseNotice,
    /// Each end sends this first, to show that its transfers arrive. It is empty.
    Hello,
}

/// When a send ends.
#[derive(Clone, Copy)]
pub(crate) enum SendMode {
    /// It ends once UCX has done with its bytes.
    Standard,
    /// It ends only once the peer has asked for it.
    Synchronous,
}

/// What one of UCX's requests is for.
#[derive(Clone, Copy, PartialEq)]
enum Transfer {
    /// It is a send, or a flush.
    Outgoing,
    Receive,
}

/// Memory that UCX may use.
#[derive(Clone, Copy)]
pub(crate) struct RawBuffer {
    pub address: usize,
    pub len: usize,
    pub on_device: bool,
}

impl RawBuffer {
    /// This has no bytes, at an address that is not null.
    pub const EMPTY: Self = Self { address: 1, len: 0, on_device: false };

    pub fn host(address: *const u8, len: usize) -> Self {
        Self { address: address as usize, len, on_device: false }
    }

    fn params(self, flags: u32) -> sys::ucp_request_param_t {
        let memory_type =
            if self.on_device { sys::UCS_MEMORY_TYPE_CUDA } else { sys::UCS_MEMORY_TYPE_HOST };
        let op_attr_mask = flags | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE;
        sys::ucp_request_param_t { op_attr_mask, memory_type, ..Default::default() }
    }
}

pub(crate) struct Channel {
    /// The handle of UCX's worker.
    worker: usize,
    /// The handle of UCX's endpoint, or 0 until that is made.
    endpoint: AtomicUsize,
    /// This is in every tag. Only the two ends know it.
    key: u64,
    /// What UCX has reported about the endpoint.
    pub health: Arc<Health>,
    /// The number of requests that have not ended.
    under_way: AtomicUsize,
    is_halted: AtomicBool,
    /// Why nothing more can arrive.
    pub ended: OnceLock<Error>,
    /// The peer's close notice has come. UCX matches in order, so a receive with no match now never gets one.
    pub peer_has_closed: AtomicBool,
    /// The GPU whose memory UCX takes as it is.
    pub direct: Option<Device>,
    /// This is set by a future that is waiting for a GPU, which the worker's descriptor doesn't cover.
    pub awaits_gpu: AtomicBool,
}

impl Channel {
    /// # Safety
    /// The result is used only before the `worker` is dropped, and by one thread at a time with it.
    pub unsafe fn new(worker: &Worker, key: u64, direct: Option<Device>) -> Self {
        Self {
            worker: worker.as_ptr() as usize,
            endpoint: AtomicUsize::new(0),
            key,
            health: Arc::default(),
            under_way: AtomicUsize::new(0),
            is_halted: AtomicBool::new(false),
            ended: OnceLock::new(),
            peer_has_closed: AtomicBool::new(false),
            direct,
            awaits_gpu: AtomicBool::new(false),
        }
    }

    /// Gives it its worker's `endpoint`, which must stay open until the channel has ended.
    pub(super) fn send_through(&self, endpoint: &Endpoint) {
        self.endpoint.store(endpoint.as_ptr() as usize, Relaxed);
    }

    /// Returns the error that UCX has reported, if any.
    pub fn check_health(&self) -> Result<()> {
        check(self.health.status(), "the peer is gone")
            .map_err(|error| Error::new(ErrorKind::PeerLeft, error.to_string()))
    }

    /// Whether neither this side nor UCX has ended it.
    pub fn is_live(&self) -> bool {
        self.ended.get().is_none() && self.health.status() == sys::UCS_OK
    }

    /// Refuses further sends, and has the link close the endpoint. The first reason counts.
    pub fn end(&self, why: Error) {
        self.ended.get_or_init(|| why);
    }

    pub fn is_halted(&self) -> bool {
        self.is_halted.load(Relaxed)
    }

    /// Halts it if it has ended and UCX has given up its transfers, and returns whether it has.
    pub(super) fn halt_if_over(&self) -> bool {
        let is_over = self.ended.get().is_some() && self.under_way.load(Relaxed) == 0;
        if is_over {
            self.is_halted.store(true, Relaxed);
        }
        is_over
    }

    /// Whether `error` says no more than that nothing else will arrive.
    pub fn is_end_of_stream(&self, error: &Error) -> bool {
        self.ended.get().is_some_and(|why| why.to_string() == error.to_string())
    }

    /// Returns UCX's endpoint, or why nothing can be sent.
    fn endpoint(&self) -> Result<sys::ucp_ep_h> {
        if let Some(why) = self.ended.get() {
            return Err(why.clone());
        }
        // UCX would keep a send on an endpoint that has failed, and abort when that is closed.
        self.check_health()?;
        let endpoint = self.endpoint.load(Relaxed);
        assert_ne!(endpoint, 0, "nothing is sent before the link is connected");
        Ok(endpoint as _)
    }

    /// Ends once all of the endpoint's connections are made.
    pub async fn flush(&self) -> Result<()> {
        // SAFETY: `endpoint` gives a handle only until it is closed.
        let started =
            Started::of(unsafe { ucp().ucp_ep_flush_nbx(self.endpoint()?, &Default::default()) });
        self.finish(started, Transfer::Outgoing).await.map(drop)
    }

    /// # Safety
    /// The bytes stay valid and unchanged until this ends, or the worker is dropped.
    pub async unsafe fn send(&self, tag: Tag, bytes: RawBuffer, mode: SendMode) -> Result<()> {
        let send = match mode {
            SendMode::Standard => ucp().ucp_tag_send_nbx,
            SendMode::Synchronous => ucp().ucp_tag_send_sync_nbx,
        };
        let tag = self.key ^ tag as u64;
        // SAFETY: the caller keeps the bytes for the transfer, and `endpoint` gives only an open handle.
        let started = Started::of(unsafe {
            send(self.endpoint()?, bytes.address as _, bytes.len, tag, &bytes.params(0))
        });
        self.finish(started, Transfer::Outgoing).await.map(drop)
    }

    /// Returns the length received. What arrived before the end can still be had after it.
    ///
    /// # Safety
    /// The bytes stay valid and otherwise unused until this ends, or the worker is dropped.
    pub async unsafe fn receive(&self, tag: Tag, bytes: RawBuffer) -> Result<usize> {
        // SAFETY: the caller lends the bytes for the transfer, and a channel is used only while its worker
        // lives.
        let started = Started::of(unsafe {
            let params = bytes.params(sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
            ucp().ucp_tag_recv_nbx(
                self.worker as _,
                bytes.address as _,
                bytes.len,
                self.key ^ tag as u64,
                WHOLE_TAG,
                &params,
            )
        });
        let outcome = self.finish(started, Transfer::Receive).await;
        if outcome.is_err() && bytes.len > 0 && !self.is_live() {
            poll_fn(|_| if self.is_halted() { Poll::Ready(()) } else { Poll::Pending }).await;
        }
        outcome
    }

    /// Waits for what a non-blocking call has `started`, and returns the length if that is a receive.
    async fn finish(&self, started: Started, transfer: Transfer) -> Result<usize> {
        let request = match started {
            Started::UnderWay(request) => request,
            Started::Done => return Ok(0),
            Started::Failed(status) => return self.explain(status).map(|()| 0),
        };
        self.under_way.fetch_add(1, Relaxed);
        let mut is_cancelled = false;
        let mut info = sys::ucp_tag_recv_info_t::default();
        let status = poll_fn(|_| {
            let request = request.as_ptr();
            let is_in_vain = || self.ended.get().is_some() || self.peer_has_closed.load(Relaxed);
            if transfer == Transfer::Receive && !is_cancelled && is_in_vain() {
                is_cancelled = true;
                // SAFETY: the request is live, and a channel is used only while its worker is.
                unsafe { ucp().ucp_request_cancel(self.worker as _, request) };
            }
            // SAFETY: the request is live and is of that kind, and `info` can be written.
            let status = unsafe {
                match transfer {
                    Transfer::Receive => ucp().ucp_tag_recv_request_test(request, &mut info),
                    Transfer::Outgoing => ucp().ucp_request_check_status(request),
                }
            };
            if status == sys::UCS_INPROGRESS { Poll::Pending } else { Poll::Ready(status) }
        })
        .await;
        self.under_way.fetch_sub(1, Relaxed);
        // SAFETY: the request has ended, and is not used again.
        unsafe { ucp().ucp_request_free(request.as_ptr()) };
        if is_cancelled && status == sys::UCS_ERR_CANCELED && self.peer_has_closed.load(Relaxed) {
            return Err(cut_short());
        }
        self.explain(status)?;
        Ok(info.length)
    }

    /// Makes an error of a transfer's `status`. The reason that the channel has ended says more, if it has.
    fn explain(&self, status: sys::ucs_status_t) -> Result<()> {
        let Err(error) = check(status, "a transfer failed") else { return Ok(()) };
        if let Some(why) = self.ended.get() {
            return Err(why.clone());
        }
        self.check_health()?;
        Err(error)
    }
}
