//! A UCX worker. Each endpoint and listener has its own, so that no peer can reach another's messages.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr;

use allcomm_types::Result;
use rustix::net::SocketAddrAny;

use crate::context::Context;
use crate::sys::{self, check, ucp};
use crate::wire::started;

/// Only one thread at a time may use it, which the lock of its [driver](crate::driver) sees to.
pub(crate) struct Worker(usize);

impl Worker {
    pub fn new(context: &Context) -> Result<Self> {
        let _current = context.direct.as_ref().map(|device| device.make_current()).transpose()?;
        let (field_mask, mut handle) =
            (sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(), ptr::null_mut());
        let thread_mode = sys::UCS_THREAD_MODE_SERIALIZED;
        let params = sys::ucp_worker_params_t { field_mask, thread_mode, ..Default::default() };
        check(
            // SAFETY: the context is live, and `handle` can be written.
            unsafe { ucp().ucp_worker_create(context.handle(), &params, &mut handle) },
            "making a worker",
        )?;
        Ok(Self(handle as usize))
    }

    #[inline]
    pub fn handle(&self) -> sys::ucp_worker_h {
        self.0 as _
    }

    /// Returns whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live.
        unsafe { ucp().ucp_worker_progress(self.handle()) != 0 }
    }

    /// A descriptor that becomes readable when there is next something to do, unless there already is.
    pub fn arm(&mut self) -> Option<RawFd> {
        let mut descriptor = -1;
        // SAFETY: the worker is live, and `descriptor` can be written.
        let is_armed = unsafe {
            ucp().ucp_worker_get_efd(self.handle(), &mut descriptor) == sys::UCS_OK
                && ucp().ucp_worker_arm(self.handle()) == sys::UCS_OK
        };
        is_armed.then_some(descriptor)
    }

    /// Throws away one transfer that nobody received, if there is one. UCX would print a warning for each.
    fn discard(&mut self) -> bool {
        let op_attr_mask = sys::UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        let params = sys::ucp_request_param_t { op_attr_mask, ..Default::default() };
        // SAFETY: the worker is live, nothing is written, and a request may be freed before it ends.
        unsafe {
            let any = ucp().ucp_tag_recv_nbx(self.handle(), ptr::dangling_mut(), 0, 0, 0, &params);
            let Ok(Some(request)) = started(any) else { return false };
            let found = ucp().ucp_request_check_status(request as _) != sys::UCS_INPROGRESS;
            if !found {
                ucp().ucp_request_cancel(self.handle(), request as _);
            }
            ucp().ucp_request_free(request as _);
            found
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        while self.discard() {}
        // SAFETY: this is its only owner. UCX uses no buffer of its requests afterwards.
        unsafe { ucp().ucp_worker_destroy(self.handle()) }
    }
}

/// Gives `use_it` an address in UCX's form.
pub(crate) fn with_address<T>(
    address: SocketAddr,
    use_it: impl FnOnce(sys::ucs_sock_addr_t) -> T,
) -> T {
    let address = SocketAddrAny::from(address);
    use_it(sys::ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.addr_len() })
}
