//! The calls that only wait: for the other ranks, or for this rank's streams.

use allcomm_types::Result;

use crate::communicator::Communicator;
use crate::request::Request;

impl Communicator {
    /// Returns once every rank has called it. It doesn't wait for any stream.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// world.barrier()?;
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn barrier(&self) -> Result<()> {
        self.raw.barrier()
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

    /// Waits for the calls and graphs that this rank has enqueued, and returns the error of any that has failed. It is not
    /// collective. For a graph that you launch yourself, first wait for its stream.
    pub fn synchronize(&self) -> Result<()> {
        self.raw.synchronize()
    }
}
