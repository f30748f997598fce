//! The `staged` route: gives the fallback crate its pinned memory and its host exchange.

use allcomm_device::{Device, Pinned};
use allcomm_fallback::{HostCollectives, Ring, Stager};
use allcomm_shm::{Header, Segment};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::backend::host::routes::Host;
use crate::backend::segments::share_file;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::Route;
use crate::progress::team::Team;
use crate::progress::waiter::Waiter;

/// The ring is shared where host arrays go through shared memory and every rank can pin it.
pub(super) fn set_up(team: Team, host: &Host, device: &Device) -> Outcome<Stager> {
    let (rank, ranks, settings) = (team.comm().rank, team.comm().size(), &team.member.settings);
    if host.is_on(Route::Shm) {
        let slot = Ring::slot_size(ranks, true, settings.chunk_size);
        let (size, own) = Ring::shared_extent(rank, ranks, slot);
        // Pinning touches every page, so it waits until each rank has placed its own.
        let reserve = |segment: Segment| segment.reserve(own).map(|()| segment);
        let shared = share_file(team, size, reserve).and_then(|segment| {
            // SAFETY: the segment stays mapped until it is dropped.
            let pinned = unsafe { Pinned::existing(device, segment.as_ptr(), size, segment) };
            team.confirm(
                pinned.and_then(|pinned| Stager::new(device, Ring::shared(pinned, ranks, slot))),
            )
        });
        if !matches!(shared, Err(Stop::Refused(_))) {
            return shared;
        }
    }
    let ring = Ring::private(device, Ring::slot_size(ranks, false, settings.chunk_size));
    team.confirm(ring.and_then(|ring| Stager::new(device, ring)))
}

/// Each round is a host call, headers and all: its waits then notice a rank whose GPU has failed.
pub(super) struct Rounds<'a, 'w> {
    pub host: &'a mut Host,
    pub waiter: Waiter<'w>,
}

impl HostCollectives for Rounds<'_, '_> {
    unsafe fn run(&mut self, plan: &Plan) -> Result<()> {
        // SAFETY: the contract of `HostCollectives`. The call as a whole has been agreed.
        unsafe { self.host.run(&Header::default(), plan, &mut self.waiter) }.map(drop)
    }
}
