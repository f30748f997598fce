//! A UCX endpoint, and its transfers as futures.
//!
//! These futures belong to a connection, never to a user. It polls them under its lock,
//! with no waker, and drops an unfinished one only after the worker is gone.

use std::ffi::c_void;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use allcomm_device::Device;
use allcomm_types::{Error, ErrorKind, Result};

use crate::model::header::cut_short;
use crate::sys::{self, check, descriptors, parse_request, ucp, with_address};
use crate::transport::worker::Worker;

/// A receive takes only transfers whose tag is its own in every bit.
const WHOLE_TAG: u64 = u64::MAX;

/// What a transfer holds.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// A run of headers and inline frames.
    Packet,
    /// A piece of any other frame.
    Piece,
    /// This is sent synchronously after all else. Its receive is always posted, so it ends once all else is there.
    CloseNotice,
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

/// The other end of a channel.
pub(crate) enum Peer {
    /// A client connects to this address.
    At(SocketAddr),
    /// A listener has had this request from a client.
    Requesting(sys::ucp_conn_request_h),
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
    /// The handle of UCX's endpoint, or 0 once that is closed.
    endpoint: AtomicUsize,
    /// What UCX has reported about the endpoint.
    status: AtomicI8,
    /// Why nothing more can arrive.
    pub ended: OnceLock<Error>,
    /// The peer's close notice has come. UCX matches in order, so a receive with no match now never gets one.
    pub peer_has_closed: AtomicBool,
    /// The GPU whose memory UCX takes as it is.
    pub direct: Option<Device>,
    /// This is set by a future that is waiting for a GPU, which the worker's descriptor doesn't cover.
    pub awaits_gpu: AtomicBool,
}

/// # Safety
/// `channel` points to a live [`Channel`].
unsafe extern "C" fn on_error(channel: *mut c_void, _: sys::ucp_ep_h, status: sys::ucs_status_t) {
    // SAFETY: `open` passed this pointer, and its caller keeps the channel until the worker is gone.
    unsafe { &*channel.cast::<Channel>() }.status.store(status, Relaxed);
}

impl Channel {
    /// # Safety
    /// A connection request in `peer` is unanswered, and the result is kept until `worker` is dropped,
    /// and used only before that.
    pub unsafe fn open(worker: &Worker, peer: Peer, direct: Option<Device>) -> Result<Arc<Self>> {
        let channel = Arc::new(Self {
            worker: worker.handle() as usize,
            endpoint: AtomicUsize::new(0),
            status: AtomicI8::new(sys::UCS_OK),
            ended: OnceLock::new(),
            peer_has_closed: AtomicBool::new(false),
            direct,
            awaits_gpu: AtomicBool::new(false),
        });
        let mut endpoint = ptr::null_mut();
        // This adds the handling of errors to the `fields` of the `params` that name the peer.
        let mut create = |fields: u32, params| {
            let common =
                sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER;
            let params = sys::ucp_ep_params_t {
                field_mask: (fields | common).into(),
                err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
                err_handler: sys::ucp_err_handler_t {
                    cb: Some(on_error),
                    arg: Arc::as_ptr(&channel) as _,
                },
                ..params
            };
            let _turn = descriptors::opening();
            // SAFETY: the worker is borrowed, the caller vouches for a request and keeps the handler's
            // argument for as long as the worker, and `endpoint` can be written.
            unsafe { ucp().ucp_ep_create(worker.handle(), &params, &mut endpoint) }
        };
        let status = match peer {
            Peer::At(address) => with_address(address, |sockaddr| {
                let flags = sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
                let fields = sys::UCP_EP_PARAM_FIELD_SOCK_ADDR | sys::UCP_EP_PARAM_FIELD_FLAGS;
                create(fields, sys::ucp_ep_params_t { sockaddr, flags, ..Default::default() })
            }),
            Peer::Requesting(conn_request) => create(
                sys::UCP_EP_PARAM_FIELD_CONN_REQUEST,
                sys::ucp_ep_params_t { conn_request, ..Default::default() },
            ),
        };
        check(status, "making an endpoint")?;
        channel.endpoint.store(endpoint as usize, Relaxed);
        Ok(channel)
    }

    /// Returns the error that UCX has reported, if any.
    pub fn check_peer(&self) -> Result<()> {
        check(self.status.load(Relaxed), "the peer is gone")
            .map_err(|error| Error::new(ErrorKind::PeerLeft, error.to_string()))
    }

    /// Whether either side has begun to close, so that UCX may close its socket.
    pub fn is_ending(&self) -> bool {
        self.ended.get().is_some()
            || self.peer_has_closed.load(Relaxed)
            || self.status.load(Relaxed) != sys::UCS_OK
    }

