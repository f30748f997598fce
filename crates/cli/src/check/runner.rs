//! The memory that cases run in, and the calls themselves: the only code that is generic in the
//! element type.

use allcomm::{
    Buffer, BufferMut, Communicator, DeviceArray, DeviceView, DeviceViewMut, Element, Parts,
    Result, SharedArray, Stream,
};
use allcomm_device::Allocation;
use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use super::buffers::Buffers;
use super::case::{Case, Collective};
use super::digest::digest;

const SHARED: usize = 9 << 20;

/// Grows to the largest case, because allocating on a shared GPU is slow.
pub struct Runner {
    /// Aligned for every element type.
    host: Vec<u128>,
    /// Half the ranks use it in each case on the host, if it is long enough.
    shared: SharedArray<u8>,
    /// From our pool, and from outside it as another library's would be.
    device: Option<(DeviceArray<u8>, Allocation)>,
}

impl Runner {
    /// In device memory if there is a `stream`. All ranks call it together.
    pub fn new(world: &Communicator, stream: Option<&Stream>) -> Result<Self> {
        let device = stream
            .map(|stream| -> Result<_> {
                Ok((DeviceArray::zeros(stream, 0)?, Allocation::new(stream.device(), 0)?))
            })
            .transpose()?;
        Ok(Self {
            host: Vec::new(),
            shared: world.shared_array(if stream.is_some() { 0 } else { SHARED })?,
            device,
        })
    }

    /// Makes the call of `case` on `buffers`. Returns the call's outcome and the memory after it.
    pub fn run(
        &mut self,
        world: &Communicator,
        case: &Case,
        buffers: &Buffers,
    ) -> Result<(Result<()>, &[u8])> {
        let len = buffers.before.len();
        self.host.resize(self.host.len().max(len.div_ceil(size_of::<u128>())), 0);
        let host = &mut cast_slice_mut(&mut self.host)[..len];
        let Some((pooled, foreign)) = &mut self.device else {
            let is_shared = digest((case.seed, world.rank())).is_multiple_of(2);
            let host = self.shared.get_mut(..len).filter(|_| is_shared).unwrap_or(host);
            host.copy_from_slice(&buffers.before);
            return Ok((dispatch(world, case, buffers, Image::Host(host)), host));
        };
        let is_foreign = digest((case.seed, world.rank())).is_multiple_of(4);
        let stream = pooled.stream().clone();
        let base = if is_foreign {
            if foreign.size() < len {
                *foreign = Allocation::new(stream.device(), len.next_power_of_two())?;
            }
            foreign.as_ptr()
        } else {
            if pooled.len() < len {
                *pooled = DeviceArray::zeros(&stream, len.next_power_of_two())?;
            }
            pooled.as_mut_ptr()
        };
        // SAFETY: `base` starts `len` bytes or more of this stream's GPU, which `self` holds exclusively.
        // The last copy waits for the stream, so no work outlives the view.
        let mut device = unsafe { DeviceViewMut::from_raw_parts(base, len, &stream) };
        device.copy_from_slice(&buffers.before)?;
        let outcome = dispatch(world, case, buffers, Image::Device(device.view_mut(..)?));
        device.as_view().copy_to_slice(host)?;
        Ok((outcome, host))
    }
}

