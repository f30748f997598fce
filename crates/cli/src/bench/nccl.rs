//! The peer's own NCCL communicator.

use std::ffi::{CStr, c_int};
use std::ptr;

use allcomm::{Communicator, Device, Error, ErrorKind, Result, Route, Stream};
use allcomm_nccl_sys as sys;

use super::collectives::{Collective, Operands};
use super::cuda;
use super::place::Place;
use crate::job::Job;

pub struct Nccl {
    library: &'static sys::Nccl,
    handle: sys::ncclComm_t,
}

impl Nccl {
    /// Joins all ranks, or gives them all the same reason why NCCL can't run here.
    pub fn join(job: &Job, world: &Communicator, device: &Device) -> Result<Self> {
        let unavailable = |why| Error::new(ErrorKind::Unavailable, why);
        let mut gpus = job.all_gather(device.uuid());
        gpus.sort_unstable();
        let shared = gpus.windows(2).any(|pair| pair[0] == pair[1]);
        // Whoever forces our `nccl` route onto a shared GPU has set NCCL up to allow that.
        if shared && !matches!(world.info()?.device_route(), Ok(Route::Nccl)) {
            return Err(unavailable("ranks share a GPU, which NCCL refuses"));
        }
        let library = job.together(sys::load().map_err(unavailable))?;

        let Place { rank, ranks } = Place::of(job);
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        job.together(cuda::bind(device).and_then(|()| match rank {
            // SAFETY: `id` can be written.
            0 => check(library, unsafe { library.ncclGetUniqueId(&mut id) }),
            _ => Ok(()),
        }))?;
        job.broadcast(&mut id.internal, 0);

        let mut handle = ptr::null_mut();
        // SAFETY: the context is current, and all ranks pass the same id.
        let code =
            unsafe { library.ncclCommInitRank(&mut handle, ranks as c_int, id, rank as c_int) };
        job.together(check(library, code).map(|()| Self { library, handle }))
    }

    /// Enqueues a collective.
    ///
    /// # Safety
    /// All ranks call it, with device buffers of their case's lengths that last until `stream` has
    /// been waited for.
    pub unsafe fn enqueue(
        &self,
        collective: &Collective,
        operands: Operands,
        stream: &Stream,
    ) -> Result<()> {
        // SAFETY: the caller's buffers have the case's lengths and outlast the call, and `self` and
        // `stream` keep both handles live.
        let code =
            unsafe { (collective.nccl)(self.library, operands, self.handle, stream.as_raw()) };
        check(self.library, code)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: this was its last use. Unlike destroying it, aborting never waits for a peer, and
        // each call is followed by a barrier, so no transfer is cut short.
        unsafe { self.library.ncclCommAbort(self.handle) };
    }
}

fn check(library: &sys::Nccl, code: sys::ncclResult_t) -> Result<()> {
    if code == sys::ncclSuccess {
        return Ok(());
    }
    // SAFETY: it returns static text for any code.
    let text = unsafe { CStr::from_ptr(library.ncclGetErrorString(code)) };
    Err(Error::new(ErrorKind::Device, format!("NCCL failed: {}", text.to_string_lossy())))
}
