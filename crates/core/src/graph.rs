//! CUDA graphs of enqueued calls.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;

use allcomm_device::Stream;
use allcomm_engine::raw;
use allcomm_types::{Error, Result};

use crate::communicator::Communicator;

/// One stream's work, from [`Communicator::capture`], which can be launched any number of times at the cost of one launch.
///
/// It keeps its communicator open, and the memory of the arrays that allcomm's calls in it use. So the arrays, the graph
/// and the communicator may be dropped in any order, even while a launch runs.
pub struct Graph {
    raw: raw::Graph,
    /// Launches from two threads at once would meet the other ranks' in an order that is left to chance.
    not_sync: PhantomData<Cell<()>>,
}

impl Communicator {
    /// Records the work that `body` puts in `stream`, and runs none of it. All ranks call it together.
    ///
    /// That work is any `enqueue_` calls of this communicator and its halos on arrays of that stream, and kernels of your own, whose arrays you must keep. A call
    /// that would wait for the stream is an error.
    ///
    /// ```no_run
    /// # let world = allcomm::init()?;
    /// let stream = world.device()?.new_stream()?;
    /// let mut value = allcomm::DeviceArray::from_slice(&stream, &[1.0])?;
    /// let graph = world.capture(&stream, || {
    ///     (0..10).try_for_each(|_| world.enqueue_all_reduce_in_place(&mut value, allcomm::Op::Sum))
    /// })?;
    /// graph.launch()?;
    /// graph.launch()?;
    /// world.synchronize()?;
    /// assert_eq!(value.to_vec()?, [(world.size() as f64).powi(20)]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) on all ranks, before `body` is called, unless the route is `peer` or
    /// `nccl`, or if more ranks share a GPU than `CUDA_DEVICE_MAX_CONNECTIONS`, which is 8 by default. A call in `body` on a cudarc slice is an error too, since the graph can't keep that alive.
    pub fn capture<E: From<Error>>(
        &self,
        stream: &Stream,
        body: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        let capturing = self.raw.begin_capture(stream)?;
        body()?;
        Ok(Graph { raw: capturing.finish()?, not_sync: PhantomData })
    }
}

impl Graph {
    /// Enqueues the work again, on the same arrays. All ranks call it together, like an `enqueue_` call.
    ///
    /// # Errors
    /// [`Mismatch`](crate::ErrorKind::Mismatch), with nothing enqueued, unless the ranks' graphs were captured together.
    pub fn launch(&self) -> Result<()> {
        self.raw.launch()
    }

    /// The stream that was captured, and that it runs on.
    pub fn stream(&self) -> &Stream {
        self.raw.stream()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph(on {:?})", self.stream().device())
    }
}
