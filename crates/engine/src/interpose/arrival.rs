//! Waiting for all ranks of one of the program's communicators, before we have state for it.

use mpi::ffi;

use crate::progress::waits::blame::{Blame, Stalled};
use crate::progress::waits::clock::Clock;
use crate::progress::waits::deadline::Deadline;
use crate::progress::waits::waiter::SENDS_AFTERWARDS;
use crate::sys::exit::abort;
use crate::sys::limits::Limits;
use crate::transport::mpi::handle::Handle;

/// Makes a barrier on `comm`, and says why it waits if that takes long. MPI can't cancel it, so the timeout ends the job.
pub(super) fn await_all(comm: Handle, world_rank: usize, limits: Limits) {
    // SAFETY: the constant is never written.
    let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
    // SAFETY: the communicator is live, and the request can be written. After an error it stays null, and the next call fails too.
    unsafe { ffi::PMPI_Ibarrier(ffi::MPI_Comm(comm.to_raw() as _), &mut request) };
    let mut clock = Clock::default();
    let mut deadline = Deadline::default();
    loop {
        let mut is_over = 0;
        // SAFETY: the request is live or null, and the flag can be written.
        let code = unsafe { ffi::PMPI_Test(&mut request, &mut is_over, ffi::RSMPI_STATUS_IGNORE) };
        if code != 0 || is_over != 0 {
            return;
        }
        clock.tick();
        let blame = |_| {
            let awaited = format!(
                "the other ranks in a communicator's first collective, which sets it up; {SENDS_AFTERWARDS}"
            );
            Blame::new(Stalled::FirstCollective { world_rank }, awaited)
        };
        if let Err(timeout) = deadline.enforce(limits, clock.waited, None, blame) {
            abort(1, &format!("{timeout:?}"));
        }
        clock.rest();
    }
}
