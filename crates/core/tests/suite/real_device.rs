//! What only a real GPU can show: stream order against a running kernel, and cudarc's buffers.

use std::sync::Arc;

use allcomm::{Communicator, Config, DeviceArray, DeviceRoute, Grid, Op, Stencil, Stream};
use allcomm_launch::in_rank;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::common::gpus::new_stream;
use crate::common::{gpu_job, on_threads};

const LEN: usize = 300_000;

/// A kernel of one block that idles for 100 ms, and only then writes `value` to every element.
const SLOW_FILL: &str = "
.version 7.0
.target sm_60
.address_size 64
.visible .entry slow_fill(.param .u64 array, .param .u64 len, .param .f64 value) {
    .reg .u64 at, end, now, deadline;
    .reg .u32 thread;
    .reg .f64 x;
    .reg .pred p;
    mov.u64 deadline, %globaltimer;
    add.u64 deadline, deadline, 100000000;
idle:
    mov.u64 now, %globaltimer;
    setp.lt.u64 p, now, deadline;
    @p bra idle;
    ld.param.u64 at, [array];
    ld.param.u64 end, [len];
    ld.param.f64 x, [value];
    mad.lo.u64 end, end, 8, at;
    mov.u32 thread, %tid.x;
    mad.wide.u32 at, thread, 8, at;
fill:
    setp.ge.u64 p, at, end;
    @p ret;
    st.f64 [at], x;
    add.u64 at, at, 2048;
    bra fill;
}";

/// Launches that kernel on `$stream`, for an array given as a cudarc slice or as an address.
macro_rules! slow_fill {
    ($stream:expr, $array:expr, $value:expr) => {{
        let module = $stream.context().load_module(Ptx::from_src(SLOW_FILL)).unwrap();
        let kernel = module.load_function("slow_fill").unwrap();
        let shape =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };
        let len = LEN;
        let value: f64 = $value;
        let mut launch = $stream.launch_builder(&kernel);
        // SAFETY: the arguments are the kernel's, and the array holds `LEN` elements.
        unsafe { launch.arg($array).arg(&len).arg(&value).launch(shape) }.unwrap();
        // Unloading it would wait for the kernel.
        std::mem::forget(module);
    }};
}

fn on_every_route(body: impl Fn(&Communicator, [Arc<CudaStream>; 2]) + Sync) {
    let run = |world: Communicator, route: &str| {
        let context = CudaContext::new(world.device().unwrap().ordinal()).unwrap();
        let streams = [(); 2].map(|()| context.new_stream().unwrap());
        // NCCL's first call connects, which would outlast the kernel.
        let mut warm = streams[0].alloc_zeros::<f64>(LEN).unwrap();
        world.all_reduce_in_place(&mut warm, Op::Sum).unwrap();
        body(&world, streams);
        assert_eq!(world.stats().last_route().unwrap().to_string(), route);
    };
    if !in_rank() {
        on_threads(3, Config::new(), |world| run(world, "peer"));
    }
    for (route, wanted) in
        [("staged", DeviceRoute::Staged), ("ipc", DeviceRoute::Ipc), ("nccl", DeviceRoute::Nccl)]
    {
        for ranks in [1, 3] {
            gpu_job(ranks, route).test(|| run(allcomm::init().unwrap(), route));
        }
        // NCCL refuses threads that share a GPU.
        if !in_rank() {
            let ranks = if wanted == DeviceRoute::Nccl { 1 } else { 3 };
            on_threads(ranks, Config::new().device_route(wanted), |world| run(world, route));
        }
    }
}

fn own_arrays(world: &Communicator, streams: &[Arc<CudaStream>; 2]) {
    let device = world.device().unwrap();
    let [src, mut dst] = streams.each_ref().map(|stream| {
        // SAFETY: cudarc's stream is in the primary context, and outlives the array.
        let stream = unsafe { Stream::from_raw(&device, stream.cu_stream().cast()) };
        DeviceArray::<f64>::zeros(&stream, LEN).unwrap()
    });
    for late in [0, 1] {
        let (address, value) = [(src.as_ptr(), 3.0), (dst.as_ptr(), -1.0)][late];
        slow_fill!(streams[late], &(address as u64), value);
        world.all_reduce(&src, &mut dst, Op::Sum).unwrap();
        assert!(dst.to_vec().unwrap() == vec![3.0 * world.size() as f64; LEN], "stream {late}");
    }
}

fn cudarc_slices(world: &Communicator, [first, second]: &[Arc<CudaStream>; 2]) {
    let size = world.size();
    let part = LEN / 4 - 1;
    let mut src = first.alloc_zeros::<f64>(LEN).unwrap();
    let mut dst = first.alloc_zeros::<f64>(LEN).unwrap();
    for (stream, value) in [(first, 2.0), (second, 5.0)] {
        // cudarc tracks a slice's use on another stream, and the call must honour that too.
        slow_fill!(stream, &mut src, value);
        world.all_reduce(&src, &mut dst, Op::Sum).unwrap();
        assert!(second.clone_dtoh(&dst).unwrap() == vec![value * size as f64; LEN]);
    }
    first.memset_zeros(&mut dst).unwrap();
    world.all_gather(&src.slice(3..3 + part), &mut dst.slice_mut(1..1 + size * part)).unwrap();
    let mut expected = vec![0.0; LEN];
    expected[1..1 + size * part].fill(5.0);
    assert!(first.clone_dtoh(&dst).unwrap() == expected);
}

