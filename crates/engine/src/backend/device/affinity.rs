//! Keeping the threads that a stream waits for off the CPU of the rank that waits for the stream.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Lets the calling thread, and those that it starts, use any CPU that the job may, if it is bound to one.
///
/// A rank that waits for its stream spins in the driver. A thread that needs the rank's only CPU then makes a short call
/// take 5 ms instead of 0.23.
pub(crate) fn leave_lone_cpu() {
    if sched_getaffinity(None).is_ok_and(|cpus| cpus.count() == 1) {
        let mut all = CpuSet::new();
        for cpu in 0..CpuSet::MAX_CPU {
            all.set(cpu);
        }
        // The kernel narrows the set to the job's CPUs. If it refuses, the thread is only slower.
        let _ = sched_setaffinity(None, &all);
    }
}
