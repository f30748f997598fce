//! Loading NCCL, and the life of one of its communicators.
//!
//! NCCL blocks while it starts, for good if only some ranks fail. Since 2.22 it also connects only when it
//! first needs to, so a good start proves little. So a thread starts it and tries it out, while the ranks
//! keep comparing how far they have got. If one fails, all leave their threads behind.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, RwLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_device::{Allocation, Device};
use allcomm_nccl_sys as sys;
use allcomm_types::{Error, ErrorKind, Result, lock};

use super::affinity::leave_lone_cpu;
use crate::model::call::digest;
use crate::model::outcome::Outcome;
use crate::model::settings::Settings;
use crate::progress::team::Team;
use crate::sys::cleanup::Cleanup;
use crate::sys::exit::{HOOKS, abort_on_panic};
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
pub(crate) use call;

#[inline]
pub(crate) fn check(library: &sys::Nccl, code: sys::ncclResult_t, function: &str) -> Result<()> {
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

fn load(settings: &Settings) -> Result<&'static sys::Nccl> {
    match settings.nccl {
        Some(stand_in) => Ok(stand_in.0),
        None => sys::load().map_err(|why| Error::new(ErrorKind::Unavailable, why)),
    }
}

/// Whether there is a library of NCCL's, be it one that works or not.
pub(crate) fn is_installed(settings: &Settings) -> bool {
    settings.nccl.is_some() || sys::is_installed()
}

fn version_code(library: &sys::Nccl) -> Result<i32> {
    let mut code = 0;
    // SAFETY: `code` can be written.
    unsafe { call!(library, ncclGetVersion(&mut code)) }?;
    Ok(code)
}

