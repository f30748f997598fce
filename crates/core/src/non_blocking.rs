//! The non-blocking collectives, as users call them.

use allcomm_engine::raw::{Arguments, Collective};
use allcomm_types::{Op, Plain, Reducible};

use crate::buffer::{BufferMut, Owned};
use crate::communicator::Communicator;
use crate::request::Request;

/// Non-blocking collectives.
///
/// Each takes its buffers, returns at once, and advances on a thread of the communicator's while the
/// caller computes. That needs `MPI_THREAD_MULTIPLE`, which [`init`](crate::init) asks for. They run
/// in the order of all the communicator's collectives, and one rank's may meet another's blocking
/// form. A device array is used after the work on its stream so far, and alongside later work.
impl Communicator {
    /// Starts an [`all_reduce`](Self::all_reduce).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_all_reduce(vec![1usize; 4], vec![0; 4], allcomm::Op::Sum);
    /// // Compute something else.
    /// let (_mine, total) = request.wait()?;
    /// assert_eq!(total, [world.size(); 4]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_all_reduce<T: Reducible, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
        &self,
        src: S,
        dst: D,
        op: Op,
    ) -> Request<(S, D)> {
        // SAFETY: the request owns them.
        Request::new((src, dst), |(src, dst)| unsafe {
            self.raw.start(
                Arguments::new::<T>(Collective::AllReduce, Some(S::raw(src)), dst.raw_mut()).op(op),
            )
        })
    }

    /// Starts an [`all_reduce_in_place`](Self::all_reduce_in_place).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_all_reduce_in_place(vec![world.rank()], allcomm::Op::Min);
    /// assert_eq!(request.wait()?, [0]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_all_reduce_in_place<T: Reducible, B: Owned<T> + BufferMut<T>>(
        &self,
        buffer: B,
        op: Op,
    ) -> Request<B> {
        // SAFETY: the request owns it.
        Request::new(buffer, |buffer| unsafe {
            self.raw
                .start(Arguments::new::<T>(Collective::AllReduce, None, buffer.raw_mut()).op(op))
        })
    }

    /// Starts an [`all_gather`](Self::all_gather).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (_, ranks) = world.start_all_gather(vec![world.rank()], vec![0; world.size()]).wait()?;
    /// assert!(ranks.into_iter().eq(0..world.size()));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_all_gather<T: Plain, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
        &self,
        part: S,
        whole: D,
    ) -> Request<(S, D)> {
        // SAFETY: the request owns them.
        Request::new((part, whole), |(part, whole)| unsafe {
            self.raw.start(Arguments::new::<T>(
                Collective::AllGather,
                Some(S::raw(part)),
                whole.raw_mut(),
            ))
        })
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_reduce_scatter(vec![1; world.size()], vec![0], allcomm::Op::Sum);
    /// assert_eq!(request.wait()?.1, [world.size()]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_reduce_scatter<T: Reducible, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
        &self,
        whole: S,
        part: D,
        op: Op,
    ) -> Request<(S, D)> {
        // SAFETY: the request owns them.
        Request::new((whole, part), |(whole, part)| unsafe {
            let src = Some(S::raw(whole));
            let dst = part.raw_mut();
            self.raw.start(Arguments::new::<T>(Collective::ReduceScatter, src, dst).op(op))
        })
    }

    /// Starts a [`broadcast`](Self::broadcast).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.start_broadcast(vec![world.rank()], 0).wait()?, [0]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_broadcast<T: Plain, B: Owned<T> + BufferMut<T>>(
        &self,
        buffer: B,
        root: usize,
    ) -> Request<B> {
        // SAFETY: the request owns it.
        Request::new(buffer, |buffer| unsafe {
            self.raw.start(
                Arguments::new::<T>(Collective::Broadcast, None, buffer.raw_mut()).root(root),
            )
        })
    }

    /// Starts a [`barrier`](Self::barrier), which is over once every rank has called one. Like any collective it has
    /// `ALLCOMM_TIMEOUT` for that, not counting the time in [`Request::wait_timeout`] or [`wait_any_timeout`](crate::wait_any_timeout).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut all_done = world.start_barrier();
    /// while !all_done.test()? {
    ///     // Serve the other ranks' messages.
    /// }
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_barrier(&self) -> Request<()> {
        Request::new((), |()| self.raw.start_barrier())
    }
}
