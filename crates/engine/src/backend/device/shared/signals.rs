//! The two ways in which streams meet, as the host sees them: whom they wait for, why they failed, and letting them go.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use allcomm_types::{Error, ErrorKind, Result};

use super::flags::Flags;
use super::kernel_status::KernelStatus;
use super::peer_set::Awaiting;

/// How the streams of ranks that share slabs meet.
#[derive(Debug)]
pub(crate) enum Signals {
    /// In a kernel that spins until its peers' kernels have come (`meet.cuh` in the device crate).
    Kernels(KernelStatus),
    /// By flags in pinned memory. Processes share a GPU by time slices, and a kernel that waits would use its slice up.
    Flags(Flags),
}

impl Signals {
    pub fn are_kernels(&self) -> bool {
        matches!(self, Self::Kernels(_))
    }

    pub fn awaiting(&self) -> Awaiting {
        match self {
            Self::Kernels(kernels) => kernels.awaiting(),
            Self::Flags(flags) => flags.awaiting(),
        }
    }

    /// The word that holds one more than the first rank to give up, or zero. That rank's stream may then pass on data that
    /// is wrong, so the word is written before the stream is released, and read after any result.
    #[inline]
    fn failed_rank(&self) -> &AtomicU32 {
        match self {
            Self::Kernels(kernels) => &kernels.failed_rank,
            Self::Flags(flags) => flags.failed_rank(),
        }
    }

    /// Fails if work has been given up, here or on a peer. The peers are these `ranks`, and this is `rank`.
    #[inline]
    pub fn check(&self, rank: usize, ranks: &[usize]) -> Result<()> {
        if let Self::Kernels(kernels) = self
            && let Some(failure) = kernels.failure()
        {
            return Err(kernels.explain(failure, rank, ranks));
        }
        let Some(failed) = self.failed_rank().load(SeqCst).checked_sub(1) else { return Ok(()) };
        let message = format!("rank {failed} gave up its enqueued work");
        Err(Error::new(ErrorKind::PeerFailed, message).blaming([failed as usize]))
    }

    /// Tells the peers that share memory with this `rank` that it has given up.
    pub fn announce_failure(&self, rank: usize) {
        // On one GPU, a kernel that gives up by itself has closed its peers' boards. Between GPUs it only stops arriving, so
        // the peers wait at their next meeting until the notice comes.
        if let Self::Kernels(kernels) = self
            && kernels.failure().is_some()
        {
            return;
        }
        // If another rank was first, it keeps the blame.
        let _ = self.failed_rank().compare_exchange(0, rank as u32 + 1, SeqCst, SeqCst);
    }

    /// Ends the waits so far, and the hold of a kernel that has given up. A peer's late flag can undo that, so it is
    /// repeated until the stream has drained.
    pub fn release(&self) {
        match self {
            Self::Kernels(kernels) => kernels.release(),
            Self::Flags(flags) => flags.release(),
        }
    }
}
