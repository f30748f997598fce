//! The `staged` route, through pinned host memory. The pipelines are in the fallback crate, and this gives them their memory
//! and their exchange on the host.
//!
//! Enqueued calls exchange on the proxy's thread, through a duplicate of the communicator. So the program's later calls
//! don't wait for them.

use std::sync::{Arc, Mutex};

use allcomm_device::{Device, Pinned};
use allcomm_fallback::{HostCollectives, HostRound, LaterCollectives, Ring, Stager};
use allcomm_shm::Segment;
use allcomm_types::plan::Plan;
use allcomm_types::{Error, ErrorKind, Result, lock};

use super::host_rounds::HostRounds;
use super::interface::{DeviceBackend, DeviceCall, StreamCall};
use crate::backend::device::shared::slabs::Closing;
use crate::backend::device::streams::drain::drain;
use crate::backend::device::streams::turn::Turn;
use crate::backend::host::routes::Host;
use crate::backend::segments::share_file;
use crate::model::call::Call;
use crate::model::history::History;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::Route;
use crate::progress::leaving::notice::Notice;
use crate::progress::member::Member;
use crate::progress::team::Team;
use crate::sys::cleanup::FreedInBackground;

#[derive(Debug)]
pub(super) struct StagedRoute {
    /// The pipeline of calls that wait.
    stager: Stager,
    enqueued_calls: EnqueuedCalls,
}

/// How the route runs a call that some rank has enqueued.
#[derive(Debug)]
enum EnqueuedCalls {
    /// There has been no such call yet.
    NotSetUp,
    /// The call waits all the same, because MPI forbids some rank a second thread.
    Wait,
    OnProxy(Arc<ProxyState>),
}

impl StagedRoute {
    /// Collective.
    pub fn set_up(team: Team, host: &Host, device: &Device) -> Outcome<Self> {
        let stager = set_up_stager(team, host, device)?;
        Ok(Self { stager, enqueued_calls: EnqueuedCalls::NotSetUp })
    }
}

impl DeviceBackend for StagedRoute {
    fn make_ready(&mut self, team: Team, device: &Device, call: &DeviceCall) -> Outcome<()> {
        if call.all_ranks_wait || !matches!(self.enqueued_calls, EnqueuedCalls::NotSetUp) {
            return Ok(());
        }
        self.enqueued_calls = match team.first_where(!team.comm().is_threaded())? {
            Some(_rank_without_threads) => EnqueuedCalls::Wait,
            None => EnqueuedCalls::OnProxy(Arc::new(ProxyState::set_up(team, device)?)),
        };
        Ok(())
    }

    fn drives_blocking_calls(&self) -> bool {
        true
    }

    unsafe fn run_from_host(
        &mut self,
        team: Team,
        host: &mut Host,
        device: &Device,
        call: &DeviceCall,
    ) -> Outcome<Option<Route>> {
        // SAFETY: the caller has a valid plan, whose arrays keep their streams alive.
        let fill_identity = || unsafe { call.fill_identity_now(device) };
        if call.all_ranks_wait {
            fill_identity()?;
        } else if matches!(self.enqueued_calls, EnqueuedCalls::Wait) {
            // SAFETY: the caller's arrays keep their streams alive.
            let drained = unsafe { drain(device, &call.arrays.streams) };
            team.all_ok(drained.and_then(|()| fill_identity()))?;
        } else {
            return Ok(None);
        }
        // SAFETY: the caller has valid and matching plans. The streams have been drained, above or by `prepare`, and the
        // agreement was the barrier that the stager needs.
        unsafe { self.stager.run(call.plan, &mut HostRounds::new(team, host)) }?;
        Ok(Some(Route::Staged))
    }

    unsafe fn enqueue(
        &mut self,
        turn: &mut Turn,
        _host: &mut Host,
        work: &StreamCall,
    ) -> Result<()> {
        let EnqueuedCalls::OnProxy(state) = &self.enqueued_calls else {
            unreachable!("the route has been made ready, and runs any other call from the host");
        };
        let device = turn.device;
        let stream = turn.stream();
        let mut rounds = ProxyRounds { turn, call: work.call, state };
        // SAFETY: the caller keeps the arrays and has matching plans. A turn's stream is live, and behind the earlier calls'
        // uses of the ring.
        unsafe { allcomm_fallback::enqueue(&state.ring, work.plan, device, stream, &mut rounds) }
    }

    fn other_scratch_bytes(&self) -> usize {
        let for_proxy = match &self.enqueued_calls {
            EnqueuedCalls::OnProxy(state) => state.ring.own_bytes(),
            EnqueuedCalls::NotSetUp | EnqueuedCalls::Wait => 0,
        };
        self.stager.scratch_bytes() + for_proxy
    }

    fn release(&mut self, _closing: Closing) {
        self.enqueued_calls = EnqueuedCalls::NotSetUp;
    }
}

/// Collective. Makes the pipeline of calls that wait. Its ring is shared if host arrays go through shared memory, and every
/// rank can pin it.
pub(super) fn set_up_stager(team: Team, host: &Host, device: &Device) -> Outcome<Stager> {
    if host.is_on(Route::Shm) {
        match set_up_shared_stager(team, device) {
            Err(Stop::Refused(_)) => {}
            outcome => return outcome,
        }
    }
    team.all_ok(private_ring(team, device).and_then(|ring| Stager::new(device, ring)))
}