/// A copy of a case's `Buffers`, guards included, in the memory that the call takes.
enum Image<'a> {
    Host(&'a mut [u8]),
    Device(DeviceViewMut<'a, u8>),
}

fn dispatch(world: &Communicator, case: &Case, buffers: &Buffers, memory: Image) -> Result<()> {
    macro_rules! among {
        ($($type:ty),*) => {
            match case.element {
                $(<$type>::TYPE => typed::<$type>(world, case, buffers, memory),)*
                other => unreachable!("the check has no Rust type for {other}"),
            }
        };
    }
    among!(i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, Complex32, Complex64)
}

fn typed<T: Element + bytemuck::Pod>(
    world: &Communicator,
    case: &Case,
    buffers: &Buffers,
    memory: Image,
) -> Result<()> {
    let Buffers { src, dst, .. } = buffers;
    match memory {
        Image::Host(bytes) => {
            let (low, high) = bytes.split_at_mut(dst.start);
            let src: &[T] = cast_slice(&low[src.clone()]);
            let dst: &mut [T] = cast_slice_mut(&mut high[..dst.len()]);
            match (case.collective, case.op) {
                (Collective::AllReduceScalar, Some(op)) => {
                    world.all_reduce_scalar(src[0], op).map(|total| dst[0] = total)
                }
                (Collective::ReduceScalar, Some(op)) => {
                    let total = world.reduce_scalar(src[0], op, case.root)?;
                    assert_eq!(total.is_some(), !dst.is_empty(), "only the root gets a value");
                    dst.copy_from_slice(total.as_slice());
                    Ok(())
                }
                _ => call(world, case, buffers, src, dst),
            }
        }
        Image::Device(mut array) => {
            let base = array.as_mut_ptr();
            let stream = array.as_view().stream();
            let size = size_of::<T>();
            let at = |offset| base.wrapping_add(offset).cast::<T>();
            // SAFETY: the array is borrowed exclusively, and a case's buffers lie apart within it,
            // each a whole number of elements from its aligned start.
            let (src, mut dst) = unsafe {
                (
                    DeviceView::from_raw_parts(at(src.start), src.len() / size, stream),
                    DeviceViewMut::from_raw_parts(at(dst.start), dst.len() / size, stream),
                )
            };
            // In half the cases no rank enqueues, and in the others all do, or each as it likes.
            let toss = |rank: Option<usize>| digest((case.seed, rank, "enqueues")) % 4;
            match toss(None) == 0 || toss(None) == 1 && toss(Some(world.rank())) < 2 {
                true if !case.collective.varies() => {
                    enqueue(world, case, &src, &mut dst).and_then(|()| world.synchronize())
                }
                _ => call(world, case, buffers, &src, &mut dst),
            }
        }
    }
}

fn enqueue<T: Element>(
    world: &Communicator,
    case: &Case,
    src: &DeviceView<T>,
    dst: &mut DeviceViewMut<T>,
) -> Result<()> {
    let root = case.root;
    match (case.collective, case.in_place, case.op) {
        (Collective::AllReduce, false, Some(op)) => world.enqueue_all_reduce(src, dst, op),
        (Collective::AllReduce, true, Some(op)) => world.enqueue_all_reduce_in_place(dst, op),
        (Collective::ReduceScatter, false, Some(op)) => world.enqueue_reduce_scatter(src, dst, op),
        (Collective::AllGather, false, None) => world.enqueue_all_gather(src, dst),
        (Collective::AllGather, true, None) => world.enqueue_all_gather_in_place(dst),
        (Collective::Broadcast, true, None) => world.enqueue_broadcast(dst, root),
        (Collective::Reduce, false, Some(op)) => world.enqueue_reduce(src, dst, op, root),
        (Collective::Reduce, true, Some(op)) => world.enqueue_reduce_in_place(dst, op, root),
        (Collective::Gather, ..) => world.enqueue_gather(src, dst, root),
        (Collective::Scatter, ..) => world.enqueue_scatter(src, dst, root),
        (Collective::Scan, _, Some(op)) => world.enqueue_scan(src, dst, op),
        (Collective::ExclusiveScan, _, Some(op)) => world.enqueue_exclusive_scan(src, dst, op),
        (Collective::AllToAll, ..) => world.enqueue_all_to_all(src, dst),
        _ => unreachable!("there is no such call as {case}"),
    }
}

fn call<T: Element>(
    world: &Communicator,
    case: &Case,
    buffers: &Buffers,
    src: &(impl Buffer<T> + ?Sized),
    dst: &mut (impl BufferMut<T> + ?Sized),
) -> Result<()> {
    let [sent, received] = [&buffers.sent, &buffers.received]
        .map(|places| Parts::new(&places.counts, &places.offsets));
    let root = case.root;
    match (case.collective, case.in_place, case.op) {
        (Collective::AllReduce, false, Some(op)) => world.all_reduce(src, dst, op),
        (Collective::AllReduce, true, Some(op)) => world.all_reduce_in_place(dst, op),
        (Collective::ReduceScatter, false, Some(op)) => world.reduce_scatter(src, dst, op),
        (Collective::AllGather, false, None) => world.all_gather(src, dst),
        (Collective::AllGather, true, None) => world.all_gather_in_place(dst),
        (Collective::Broadcast, true, None) => world.broadcast(dst, root),
        (Collective::Reduce, false, Some(op)) => world.reduce(src, dst, op, root),
        (Collective::Reduce, true, Some(op)) => world.reduce_in_place(dst, op, root),
        (Collective::Gather, ..) => world.gather(src, dst, root),
        (Collective::Scatter, ..) => world.scatter(src, dst, root),
        (Collective::AllToAll, ..) => world.all_to_all(src, dst),
        (Collective::Scan, _, Some(op)) => world.scan(src, dst, op),
        (Collective::ExclusiveScan, _, Some(op)) => world.exclusive_scan(src, dst, op),
        (Collective::AllGatherVarying, ..) => world.all_gather_varying(src, dst, received),
        (Collective::GatherVarying, ..) => world.gather_varying(src, dst, received, root),
        (Collective::ScatterVarying, ..) => world.scatter_varying(src, sent, dst, root),
        (Collective::AllToAllVarying, ..) => world.all_to_all_varying(src, sent, dst, received),
        _ => unreachable!("there is no such call as {case}"),
    }
}
