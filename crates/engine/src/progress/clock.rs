//! The time of one wait, and how it spends that time: spin, then yield, then sleep.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::Result;

use super::deadline::Deadline;
use crate::sys::interrupt;

/// Polls before the first yield, about 10 us. A rank that shares its core yields at once: there
/// the peer that it waits for can't run until it does.
pub(crate) const SPINS: u32 = 256;

/// After this long with no packet a rank sleeps between polls, for a sixty-fourth of that time and at most
/// [`MAX_NAP`], which lengthens no wait by more than 2%.
const SLEEP_AFTER: Duration = Duration::from_millis(20);
const MAX_NAP: Duration = Duration::from_millis(1);

/// A longer gap between two ticks means that this rank was itself suspended, and doesn't count.
const MAX_GAP: Duration = Duration::from_secs(1);

/// The waits stand in for those of another program's MPI calls.
static SERVES_MPI_PROGRAM: AtomicBool = AtomicBool::new(false);

/// From now on no wait naps, as none of MPI's does. Another rank's one-sided call may need this rank to poll MPI, which doesn't tell
/// us when it has served one.
#[cfg(all(feature = "mpi", feature = "cuda"))]
pub(crate) fn serve_mpi_program() {
    SERVES_MPI_PROGRAM.store(true, Relaxed);
}

pub(super) fn serves_mpi_program() -> bool {
    SERVES_MPI_PROGRAM.load(Relaxed)
}

#[derive(Default)]
pub(crate) struct Clock {
    last: Option<Instant>,
    pub waited: Duration,
    /// How much of that had passed when something last happened.
    stirred_at: Duration,
    /// And when the front end was last asked for signals.
    asked_at: Duration,
    pub deadline: Deadline,
}

impl Clock {
    /// Brings `waited` up to date. The first tick starts the clock.
    pub fn tick(&mut self) {
        let now = Instant::now();
        self.waited +=
            self.last.replace(now).map_or(Duration::ZERO, |last| now - last).min(MAX_GAP);
    }

    /// Fails if the front end wants the wait to end. No link may be locked.
    pub fn check_signals(&mut self) -> Result<()> {
        if self.waited - self.asked_at < interrupt::PERIOD {
            return Ok(());
        }
        self.asked_at = self.waited;
        interrupt::check()
    }

    /// Notes that packets are moving, which naps would slow to a crawl.
    pub fn stir(&mut self) {
        self.stirred_at = self.waited;
    }

    pub fn is_napping(&self) -> bool {
        self.waited - self.stirred_at > SLEEP_AFTER && !serves_mpi_program()
    }

    /// Gives up the CPU between two polls.
    pub fn rest(&self) {
        match self.is_napping() {
            true => thread::sleep(((self.waited - self.stirred_at) / 64).min(MAX_NAP)),
            false => thread::yield_now(),
        }
    }
}
