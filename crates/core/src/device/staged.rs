//! The `staged` route: gives the fallback crate its pinned memory and its host exchange.

use allcomm_device::{Device, Pinned};
use allcomm_fallback::{Exchange, Ring, Stager};
use allcomm_shm::{Header, Segment};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::config::Settings;
use crate::engine::{Outcome, Stop, confirm};
use crate::host::{Host, share_segment};
use crate::link::Waiter;
use crate::mpi::Comm;
use crate::route::Route;

/// The ring is shared where host arrays go through shared memory and every rank can pin it.
pub(super) fn set_up(
    comm: &Comm,
    host: &Host,
    device: &Device,
    settings: &Settings,
) -> Outcome<Stager> {
    let (rank, ranks) = (comm.rank(), comm.size());
    if host.choice().is_some_and(|choice| choice.route == Route::Shm) {
        let slot = Ring::slot_size(ranks, true, settings.chunk_size);
        let (size, own) = Ring::shared_extent(rank, ranks, slot);
        // Pinning touches every page, so it waits until each rank has placed its own.
        let reserve = |segment: Segment| segment.reserve(own).map(|()| segment);
        let shared = share_segment(comm, comm, size, reserve).and_then(|segment| {
            // SAFETY: the segment stays mapped until it is dropped.
            let pinned = unsafe { Pinned::existing(device, segment.as_ptr(), size, segment) };
            confirm(
                comm,
                pinned.and_then(|pinned| Stager::new(device, Ring::shared(pinned, ranks, slot))),
            )
        });
        if !matches!(shared, Err(Stop::Refused(_))) {
            return shared;
        }
    }
    let ring = Ring::private(device, Ring::slot_size(ranks, false, settings.chunk_size));
    confirm(comm, ring.and_then(|ring| Stager::new(device, ring)))
}

/// Each round is a host call, headers and all: its waits then notice a rank whose GPU has failed.
pub(super) struct Rounds<'a, 'w> {
    pub comm: &'a Comm,
    pub host: &'a mut Host,
    pub waiter: &'a mut Waiter<'w>,
}

impl Exchange for Rounds<'_, '_> {
    unsafe fn run(&mut self, plan: &Plan) -> Result<()> {
        // SAFETY: the contract of `Exchange`. The call as a whole has been agreed.
        unsafe { self.host.run(self.comm, &Header::default(), plan, self.waiter) }.map(drop)
    }
}
