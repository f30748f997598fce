//! A UCX worker and its endpoints.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering::Relaxed};
use std::{ptr, slice};

use allcomm_types::{Error, Result};

use crate::bindings::*;
use crate::context::Context;
use crate::library::ucp;
use crate::ports::Ports;
use crate::sockets::{Connections, Socket, format_addresses, parse_addresses};
use crate::status::{Started, check};

/// The room for UCX's report on an endpoint, which begins with its transports.
const REPORT_BYTES: usize = 4096;

/// The most times that a worker progresses to empty a socket before it closes an endpoint. Each moves a segment.
const MOST_ROUNDS: usize = 4096;

/// A worker. One thread at a time uses it, its endpoints and its requests, so UCX need not be built with threads.
#[derive(Debug)]
pub struct Worker {
    handle: usize,
    ports: Ports,
    /// What the handlers of its endpoints' errors write to.
    healths: Vec<Arc<Health>>,
    _context: Arc<Context>,
}

/// The handle of a connection to another worker. It is live until it is closed, or its worker is dropped.
#[derive(Debug)]
pub struct Endpoint {
    handle: usize,
    health: Option<Arc<Health>>,
    /// Where the other worker listens for TCP connections.
    listeners: Vec<SocketAddr>,
    /// UCX's TCP connections to that worker, once they have been [found](Worker::find_sockets).
    sockets: Vec<Socket>,
}

impl Endpoint {
    /// The pointer that UCX's functions take.
    #[inline]
    pub fn as_ptr(&self) -> ucp_ep_h {
        self.handle as _
    }

    fn has_dialled(&self, socket: &Socket) -> bool {
        socket.remote.is_some_and(|remote| self.listeners.contains(&remote))
    }

    /// Says which of the `connections` this end has made, for the other end's [`Callers::Named`].
    pub fn name_calls(&self, connections: &Connections) -> Vec<u8> {
        let dialled = connections.0.iter().filter(|socket| self.has_dialled(socket));
        format_addresses(dialled.map(|socket| socket.local))
    }
}

/// Which of the connections that a worker has accepted are from the other end of one endpoint.
#[derive(Clone, Copy)]
pub enum Callers<'a> {
    /// All are, since the worker has no other peer.
    All,
    /// Those that the other end has [named](Endpoint::name_calls).
    Named(&'a [u8]),
}

/// The error that UCX has reported of an endpoint, if any.
#[derive(Debug, Default)]
pub struct Health(AtomicI8);

impl Health {
    /// `UCS_OK`, or the code of the error.
    pub fn status(&self) -> ucs_status_t {
        self.0.load(Relaxed)
    }
}

/// # Safety
/// `health` points to a live [`Health`].
unsafe extern "C" fn on_error(health: *mut c_void, _: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: `Worker::connect` passed this pointer, and the worker keeps it alive for as long as UCX can call this.
    unsafe { &*health.cast::<Health>() }.0.store(status, Relaxed);
}

