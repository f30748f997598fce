//! Loading NCCL, and the life of one of its communicators.
//!
//! NCCL blocks while it starts, for good if only some ranks fail. Since 2.22 it also connects only when it
//! first needs to, so a good start proves little. So a thread starts it and tries it out, while the ranks
//! keep comparing how far they have got. If one fails, all leave their threads behind.

use std::ffi::CStr;
use std::ptr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_device::{Allocation, Device};
use allcomm_nccl_sys as sys;
use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::model::call::digest;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;
use crate::sys::exit::HOOKS;
use crate::sys::output::warn_once;

/// How often the ranks compare notes while NCCL starts.
const PERIOD: Duration = Duration::from_millis(20);

/// Before this version two threads may not abort communicators at once.
const CONCURRENT_ABORTS: i32 = 21_900;

/// Makes an NCCL call, and turns its code into a `Result`. Needs an `unsafe` block.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr),*)) => {
        $crate::backend::device::nccl_handle::check($library, $library.$function($($argument),*), stringify!($function))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(library: &sys::Nccl, code: sys::ncclResult_t, function: &str) -> Result<()> {
    if code == sys::ncclSuccess {
        return Ok(());
    }
    // SAFETY: both return static text for any argument.
    let [summary, detail] = unsafe {
        [library.ncclGetErrorString(code), library.ncclGetLastError(ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(Error::new(ErrorKind::Device, format!("{function} failed: {summary} {detail}").trim()))
}

fn load() -> Result<(&'static sys::Nccl, i32)> {
    let (library, mut code) =
        (sys::load().map_err(|why| Error::new(ErrorKind::Unavailable, why))?, 0);
    // SAFETY: `code` can be written.
    unsafe { call!(library, ncclGetVersion(&mut code)) }.map(|()| (library, code))
}

/// The version of the NCCL that can be loaded, such as `2.28.3`.
pub(crate) fn version() -> Result<String> {
    load().map(|(_, code)| format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

/// A live communicator. Dropping it aborts it, which may wait for the peers on this node to do the same.
pub(super) struct NcclHandle {
    pub library: &'static sys::Nccl,
    pub raw: sys::ncclComm_t,
    device: Device,
}

// SAFETY: NCCL allows any thread to use a communicator, one at a time.
unsafe impl Send for NcclHandle {}
// SAFETY: the only safe method is `health`, which NCCL lets any thread call at any time.
unsafe impl Sync for NcclHandle {}

impl NcclHandle {
    /// Collective. A communicator that has carried a collective and a send on every rank.
    pub fn connect(team: Team, device: &Device) -> Outcome<Self> {
        let (first_version, comm) = (team.broadcast(digest(version().ok()), 0)?, team.comm());
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        let mut begin = || {
            let ((library, _), version) = (load()?, version()?);
            if digest(Some(&version)) != first_version {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format!("its NCCL, {version}, is not rank 0's"),
                ));
            }
            let _current = device.make_current()?;
            // SAFETY: `id` can be written.
            (comm.rank == 0)
                .then(|| unsafe { call!(library, ncclGetUniqueId(&mut id)) })
                .transpose()
                .map(|_| library)
        };
        let library = team.confirm(begin())?;
        id.internal = team.broadcast(id.internal, 0)?;
        let (wanted, (sender, receiver)) = (Arc::new(()), mpsc::channel());
        let (device, place, is_wanted) =
            (device.clone(), (comm.rank as i32, comm.size() as i32), Arc::downgrade(&wanted));
        let start = move || drop(sender.send(Self::start(library, device, id, place, &is_wanted)));
        let spawned = thread::Builder::new().name("allcomm-nccl".into()).spawn(start);
        team.confirm(spawned.map_err(|error| Error::io("starting a thread", error)))?;
        let (mut handle, began, limits) = (None, Instant::now(), comm.heartbeat.limits);
        let outcome = loop {
            let is_past = |limit: &Duration| began.elapsed() > *limit;
            if let Some(limit) = limits.warn_after.filter(is_past).filter(|_| handle.is_none()) {
                warn_once!("rank {} has waited {limit:?} for NCCL to start", comm.rank);
            }
            let local = match handle.is_none().then(|| receiver.recv_timeout(PERIOD)) {
                Some(Ok(started)) => started.map(|started| handle = Some(started)),
                Some(Err(RecvTimeoutError::Disconnected)) => {
                    Err(Error::new(ErrorKind::Device, "NCCL's start panicked"))
                }
                Some(Err(RecvTimeoutError::Timeout)) => {
                    limits.timeout.filter(is_past).map_or(Ok(()), |limit| {
                        Err(Error::new(
                            ErrorKind::Device,
                            format!("NCCL has not started after {limit:?} (ALLCOMM_TIMEOUT)"),
                        ))
                    })
                }
                None => Ok(()),
            };
            match team
                .confirm(local)
                .and_then(|()| Ok(team.first(handle.is_none().then_some(0u8))?))
            {
                Ok(Some(_)) => {}
                outcome => break outcome,
            }
        };
        static HOOKED: Once = Once::new();
        HOOKS.get().inspect(|hooks| HOOKED.call_once(hooks.exit_first));
        if let Err(stop) = outcome {
            team.member.job.cleanup.in_background(move || drop((receiver, handle)));
            return Err(stop);
        }
        Ok(handle.expect("every rank has one"))
    }

    fn start(
        library: &'static sys::Nccl,
        device: Device,
        id: sys::ncclUniqueId,
        (rank, size): (i32, i32),
        is_wanted: &Weak<()>,
    ) -> Result<Self> {
        let (stream, memory, mut raw) =
            (device.new_stream()?, Allocation::new(&device, 512)?, ptr::null_mut());
        let current = device.make_current()?;
        // SAFETY: the context is current, and all ranks pass the same id.
        unsafe { call!(library, ncclCommInitRank(&mut raw, size, id, rank)) }?;
        let handle = Self { library, raw, device: device.clone() };
        let (src, on) = (memory.as_ptr().cast(), stream.raw().0 as sys::cudaStream_t);
        let (dst, byte) = (memory.as_ptr().wrapping_add(256).cast(), sys::ncclUint8);
        // SAFETY: the memory outlives the handle, whose end stops the kernels, or else the work.
        unsafe {
            call!(library, ncclAllReduce(src, dst, 1, byte, sys::ncclMax, raw, on))?;
            call!(library, ncclGroupStart())?;
            let sent = call!(library, ncclSend(src, 1, byte, (rank + 1) % size, raw, on));
            let received =
                call!(library, ncclRecv(dst, 1, byte, (rank + size - 1) % size, raw, on));
            sent.and(received).and(call!(library, ncclGroupEnd()))?;
            drop(current);
            while !device.driver().stream_is_idle(stream.raw())? {
                handle.health()?;
                is_wanted
                    .upgrade()
                    .ok_or_else(|| Error::new(ErrorKind::PeerFailed, "another rank has failed"))?;
                thread::sleep(Duration::from_micros(200));
            }
        }
        Ok(handle)
    }

    /// Asks NCCL whether a transfer has failed.
    pub fn health(&self) -> Result<()> {
        let mut code = sys::ncclSuccess;
        // SAFETY: the communicator is live, and `code` can be written.
        unsafe { call!(self.library, ncclCommGetAsyncError(self.raw, &mut code)) }?;
        check(self.library, code, "a transfer of NCCL's")
    }
}

impl Drop for NcclHandle {
    fn drop(&mut self) {
        static ABORTING: Mutex<()> = Mutex::new(());
        let _turn =
            load().is_ok_and(|(_, version)| version < CONCURRENT_ABORTS).then(|| lock(&ABORTING));
        if let Ok(_current) = self.device.make_current() {
            // SAFETY: the communicator is live, and nothing else has it.
            unsafe { self.library.ncclCommAbort(self.raw) };
        }
    }
}
