//! The barrier's case: no rank may leave it before a late one has entered.

use std::thread;
use std::time::Duration;

use allcomm::Communicator;

use crate::job::Job;

/// The late rank looks this many times, a millisecond apart, for ranks that have left.
const LOOKS: usize = 10;

/// Checks one barrier, which the `late` rank enters last. All ranks call this together.
///
/// Each other rank signals `late` on leaving the barrier. A signal that arrives before `late` has
/// entered proves a fault, with no clocks to compare.
pub fn check(job: &Job, world: &Communicator, late: usize) -> Result<(), String> {
    if world.rank() != late {
        let outcome = world.barrier();
        job.send_signal(late);
        return outcome.map_err(|error| error.to_string());
    }
    let early_leaver = look_for_signal(job);
    let outcome = world.barrier();
    for _ in 1..world.size() {
        job.receive_signal();
    }
    outcome.map_err(|error| error.to_string())?;
    match early_leaver {
        Some(rank) => Err(format!("rank {rank} left before this rank entered")),
        None => Ok(()),
    }
}

fn look_for_signal(job: &Job) -> Option<usize> {
    for _ in 0..LOOKS {
        thread::sleep(Duration::from_millis(1));
        if let Some(sender) = job.probe_signal() {
            return Some(sender);
        }
    }
    None
}
