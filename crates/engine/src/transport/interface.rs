//! What the engine needs of anything that carries bytes between ranks.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use allcomm_types::plan::Plan;
use allcomm_types::{Error, Result};
use smallbox::SmallBox;

use super::shared_process::SharedProcess;
use crate::model::call::digest;

/// The ranks that one transport connects.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    /// This rank's number in the group.
    pub rank: usize,
    /// Each rank's number in the whole job.
    pub world_ranks: Arc<[u32]>,
    /// A hash that keeps the group's transfers apart from those of the job's other groups.
    pub context: u64,
}

impl Group {
    /// The group of a communicator that has no parent.
    pub fn root(rank: usize, world_ranks: Arc<[u32]>) -> Self {
        Self { rank, world_ranks, context: digest("world") }
    }

    /// The number that the group's `rank` has in the whole job.
    #[inline]
    pub fn in_job(&self, rank: usize) -> usize {
        self.world_ranks[rank] as usize
    }
}

/// A group that is made from some ranks of another.
pub(crate) struct Subgroup {
    pub group: Group,
    /// The number that its first rank has in the parent, which tells it from the other groups of the same split. The
    /// number in the job would not, where MPI has merged two jobs into one communicator.
    #[cfg_attr(not(feature = "mpi"), expect(dead_code))]
    pub first_in_parent: usize,
}

/// What a transport can do. The engine asks this, and never which transport it has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    /// Any thread may start and test transfers at any time.
    pub is_threaded: bool,
    /// It has collectives of its own, for the plans that [`Transport::has_collective`] accepts.
    pub has_collectives: bool,
    /// Every pair of ranks is connected from the start, so writing to all of them opens no connection.
    pub connects_all_pairs: bool,
    /// [`Transport::lost_ranks`] reports the processes that die. Without this, only those of the same node are found.
    pub reports_deaths: bool,
    /// No rank ends before all have left their communicators. So a rank's death fails the whole job.
    pub ranks_end_together: bool,
}

/// Memory that a transport's own collective may use in the place of one buffer.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
pub(crate) struct StandIn {
    pub address: *mut u8,
    /// The length in bytes, which is the same on all ranks.
    pub len: usize,
}

