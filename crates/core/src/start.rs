//! Getting a first communicator: of the launcher's processes, or of threads.

use std::panic::Location;

use allcomm_engine::raw::{self, Config};
use allcomm_types::Result;

use crate::communicator::Communicator;

/// Joins all the ranks that the launcher started. Without a launcher, that is this process alone.
///
/// All ranks call it together, and may call it again, for another communicator of all ranks. The job ends when the process
/// exits. A launcher that it can't serve is an error.
///
/// Under `allcomm run` and torchrun, or with `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT` set, it uses no MPI.
/// Otherwise, with the feature `mpi`, it starts MPI unless the program already has.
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

/// Joins `size` processes that some other scheduler has started, as the one numbered `rank`. It uses no MPI.
///
/// All ranks call it together. Each passes a few hundred bytes to `all_gather`, which must return the bytes of all ranks, in
/// rank order. Keep those from strangers, since the job's secret follows from them, and from `ALLCOMM_TOKEN` if that
/// is set, which it must then be on all ranks.
///
/// Ranks of one node share memory, and nodes talk over UCX. They use the interface of the default route, unless
/// `ALLCOMM_INTERFACE` names another.
///
/// ```
/// let world = allcomm::join(0, 1, allcomm::Config::new(), |own| Ok(vec![own]))?;
/// assert_eq!(world.size(), 1);
/// # Ok::<(), allcomm::Error>(())
/// ```
pub fn join(
    rank: usize,
    size: usize,
    config: Config,
    all_gather: impl FnOnce(Vec<u8>) -> Result<Vec<Vec<u8>>>,
) -> Result<Communicator> {
    raw::end_at_exit()?;
    raw::Communicator::join(rank, size, config, all_gather).map(Communicator::new)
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
