//! The simulated driver, and a test's handle on it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};
use std::thread;
use std::time::Duration;

use allcomm_device::Device;
use allcomm_device::driver::{
    Attached, Direction, Driver, Flag, Identity, IpcHandle, RawContext, RawEvent, RawGraph,
    RawStream,
};
use allcomm_device::kernel::Kernel;
use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::kernels::Launched;
use crate::memory::DeviceMemory;
use crate::nccl_kernel::{NcclKernel, Turns};
use crate::queues::Queues;
use crate::work::{Mark, Work};

/// A test's handle on a simulated GPU.
#[derive(Clone, Debug)]
pub struct Sim {
    gpu: Arc<Gpu>,
    device: Device,
}

impl Sim {
    /// A GPU that counts as the same one in every process. `seed` decides when its work runs.
    pub fn new(seed: u64) -> Self {
        Self::numbered(seed, 0)
    }

    /// Like [`new`](Self::new), but its memory can be mapped by other processes.
    pub fn sharing(seed: u64) -> Self {
        let sim = Self::new(seed);
        sim.gpu.state().has_ipc = true;
        sim
    }

    /// Makes it report that this process has a context on another GPU.
    pub fn pretend_context_on(&self, ordinal: usize) {
        self.gpu.state().other_contexts.push(ordinal);
    }

    /// Like [`new`](Self::new), for one of several different GPUs.
    pub fn numbered(seed: u64, ordinal: u8) -> Self {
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
            has_ipc: false,
            other_contexts: Vec::new(),
            captures: HashMap::new(),
            graphs: HashMap::new(),
            handles: 0,
            nccl_turns: Arc::default(),
        };
        let gpu = Arc::new_cyclic(|this| Gpu {
            identity,
            state: Mutex::new(state),
            this: this.clone(),
            pump: Once::new(),
            nccl: NcclState::default(),
        });
        Self { device: Device::from_driver(gpu.clone()), gpu }
    }

    /// The GPU, as the product sees it.
    pub fn device(&self) -> Device {
        self.device.clone()
    }

    /// Lets `calls` more calls that can fail succeed, and fails the one after.
    pub fn fail_after(&self, calls: u64) {
        self.gpu.state().fails_after = Some(calls);
    }

    /// Whether the failure asked for has yet to happen. It then no longer will.
    pub fn defuse(&self) -> bool {
        self.gpu.state().fails_after.take().is_some()
    }

    /// While this is on, pinning host memory fails for lack of it.
    pub fn refuse_to_pin(&self, on: bool) {
        self.gpu.state().memory.refuses_to_pin = on;
    }

    /// How many times device memory has been allocated or host memory pinned.
    pub fn allocations(&self) -> u64 {
        self.gpu.state().memory.requests
    }

    /// The bytes of device memory that are allocated or mapped.
    pub fn bytes_in_use(&self) -> usize {
        self.gpu.state().memory.bytes_in_use()
    }

    /// Whether every stream has drained.
    pub fn is_idle(&self) -> bool {
        self.gpu.state().queues.are_empty()
    }

    /// Makes NCCL fail to start on it.
    pub fn break_nccl(&self) {
        self.gpu.nccl.is_broken.store(true, SeqCst);
    }

    /// Makes the next of NCCL's launches on it spend so long in the driver first.
    pub fn delay_nccl_launch(&self, delay: Duration) {
        *lock(&self.gpu.nccl.delay) = delay;
    }

    /// How many of NCCL's kernels have been launched on it.
    pub fn nccl_launches(&self) -> usize {
        self.gpu.state().nccl_turns.launched.load(SeqCst)
    }

    /// The calls that have ended NCCL's communicators on it: `finalize`, `destroy` or `abort`.
    pub fn nccl_endings(&self) -> Vec<&'static str> {
        lock(&self.gpu.nccl.endings).clone()
    }

    /// How many CPUs the proxy thread of its last NCCL communicator would have inherited.
    pub fn nccl_proxy_cpus(&self) -> usize {
        self.gpu.nccl.proxy_cpus.load(SeqCst)
    }
}

/// What a test and the stand-in NCCL tell each other about one GPU.
#[derive(Debug, Default)]
pub(crate) struct NcclState {
    pub is_broken: AtomicBool,
    delay: Mutex<Duration>,
    pub endings: Mutex<Vec<&'static str>>,
    pub proxy_cpus: AtomicUsize,
}

thread_local!(static CURRENT: RefCell<Weak<Gpu>> = const { RefCell::new(Weak::new()) });

#[derive(Debug)]
pub(crate) struct Gpu {
    identity: Identity,
    state: Mutex<GpuState>,
    this: Weak<Self>,
    pump: Once,
    pub nccl: NcclState,
}

/// A graph, or as much of one as has been captured.
#[derive(Debug, Default)]
struct Recorded {
    id: u64,
    work: Vec<Work>,
    attached: Vec<Attached>,
}

#[derive(Debug)]
struct GpuState {
    queues: Queues,
    memory: DeviceMemory,
    fails_after: Option<u64>,
    has_ipc: bool,
    other_contexts: Vec<usize>,
    /// By stream, and by handle.
    captures: HashMap<RawStream, Recorded>,
    graphs: HashMap<usize, Recorded>,
    handles: usize,
    nccl_turns: Arc<Turns>,
}

