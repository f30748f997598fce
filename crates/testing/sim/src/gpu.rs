//! The simulated driver, and a test's handle on it.

use std::sync::{Arc, Mutex, MutexGuard};

use allcomm_device::Device;
use allcomm_device::driver::{
    Direction, Driver, Fold, Identity, IpcHandle, Listed, MAX_LISTED, RawContext, RawEvent,
    RawStream, Sources,
};
use allcomm_types::{Error, ErrorKind, Result, lock};

use crate::memory::DeviceMemory;
use crate::queues::{Queues, Work};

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
        };
        let gpu = Arc::new(Gpu { identity, state: Mutex::new(state) });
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
}

#[derive(Debug)]
struct Gpu {
    identity: Identity,
    state: Mutex<GpuState>,
}

#[derive(Debug)]
struct GpuState {
    queues: Queues,
    memory: DeviceMemory,
    fails_after: Option<u64>,
    has_ipc: bool,
    other_contexts: Vec<usize>,
}

impl Gpu {
    fn state(&self) -> MutexGuard<'_, GpuState> {
        lock(&self.state)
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
        self.enter().map(|_| None)
    }

    unsafe fn restore(&self, _: RawContext) {
        unreachable!("a simulated GPU displaces no context")
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        self.enter()?.memory.allocate(bytes)
    }

    unsafe fn free(&self, address: *mut u8) {
        let mut state = self.state();
        state.queues.drain_all();
        state.memory.free(address);
    }

    fn other_contexts(&self) -> Vec<usize> {
        self.state().other_contexts.clone()
    }

    fn synchronize(&self) -> Result<()> {
        self.state().queues.drain_all();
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
        let mut state = self.state();
        let range = state.memory.unpin(host);
        assert!(!state.queues.copy_within(range), "memory was unpinned under a pending copy");
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(self.enter()?.queues.create_stream())
    }

    unsafe fn destroy_stream(&self, stream: RawStream) {
        self.state().queues.destroy_stream(stream);
    }

    unsafe fn stream_is_idle(&self, stream: RawStream) -> Result<bool> {
        let queues = &mut self.enter()?.queues;
        Ok(queues.poll(queues.end_of(stream)))
    }

    // As in CUDA, a wait that fails leaves no work running.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        let outcome = self.enter().map(drop);
        let queues = &mut self.state().queues;
        queues.reach(queues.end_of(stream));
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
        let queues = &mut self.state().queues;
        queues.reach(queues.mark_of(event));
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
        let GpuState { queues, memory, .. } = &mut *self.enter()?;
        let src = memory.locate(src, bytes, direction != Direction::Up);
        let dst = memory.locate(dst, bytes, direction != Direction::Down);
        queues.push(stream, Work::Copy { src, dst, bytes });
        Ok(())
    }

    unsafe fn zero(&self, dst: *mut u8, bytes: usize, stream: RawStream) -> Result<()> {
        let GpuState { queues, memory, .. } = &mut *self.enter()?;
        queues.push(stream, Work::Zero { dst: memory.locate(dst, bytes, true), bytes });
        Ok(())
    }

    fn load_kernels(&self) -> Result<()> {
        self.enter().map(drop)
    }

    unsafe fn fold(&self, fold: &Fold, stream: RawStream) -> Result<()> {
        let GpuState { queues, memory, .. } = &mut *self.enter()?;
        let &Fold { reduction, bytes, .. } = fold;
        assert!(fold.destinations.len() <= MAX_LISTED);
        let locate = |address| memory.locate(address, bytes, true);
        let sources = match fold.sources {
            Sources::Listed(listed) => listed.iter().copied().map(locate).collect(),
            Sources::Strided { first, stride, count } => {
                (0..count).map(|index| locate(first.wrapping_add(index * stride))).collect()
            }
        };
        let destinations = fold.destinations.iter().map(|&dst| locate(dst)).collect();
        queues.push(stream, Work::Fold { reduction, sources, destinations, bytes });
        Ok(())
    }

    unsafe fn copy_listed(&self, listed: &Listed, stream: RawStream) -> Result<()> {
        let GpuState { queues, memory, .. } = &mut *self.enter()?;
        let (count, size, packs) = (listed.count, listed.size as usize, listed.packs);
        let scattered = memory.locate(listed.scattered, size, true);
        let indices = memory.locate(listed.indices.cast(), count * size_of::<usize>(), true);
        let packed = memory.locate(listed.packed, count * size, true);
        queues.push(stream, Work::Listed { scattered, indices, packed, count, size, packs });
        Ok(())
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
        let (first, second) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let (array, mut seen) = (DeviceArray::<u8>::zeros(&first, 1).unwrap(), 1);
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
