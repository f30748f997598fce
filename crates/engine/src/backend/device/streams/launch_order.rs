//! Waiting for a call's place in the rank's [`LaunchOrder`], which spans all its communicators.

use std::time::Instant;

use allcomm_device::LaunchOrder;
use allcomm_types::Result;

use crate::progress::team::Team;
use crate::progress::waits::waiter::Awaited;
use crate::sys::output::warn;

/// Waits until the calls that the program has started before this one, on the rank's other communicators, are launched.
/// Each of those keeps its own deadline.
#[inline]
pub(crate) fn await_earlier_launches(team: Team) -> Result<()> {
    let launches = &team.member.job.launches;
    let Some(place) = launches.place_of(team.member.id()) else { return Ok(()) };
    let began = Instant::now();
    let mut warn_after = team.member.settings.limits.warn_after;
    let outcome = team.waiter().until(Awaited::Stream, || {
        if let Some(limit) = warn_after.take_if(|limit| began.elapsed() > *limit) {
            warn(&format!(
                "{}: rank {} has waited {limit:?} for a call that it started earlier on another communicator; {}",
                team.history.current(),
                team.comm().rank,
                LaunchOrder::RULE
            ));
        }
        Ok(launches.is_due(place))
    });
    outcome.map_err(LaunchOrder::explain)
}