fn set_up_shared_stager(team: Team, device: &Device) -> Outcome<Stager> {
    let ranks = team.comm().size();
    let slot = Ring::shared_slot_size(ranks, team.member.settings.chunk_size);
    let size = Ring::shared_size(ranks, slot);
    // Pinning touches every page, so it waits until each rank has placed its own.
    let segment = share_file(team, size, |segment: Segment| {
        segment.reserve(Ring::shared_part(team.comm().rank, ranks, slot))?;
        Ok(segment)
    })?;
    // SAFETY: the segment stays mapped until it is dropped, and the pin owns it.
    let pinned = unsafe { Pinned::existing(device, segment.as_ptr(), size, segment) };
    team.all_ok(pinned.and_then(|pinned| Stager::new(device, Ring::shared(pinned, ranks, slot))))
}

fn private_ring(team: Team, device: &Device) -> Result<Ring> {
    let slot = Ring::private_slot_size(team.comm().size(), team.member.settings.chunk_size);
    Ring::private(device, slot)
}

/// What the proxy's tasks use: a ring of their own, and the duplicate of the communicator.
#[derive(Debug)]
struct ProxyState {
    ring: Arc<FreedInBackground<Ring>>,
    duplicate: Mutex<Duplicate>,
}

impl ProxyState {
    /// Collective.
    fn set_up(team: Team, device: &Device) -> Outcome<Self> {
        let ring = team.all_ok(private_ring(team, device))?;
        let duplicate = Duplicate::set_up(team)?;
        let ring = FreedInBackground::new(ring, device, &team.member.job.cleanup);
        Ok(Self { ring, duplicate: Mutex::new(duplicate) })
    }
}

/// A communicator of the same ranks, for host arrays. Each round of an enqueued call is a call on it.
#[derive(Debug)]
struct Duplicate {
    member: Member,
    host: Host,
    history: History,
}

impl Duplicate {
    /// Collective.
    fn set_up(team: Team) -> Outcome<Self> {
        let all = Vec::from_iter(0..team.comm().size());
        let comm = team.comm().split(&all, team.history.number())?.expect("it is a member");
        let member = team.member.of_group(comm, &all);
        member.job.adopt(&member.shared_link);
        // It is made before its host route, so that it sends its close notice if that fails.
        let mut duplicate =
            Self { host: Host::new(member.comm()), member, history: History::new() };
        duplicate.host =
            Host::set_up(Team { member: &duplicate.member, history: &duplicate.history })?;
        Ok(duplicate)
    }

    /// Runs one round of `call`. If the proxy has not been given the `go_ahead`, it tells the other ranks instead.
    ///
    /// # Safety
    /// `round` is a valid plan on host memory, and all ranks pass matching ones.
    unsafe fn run(&mut self, call: &Call, round: &Plan, go_ahead: Result<()>) -> Result<()> {
        let heartbeat = &self.member.comm().heartbeat;
        self.history.begin(call);
        heartbeat.begin(call.collective, self.history.number());
        let team = Team { member: &self.member, history: &self.history };
        let mut rounds = HostRounds::new(team, &mut self.host);
        // SAFETY: the caller has a valid plan that matches the other ranks'.
        let outcome = go_ahead.and_then(|()| unsafe { rounds.run(round) });
        match &outcome {
            Ok(()) => heartbeat.end(),
            Err(error) => self.member.fail(error),
        }
        outcome
    }
}

impl Drop for Duplicate {
    fn drop(&mut self) {
        let member = &self.member;
        let rank = self.member.comm().rank;
        let cause =
            Error::new(ErrorKind::PeerLeft, format!("rank {rank} has left")).blaming([rank]);
        let misses = self.history.number() + 1;
        member.leave(Notice {
            misses,
            cause,
            orderly: true,
            follows_death: false,
            waited: Default::default(),
        });
        let host = std::mem::replace(&mut self.host, Host::new(member.comm()));
        member.job.close(member.shared_link.clone(), Box::new(host));
    }
}

/// The rounds of one enqueued call, each of which becomes a task of the proxy.
struct ProxyRounds<'a, 't> {
    turn: &'a mut Turn<'t>,
    call: Call,
    state: &'a Arc<ProxyState>,
}

/// One such task.
struct ProxyRound {
    state: Arc<ProxyState>,
    /// Its addresses lie in the state's ring.
    on_host: HostRound,
    call: Call,
    call_number: u64,
}

// SAFETY: the plan's addresses lie in the ring, which goes with it and which any thread may use.
unsafe impl Send for ProxyRound {}

impl ProxyRound {
    /// # Safety
    /// The plan is valid by now, and all ranks pass matching ones.
    unsafe fn run(&self, go_ahead: Result<()>) -> Result<()> {
        // SAFETY: the caller has a valid plan that matches the other ranks'.
        let outcome =
            unsafe { lock(&self.state.duplicate).run(&self.call, &self.on_host.plan(), go_ahead) };
        outcome.map_err(|error| error.during(self.call.numbered(self.call_number)))
    }
}

impl LaterCollectives for ProxyRounds<'_, '_> {
    unsafe fn run_later(&mut self, on_host: HostRound) -> Result<u32> {
        let ranks = on_host.plan().size;
        let call_number = self.turn.team.history.number();
        let round = ProxyRound { state: self.state.clone(), on_host, call: self.call, call_number };
        // SAFETY: the trait's caller promises matching plans, valid once the stream has come this far. The proxy goes ahead
        // only then.
        self.turn.run_on_proxy(0..ranks, move |go_ahead| unsafe { round.run(go_ahead) })
    }

    fn hold(&mut self, number: u32) -> Result<()> {
        self.turn.hold_for_task(number)
    }
}
