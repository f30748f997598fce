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

#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// A run of headers and inline frames.
    Packet,
    /// A piece of any other frame.
    Piece,
    /// Sent synchronously after all else. Its receive is always posted, so it ends once all else is there.
    CloseNotice,
}

pub(crate) enum Peer {
    At(SocketAddr),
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
    worker: usize,
    /// 0 once closed.
    endpoint: AtomicUsize,
    /// What UCX has reported about the endpoint.
    status: AtomicI8,
    /// Why nothing more can arrive.
    pub ended: OnceLock<Error>,
    /// The peer's close notice has come. UCX matches in order, so a receive with no match now never gets one.
    pub peer_has_closed: AtomicBool,
    /// The GPU whose memory UCX takes as it is.
    pub direct: Option<Device>,
    /// Set by a future that is waiting for a GPU, which the worker's descriptor doesn't cover.
    pub awaits_gpu: AtomicBool,
}

unsafe extern "C" fn on_error(channel: *mut c_void, _: sys::ucp_ep_h, status: sys::ucs_status_t) {
    // SAFETY: `open` passed this pointer, and its caller keeps the channel until the worker is gone.
    unsafe { &*channel.cast::<Channel>() }.status.store(status, Relaxed);
}

impl Channel {
    /// # Safety
    /// A connection request in `peer` is unanswered, and the result is kept until `worker` is dropped,
    /// and used only before that.
    pub unsafe fn open(worker: &Worker, peer: Peer, direct: Option<Device>) -> Result<Arc<Self>> {
        let (endpoint, status, ended, peer_has_closed, awaits_gpu) = Default::default();
        let channel = Arc::new(Self {
            worker: worker.handle() as usize,
            endpoint,
            status,
            ended,
            peer_has_closed,
            direct,
            awaits_gpu,
        });
        let create = |fields: u32, params| {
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
            let mut endpoint = ptr::null_mut();
            check(
                // SAFETY: the worker is borrowed, the caller vouches for a request and keeps the handler's
                // argument for as long as the worker, and `endpoint` can be written.
                unsafe { ucp().ucp_ep_create(worker.handle(), &params, &mut endpoint) },
                "making an endpoint",
            )
            .map(|()| channel.endpoint.store(endpoint as usize, Relaxed))
        };
        let _turn = descriptors::opening();
        match peer {
            Peer::At(address) => with_address(address, |sockaddr| {
                let flags = sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
                let fields = sys::UCP_EP_PARAM_FIELD_SOCK_ADDR | sys::UCP_EP_PARAM_FIELD_FLAGS;
                create(fields, sys::ucp_ep_params_t { sockaddr, flags, ..Default::default() })
            }),
            Peer::Requesting(conn_request) => create(
                sys::UCP_EP_PARAM_FIELD_CONN_REQUEST,
                sys::ucp_ep_params_t { conn_request, ..Default::default() },
            ),
        }?;
        Ok(channel)
    }

    /// The error that UCX has reported, if any.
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
        let op_attr_mask = sys::UCP_OP_ATTR_FIELD_FLAGS;
        let flags = sys::UCP_EP_CLOSE_FLAG_FORCE;
        let params = sys::ucp_request_param_t { op_attr_mask, flags, ..Default::default() };
        // SAFETY: the endpoint is live, and is not used again. A request may be freed before it ends.
        unsafe {
            if endpoint != 0
                && let Ok(Some(request)) =
                    parse_request(ucp().ucp_ep_close_nbx(endpoint as _, &params))
            {
                ucp().ucp_request_free(request as _);
            }
        }
    }

    /// Whether `error` says no more than that nothing else will arrive.
    pub fn is_end_of_stream(&self, error: &Error) -> bool {
        self.ended.get().is_some_and(|why| why.to_string() == error.to_string())
    }

    fn endpoint(&self) -> Result<sys::ucp_ep_h> {
        self.ended.get().cloned().map_or(Ok(self.endpoint.load(Relaxed) as _), Err)
    }

    /// Ends once the connection is made.
    pub async fn flush(&self) -> Result<()> {
        // SAFETY: `endpoint` gives a handle only until it is closed.
        let request =
            parse_request(unsafe { ucp().ucp_ep_flush_nbx(self.endpoint()?, &Default::default()) });
        self.finish(request, false).await.map(drop)
    }

    /// A `synchronous` send ends only once the peer has asked for it.
    ///
    /// # Safety
    /// The bytes stay valid and unchanged until this ends, or the worker is dropped.
    pub async unsafe fn send(&self, tag: Tag, bytes: RawBuffer, synchronous: bool) -> Result<()> {
        let send = if synchronous { ucp().ucp_tag_send_sync_nbx } else { ucp().ucp_tag_send_nbx };
        // SAFETY: the caller keeps the bytes for the transfer, and `endpoint` gives only an open handle.
        let request = parse_request(unsafe {
            send(self.endpoint()?, bytes.address as _, bytes.len, tag as u64, &bytes.params(0))
        });
        self.finish(request, false).await.map(drop)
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
                !0,
                &params,
            )
        });
        self.finish(request, true).await
    }

    async fn finish(
        &self,
        request: Result<Option<usize>, sys::ucs_status_t>,
        receives: bool,
    ) -> Result<usize> {
        let mut is_cancelled = false;
        let (status, length) = match request {
            Ok(None) => (sys::UCS_OK, 0),
            Err(status) => (status, 0),
            Ok(Some(request)) => {
                // SAFETY: the request is live until it is freed, after which this is not polled again.
                poll_fn(|_| unsafe {
                    if receives
                        && (self.ended.get().is_some() || self.peer_has_closed.load(Relaxed))
                        && !std::mem::replace(&mut is_cancelled, true)
                    {
                        ucp().ucp_request_cancel(self.worker as _, request as _);
                    }
                    let mut info = sys::ucp_tag_recv_info_t::default();
                    let status = match receives {
                        true => ucp().ucp_tag_recv_request_test(request as _, &mut info),
                        false => ucp().ucp_request_check_status(request as _),
                    };
                    if status == sys::UCS_INPROGRESS {
                        return Poll::Pending;
                    }
                    ucp().ucp_request_free(request as _);
                    Poll::Ready((status, info.length))
                })
                .await
            }
        };
        if is_cancelled && status == sys::UCS_ERR_CANCELED && self.peer_has_closed.load(Relaxed) {
            return Err(cut_short());
        }
        let cause = |error| self.ended.get().cloned().or(self.check_peer().err()).unwrap_or(error);
        check(status, "a transfer failed").map(|()| length).map_err(cause)
    }
}