/// Sends, halos, started calls and enqueued ones come after the kernel too.
fn other_forms(world: &Communicator, [first, second]: &[Arc<CudaStream>; 2]) {
    let me = world.rank();
    let size = world.size();
    let mut src = first.alloc_zeros::<f64>(LEN).unwrap();
    let mut dst = second.alloc_zeros::<f64>(LEN).unwrap();
    slow_fill!(first, &mut src, 1.0);
    world.send_receive(&src, (me + 1) % size, &mut dst, (me + size - 1) % size, 0).unwrap();
    assert!(second.clone_dtoh(&dst).unwrap() == vec![1.0; LEN]);

    let grid = Grid::new(world, [size * (LEN - 2)], [true]).unwrap();
    let mut halo = grid.halo(1, Stencil::Star).unwrap();
    halo.exchange(&mut src).unwrap();
    slow_fill!(second, &mut src, 4.0);
    halo.accumulate(&mut src, Op::Sum).unwrap();
    assert_eq!(first.clone_dtoh(&src).unwrap()[..3], [4.0, 8.0, 4.0]);

    slow_fill!(first, &mut src, 2.0);
    let (mut src, mut dst) = world.start_all_reduce(src, dst, Op::Sum).wait().unwrap();
    assert!(first.clone_dtoh(&dst).unwrap() == vec![2.0 * size as f64; LEN]);

    world.enqueue_all_reduce(&src, &mut dst, Op::Sum).unwrap();
    slow_fill!(first, &mut src, 3.0);
    world.enqueue_all_reduce(&src, &mut dst, Op::Sum).unwrap();
    // SAFETY: the stream is live.
    let is_idle =
        unsafe { cudarc::driver::sys::cuStreamQuery(second.cu_stream()) }.result().is_ok();
    // Ranks that share the GPU run their kernels in turn, so only one rank alone can tell.
    assert!(size > 1 || !is_idle);
    assert!(first.clone_dtoh(&dst).unwrap() == vec![3.0 * size as f64; LEN]);
    assert!(
        world.all_reduce_shaped(&dst, Op::Max).unwrap().to_vec().unwrap()[9] == 3.0 * size as f64
    );
}

/// The driver reuses addresses, and packs small allocations into blocks that are mapped as a whole.
#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_ipc_follows_memory_that_comes_and_goes() {
    gpu_job(3, "ipc").test(|| {
        let world = allcomm::init().unwrap();
        let stream = new_stream(&world);
        let small = |name| {
            let region = allcomm::Region::create(name, stream.device(), 400).unwrap();
            region.view::<u32>(&stream, 0, 100).unwrap()
        };
        let mut lasting = small("lasting");
        for round in 0..20 {
            let pool = allcomm::Pool::new(stream.device(), Default::default()).unwrap();
            let mut pooled = DeviceArray::zeros_in(&stream, 100, &pool).unwrap();
            for array in [&mut pooled, &mut small("passing"), &mut lasting] {
                array.copy_from_slice(&[round; 100]).unwrap();
                world.all_reduce_in_place(array, Op::Sum).unwrap();
                assert_eq!(array.to_vec().unwrap(), [3 * round; 100]);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_calls_wait_for_a_slow_kernel_on_another_stream() {
    on_every_route(|world, streams| {
        own_arrays(world, &streams);
        cudarc_slices(world, &streams);
        other_forms(world, &streams);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn mpi_gpu_a_capture_outlasts_enqueued_work() {
    use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL};

    gpu_job(1, "nccl").test(|| {
        let world = allcomm::init().unwrap();
        let context = CudaContext::new(world.device().unwrap().ordinal()).unwrap();
        let ours = context.new_stream().unwrap();
        let other = context.new_stream().unwrap();
        let mut array = ours.alloc_zeros::<f64>(LEN).unwrap();
        world.enqueue_all_reduce_in_place(&mut array, Op::Sum).unwrap();
        ours.synchronize().unwrap();
        other.begin_capture(GLOBAL).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(400));
        // SAFETY: the stream is live, and the handle can be written.
        unsafe { sys::cuStreamEndCapture(other.cu_stream(), &mut std::ptr::null_mut()) }
            .result()
            .unwrap();
        world.all_reduce_in_place(&mut array, Op::Sum).unwrap();
    });
}

/// Code that is generic over elements needs no other bound to write to a slice, or to lend one.
const _: fn(&Communicator, CudaSlice<f32>) -> allcomm::Result<()> = {
    fn generic<T: allcomm::Element>(
        world: &Communicator,
        mut slice: CudaSlice<T>,
    ) -> allcomm::Result<()> {
        world.all_reduce_in_place(&mut slice, Op::Sum)?;
        world.start_send(slice, 0, 0).wait().map(drop)
    }
    generic
};
