//! A program's graph capture survives whatever another thread does through allcomm.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use allcomm_cuda_sys as sys;
use allcomm_device::dlpack::Tensor;
use allcomm_device::driver::{CaptureMode, Direction};
use allcomm_device::kernel::{Fold, Kernel, Sources};
use allcomm_device::{
    Allocation, Device, DeviceArray, Event, Pinned, Pool, PoolSize, Region, Stream,
    mark_background_thread,
};
use allcomm_types::{ElementType, Op, Reduction};

use crate::own_process::{run_again, test_name};

const GLOBAL: CaptureMode = CaptureMode(0);
const CAPTURE: Duration = Duration::from_millis(400);

/// Calls a driver function that allcomm doesn't declare, all of whose arguments travel as words.
///
/// # Safety
/// The `arguments` are valid for the function of that `name`.
#[track_caller]
unsafe fn cuda(name: &CStr, arguments: [usize; 3]) {
    type Function = extern "C" fn(usize, usize, usize) -> u32;
    // SAFETY: the driver's initialisers need nothing, and both names end in a NUL.
    let function =
        unsafe { libc::dlsym(libc::dlopen(sys::NAME.as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!function.is_null());
    // SAFETY: the caller's arguments are valid for the function, and a C function ignores those beyond its own.
    let function = unsafe { std::mem::transmute::<*mut c_void, Function>(function) };
    let code = function(arguments[0], arguments[1], arguments[2]);
    assert_eq!(code, 0, "{name:?}");
}

/// Captures the zeroing of an array on `stream`, while a background thread runs `meanwhile`.
fn capture(stream: &Stream, meanwhile: impl FnOnce(&AtomicBool) + Send) {
    let device = stream.device();
    let raw = stream.raw().0;
    let is_over = AtomicBool::new(false);
    let mut array = DeviceArray::from_slice(stream, &[1u8; 64]).unwrap();
    let mut graph = 0usize;
    let mut runnable = 0usize;
    device.driver().bind().unwrap();
    // SAFETY: the stream and the array outlive the graph's one launch, and the outputs can be written.
    unsafe {
        cuda(c"cuStreamBeginCapture_v2", [raw, GLOBAL.0 as usize, 0]);
        device.driver().fill(array.as_mut_ptr(), 0, 32, stream.raw()).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                mark_background_thread();
                meanwhile(&is_over);
            });
            thread::sleep(CAPTURE);
            is_over.store(true, SeqCst);
            cuda(c"cuStreamEndCapture", [raw, &raw mut graph as usize, 0]);
        });
        assert_eq!(array.to_vec().unwrap(), [1; 64]);
        cuda(c"cuGraphInstantiateWithFlags", [&raw mut runnable as usize, graph, 0]);
        cuda(c"cuGraphLaunch", [runnable, raw, 0]);
    }
    assert_eq!(array.to_vec().unwrap(), [[0; 32], [1; 32]].concat());
}

fn every_method(device: &Device, handle: &str) {
    let driver = device.driver();
    let stream = device.new_stream().unwrap();
    let memory = Allocation::new(device, 1 << 20).unwrap();
    let host = Pinned::new(device, 1 << 20).unwrap();
    let there = memory.as_ptr();
    let here = host.as_ptr();
    let event = Event::new(device).unwrap();
    let reduction = Reduction::new(ElementType::U8, Op::Sum).unwrap();
    // SAFETY: all lies within the two allocations, and is waited for.
    unsafe {
        here.write(21);
        driver.fill(there, 0, 1 << 20, stream.raw()).unwrap();
        for bytes in [1, 99, 1 << 20] {
            stream.copy(Direction::Up, here, there, bytes).unwrap();
        }
        stream.copy(Direction::Within, there, there.wrapping_add(16), 1).unwrap();
        let sources = Sources::Strided { first: there, stride: 16, count: 2 };
        driver
            .launch(Kernel::Fold(&Fold::new(reduction, sources, &[there], 1)), stream.raw())
            .unwrap();
        stream.copy(Direction::Down, there, here, 1).unwrap();
        event.record(&stream).and_then(|()| event.hold(stream.raw())).unwrap();
        event.synchronize().and_then(|()| stream.synchronize()).unwrap();
        assert!(event.is_done().unwrap() && stream.is_idle().unwrap() && here.read() == 42);
    }
    assert!(driver.other_contexts().is_empty());
    assert_eq!(Region::open("theirs", device, handle, 8).unwrap().read::<u8>(0, 1).unwrap()[0], 7);
    drop(Region::create("ours", device, 8).unwrap());
    drop(Tensor::try_from(DeviceArray::<u8>::zeros(&stream, 8).unwrap()).unwrap());
    // Another library's call, as NCCL's and UCX's are.
    let _current = device.make_current().unwrap();
    // SAFETY: the stream is live.
    unsafe { cuda(c"cuStreamSynchronize", [stream.raw().0, 0, 0]) };
}

