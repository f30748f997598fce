//! Buffers and pools, on a simulated GPU and on a real one.

use std::thread;

use allcomm_device::driver::RawStream;
use allcomm_device::{
    Device, DeviceArray, DeviceBuffer, IntoDevice, PinnedArray, PinnedPool, Pool, PoolSize, Stream,
};
use allcomm_sim::Sim;
use allcomm_types::{ErrorKind, HostArray, Layout, Order};

fn limited(device: &Device, maximum: usize) -> Pool {
    Pool::new(device, PoolSize::new().maximum(maximum)).unwrap()
}

fn resizing(device: &Device) {
    let stream = device.new_stream().unwrap();
    let pool = limited(device, 1 << 20);
    let mut buffer = DeviceBuffer::new_in(&stream, 0, &pool).unwrap();
    assert_eq!((buffer.as_ptr().is_null(), pool.reserved_bytes()), (true, 0));
    drop((stream, pool));
    buffer.resize(5).and_then(|()| buffer.copy_from_slice(b"hello")).unwrap();
    let address = buffer.as_ptr();
    buffer.resize(2).and_then(|()| buffer.resize(4)).unwrap();
    assert_eq!((buffer.as_ptr(), buffer.size(), buffer.capacity()), (address, 4, 5));
    buffer.resize(1000).unwrap();
    assert_eq!(buffer.resize(2 << 20).unwrap_err().kind(), ErrorKind::OutOfMemory);
    buffer.resize(3).and_then(|()| buffer.shrink_to_fit()).unwrap();
    assert_eq!((buffer.to_vec().unwrap(), buffer.capacity()), (b"hel".to_vec(), 3));
}

fn limits(device: &Device) {
    let streams = [(); 2].map(|()| device.new_stream().unwrap());
    let pool = limited(device, 1 << 23);
    let allocate = |number: usize, size| DeviceBuffer::new_in(&streams[number % 2], size, &pool);
    let small: Vec<_> = (0..1024).map(|number| allocate(number, 8192).unwrap()).collect();
    assert!(allocate(0, 1).is_err());
    drop(small);
    allocate(0, (1 << 23) - 1).unwrap();
    for size in [1 << 24, usize::MAX] {
        let error = allocate(0, size).unwrap_err();
        let says = |figure: usize| error.to_string().contains(&figure.to_string());
        assert!(error.kind() == ErrorKind::OutOfMemory && says(size) && says(1 << 23), "{error}");
    }
    pool.trim().unwrap();
    assert_eq!(pool.reserved_bytes(), 0);
    assert!(Pool::new(device, PoolSize::new().initial(2).maximum(1)).is_err());
    assert_eq!(Pool::new(device, PoolSize::new().initial(512)).unwrap().reserved_bytes(), 512);
}

fn statistics(device: &Device) {
    let stream = device.default_stream();
    let outer = limited(device, 1 << 20);
    let figures = |pool: &Pool| {
        let bytes = pool.stats().bytes;
        let count = pool.stats().count;
        [(bytes.current, count.current), (bytes.peak, count.peak), (bytes.total, count.total)]
    };
    let allocate = |pool| DeviceBuffer::new_in(&stream, 1000, pool).unwrap();
    let mut buffers: Vec<_> = (0..10).map(|_| allocate(&outer)).collect();
    buffers.truncate(5);
    assert_eq!(figures(&outer), [(5000, 5), (10000, 10), (10000, 10)]);
    let inner = outer.scope();
    buffers.extend([allocate(&inner), allocate(&inner)]);
    assert_eq!(figures(&inner), [(2000, 2); 3]);
    assert_eq!(figures(&outer), [(7000, 7), (10000, 10), (12000, 12)]);
}

/// Zeroing is left pending on each array that is dropped, and must never reach the block's next owner.
fn streams_never_collide(device: &Device, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let pool = limited(device, 64 << 10);
    let hidden = device.new_stream().unwrap();
    // SAFETY: it outlives all that is made on it.
    let foreign = unsafe { Stream::from_raw(device, hidden.as_raw()) };
    let streams = [device.default_stream(), device.new_stream().unwrap(), foreign];
    let mut kept = Vec::<(u8, DeviceArray<u8>)>::new();
    for value in 1..=255 {
        let len = random.usize(1..4000);
        let stream = random.choice(&streams).unwrap();
        let mut array = DeviceArray::zeros_in(stream, len, &pool).unwrap();
        if random.bool() {
            array.copy_from_slice(&vec![value; len]).unwrap();
            kept.push((value, array));
        } else if random.bool() {
            array.set_stream(random.choice(&streams).unwrap()).unwrap();
        }
        if kept.len() > 6 {
            let (value, array) = kept.swap_remove(random.usize(..7));
            assert!(array.to_vec().unwrap().iter().all(|&found| found == value), "seed {seed}");
        }
    }
}

