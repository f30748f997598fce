//! The `staged` route: gives the fallback crate its pinned memory and its host exchange.
//!
//! Enqueued calls exchange on the proxy's thread, through a duplicate of the communicator. So the program's later calls
//! don't wait for them.

use std::sync::{Arc, Mutex};

use allcomm_device::driver::RawStream;
use allcomm_device::{Device, Pinned};
use allcomm_fallback::{HostCollectives, LaterCollectives, Ring, Stager};
use allcomm_shm::{Header, Segment};
use allcomm_types::plan::Plan;
use allcomm_types::{Error, ErrorKind, Result, lock};

use super::proxy::Proxy;
use super::rendezvous::Rendezvous;
use crate::backend::host::routes::Host;
use crate::backend::segments::share_file;
use crate::model::call::Call;
use crate::model::history::History;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::Route;
use crate::progress::leaving::notice::Notice;
use crate::progress::member::Member;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Waiter;
use crate::sys::cleanup::FreedInBackground;

/// The ring is shared where host arrays go through shared memory and every rank can pin it.
pub(crate) fn set_up(team: Team, host: &Host, device: &Device) -> Outcome<Stager> {
    let rank = team.comm().rank;
    let ranks = team.comm().size();
    let settings = &team.member.settings;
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
pub(crate) struct Rounds<'a, 'w> {
    pub host: &'a mut Host,
    pub waiter: Waiter<'w>,
}

impl HostCollectives for Rounds<'_, '_> {
    unsafe fn run(&mut self, plan: &Plan) -> Result<()> {
        // SAFETY: the contract of `HostCollectives`. The call as a whole has been agreed.
        unsafe { self.host.run(&Header::default(), plan, &mut self.waiter) }.map(drop)
    }
}

/// The ring and the duplicate of enqueued calls.
#[derive(Debug)]
pub(crate) struct Background {
    pub ring: Arc<FreedInBackground<Ring>>,
    duplicate: Mutex<Duplicate>,
}

#[derive(Debug)]
struct Duplicate {
    member: Member,
    host: Host,
    /// Each round is a call.
    history: History,
}

impl Background {
    /// Collective. `None` if MPI forbids some rank a second thread.
    pub fn set_up(team: Team, device: &Device) -> Outcome<Option<Arc<Self>>> {
        if team.first((!team.comm().is_threaded()).then_some(0u8))?.is_some() {
            return Ok(None);
        }
        let all = Vec::from_iter(0..team.comm().size());
        let chunk = team.member.settings.chunk_size;
        let ring = team.confirm(Ring::private(device, Ring::slot_size(all.len(), false, chunk)))?;
        let comm = team.comm().split(&all, team.history.number())?.expect("it is a member");
        let member = team.member.of_group(comm, &all);
        member.job.adopt(&member.shared_link);
        let mut duplicate =
            Duplicate { host: Host::new(member.comm()), member, history: History::new() };
        duplicate.host =
            Host::set_up(Team { member: &duplicate.member, history: &duplicate.history })?;
        let ring = FreedInBackground::new(ring, device, &team.member.job.cleanup);
        Ok(Some(Arc::new(Self { ring, duplicate: Mutex::new(duplicate) })))
    }
}

impl Duplicate {
    /// # Safety
    /// As for [`HostCollectives::run`].
    unsafe fn run(&mut self, call: &Call, plan: &Plan, is_ready: Result<()>) -> Result<()> {
        let heartbeat = &self.member.comm().heartbeat;
        self.history.begin(call);
        heartbeat.begin(call.collective, self.history.number());
        let waiter = Waiter::new(&self.member, &self.history);
        // SAFETY: the caller's promise.
        let outcome =
            is_ready.and_then(|()| unsafe { Rounds { host: &mut self.host, waiter }.run(plan) });
        outcome.inspect_err(|error| self.member.fail(error)).inspect(|()| heartbeat.end())
    }
}

impl Drop for Duplicate {
    fn drop(&mut self) {
        let member = &self.member;
        let rank = self.member.comm().rank;
        let cause =
            Error::new(ErrorKind::PeerLeft, format!("rank {rank} has left")).blaming([rank]);
        let misses = self.history.number() + 1;
        member.leave(Notice { misses, cause, orderly: true, waited: Default::default() });
        let host = std::mem::replace(&mut self.host, Host::new(member.comm()));
        member.job.close(member.shared_link.clone(), Box::new(host));
    }
}

/// The rounds of one enqueued call.
pub(crate) struct LaterRounds<'a> {
    pub team: Team<'a>,
    pub call: Call,
    pub background: &'a Arc<Background>,
    pub proxy: &'a mut Proxy,
    pub rendezvous: &'a Rendezvous,
    pub stream: RawStream,
}

/// A plan within the ring.
struct Round(Plan<'static>);

// SAFETY: the ring goes with it.
unsafe impl Send for Round {}

impl LaterCollectives for LaterRounds<'_> {
    unsafe fn run_later(&mut self, plan: Plan<'static>) -> Result<u32> {
        let background = self.background.clone();
        let round = Round(plan);
        let call = self.call;
        let number = self.team.history.number();
        let task = move |is_ready| {
            let round = &round;
            // SAFETY: the contract of `LaterCollectives`.
            unsafe { lock(&background.duplicate).run(&call, &round.0, is_ready) }
                .map_err(|error| error.during(call.numbered(number)))
        };
        // SAFETY: the stream is the call's.
        let number = unsafe { self.proxy.run_after(self.stream, task) }?;
        self.rendezvous.meet(self.team, 0..plan.size).map(|()| number)
    }

    fn hold(&mut self, number: u32) -> Result<()> {
        // SAFETY: the stream is the call's.
        unsafe { self.proxy.hold(self.stream, number) }
    }
}
