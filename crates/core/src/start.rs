//! Getting a first communicator: of the launcher's processes, or of threads.

use std::panic::Location;

use allcomm_engine::raw::{self, Config};
use allcomm_types::Result;

use crate::communicator::Communicator;

/// Joins all the ranks that the launcher started. Without a launcher, that is this process alone.
///
/// All ranks call it together. It starts MPI unless the program already has, and then ends it when
/// the process exits. It may be called again, for another communicator of all ranks.
///
/// The ranks' calls are paired in the order made. So call it on one thread, and give other threads a
/// [`duplicate`](Communicator::duplicate) each. It is a [`Mismatch`](crate::ErrorKind::Mismatch) if the threads that
/// meet have different names, or if two threads of a process have the same name and make the call at the same place.
#[track_caller]
pub fn init() -> Result<Communicator> {
    init_with(Config::new())
}

/// [`init`], with settings that win over the environment's.
///
/// ```
/// use std::time::Duration;
///
/// let config = allcomm::Config::new().reproducible(true).timeout(Duration::from_secs(600));
/// let world = allcomm::init_with(config)?;
/// # Ok::<(), allcomm::Error>(())
/// ```
#[track_caller]
pub fn init_with(config: Config) -> Result<Communicator> {
    raw::Communicator::init(config, Location::caller()).map(Communicator::new)
}

/// Runs `body` on so many `ranks`, from 1 to 1024, each a thread of this process, and returns their values
/// in rank order. It needs no launcher and never starts MPI, and several can run at once.
///
/// Everything works as it does between processes, but for the MPI handles. Each thread takes a GPU of its own
/// while there are enough.
///
/// ```
/// let sums = allcomm::run_threads(4, |world| world.all_reduce_scalar(world.rank(), allcomm::Op::Sum))?;
/// assert_eq!(sums, [6; 4]);
/// # Ok::<(), allcomm::Error>(())
/// ```
///
/// # Errors
/// A rank that fails, panics or returns early gives an error at once to those that wait for it. When all have
/// ended, this returns the first cause rather than those consequences. A timeout is an error even if the
/// ranks ignore it, and so is a message that is lost.
///
/// # Panics
/// With the panic of a rank, if that is the first cause.
pub fn run_threads<T: Send>(
    ranks: usize,
    body: impl Fn(Communicator) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    run_threads_with(ranks, Config::new(), body)
}

/// [`run_threads`], with settings that win over the environment's.
pub fn run_threads_with<T: Send>(
    ranks: usize,
    config: Config,
    body: impl Fn(Communicator) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    raw::run_threads(ranks, config, |world| body(Communicator::new(world)))
}
