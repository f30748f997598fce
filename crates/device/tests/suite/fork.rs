//! A forked child can use nothing of its parent's, and harms nothing by dropping it.
//!
//! Each test has a process to itself, so that no other test's thread holds a lock at the fork.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use allcomm_device::dlpack::Tensor;
use allcomm_device::{
    Device, DeviceArray, DeviceBuffer, Event, Pinned, PinnedArray, Pool, PoolSize, Region, Stream,
};
use allcomm_sim::Sim;
use allcomm_types::Result;
use allcomm_types::process::page_size;

use crate::own_process::alone;

/// Gives a forked child its copy of `things`, and the parent's back once the child has succeeded.
#[track_caller]
fn in_a_child<T>(things: T, body: impl FnOnce(T)) -> T {
    let mut status = 0;
    // SAFETY: glibc's allocator works in a child, which has a deadline and never returns to the harness.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| body(things))).is_err().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0, "the child failed");
    things
}

#[track_caller]
fn refused(outcome: Result<impl Debug>) {
    assert!(outcome.unwrap_err().to_string().contains("forked child"));
}

/// `check` runs in the child, once that has dropped everything.
fn use_and_drop_everything(device: &Device, name: &str, check: impl FnOnce()) {
    let stream = device.new_stream().unwrap();
    let owner = Arc::new(());
    let pool = Pool::new(device, PoolSize::new()).unwrap();
    let mut array = DeviceArray::zeros_in(&stream, 3, &pool).unwrap();
    array.copy_from_slice(&[1u8, 2, 3]).unwrap();
    let region = Region::create(name, device, 1).unwrap();
    region.fill(0, &[&[4u8]]).unwrap();
    let pinned = PinnedArray::<u8>::zeros(device.pinned_pool(), 3).unwrap();
    let others = (
        region.view::<u8>(&stream, 0, 1).unwrap(),
        Tensor::try_from(DeviceArray::<u8>::unpooled(&stream, 1).unwrap()).unwrap(),
        Pinned::new(device, 1).unwrap(),
        // SAFETY: the default stream lasts as long as the context.
        unsafe { Stream::from_owner(device, Default::default(), owner.clone()) },
    );
    let things = (stream, pool, array, region, pinned, Event::new(device).unwrap(), others);
    let mut things = in_a_child(things, |things| {
        let (stream, pool, array, region, pinned, event, _) = &things;
        refused(array.to_vec());
        refused(stream.synchronize());
        refused(stream.wait_for(stream));
        refused(event.is_done());
        refused(device.new_stream());
        refused(device.make_current().map(drop));
        refused(DeviceBuffer::new_in(stream, 1, pool));
        refused(PinnedArray::<u8>::zeros(device.pinned_pool(), 1));
        refused(Pool::new(device, PoolSize::new()));
        refused(pool.trim());
        refused(region.fill(0, &[&[9u8]]));
        refused(region.view::<u8>(stream, 0, 1));
        refused(Region::create("another", device, 1));
        assert!(Region::live().is_empty() && pool.stats().bytes.current == 3);
        // The default hook takes a lock, which the harness's thread may have held at the fork.
        std::panic::set_hook(Box::new(|_| ()));
        assert!(catch_unwind(AssertUnwindSafe(|| pinned[0])).is_err());
        drop(things);
        assert_eq!(Arc::strong_count(&owner), 2);
        check();
    });
    let (_, _, array, region, pinned, ..) = &mut things;
    // After a write, copy-on-write would have parted the CPU's pages from the GPU's.
    pinned.fill(9);
    array.copy_to_slice(pinned).unwrap();
    assert_eq!((&pinned[..], region.read::<u8>(0, 1).unwrap()[0]), (&[1, 2, 3][..], 4));
    drop(things);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn on_a_simulated_gpu() {
    alone(|| {
        let sim = Sim::sharing(0);
        // Two device allocations and a region, none of which the child may free.
        let in_use = (2 << 20) + 2;
        use_and_drop_everything(&sim.device(), "simulated", || {
            assert_eq!(sim.bytes_in_use(), in_use);
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_child_leaves_its_parent_alone() {
    alone(|| {
        use_and_drop_everything(&Device::open(0).unwrap(), "real", || refused(Device::open(0)));
    });
}

#[test]
fn a_child_waits_for_no_lock_of_a_thread_that_it_lacks() {
    alone(|| {
        let device = Sim::new(0).device();
        let is_over = AtomicBool::new(false);
        let stream = device.new_stream().unwrap();
        let pool = device.pool().unwrap();
        let allocate = || DeviceBuffer::new(&stream, 1);
        let outcome = thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    drop(allocate().unwrap());
                }
            });
            let forks = scope.spawn(|| {
                for _ in 0..30 {
                    in_a_child(allocate().unwrap(), |buffer| {
                        drop(buffer);
                        refused(allocate());
                        assert!(
                            pool.reserved_bytes() <= 2 << 20 && pool.stats().count.current <= 2
                        );
                    });
                }
            });
            let outcome = forks.join();
            is_over.store(true, Relaxed);
            outcome
        });
        outcome.unwrap();
    });
}

#[test]
fn pinned_memory_is_whole_pages_that_a_child_lacks() {
    alone(|| {
        let device = Sim::new(0).device();
        let page = page_size();
        let pinned = Pinned::new(&device, page + 1).unwrap();
        assert_eq!((pinned.as_ptr().addr() % page, pinned.size()), (0, 2 * page));
        // SAFETY: it changes nothing, and fails for a range that is not mapped.
        let is_mapped =
            || unsafe { libc::msync(pinned.as_ptr().cast(), page, libc::MS_ASYNC) } == 0;
        in_a_child((), |()| assert!(!is_mapped()));
        assert!(is_mapped());
    });
}
