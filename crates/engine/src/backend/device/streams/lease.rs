//! How long a rank may trust its GPU's results without listening for other ranks' failures.
//!
//! An NCCL kernel that is aborted stops waiting, but goes on sending. Its peers' kernels then finish on wrong data, and
//! nothing on their GPUs shows it. An extra collective for each call would show it, at twice the cost of a short one. So the
//! ranks use time instead:
//!
//! - A rank whose work fails sends the others a *notice*, and lets its kernels go only a [grace] period later.
//! - A rank trusts a result only while it holds a *lease*, which lasts [`TERM`] from a moment at which no notice had come.
//!
//! The term is shorter than the grace, so wrong data can't arrive during a lease. A rank that is suspended for longer than
//! the term finds its lease over, and listens before it trusts anything.
//!
//! Where the notice can't be sent, or some rank couldn't read it outside its own calls, the process ends and NCCL is never
//! aborted. A dead process sends nothing.
//!
//! With more than one rank, `nccl` and `ipc+nccl` have a lease. So do processes on `peer`: they share no host memory in
//! which a peer's failure would show, as threads do, so only a notice tells them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long a lease lasts. What is left of the grace is the time for a notice to travel.
const TERM: Duration = Duration::from_millis(600);

const SHORTEST_GRACE: Duration = Duration::from_secs(1);

/// In a large job a notice is passed on from rank to rank, by each one's monitor.
const GRACE_PER_HOP: Duration = Duration::from_millis(300);

/// How long a rank of a communicator of that `size` holds its streams after it has sent the notice of a failure.
pub(crate) fn grace(size: usize) -> Duration {
    (GRACE_PER_HOP * size.ilog2()).max(SHORTEST_GRACE)
}

/// One rank's lease on one communicator.
#[derive(Debug)]
pub(crate) struct Lease {
    epoch: Instant,
    /// The nanoseconds from the epoch to the last moment at which no notice had come.
    renewed: AtomicU64,
    /// Whether every rank can send and read notices while its program is outside our calls.
    pub do_notices_travel: bool,
}

impl Lease {
    /// Starts a lease, for a communicator that has launched nothing yet.
    pub fn new(do_notices_travel: bool) -> Self {
        Self { epoch: Instant::now(), renewed: AtomicU64::new(0), do_notices_travel }
    }

    /// Notes that no notice of a failure had come by `moment`.
    pub fn renew(&self, moment: Instant) {
        let since_epoch = moment.saturating_duration_since(self.epoch);
        self.renewed.fetch_max(since_epoch.as_nanos() as u64, Relaxed);
    }

    #[inline]
    fn age(&self) -> Duration {
        let renewed = Duration::from_nanos(self.renewed.load(Relaxed));
        self.epoch.elapsed().saturating_sub(renewed)
    }

    #[inline]
    pub fn is_valid(&self) -> bool {
        self.age() < TERM
    }

    /// Whether too little of the term is left for the monitor to take over the renewals.
    #[inline]
    pub fn is_expiring(&self) -> bool {
        self.age() > TERM / 4
    }
}
