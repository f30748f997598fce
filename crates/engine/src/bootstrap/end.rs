//! The one way in which a job ends: close its communicators, wait for the other ranks, and write its reports.

use std::time::Duration;

use allcomm_types::Result;

use crate::progress::job::Job;
use crate::progress::waits::clock::Clock;

/// How long one kind of rank waits for the others at the end of its job.
pub(super) trait Ending {
    fn job(&self) -> &Job;

    /// Makes sure that the next poll sees all that has been sent to this rank.
    fn catch_up(&self) {}

    /// Whether the rank may stop waiting after this `poll`. An error ends the wait at once, with nothing written.
    fn may_end(&mut self, poll: EndingPoll) -> Result<bool>;

    /// Gives up whatever is left, once the wait is over.
    fn give_up_rest(&self) {}
}

/// What one poll of the wait has found.
#[derive(Clone, Copy)]
pub(super) struct EndingPoll {
    /// No call is using any of the job's communicators, so all are closed.
    pub is_closed: bool,
    /// Nothing was being released in the background as the poll began.
    pub was_clean: bool,
    /// A packet has come or gone.
    pub has_moved: bool,
    /// How long the wait has lasted.
    pub waited: Duration,
}

/// Ends the jobs of these `endings`, which all belong to this process.
pub(super) fn wind_down(endings: &mut [impl Ending]) -> Result<()> {
    let mut clock = Clock::default();
    loop {
        clock.tick();
        let mut may_all_end = true;
        for ending in endings.iter_mut() {
            let poll = poll_once(ending, clock.waited);
            if poll.has_moved {
                clock.note_activity();
            }
            may_all_end &= ending.may_end(poll)?;
        }
        if may_all_end {
            break;
        }
        clock.back_off();
    }
    for ending in endings {
        ending.give_up_rest();
        ending.job().write_reports();
    }
    Ok(())
}

fn poll_once(ending: &impl Ending, waited: Duration) -> EndingPoll {
    let job = ending.job();
    let was_clean = job.cleanup.is_done();
    ending.catch_up();
    let is_closed = job.close_open();
    let have_busy_moved = job.progress();
    let have_closed_moved = job.collect(usize::MAX);
    EndingPoll { is_closed, was_clean, has_moved: have_busy_moved || have_closed_moved, waited }
}