/// Carries bytes among the ranks of one [`Group`].
///
/// Transfers are matched as MPI matches them: by sender and tag, and in the order started.
pub(crate) trait Transport: Any + Debug + Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// What carries the bytes, for `allcomm info`.
    fn describe(&self) -> String;

    /// The network interface that it has chosen, and why, if that choice is its own.
    fn describe_interface(&self) -> Option<String> {
        None
    }

    /// The MPI library beneath it and its thread level, or why there is none, for `allcomm info`.
    fn describe_mpi(&self) -> String;

    /// Starts to send `len` bytes to rank `to`.
    ///
    /// # Safety
    /// The bytes stay valid and unchanged until the transfer is complete or withdrawn.
    unsafe fn send(&self, to: usize, tag: i32, src: *const u8, len: usize) -> Result<Transfer>;

    /// Starts to receive up to `len` bytes from one rank, or with `None` from any.
    ///
    /// # Safety
    /// The bytes stay valid and unused until the transfer is complete or withdrawn. No longer message can match, since
    /// Open MPI would write past the end.
    unsafe fn receive(
        &self,
        from: Option<usize>,
        tag: i32,
        dst: *mut u8,
        len: usize,
    ) -> Result<Transfer>;

    /// Makes the transport of a `subgroup`, if this rank is in one. All ranks call it together.
    fn split(&self, subgroup: Option<&Subgroup>) -> Result<Option<Box<dyn Transport>>>;

    /// The error of a call that comes after the end of the job.
    fn ended(&self) -> Error;

    /// Whether the calling thread may start and test transfers. It is asked only if the transport is not threaded.
    fn allows_this_thread(&self) -> bool {
        true
    }

    /// Starts and tests the transfers that have been [funneled](super::thread_level::funneling) to this thread, which it
    /// allows. Returns whether anything happened.
    fn serve_funnel(&self) -> bool {
        false
    }

    /// The job's ranks whose processes have ended, in the order noticed, leaving out the first `known`.
    fn lost_ranks(&self, _known: usize) -> Vec<u32> {
        Vec::new()
    }

    /// Why the group's `rank` has been lost, if something else than the end of its process is known to be the cause.
    fn why_lost(&self, _rank: usize) -> Option<String> {
        None
    }

    /// A number that changes while transfers are moving, if they move only as they are tested. A wait then takes no naps.
    fn activity(&self) -> u64 {
        0
    }

    /// What the ranks have in common, if they are the threads of one process.
    fn shared_process(&self) -> Option<&SharedProcess> {
        None
    }

    /// Whether it has a collective of its own that gets `plan` right. The answer is the same on all ranks.
    fn has_collective(&self, _plan: &Plan, _stand_in: StandIn, _reproducible: bool) -> bool {
        false
    }

    /// Runs `plan` as that collective, which blocks.
    ///
    /// # Safety
    /// `plan` is valid and has the group's rank and size, all ranks pass matching plans, and `stand_in` can be written.
    unsafe fn run_collective(
        &self,
        _plan: &Plan,
        _stand_in: StandIn,
        _reproducible: bool,
    ) -> Result<()> {
        unreachable!("the transport has no collectives")
    }

    /// Gives back what the group holds.
    ///
    /// # Safety
    /// The transport is never used again, nothing can still arrive on it, and it allows this thread.
    unsafe fn free(&self) {}

    /// Takes the place of [`free`](Self::free). Where it can, it hands what the group holds to a new transport, which a
    /// later group of the same ranks can use once all of them have done so.
    ///
    /// # Safety
    /// It could be freed, and all its transfers have been dropped.
    unsafe fn renew(&self) -> Option<Box<dyn Transport>> {
        // SAFETY: the caller has promised that it could be freed.
        unsafe { self.free() };
        None
    }

    /// Takes the place of [`free`](Self::free) where a failure may have left transfers that no rank will receive.
    /// Returns the work that is left to do.
    ///
    /// # Safety
    /// The transport is never used again, and every rank makes this call in the place of `free`. All its transfers have
    /// been dropped by the time that the sweep is advanced.
    unsafe fn sweep(&self) -> Option<Box<dyn Sweep>> {
        None
    }
}

/// A send or a receive that has been started. Its state lies inline, so starting one allocates nothing.
pub(crate) type Transfer = SmallBox<dyn Pending, [usize; 7]>;

/// What a transport keeps of one [`Transfer`].
pub(crate) trait Pending: Debug + Send {
    /// Makes progress, and says whether the transfer is complete. It then stays so.
    fn test(&mut self) -> Result<bool>;

    /// [`test`](Self::test) for a receive. It gives the number of bytes that came, once.
    fn received(&mut self) -> Result<Option<usize>> {
        unreachable!("a send receives nothing")
    }

    /// Whether dropping the transfer gives its memory back. MPI may keep hold of it, and the remaining methods serve only
    /// such a transport.
    fn withdraws_on_drop(&self) -> bool {
        true
    }

    /// Blocks until the transfer is complete. Nothing can interrupt this, so it must run under the watchdog.
    fn wait(&mut self) -> Result<()> {
        while !self.test()? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Ends a receive whose message is short enough to need nothing more from its sender. The transfer is dropped next.
    fn cancel(&mut self) {}

    /// Keeps the `memory` that an unfinished transfer uses, until its group has been swept or else for good.
    fn keep_aside(&self, memory: Box<dyn Any + Send>) {
        std::mem::forget(memory);
    }
}

/// The work of receiving the stray transfers that a failure has left in a group, which is then freed.
pub(crate) trait Sweep: Debug + Send {
    /// Returns whether the sweep is over. It never waits, and needs a thread that may start transfers.
    fn advance(&mut self) -> bool;
}
