//! The first call of a communicator that has no parent among ours.

use allcomm_types::Result;
use allcomm_types::trace::Timing;

use super::communicator::Communicator;
use crate::backend::segments::set_up_rings;
use crate::model::call::{Call, Collective, digest};
use crate::model::config::{Config, DeviceRoute};
use crate::model::outcome::Outcome;
use crate::model::route::Route;
use crate::model::settings::Settings;
use crate::model::variables::{environment, misspelt};
use crate::progress::member::Member;
use crate::progress::team::Team;
use crate::sys::output::warn;
use crate::sys::timeline::{self, Timeline};

/// The settings, or the defaults and an error. A rank whose settings are bad carries on, to tell the others.
pub(super) fn resolve(config: Config) -> (Settings, Result<()>) {
    match Settings::resolve(config, environment) {
        Ok(settings) => (settings, Ok(())),
        Err(error) => (Settings::default(), Err(error)),
    }
}

/// Compares the settings, which this rank has `resolved`, runs a further `check`, and sets up the routes.
pub(super) fn join(
    member: Member,
    resolved: Result<()>,
    has_messages: bool,
    check: impl FnOnce(Team) -> Outcome<()>,
) -> Result<Communicator> {
    let world = Communicator::new(member);
    let member @ Member { job, settings, placement, .. } = world.member();
    if world.rank() == 0 {
        warn_of_variables();
    }
    if settings.stats || settings.trace.is_some() {
        job.timing.get_or_init(Timing::start);
    }
    let needs_route = settings.device_route != DeviceRoute::Auto;
    let common = settings.common();
    let prepare = |origin| {
        resolved?;
        (needs_route || settings.device.is_some()).then(|| placement.device()).transpose()?;
        if let Some(path) = settings.trace.as_ref().filter(|_| job.timeline.get().is_none()) {
            let _ = job.timeline.set(Timeline::new(path, origin, world.local_rank() == 0)?);
            job.recorder.keep_events();
        }
        Ok(())
    };
    member.link.control().reports_waits =
        settings.stats && job.rank == 0 && world.size() == job.ranks;
    let call = Call { digest: digest(&common) as u32, ..Call::bare(Collective::Init) };
    world.perform(&call, |engine| {
        check(engine.team())?;
        let local = prepare(engine.team().broadcast(timeline::now(), 0)?);
        engine.agree(&call, local, &common)?;
        engine.set_up_host()?;
        if has_messages && !engine.host().is_on(Route::Mpi) {
            set_up_rings(engine.team())?;
        }
        if needs_route { engine.set_up_devices().map(drop) } else { Ok(()) }
    })?;
    Ok(world)
}

fn warn_of_variables() {
    static LOOKED: std::sync::Once = std::sync::Once::new();
    LOOKED.call_once(|| {
        std::env::vars_os()
            .filter_map(|(name, _)| misspelt(name.to_str()?))
            .for_each(|text| warn(&text))
    });
}