impl GpuState {
    fn push(&mut self, stream: RawStream, mut work: Work) {
        if let Some(capture) = self.captures.get_mut(&stream) {
            return capture.work.push(work);
        }
        if let Work::Nccl(kernel) = &mut work {
            kernel.launch(&self.nccl_turns);
        }
        self.queues.push(stream, work);
    }

    fn end_of(&self, stream: RawStream) -> Result<Mark> {
        match self.captures.contains_key(&stream) {
            true => Err(Error::new(ErrorKind::Device, "the stream is being captured")),
            false => Ok(self.queues.end_of(stream)),
        }
    }
}

impl Gpu {
    /// The one whose context this thread has last made current.
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.with_borrow(Weak::upgrade)
    }

    /// The host memory behind so many `bytes` of device memory.
    pub fn locate(&self, address: *const u8, bytes: usize) -> usize {
        self.state().memory.locate(address, bytes, true)
    }

    pub fn launch_nccl(&self, kernel: NcclKernel, stream: RawStream) -> Result<()> {
        let delay = std::mem::take(&mut *lock(&self.nccl.delay));
        thread::sleep(delay);
        self.start_pump();
        self.enter()?.push(stream, Work::Nccl(kernel));
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, GpuState> {
        lock(&self.state)
    }

    /// Runs work until `mark` is reached, letting other threads in while that is blocked.
    fn reach(&self, mark: Mark) {
        while !self.state().queues.reach(mark) {
            thread::yield_now();
        }
    }

    fn drain_all(&self) {
        let ends = self.state().queues.ends();
        ends.into_iter().for_each(|mark| self.reach(mark));
    }

    /// Has a thread keep the streams moving, once they deal with the host or other processes behind the driver's back.
    fn start_pump(&self) {
        let this = self.this.clone();
        let pump = move || {
            while this.upgrade().map(|gpu| gpu.state().queues.pump()).is_some() {
                thread::sleep(Duration::from_micros(100));
            }
        };
        self.pump.call_once(|| drop(thread::spawn(pump)));
    }

    /// The start of every call that can fail.
    fn enter(&self) -> Result<MutexGuard<'_, GpuState>> {
        let mut state = self.state();
        state.queues.maybe_advance();
        let fails = state.fails_after == Some(0);
        state.fails_after = state.fails_after.and_then(|calls| calls.checked_sub(1));
        if fails { Err(Error::new(ErrorKind::Device, "simulated failure")) } else { Ok(state) }
    }
}

impl Driver for Gpu {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn bind(&self) -> Result<Option<RawContext>> {
        // A thread that is ending may have lost its variables.
        let _ = CURRENT.try_with(|current| current.replace(self.this.clone()));
        self.enter().map(|_| None)
    }

    unsafe fn restore(&self, _: RawContext) {
        unreachable!("a simulated GPU displaces no context")
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        self.enter()?.memory.allocate(bytes)
    }

    unsafe fn free(&self, address: *mut u8) {
        self.drain_all();
        self.state().memory.free(address);
    }

    fn other_contexts(&self) -> Vec<usize> {
        self.state().other_contexts.clone()
    }

    fn synchronize(&self) -> Result<()> {
        self.drain_all();
        Ok(())
    }

    unsafe fn export(&self, allocation: *mut u8) -> Result<IpcHandle> {
        let state = self.enter()?;
        match state.has_ipc {
            true => state.memory.export(allocation),
            false => Err(Error::new(ErrorKind::Device, "this simulated GPU has no IPC")),
        }
    }

    fn import(&self, handle: &IpcHandle) -> Result<(*mut u8, usize)> {
        self.enter()?.memory.import(handle)
    }

    unsafe fn close_import(&self, address: *mut u8) {
        // SAFETY: the caller uses the mapping no more, and here it is kept as an allocation is.
        unsafe { self.free(address) }
    }

    unsafe fn pin(&self, host: *mut u8, bytes: usize) -> Result<()> {
        self.enter()?.memory.pin(host, bytes)
    }

    unsafe fn unpin(&self, host: *mut u8) {
        let range = self.state().memory.unpin(host);
        let is_used = self.state().queues.copy_within(range);
        assert!(!is_used, "memory was unpinned under a pending copy");
        self.drain_all();
    }

    unsafe fn address_on_device(&self, host: *mut u8) -> Result<*mut u8> {
        self.enter().map(|_| host)
    }

    fn enable_peer(&self, _: usize) -> Result<()> {
        Err(Error::new(ErrorKind::Device, "simulated GPUs can't reach each other"))
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(self.enter()?.queues.create_stream())
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        self.state().queues.destroy_stream(stream);
    }

    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool> {
        let mut state = self.enter()?;
        state.end_of(stream).map(|end| state.queues.poll(end))
    }

    unsafe fn stream_id(&self, stream: RawStream) -> Result<u64> {
        Ok(stream.0 as u64)
    }

