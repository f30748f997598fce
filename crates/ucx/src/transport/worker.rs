//! A UCX worker. Each endpoint and listener has its own, so that no peer can reach another's messages.

use std::os::fd::RawFd;
use std::ptr;

use allcomm_types::Result;

use crate::sys::{self, check, descriptors, parse_request, ucp};
use crate::transport::context::{Context, make_current};

/// This owns the handle of a worker. Only one thread at a time may use it, which the lock around its owner sees to.
pub(crate) struct Worker(usize);

impl Worker {
    pub fn new(context: &Context) -> Result<Self> {
        let _current = make_current(&context.direct)?;
        let field_mask = sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into();
        let mut handle = ptr::null_mut();
        let thread_mode = sys::UCS_THREAD_MODE_SERIALIZED;
        let params = sys::ucp_worker_params_t { field_mask, thread_mode, ..Default::default() };
        let _turn = descriptors::opening();
        check(
            // SAFETY: the context is never destroyed, and `handle` can be written.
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
        // SAFETY: `self` owns the worker, and `&mut` keeps other threads out of it.
        unsafe { ucp().ucp_worker_progress(self.handle()) != 0 }
    }

    /// Returns a descriptor that becomes readable when there is next something to do, unless there already is.
    pub fn arm(&mut self) -> Option<RawFd> {
        let mut descriptor = -1;
        // SAFETY: `self` owns the worker and is borrowed exclusively, and `descriptor` can be written.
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
            // This receive has no room, and its empty mask matches every tag.
            let any = ucp().ucp_tag_recv_nbx(self.handle(), ptr::dangling_mut(), 0, 0, 0, &params);
            let Ok(Some(request)) = parse_request(any) else { return false };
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
