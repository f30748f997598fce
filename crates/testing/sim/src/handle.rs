//! A test's handle on a simulated GPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use allcomm_device::Device;
use allcomm_types::lock;

use crate::gpu::Gpu;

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
        let gpu = Gpu::new(seed, ordinal);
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

    /// How many of allcomm's kernels and flags have been enqueued. Unlike copies, those may need a turn on the compute engine.
    pub fn compute_work(&self) -> u64 {
        self.gpu.state().compute_work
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

#[cfg(test)]
mod tests {
    use allcomm_device::driver::Direction;
    use allcomm_device::{DeviceArray, Event};

    use super::*;
    use crate::memory::POISON;

    #[derive(PartialEq)]
    enum Streams {
        Ordered,
        Unordered,
    }

    /// Copies an array down on a second stream while the first is zeroing it.
    fn read_while_zeroing(seed: u64, streams: Streams) -> u8 {
        let device = Sim::new(seed).device();
        let first = device.new_stream().unwrap();
        let second = device.new_stream().unwrap();
        let array = DeviceArray::<u8>::zeros(&first, 1).unwrap();
        let mut seen = 1;
        // SAFETY: the array and `seen` outlive the wait.
        unsafe {
            if streams == Streams::Ordered {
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
        assert!((0..20).any(|seed| read_while_zeroing(seed, Streams::Unordered) == POISON));
        assert!((0..20).all(|seed| read_while_zeroing(seed, Streams::Ordered) == 0));
    }

    #[test]
    fn only_the_chosen_call_fails() {
        let sim = Sim::new(0);
        sim.fail_after(2);
        let outcomes = [(); 4].map(|()| sim.device().new_stream().is_ok());
        assert_eq!(outcomes, [true, true, false, true]);
    }
}
