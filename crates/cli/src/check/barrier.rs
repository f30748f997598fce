//! The barrier's case: no rank may leave it before a late one has entered.

use std::thread;
use std::time::Duration;

use allcomm::Communicator;

use crate::job::Job;

/// The late rank looks this many times, a millisecond apart, for ranks that have left.
const LOOKS: usize = 10;

/// Each rank signals `late` on leaving the barrier, so a signal that arrives before `late` has
/// entered proves a fault, with no clocks to compare. All ranks call this together.
pub fn holds_for(job: &Job, world: &Communicator, late: usize) -> Result<(), String> {
    if world.rank() != late {
        let outcome = world.barrier();
        job.send_signal(late);
        return outcome.map_err(|error| error.to_string());
    }
    let escaped = (0..LOOKS).find_map(|_| {
        thread::sleep(Duration::from_millis(1));
        job.waiting_signal()
    });
    let outcome = world.barrier();
    (1..world.size()).for_each(|_| job.receive_signal());
    outcome.map_err(|error| error.to_string())?;
    escaped.map_or(Ok(()), |rank| Err(format!("rank {rank} left before this rank entered")))
}
