//! The peer that calls NCCL directly, on a communicator of its own.

use std::collections::HashSet;
use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use allcomm::{Communicator, Device, Error, ErrorKind, Result, Route, Stream};
use allcomm_nccl_sys::{self as sys, ncclDouble, ncclSum};

use super::contender::Contender;
use crate::bench::arrays::{Arrays, SrcDst};
use crate::bench::case::{Case, Timed};
use crate::bench::cuda;
use crate::bench::place::ROOT;
use crate::job::Job;

/// The peer's communicator.
pub struct Nccl {
    library: &'static sys::Nccl,
    handle: sys::ncclComm_t,
}

impl Nccl {
    /// Joins all ranks, or gives them all the same reason why NCCL can't run here.
    pub fn join(job: &Job, world: &Communicator, device: &Device) -> Result<Self> {
        let unavailable = |why| Error::new(ErrorKind::Unavailable, why);
        let gpus = HashSet::<_>::from_iter(job.all_gather(device.uuid()));
        // Whoever forces our `nccl` route onto a shared GPU has set NCCL up to allow that.
        if gpus.len() < job.ranks && !matches!(world.info()?.device_route(), Ok(Route::Nccl)) {
            return Err(unavailable("ranks share a GPU, which NCCL refuses"));
        }
        let library = job.together(sys::load().map_err(unavailable))?;
        job.together(cuda::bind(device))?;

        let mut id = sys::ncclUniqueId { internal: [0; _] };
        let mut code = sys::ncclSuccess;
        if job.rank == 0 {
            // SAFETY: `id` can be written.
            code = unsafe { library.ncclGetUniqueId(&mut id) };
        }
        job.together(check(library, code))?;
        job.broadcast(&mut id.internal, 0);

        let mut handle = ptr::null_mut();
        // SAFETY: the context is current, and all ranks pass the same id.
        let code = unsafe {
            library.ncclCommInitRank(&mut handle, job.ranks as c_int, id, job.rank as c_int)
        };
        // If only another rank has failed, this rank's communicator is dropped.
        let joined = check(library, code).map(|()| Self { library, handle });
        job.together(joined)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. Unlike destroying it, aborting never waits for a
        // peer, and each call is followed by a barrier, so no transfer is cut short.
        unsafe { self.library.ncclCommAbort(self.handle) };
    }
}

fn check(library: &sys::Nccl, code: sys::ncclResult_t) -> Result<()> {
    if code == sys::ncclSuccess {
        return Ok(());
    }
    // SAFETY: NCCL returns static text for any code.
    let text = unsafe { CStr::from_ptr(library.ncclGetErrorString(code)) };
    Err(Error::new(ErrorKind::Device, format!("NCCL failed: {}", text.to_string_lossy())))
}

/// This peer is the plain NCCL call, and the wait for its stream.
pub struct PlainNccl<'a> {
    pub case: Case,
    pub nccl: &'a Nccl,
    pub stream: &'a Stream,
}

impl PlainNccl<'_> {
    /// Sends a block to each of the case's receivers and receives one from each of its senders, as
    /// one group.
    ///
    /// # Safety
    /// `src` and `dst` must be device buffers of the case's lengths, which last until the stream
    /// has been waited for.
    unsafe fn send_and_receive(&self, src: *mut f64, dst: *mut f64) -> sys::ncclResult_t {
        let Nccl { library, handle } = *self.nccl;
        let stream = self.stream.as_raw();
        let len = self.case.block_len;
        // SAFETY: the handles are live. The caller's buffers have a block for each receiver and for
        // each sender. The group's end reports any error within it.
        unsafe {
            library.ncclGroupStart();
            for (index, to) in self.case.sends_to().enumerate() {
                let block = src.wrapping_add(index * len).cast();
                library.ncclSend(block, len, ncclDouble, to as c_int, handle, stream);
            }
            for (index, from) in self.case.receives_from().enumerate() {
                let block = dst.wrapping_add(index * len).cast();
                library.ncclRecv(block, len, ncclDouble, from as c_int, handle, stream);
            }
            library.ncclGroupEnd()
        }
    }
}

impl Contender for PlainNccl<'_> {
    fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
        self.enqueue(arrays)?;
        cuda::wait(self.stream)
    }

    fn enqueues(&self) -> bool {
        true
    }

    fn enqueue(&mut self, arrays: &mut Arrays) -> Result<()> {
        let SrcDst { src, dst } = arrays.on_device();
        assert_eq!(SrcDst { src: src.len(), dst: dst.len() }, self.case.lens);
        let src = src.as_mut_ptr().cast::<c_void>();
        let dst = dst.as_mut_ptr().cast::<c_void>();
        let Nccl { library, handle } = *self.nccl;
        let stream = self.stream.as_raw();
        let len = self.case.block_len;
        let root = ROOT as c_int;
        // SAFETY: the handles are live, and all ranks make the same call. The arrays have the case's
        // lengths, and are freed in the order of the stream.
        let code = unsafe {
            match self.case.timed {
                Timed::AllReduce => {
                    library.ncclAllReduce(src, dst, len, ncclDouble, ncclSum, handle, stream)
                }
                Timed::AllGather => {
                    library.ncclAllGather(src, dst, len, ncclDouble, handle, stream)
                }
                Timed::ReduceScatter => {
                    library.ncclReduceScatter(src, dst, len, ncclDouble, ncclSum, handle, stream)
                }
                Timed::Broadcast => {
                    let buffer = if self.case.place.is_root() { src } else { dst };
                    library.ncclBroadcast(buffer, buffer, len, ncclDouble, root, handle, stream)
                }
                Timed::Reduce => {
                    library.ncclReduce(src, dst, len, ncclDouble, ncclSum, root, handle, stream)
                }
                Timed::Gather | Timed::Scatter | Timed::AllToAll | Timed::SendRecv => {
                    self.send_and_receive(src.cast(), dst.cast())
                }
            }
        };
        check(library, code)
    }
}