    /// Closes the endpoint at once, which ends its transfers with errors.
    pub fn end(&self, why: Error) {
        self.ended.get_or_init(|| why);
        let endpoint = self.endpoint.swap(0, Relaxed);
        if endpoint == 0 {
            return;
        }
        let op_attr_mask = sys::UCP_OP_ATTR_FIELD_FLAGS;
        let flags = sys::UCP_EP_CLOSE_FLAG_FORCE;
        let params = sys::ucp_request_param_t { op_attr_mask, flags, ..Default::default() };
        // SAFETY: the endpoint is live, and is not used again.
        let closing = parse_request(unsafe { ucp().ucp_ep_close_nbx(endpoint as _, &params) });
        if let Ok(Some(request)) = closing {
            // SAFETY: the request is ours, and may be freed before it ends.
            unsafe { ucp().ucp_request_free(request as _) };
        }
    }

    /// Whether `error` says no more than that nothing else will arrive.
    pub fn is_end_of_stream(&self, error: &Error) -> bool {
        self.ended.get().is_some_and(|why| why.to_string() == error.to_string())
    }

    /// Returns UCX's endpoint, or why it is closed.
    fn endpoint(&self) -> Result<sys::ucp_ep_h> {
        match self.ended.get() {
            Some(why) => Err(why.clone()),
            None => Ok(self.endpoint.load(Relaxed) as _),
        }
    }

    /// Ends once the connection is made.
    pub async fn flush(&self) -> Result<()> {
        // SAFETY: `endpoint` gives a handle only until it is closed.
        let request =
            parse_request(unsafe { ucp().ucp_ep_flush_nbx(self.endpoint()?, &Default::default()) });
        self.finish(request, Transfer::Outgoing).await.map(drop)
    }

    /// # Safety
    /// The bytes stay valid and unchanged until this ends, or the worker is dropped.
    pub async unsafe fn send(&self, tag: Tag, bytes: RawBuffer, mode: SendMode) -> Result<()> {
        let send = match mode {
            SendMode::Standard => ucp().ucp_tag_send_nbx,
            SendMode::Synchronous => ucp().ucp_tag_send_sync_nbx,
        };
        // SAFETY: the caller keeps the bytes for the transfer, and `endpoint` gives only an open handle.
        let request = parse_request(unsafe {
            send(self.endpoint()?, bytes.address as _, bytes.len, tag as u64, &bytes.params(0))
        });
        self.finish(request, Transfer::Outgoing).await.map(drop)
    }

    /// Returns the length received. What arrived before the end can still be had after it.
    ///
    /// # Safety
    /// The bytes stay valid and otherwise unused until this ends, or the worker is dropped.
    pub async unsafe fn receive(&self, tag: Tag, bytes: RawBuffer) -> Result<usize> {
        // SAFETY: the caller lends the bytes for the transfer, and a channel is used only while its worker
        // lives.
        let request = parse_request(unsafe {
            let params = bytes.params(sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
            ucp().ucp_tag_recv_nbx(
                self.worker as _,
                bytes.address as _,
                bytes.len,
                tag as u64,
                WHOLE_TAG,
                &params,
            )
        });
        self.finish(request, Transfer::Receive).await
    }

    /// Waits for what a non-blocking call has `started`, and returns the length if that is a receive.
    async fn finish(
        &self,
        started: Result<Option<usize>, sys::ucs_status_t>,
        transfer: Transfer,
    ) -> Result<usize> {
        let request = match started {
            Ok(Some(request)) => request,
            Ok(None) => return Ok(0),
            Err(status) => return self.explain(status).map(|()| 0),
        };
        let mut is_cancelled = false;
        let mut info = sys::ucp_tag_recv_info_t::default();
        let status = poll_fn(|_| {
            let is_in_vain = || self.ended.get().is_some() || self.peer_has_closed.load(Relaxed);
            if transfer == Transfer::Receive && !is_cancelled && is_in_vain() {
                is_cancelled = true;
                // SAFETY: the request is live, and a channel is used only while its worker is.
                unsafe { ucp().ucp_request_cancel(self.worker as _, request as _) };
            }
            // SAFETY: the request is live and is of that kind, and `info` can be written.
            let status = unsafe {
                match transfer {
                    Transfer::Receive => ucp().ucp_tag_recv_request_test(request as _, &mut info),
                    Transfer::Outgoing => ucp().ucp_request_check_status(request as _),
                }
            };
            if status == sys::UCS_INPROGRESS { Poll::Pending } else { Poll::Ready(status) }
        })
        .await;
        // SAFETY: the request has ended, and is not used again.
        unsafe { ucp().ucp_request_free(request as _) };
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
        self.check_peer()?;
        Err(error)
    }
}