fn pinned(device: &Device) {
    let pool = PinnedPool::new(device, PoolSize::new().maximum(4096)).unwrap();
    let array = DeviceArray::from_slice(&device.default_stream(), &[7u64; 512]).unwrap();
    for _ in 0..3 {
        let mut download = PinnedArray::<u64>::zeros(&pool, 512).unwrap();
        assert_eq!(download[..], [0; 512]);
        array.copy_to_slice(&mut download).unwrap();
        assert!(download[..] == [7; 512] && PinnedArray::<u8>::zeros(&pool, 1).is_err());
    }
    assert!(PinnedArray::<u8>::zeros(&pool, 0).unwrap().is_empty());
    assert_eq!((pool.stats().count.total, pool.reserved_bytes()), (3, 4096));
}

fn all(device: &Device) {
    resizing(device);
    limits(device);
    statistics(device);
    pinned(device);
}

#[test]
fn on_a_simulated_gpu() {
    all(&Sim::new(0).device());
    for seed in 0..60 {
        streams_never_collide(&Sim::new(seed).device(), seed);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_pools() {
    let device = Device::open(0).unwrap();
    all(&device);
    streams_never_collide(&device, 0);
}

const PER_THREAD: RawStream = RawStream(2);

fn per_thread_stream(device: &Device) -> Stream {
    // SAFETY: CUDA's own streams last as long as the context.
    unsafe { Stream::from_owner(device, PER_THREAD, ()) }
}

#[test]
fn the_default_stream_stands_in_for_cudas_special_handles() {
    let device = Sim::new(0).device();
    assert_eq!(per_thread_stream(&device), device.default_stream());
    for handle in [0, 1, 2] {
        // SAFETY: each names a stream that lasts as long as the context.
        let stream = unsafe { Stream::from_raw(&device, handle as *mut _) };
        assert_eq!(stream, device.default_stream());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_block_freed_on_one_threads_stream_is_safe_on_another() {
    const SIZE: usize = 1 << 30;
    let device = Device::open(0).unwrap();
    let pool = limited(&device, SIZE);
    let driver = device.driver();
    let allocate = |stream: &Stream| DeviceBuffer::new_in(stream, SIZE, &pool).unwrap();
    // Leaves tens of milliseconds of zeroing on this thread's own stream.
    let free_while_busy = || {
        let mut buffer = allocate(&per_thread_stream(&device));
        for _ in 0..200 {
            // SAFETY: the buffer is that long, and is freed in the order of that stream.
            unsafe { driver.fill(buffer.as_mut_ptr(), 0, SIZE, PER_THREAD) }.unwrap();
        }
    };
    // SAFETY: CUDA's own streams last as long as the context.
    let is_idle = || unsafe { driver.stream_is_idle(PER_THREAD) }.unwrap();
    let on_another_thread =
        |work: &(dyn Fn() + Sync)| thread::scope(|scope| drop(scope.spawn(work)));
    for stream in [per_thread_stream(&device), device.new_stream().unwrap()] {
        free_while_busy();
        assert!(!is_idle());
        on_another_thread(&|| {
            let mut buffer = allocate(&stream);
            buffer.as_view_mut().view_mut(..4).unwrap().copy_from_slice(&[7; 4]).unwrap();
            driver.synchronize().unwrap();
            assert_eq!(buffer.as_view().view(..4).unwrap().to_vec().unwrap(), [7; 4]);
        });
    }
    free_while_busy();
    on_another_thread(&|| {
        assert!(!per_thread_stream(&device).is_idle().unwrap());
        per_thread_stream(&device).synchronize().unwrap();
    });
    assert!(is_idle());
}

#[test]
fn a_warm_pool_asks_nothing_of_the_driver() {
    let sim = Sim::new(0);
    let stream = sim.device().new_stream().unwrap();
    drop(DeviceBuffer::new(&stream, 1 << 20).unwrap());
    sim.fail_after(0);
    for size in 1..100 {
        drop(DeviceBuffer::new(&stream, size << 10).unwrap());
    }
    assert!(sim.defuse());
}

#[test]
fn an_array_is_copied_only_if_it_is_elsewhere() {
    let here = Sim::numbered(1, 0);
    let there = Sim::numbered(1, 1);
    let mut host = HostArray::from(Vec::from_iter(0..3_000_000u32));
    host.reshape(Layout::new([1000, 3000], Order::Fortran)).unwrap();
    let array = (&host).into_device(&here.device().new_stream().unwrap()).unwrap();
    let address = array.as_ptr();
    let array = array.into_device(&here.device().default_stream()).unwrap();
    here.fail_after(0);
    assert!((array.as_ptr(), array.layout()) == (address, host.layout()) && here.defuse());
    let array = array.into_device(&there.device().default_stream()).unwrap();
    assert!(array.device() == &there.device() && array.to_host().unwrap() == host);
    assert!(DeviceBuffer::new_in(array.stream(), 1, here.device().pool().unwrap()).is_err());
}
