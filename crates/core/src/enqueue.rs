//! The collectives that only enqueue their work on a stream.

use allcomm_device::DeviceArray;
use allcomm_engine::raw::{Arguments, Collective};
use allcomm_types::{Element, Op, Result};

use crate::buffer::{BufferMut, OnDevice};
use crate::communicator::Communicator;

/// Stream-ordered collectives.
///
/// On the `nccl` route these return once the ranks have agreed, on the host, and the work is in the
/// destination's stream, behind the source's. Later work on either stream comes after it. If that
/// work then fails or passes the deadline, there is no call to return the error from, so it is
/// printed and the job ends.
///
/// The other routes need the CPU throughout, so there they are the plain calls.
///
/// ```no_run
/// # let world = allcomm::init()?;
/// let stream = world.device()?.new_stream()?;
/// let mut gradient = allcomm::DeviceArray::<f32>::zeros(&stream, 1 << 20)?;
/// world.enqueue_all_reduce_in_place(&mut gradient, allcomm::Op::Avg)?;
/// // Kernels launched on `stream` now see the result.
/// stream.synchronize()?;
/// # Ok::<(), allcomm::Error>(())
/// ```
impl Communicator {
    fn enqueue<T: Element, S: OnDevice<T>>(
        &self,
        (collective, op, root): (Collective, Option<Op>, Option<usize>),
        src: Option<&S>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
    ) -> Result<()> {
        let arguments = Arguments::new::<T>(collective, src.map(S::raw), dst.raw_mut());
        // SAFETY: the buffers are borrowed, and their later uses and their release follow their streams.
        unsafe { self.raw.enqueue(&Arguments { op, root, ..arguments }) }?;
        src.inspect(|src| S::note_read(src));
        dst.note_write();
        Ok(())
    }

    /// Enqueues an [`all_reduce`](Self::all_reduce).
    pub fn enqueue_all_reduce<T: Element>(
        &self,
        src: &impl OnDevice<T>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::AllReduce, Some(op), None), Some(src), dst)
    }

    /// Enqueues an [`all_reduce_in_place`](Self::all_reduce_in_place).
    pub fn enqueue_all_reduce_in_place<T: Element>(
        &self,
        buffer: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::AllReduce, Some(op), None), None::<&DeviceArray<T>>, buffer)
    }

    /// Enqueues an [`all_gather`](Self::all_gather).
    pub fn enqueue_all_gather<T: Element>(
        &self,
        part: &impl OnDevice<T>,
        whole: &mut (impl OnDevice<T> + BufferMut<T>),
    ) -> Result<()> {
        self.enqueue((Collective::AllGather, None, None), Some(part), whole)
    }

    /// Enqueues a [`reduce_scatter`](Self::reduce_scatter).
    pub fn enqueue_reduce_scatter<T: Element>(
        &self,
        whole: &impl OnDevice<T>,
        part: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::ReduceScatter, Some(op), None), Some(whole), part)
    }

    /// Enqueues a [`broadcast`](Self::broadcast).
    pub fn enqueue_broadcast<T: Element>(
        &self,
        buffer: &mut (impl OnDevice<T> + BufferMut<T>),
        root: usize,
    ) -> Result<()> {
        self.enqueue((Collective::Broadcast, None, Some(root)), None::<&DeviceArray<T>>, buffer)
    }
}
