//! The state of a simulated GPU, which its driver, the stand-in NCCL and a test's handle share.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::{self, Thread};
use std::time::Duration;

use allcomm_device::driver::{Attached, Identity, RawStream};
use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::memory::DeviceMemory;
use crate::nccl_kernel::{NcclKernel, Turns};
use crate::queues::Queues;
use crate::work::{Mark, Work};

/// The time between two rounds of the thread that keeps the streams moving.
const PUMP_PERIOD: Duration = Duration::from_micros(100);

/// How often that thread looks whether its GPU is gone, while it has no work.
const LONGEST_PARK: Duration = Duration::from_secs(1);

/// What a test and the stand-in NCCL tell each other about one GPU.
#[derive(Debug, Default)]
pub(crate) struct NcclState {
    pub is_broken: AtomicBool,
    /// How long the next launch spends in the driver.
    pub delay: Mutex<Duration>,
    pub endings: Mutex<Vec<&'static str>>,
    pub proxy_cpus: AtomicUsize,
}

thread_local!(static CURRENT: RefCell<Weak<Gpu>> = const { RefCell::new(Weak::new()) });

/// One simulated GPU.
#[derive(Debug)]
pub(crate) struct Gpu {
    pub identity: Identity,
    state: Mutex<GpuState>,
    pub this: Weak<Self>,
    pub nccl: NcclState,
}

/// A graph, or as much of one as has been captured.
#[derive(Debug, Default)]
pub(crate) struct Recorded {
    pub id: u64,
    pub work: Vec<Work>,
    pub attached: Vec<Attached>,
}

/// The part of a GPU that is behind its lock.
#[derive(Debug)]
pub(crate) struct GpuState {
    pub queues: Queues,
    pub memory: DeviceMemory,
    /// The calls that will succeed before one is made to fail.
    pub fails_after: Option<u64>,
    /// The kernels and the flags that have been enqueued.
    pub compute_work: u64,
    pub has_ipc: bool,
    pub other_contexts: Vec<usize>,
    /// The captures that are under way, by stream.
    pub captures: HashMap<RawStream, Recorded>,
    /// The graphs, by handle.
    pub graphs: HashMap<usize, Recorded>,
    pub last_capture_id: u64,
    pub nccl_turns: Arc<Turns>,
    /// The thread that keeps the streams moving, once there is one.
    pump: Option<Thread>,
}

impl GpuState {
    /// Enqueues `work`, or adds it to the capture that the stream is part of.
    pub fn push(&mut self, stream: RawStream, mut work: Work) {
        if let Some(capture) = self.captures.get_mut(&stream) {
            return capture.work.push(work);
        }
        if let Work::Nccl(kernel) = &mut work {
            kernel.launch(&self.nccl_turns);
        }
        if work.signals()
            && let Some(pump) = &self.pump
        {
            pump.unpark();
        }
        self.queues.push(stream, work);
    }

    /// The present end of `stream`, which can't be asked for during a capture.
    pub fn end_of(&self, stream: RawStream) -> Result<Mark> {
        if self.captures.contains_key(&stream) {
            return Err(Error::new(ErrorKind::Device, "the stream is being captured"));
        }
        Ok(self.queues.end_of(stream))
    }
}

impl Gpu {
    /// GPU number `ordinal`. The `seed` decides when its work runs.
    pub fn new(seed: u64, ordinal: u8) -> Arc<Self> {
        let identity = Identity {
            ordinal: ordinal.into(),
            uuid: [ordinal; 16],
            name: "simulated".into(),
            cuda_version: (0, 0),
        };
        let state = GpuState {
            queues: Queues::new(seed),
            memory: DeviceMemory::default(),
            fails_after: None,
            compute_work: 0,
            has_ipc: false,
            other_contexts: Vec::new(),
            captures: HashMap::new(),
            graphs: HashMap::new(),
            last_capture_id: 0,
            nccl_turns: Arc::default(),
            pump: None,
        };
        Arc::new_cyclic(|this| Self {
            identity,
            state: Mutex::new(state),
            this: this.clone(),
            nccl: NcclState::default(),
        })
    }

    /// Makes its context the current one of this thread.
    pub fn make_current(&self) {
        // A thread that is ending may have lost its variables.
        let _ = CURRENT.try_with(|current| current.replace(self.this.clone()));
    }

    /// The GPU whose context this thread has last made current.
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.with_borrow(Weak::upgrade)
    }

    /// The host memory behind so many `bytes` of device memory.
    pub fn locate(&self, address: *const u8, bytes: usize) -> usize {
        self.state().memory.locate_on_device(address, bytes)
    }

    pub fn launch_nccl(&self, kernel: NcclKernel, stream: RawStream) -> Result<()> {
        let delay = std::mem::take(&mut *lock(&self.nccl.delay));
        thread::sleep(delay);
        self.start_pump();
        self.enter()?.push(stream, Work::Nccl(kernel));
        Ok(())
    }

    pub fn state(&self) -> MutexGuard<'_, GpuState> {
        lock(&self.state)
    }

    /// Runs work until `mark` is reached, letting other threads in while that is blocked.
    pub fn reach(&self, mark: Mark) {
        while !self.state().queues.reach(mark) {
            thread::yield_now();
        }
    }

    pub fn drain_all(&self) {
        let ends = self.state().queues.ends();
        for mark in ends {
            self.reach(mark);
        }
    }

    /// Has a thread keep the streams moving, once they deal with the host or other processes behind the driver's back.
    pub fn start_pump(&self) {
        let mut state = self.state();
        if state.pump.is_some() {
            return;
        }
        let this = self.this.clone();
        let pump = thread::spawn(move || {
            while let Some(gpu) = this.upgrade() {
                let is_idle = gpu.state().queues.pump();
                drop(gpu);
                // A GPU that has a pool is never dropped, so a process of many tests has many of these threads.
                if is_idle {
                    thread::park_timeout(LONGEST_PARK);
                }
                thread::sleep(PUMP_PERIOD);
            }
        });
        state.pump = Some(pump.thread().clone());
    }

    /// Begins a call that can fail, and fails it if a test has asked for that.
    pub fn enter(&self) -> Result<MutexGuard<'_, GpuState>> {
        let mut state = self.state();
        state.queues.maybe_advance();
        let fails = state.fails_after == Some(0);
        state.fails_after = state.fails_after.and_then(|calls| calls.checked_sub(1));
        if fails { Err(Error::new(ErrorKind::Device, "simulated failure")) } else { Ok(state) }
    }
}
