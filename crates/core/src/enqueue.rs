//! The collectives that only enqueue their work on a stream.

use allcomm_device::DeviceArray;
use allcomm_engine::raw::{Arguments, Collective};
use allcomm_types::{Op, Plain, Reducible, Result};

use crate::buffer::{BufferMut, OnDevice};
use crate::communicator::Communicator;

/// Stream-ordered collectives.
///
/// These return once the ranks have agreed, on the host, and the work is in the destination's stream, behind the source's.
/// Later work on either stream comes after it. They never wait for a stream, though a communicator's first sets up its
/// route. One rank may enqueue a call that another waits for.
///
/// If the work then fails or passes the deadline, the communicator ends. Its next call returns the error, and so does every
/// read of ours from those streams. If other code could read them, as a kernel of yours or cudarc can, the process ends
/// before the streams go on, unless the program has set [`Config::will_synchronize`](crate::Config::will_synchronize).
///
/// ```no_run
/// # let world = allcomm::init()?;
/// let stream = world.device()?.new_stream()?;
/// let mut gradient = allcomm::DeviceArray::<f32>::zeros(&stream, 1 << 20)?;
/// world.enqueue_all_reduce_in_place(&mut gradient, allcomm::Op::Avg)?;
/// // Kernels launched on `stream` now see the result.
/// world.synchronize()?;
/// # Ok::<(), allcomm::Error>(())
/// ```
impl Communicator {
    fn enqueue<T: Plain, S: OnDevice<T>>(
        &self,
        (collective, op, root): (Collective, Option<Op>, Option<usize>),
        src: Option<&S>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
    ) -> Result<()> {
        let are_foreign = dst.is_foreign() || src.is_some_and(S::is_foreign);
        let arguments = Arguments::new::<T>(collective, src.map(S::raw), dst.raw_mut());
        // SAFETY: the buffers are borrowed, and their later uses and their release follow their streams and any graph.
        unsafe { self.raw.enqueue(&Arguments { op, root, ..arguments }, are_foreign) }?;
        src.inspect(|src| S::note_read(src));
        dst.note_write();
        Ok(())
    }

    /// Waits for the calls and graphs that this rank has enqueued, and returns the error of any that has failed. It is not
    /// collective. For a graph that you launch yourself, first wait for its stream.
    pub fn synchronize(&self) -> Result<()> {
        self.raw.synchronize()
    }

    /// Enqueues an [`all_reduce`](Self::all_reduce).
    pub fn enqueue_all_reduce<T: Reducible>(
        &self,
        src: &impl OnDevice<T>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::AllReduce, Some(op), None), Some(src), dst)
    }

    /// Enqueues an [`all_reduce_in_place`](Self::all_reduce_in_place).
    pub fn enqueue_all_reduce_in_place<T: Reducible>(
        &self,
        buffer: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::AllReduce, Some(op), None), None::<&DeviceArray<T>>, buffer)
    }

    /// Enqueues a [`scan`](Self::scan).
    pub fn enqueue_scan<T: Reducible>(
        &self,
        src: &impl OnDevice<T>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::Scan, Some(op), None), Some(src), dst)
    }

    /// Enqueues an [`exclusive_scan`](Self::exclusive_scan).
    pub fn enqueue_exclusive_scan<T: Reducible>(
        &self,
        src: &impl OnDevice<T>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::ExclusiveScan, Some(op), None), Some(src), dst)
    }

    /// Enqueues an [`all_gather`](Self::all_gather).
    pub fn enqueue_all_gather<T: Plain>(
        &self,
        part: &impl OnDevice<T>,
        whole: &mut (impl OnDevice<T> + BufferMut<T>),
    ) -> Result<()> {
        self.enqueue((Collective::AllGather, None, None), Some(part), whole)
    }

    /// Enqueues a [`reduce_scatter`](Self::reduce_scatter).
    pub fn enqueue_reduce_scatter<T: Reducible>(
        &self,
        whole: &impl OnDevice<T>,
        part: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
    ) -> Result<()> {
        self.enqueue((Collective::ReduceScatter, Some(op), None), Some(whole), part)
    }

    /// Enqueues a [`broadcast`](Self::broadcast).
    pub fn enqueue_broadcast<T: Plain>(
        &self,
        buffer: &mut (impl OnDevice<T> + BufferMut<T>),
        root: usize,
    ) -> Result<()> {
        self.enqueue((Collective::Broadcast, None, Some(root)), None::<&DeviceArray<T>>, buffer)
    }

    /// Enqueues an [`all_gather_in_place`](Self::all_gather_in_place).
    pub fn enqueue_all_gather_in_place<T: Plain>(
        &self,
        whole: &mut (impl OnDevice<T> + BufferMut<T>),
    ) -> Result<()> {
        self.enqueue((Collective::AllGather, None, None), None::<&DeviceArray<T>>, whole)
    }

    /// Enqueues a [`reduce`](Self::reduce).
    pub fn enqueue_reduce<T: Reducible>(
        &self,
        src: &impl OnDevice<T>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.enqueue((Collective::Reduce, Some(op), Some(root)), Some(src), dst)
    }

    /// Enqueues a [`reduce_in_place`](Self::reduce_in_place).
    pub fn enqueue_reduce_in_place<T: Reducible>(
        &self,
        buffer: &mut (impl OnDevice<T> + BufferMut<T>),
        op: Op,
        root: usize,
    ) -> Result<()> {
        self.enqueue((Collective::Reduce, Some(op), Some(root)), None::<&DeviceArray<T>>, buffer)
    }

    /// Enqueues a [`gather`](Self::gather).
    pub fn enqueue_gather<T: Plain>(
        &self,
        part: &impl OnDevice<T>,
        whole: &mut (impl OnDevice<T> + BufferMut<T>),
        root: usize,
    ) -> Result<()> {
        self.enqueue((Collective::Gather, None, Some(root)), Some(part), whole)
    }

    /// Enqueues a [`scatter`](Self::scatter).
    pub fn enqueue_scatter<T: Plain>(
        &self,
        whole: &impl OnDevice<T>,
        part: &mut (impl OnDevice<T> + BufferMut<T>),
        root: usize,
    ) -> Result<()> {
        self.enqueue((Collective::Scatter, None, Some(root)), Some(whole), part)
    }

    /// Enqueues an [`all_to_all`](Self::all_to_all).
    pub fn enqueue_all_to_all<T: Plain>(
        &self,
        src: &impl OnDevice<T>,
        dst: &mut (impl OnDevice<T> + BufferMut<T>),
    ) -> Result<()> {
        self.enqueue((Collective::AllToAll, None, None), Some(src), dst)
    }
}