impl Worker {
    /// Makes a worker, which listens for its peers until it is [sealed](Self::seal).
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let params = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and `handle` can be written.
        let create = || unsafe { ucp().ucp_worker_create(context.handle(), &params, &mut handle) };
        let (status, ports) = Ports::opened_by(create)?;
        check(status, "making a UCX worker")?;
        Ok(Self { handle: handle as usize, ports, healths: Vec::new(), _context: context.clone() })
    }

    /// The pointer that UCX's functions take.
    #[inline]
    pub fn as_ptr(&self) -> ucp_worker_h {
        self.handle as _
    }

    /// What another worker needs to connect to this one: a line with the TCP ports, and then UCX's own address.
    pub fn address(&mut self) -> Result<Vec<u8>> {
        let mut address = ptr::null_mut();
        let mut len = 0;
        let mut bytes = format_addresses(self.ports.addresses());
        bytes.push(b'\n');
        // SAFETY: the worker is live. A call that succeeds gives an address of `len` bytes, which is released once.
        unsafe {
            let status = ucp().ucp_worker_get_address(self.as_ptr(), &mut address, &mut len);
            check(status, "asking UCX for its address")?;
            bytes.extend_from_slice(slice::from_raw_parts(address.cast::<u8>(), len));
            ucp().ucp_worker_release_address(self.as_ptr(), address);
            Ok(bytes)
        }
    }

    /// Starts to connect to the worker at `address`. Only transports that can report its failure are used, and such a
    /// failure goes in `health`. Without that, any transport may be used, and a failure is fatal.
    ///
    /// # Safety
    /// `address` is all that some worker's [`address`](Self::address) has returned. UCX reads it with no checks.
    pub unsafe fn connect(
        &mut self,
        address: &[u8],
        health: Option<Arc<Health>>,
    ) -> Result<Endpoint> {
        let Some(line_len) = address.iter().position(|&byte| byte == b'\n') else {
            return Err(Error::invalid("that is not the address of a UCX worker"));
        };
        let listeners = parse_addresses(&address[..line_len]);
        let address = &address[line_len + 1..];
        let mut params = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS.into(),
            address: address.as_ptr().cast(),
            ..Default::default()
        };
        if let Some(health) = health.clone() {
            let fields = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
            params.field_mask |= u64::from(fields);
            params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
            params.err_handler =
                ucp_err_handler_t { cb: Some(on_error), arg: Arc::as_ptr(&health) as _ };
            self.healths.push(health);
        }
        let mut endpoint = ptr::null_mut();
        // SAFETY: the worker is live, the caller vouches for the address, and `endpoint` can be written.
        let status = unsafe { ucp().ucp_ep_create(self.as_ptr(), &params, &mut endpoint) };
        check(status, "making a UCX endpoint")?;
        Ok(Endpoint { handle: endpoint as usize, health, listeners, sockets: Vec::new() })
    }

    /// Notes which of the `connections` carry an `endpoint`, for its [close](Self::close). A message must have gone each way
    /// before they were listed.
    pub fn find_sockets(
        &self,
        endpoint: &mut Endpoint,
        connections: &Connections,
        callers: Callers,
    ) {
        let named = match callers {
            Callers::All => None,
            Callers::Named(line) => Some(parse_addresses(line)),
        };
        let has_accepted = |socket: &Socket| {
            let is_named =
                |named: &Vec<_>| socket.remote.is_some_and(|remote| named.contains(&remote));
            self.ports.addresses().any(|port| port == socket.local)
                && named.as_ref().is_none_or(is_named)
        };
        let carries = |socket: &Socket| endpoint.has_dialled(socket) || has_accepted(socket);
        endpoint.sockets = connections.0.iter().copied().filter(carries).collect();
    }

    /// Whether UCX has handed the kernel all that it has to send on an `endpoint`, or does so now.
    fn has_sent_all(&mut self, endpoint: &Endpoint) -> bool {
        // Progress doesn't always say so when it has sent, so one round in which nothing happens is not proof.
        const QUIET_ROUNDS: usize = 3;
        let mut quiet_rounds = 0;
        for _ in 0..MOST_ROUNDS {
            if endpoint.sockets.iter().any(Socket::is_full) {
                return false;
            }
            quiet_rounds = if self.progress() { 0 } else { quiet_rounds + 1 };
            if quiet_rounds == QUIET_ROUNDS {
                return true;
            }
        }
        false
    }

    /// Ends the TCP connections of an `endpoint` if bytes are waiting to be sent, and lets UCX find that they have ended.
    ///
    /// UCX keeps the connection of an endpoint that has been closed, and goes on with a segment that it has half sent, though
    /// that send has been ended. If the other end closes too meanwhile, UCX frees the connection's state and then uses it. It
    /// does neither with a connection that has failed.
    fn break_if_stuck(&mut self, endpoint: &Endpoint) {
        let has_failed =
            || endpoint.health.as_ref().is_some_and(|health| health.status() != UCS_OK);
        if endpoint.sockets.is_empty() || has_failed() || self.has_sent_all(endpoint) {
            return;
        }
        // UCX closes its connections only as this worker progresses. It copes better with a read that fails than with a write.
        for socket in &endpoint.sockets {
            socket.end_reading();
        }
        for _ in 0..MOST_ROUNDS {
            if has_failed() {
                return;
            }
            self.progress();
        }
    }

    /// Closes an endpoint at once, which ends its transfers with errors as the worker progresses.
    ///
    /// # Safety
    /// The endpoint is this worker's, and was made with a [`Health`].
    pub unsafe fn close(&mut self, endpoint: Endpoint) {
        self.break_if_stuck(&endpoint);
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: the endpoint is live, since this consumes it and its worker is. A request may be freed before it ends.
        unsafe {
            let closing = Started::of(ucp().ucp_ep_close_nbx(endpoint.as_ptr(), &params));
            if let Started::UnderWay(request) = closing {
                ucp().ucp_request_free(request.as_ptr());
            }
        }
    }

    /// The transports and the devices that an endpoint uses, such as `tcp/eth0`.
    ///
    /// # Safety
    /// The endpoint is this worker's.
    pub unsafe fn transports(&mut self, endpoint: &Endpoint) -> BTreeSet<String> {
        let mut report = [0u8; REPORT_BYTES];
        // SAFETY: the endpoint is live, and the stream is closed before its buffer is read. UCX 1.13 has no other way to ask.
        unsafe {
            let stream = libc::fmemopen(report.as_mut_ptr().cast(), REPORT_BYTES, c"w".as_ptr());
            if !stream.is_null() {
                ucp().ucp_ep_print_info(endpoint.as_ptr(), stream);
                libc::fclose(stream);
            }
        }
        String::from_utf8_lossy(&report).lines().filter_map(transport_in).collect()
    }

    /// Lets nobody else connect over TCP. Every peer must have exchanged a message with this worker, both ways.
    pub fn seal(&mut self) {
        self.ports.ignore_newcomers();
    }

    /// Moves transfers on, and returns whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        // SAFETY: `self` owns the worker, and `&mut` keeps other threads out of it.
        unsafe { ucp().ucp_worker_progress(self.as_ptr()) != 0 }
    }

    /// Returns a descriptor that becomes readable when there is next something to do, unless there already is.
    pub fn arm(&mut self) -> Option<RawFd> {
        let mut descriptor = -1;
        // SAFETY: `self` owns the worker and is borrowed exclusively, and `descriptor` can be written.
        let is_armed = unsafe {
            ucp().ucp_worker_get_efd(self.as_ptr(), &mut descriptor) == UCS_OK
                && ucp().ucp_worker_arm(self.as_ptr()) == UCS_OK
        };
        is_armed.then_some(descriptor)
    }

    /// The tag of the oldest transfer that has arrived unasked, and whose tag equals `tag` in the bits of `mask`.
    pub fn probe(&mut self, tag: u64, mask: u64) -> Option<u64> {
        const LEAVES_IT: i32 = 0;
        let mut info = ucp_tag_recv_info_t::default();
        // SAFETY: the worker is live, and `info` can be written.
        let message =
            unsafe { ucp().ucp_tag_probe_nb(self.as_ptr(), tag, mask, LEAVES_IT, &mut info) };
        if message.is_null() { None } else { Some(info.sender_tag) }
    }

    /// Throws away the transfers that have arrived unasked, and whose tags equal `tag` in the bits of `mask`. That
    /// completes their sends.
    pub fn discard(&mut self, tag: u64, mask: u64) {
        const REMOVES: i32 = 1;
        let params = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
            ..Default::default()
        };
        let mut info = ucp_tag_recv_info_t::default();
        loop {
            // SAFETY: the worker is live, and `info` can be written.
            let message =
                unsafe { ucp().ucp_tag_probe_nb(self.as_ptr(), tag, mask, REMOVES, &mut info) };
            if message.is_null() {
                return;
            }
            // SAFETY: the probe has just taken the message. The receive has no room, so nothing is written, and a request
            // may be freed before it ends.
            unsafe {
                let nowhere = ptr::dangling_mut();
                let receive =
                    ucp().ucp_tag_msg_recv_nbx(self.as_ptr(), nowhere, 0, message, &params);
                if let Started::UnderWay(request) = Started::of(receive) {
                    ucp().ucp_request_free(request.as_ptr());
                }
            }
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // UCX would print a warning for each transfer that nobody has received.
        self.discard(0, 0);
        // SAFETY: this is its only owner. UCX uses no buffer of its requests afterwards.
        Ports::closed_by(|| unsafe { ucp().ucp_worker_destroy(self.as_ptr()) });
    }
}

/// The transport in a `line` of UCX's report on an endpoint, if that is about one of its lanes.
fn transport_in(line: &str) -> Option<String> {
    let (_, lane) = line.split_once("lane[")?;
    let (_, numbered) = lane.split_whitespace().nth(1)?.split_once(':')?;
    let (transport, _path) = numbered.rsplit_once('.')?;
    Some(transport.into())
}

#[test]
fn a_lane_names_its_transport() {
    let lane = "#      lane[1]: 12:rc_mlx5/mlx5_0:1.0 md[4]  -> md[4]/ib/sysdev[255] rma_bw#0";
    assert_eq!(transport_in(lane).unwrap(), "rc_mlx5/mlx5_0:1");
    assert_eq!(transport_in("#     tag_send: 0..<egr/short>..8185"), None);
}