/// Runs `body` in a process of its own, where nothing else uses the GPU, with the handle of a region of this one's.
fn with_a_region(body: impl FnOnce(&Device, &str)) {
    let device = Device::open(0).unwrap();
    if let Ok(handle) = std::env::var("REGION_HANDLE") {
        return body(&device, &handle);
    }
    let region = Region::create(&test_name(), &device, 8).unwrap();
    region.fill(0, &[&[7u8]]).unwrap();
    run_again(&[("REGION_HANDLE", region.handle().as_ref())]);
}

/// A stream that synchronises with the default one. It is never destroyed.
fn blocking_stream(device: &Device) -> Stream {
    let _current = device.make_current().unwrap();
    let mut raw = ptr::null_mut();
    // SAFETY: the context is current, and the stream is made in it.
    unsafe {
        assert_eq!(sys::load().unwrap().cuStreamCreate(&mut raw, sys::CU_STREAM_DEFAULT), 0);
        Stream::from_raw(device, raw.cast())
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_capture_survives_every_driver_method() {
    with_a_region(|device, handle| {
        for stream in [device.new_stream().unwrap(), blocking_stream(device)] {
            capture(&stream, |is_over| {
                while !is_over.load(SeqCst) {
                    every_method(device, handle);
                }
                assert_eq!(device.driver().exchange_capture_mode(GLOBAL), GLOBAL);
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools_and_our_threads_keep_off_a_captured_stream() {
    with_a_region(|device, _| {
        for stream in [device.new_stream().unwrap(), blocking_stream(device)] {
            let pool = Pool::new(device, PoolSize::new().maximum(2 << 20)).unwrap();
            let arrays = [&stream, &device.default_stream()]
                .map(|stream| DeviceArray::<u8>::zeros_in(stream, 1 << 20, &pool).unwrap());
            let view =
                Region::create("viewed", device, 8).unwrap().view::<u8>(&stream, 0, 8).unwrap();
            capture(&stream, |is_over| {
                drop((arrays, view));
                // It needs the blocks of both streams.
                drop(
                    DeviceArray::<u8>::zeros_in(&device.new_stream().unwrap(), 2 << 20, &pool)
                        .unwrap(),
                );
                pool.trim().unwrap();
                assert!(pool.reserved_bytes() == 0 && !is_over.load(SeqCst));
                stream.synchronize().unwrap();
                assert!(is_over.load(SeqCst));
            });
        }
        let array = DeviceArray::from_slice(&device.default_stream(), &[5u8]).unwrap();
        capture(&blocking_stream(device), |_| assert_eq!(array.to_vec().unwrap(), [5]));
    });
}

/// CUDA's manual says only that these may wait, and we rely on it.
#[test]
#[ignore = "needs a GPU"]
fn gpu_releasing_memory_waits_for_every_stream() {
    with_a_region(|device, handle| {
        let stream = device.new_stream().unwrap();
        let memory = Allocation::new(device, 1 << 30).unwrap();
        let small = Allocation::new(device, 1);
        let mapped = Region::open("theirs", device, handle, 8);
        let releases: [Box<dyn FnOnce()>; 3] = [
            Box::new(|| drop(small.unwrap())),
            Box::new(|| drop(mapped.unwrap())),
            Box::new(|| device.driver().synchronize().unwrap()),
        ];
        for release in releases {
            let start = Instant::now();
            for _ in 0..200 {
                // SAFETY: the allocation is that long, and outlives the work.
                unsafe { device.driver().fill(memory.as_ptr(), 0, 1 << 30, stream.raw()) }.unwrap();
            }
            assert!(!stream.is_idle().unwrap(), "the work took only {:?}", start.elapsed());
            release();
            assert!(stream.is_idle().unwrap());
        }
    });
}