    unsafe fn stream_is_captured(&self, stream: RawStream) -> bool {
        self.state().captures.contains_key(&stream)
    }

    // As in CUDA, a wait that fails leaves no work running.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let outcome = self.enter().map(drop);
        let end = self.state().end_of(stream)?;
        self.reach(end);
        outcome
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(self.enter()?.queues.create_event())
    }

    unsafe fn destroy_event(&self, event: RawEvent) {
        self.state().queues.destroy_event(event);
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.enter().map(|mut state| state.queues.record(event, stream))
    }

    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Result<()> {
        let queues = &mut self.enter()?.queues;
        queues.push(stream, Work::Wait(queues.mark_of(event)));
        Ok(())
    }

    unsafe fn event_is_done(&self, event: RawEvent) -> Result<bool> {
        let queues = &mut self.enter()?.queues;
        Ok(queues.poll(queues.mark_of(event)))
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> Result<()> {
        let outcome = self.enter().map(drop);
        let mark = self.state().queues.mark_of(event);
        self.reach(mark);
        outcome
    }

    unsafe fn copy(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
        stream: RawStream,
    ) -> Result<()> {
        let mut state = self.enter()?;
        let src = state.memory.locate(src, bytes, direction != Direction::Up);
        let dst = state.memory.locate(dst, bytes, direction != Direction::Down);
        state.push(stream, Work::Copy { src, dst, bytes });
        Ok(())
    }

    unsafe fn fill(&self, dst: *mut u8, value: u8, bytes: usize, stream: RawStream) -> Result<()> {
        let mut state = self.enter()?;
        let dst = state.memory.locate(dst, bytes, true);
        state.push(stream, Work::Fill { dst, value, bytes });
        Ok(())
    }

    fn load_kernels(&self) -> Result<()> {
        self.enter().map(drop)
    }

    unsafe fn launch(&self, kernel: Kernel, stream: RawStream) -> Result<()> {
        matches!(kernel, Kernel::Meeting(_)).then(|| self.start_pump());
        let mut state = self.enter()?;
        let work = Work::Kernel(Launched::new(kernel, &state.memory));
        state.push(stream, work);
        Ok(())
    }

    unsafe fn signal(&self, flags: &[Flag], stream: RawStream) -> Result<()> {
        self.start_pump();
        let mut state = self.enter()?;
        flags.iter().for_each(|&flag| state.push(stream, Work::Flag(flag)));
        Ok(())
    }

    unsafe fn capture_id(&self, stream: RawStream) -> Result<Option<u64>> {
        Ok(self.state().captures.get(&stream).map(|capture| capture.id))
    }

    unsafe fn attach_to_capture(&self, stream: RawStream, object: Attached) -> Result<()> {
        self.state().captures.get_mut(&stream).expect("it is not captured").attached.push(object);
        Ok(())
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> Result<()> {
        let mut state = self.enter()?;
        state.end_of(stream)?;
        state.handles += 1;
        let id = state.handles as u64;
        state.captures.insert(stream, Recorded { id, ..Recorded::default() });
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph> {
        let mut state = self.state();
        let graph = state.captures.remove(&stream).expect("it is not captured");
        let handle = graph.id as usize;
        state.graphs.insert(handle, graph);
        Ok(RawGraph(handle))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> Result<()> {
        let mut state = self.enter()?;
        state.graphs[&graph.0].work.clone().into_iter().for_each(|work| state.push(stream, work));
        Ok(())
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) {
        let gone = self.state().graphs.remove(&graph.0);
        let gpu = self.this.upgrade();
        // As in CUDA, what is attached goes later, after the launches.
        thread::spawn(move || {
            gpu.inspect(|gpu| gpu.drain_all());
            drop(gone);
        });
    }
}

#[cfg(test)]
mod tests {
    use allcomm_device::{DeviceArray, Event};

    use super::*;
    use crate::memory::POISON;

    /// Copies an array down on a second stream while the first is zeroing it.
    fn read_while_zeroing(seed: u64, ordered: bool) -> u8 {
        let device = Sim::new(seed).device();
        let first = device.new_stream().unwrap();
        let second = device.new_stream().unwrap();
        let array = DeviceArray::<u8>::zeros(&first, 1).unwrap();
        let mut seen = 1;
        // SAFETY: the array and `seen` outlive the wait.
        unsafe {
            if ordered {
                let event = Event::new(&device).unwrap();
                event.record(&first).and_then(|()| event.hold(second.raw())).unwrap();
            }
            second.copy(Direction::Down, array.as_ptr(), &raw mut seen, 1).unwrap();
        }
        second.synchronize().unwrap();
        seen
    }

    #[test]
    fn a_missing_wait_shows_and_a_present_one_holds() {
        assert!((0..20).any(|seed| read_while_zeroing(seed, false) == POISON));
        assert!((0..20).all(|seed| read_while_zeroing(seed, true) == 0));
    }

    #[test]
    fn only_the_chosen_call_fails() {
        let sim = Sim::new(0);
        sim.fail_after(2);
        let outcomes = [(); 4].map(|()| sim.device().new_stream().is_ok());
        assert_eq!(outcomes, [true, true, false, true]);
    }
}