/// The version of the NCCL that can be loaded, such as `2.28.3`.
pub(crate) fn version(settings: &Settings) -> Result<String> {
    let code = version_code(load(settings)?)?;
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

/// A communicator. Dropping it [closes](Self::close) it, which may wait for the peers on this node to do the same.
pub(crate) struct NcclHandle {
    pub library: &'static sys::Nccl,
    /// Null once it has been closed.
    raw: RwLock<sys::ncclComm_t>,
    device: Device,
    /// Every rank has left with its work done.
    is_orderly: AtomicBool,
    /// Its work has failed, and the watch will abort it when the other ranks have had time to hear of that.
    is_condemned: AtomicBool,
    is_aborting: AtomicBool,
    /// For pairwise folds. It is freed after the abort, since freeing waits for the kernels.
    pub scratch: OnceLock<Allocation>,
    /// Each graph that uses it holds a clone. An abort waits until NCCL has seen them destroyed.
    pub graphs: Arc<()>,
}

// SAFETY: NCCL allows any thread to use a communicator, one at a time.
unsafe impl Send for NcclHandle {}
// SAFETY: NCCL lets any thread ask about errors at any time, and the lock keeps an abort from every other use.
unsafe impl Sync for NcclHandle {}

impl NcclHandle {
    /// Collective. A communicator that has carried a collective and a send, for the ranks that have a `place` in
    /// it: a rank and a size. Rank 0 has one.
    pub fn connect(
        team: Team,
        device: &Device,
        place: Option<(usize, usize)>,
    ) -> Outcome<Option<Self>> {
        let settings = &team.member.settings;
        let comm = team.comm();
        let first_version = team.broadcast(digest(version(settings).ok()), 0)?;
        let mut id = sys::ncclUniqueId { internal: [0; 128] };
        let mut begin = || {
            let library = load(settings)?;
            let version = version(settings)?;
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
        let wanted = Arc::new(());
        let (sender, receiver) = mpsc::channel();
        let device = device.clone();
        let is_wanted = Arc::downgrade(&wanted);
        let start = move |(rank, size)| {
            Self::start(library, device, id, (rank as i32, size as i32), &is_wanted)
        };
        let start = move || drop(sender.send(place.map(start).transpose()));
        let spawned = thread::Builder::new().name("allcomm-nccl".into()).spawn(start);
        team.confirm(spawned.map_err(|error| Error::io("starting a thread", error)))?;
        let mut handle = None;
        let began = Instant::now();
        let limits = comm.heartbeat.limits;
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
        Ok(handle.expect("every rank has heard from its thread"))
    }

    fn start(
        library: &'static sys::Nccl,
        device: Device,
        id: sys::ncclUniqueId,
        (rank, size): (i32, i32),
        is_wanted: &Weak<()>,
    ) -> Result<Self> {
        // NCCL's proxy threads take this thread's CPUs.
        leave_lone_cpu();
        let stream = device.new_stream()?;
        let memory = Allocation::new(&device, 512)?;
        let mut raw = ptr::null_mut();
        let current = device.make_current()?;
        // SAFETY: the context is current, and all ranks pass the same id.
        unsafe { call!(library, ncclCommInitRank(&mut raw, size, id, rank)) }?;
        let handle = Self {
            library,
            raw: RwLock::new(raw),
            device: device.clone(),
            is_orderly: AtomicBool::new(false),
            is_condemned: AtomicBool::new(false),
            is_aborting: AtomicBool::new(false),
            scratch: OnceLock::new(),
            graphs: Arc::new(()),
        };
        let src = memory.as_ptr().cast();
        let on = stream.raw().0 as sys::cudaStream_t;
        let dst = memory.as_ptr().wrapping_add(256).cast();
        let byte = sys::ncclUint8;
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

    /// Runs `body` on the live communicator.
    #[inline]
    pub fn with<T>(&self, body: impl FnOnce(sys::ncclComm_t) -> Result<T>) -> Result<T> {
        match self.raw.try_read() {
            Ok(raw) if !raw.is_null() => body(*raw),
            _ => Err(Error::new(ErrorKind::Device, "NCCL has been aborted")),
        }
    }

    /// Asks NCCL whether a transfer has failed.
    pub fn health(&self) -> Result<()> {
        let mut code = sys::ncclSuccess;
        // SAFETY: the communicator is live, and `code` can be written.
        self.with(|raw| unsafe { call!(self.library, ncclCommGetAsyncError(raw, &mut code)) })?;
        check(self.library, code, "a transfer of NCCL's")
    }

    pub fn has_graphs(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    /// Keeps [`close`](Self::close) from aborting it before the watch does.
    pub fn condemn(&self) {
        self.is_condemned.store(true, Relaxed);
    }

    /// Notes that every rank has left with its work done.
    pub fn note_orderly(&self) {
        self.is_orderly.store(true, Relaxed);
    }

    /// Frees it, unless it is condemned. An abort drops what the proxy has yet to send, so after an orderly end it is
    /// finalized instead. Otherwise that could wait for good.
    pub fn close(&self) {
        if self.is_condemned.load(Relaxed) {
            return;
        }
        if !self.is_orderly.load(Relaxed) {
            return self.abort();
        }
        let mut place = self.raw.write().unwrap_or_else(PoisonError::into_inner);
        let raw = std::mem::take(&mut *place);
        let Ok(_current) = self.device.make_current() else { return };
        if raw.is_null() {
            return;
        }
        // SAFETY: the communicator is live, nothing else has it, and exactly one call frees it.
        unsafe {
            if self.library.ncclCommFinalize(raw) == sys::ncclSuccess {
                self.library.ncclCommDestroy(raw);
            } else {
                self.library.ncclCommAbort(raw);
            }
        }
    }

    /// Makes its kernels give up. The job's end waits for that, unless a graph could hold it up for good.
    pub fn abort_in_background(self: &Arc<Self>, cleanup: &Arc<Cleanup>) {
        if self.is_aborting.swap(true, Relaxed) {
            return;
        }
        let this = self.clone();
        match self.has_graphs() {
            true => drop(
                thread::Builder::new()
                    .name("allcomm-release".into())
                    .spawn(move || abort_on_panic(|| this.abort())),
            ),
            false => cleanup.in_background(move || this.abort()),
        }
    }

    fn abort(&self) {
        static ABORTING: Mutex<()> = Mutex::new(());
        // A second abort waits here until the first is over.
        let mut place = self.raw.write().unwrap_or_else(PoisonError::into_inner);
        let raw = std::mem::take(&mut *place);
        let is_old = version_code(self.library).is_ok_and(|version| version < CONCURRENT_ABORTS);
        let _turn = is_old.then(|| lock(&ABORTING));
        if let (Ok(_current), false) = (self.device.make_current(), raw.is_null()) {
            // SAFETY: the communicator is live, and nothing else has it.
            unsafe { self.library.ncclCommAbort(raw) };
        }
    }
}

impl Drop for NcclHandle {
    fn drop(&mut self) {
        *self.is_condemned.get_mut() = false;
        self.close();
    }
}

impl std::fmt::Debug for NcclHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NcclHandle").field("device", &self.device).finish_non_exhaustive()
    }
}
