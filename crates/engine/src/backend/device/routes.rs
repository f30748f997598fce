//! Making a communicator's device route, and running a call on it.

use std::sync::Arc;
use std::time::Instant;

use allcomm_device::{Capture, Device, Executable, LaunchOrder, Launching};
use allcomm_fallback::Stager;
use allcomm_types::plan::Plan;
use allcomm_types::{Error, ErrorKind, Result};

use super::backlog::{Backlog, capture_of};
use super::ipc::Ipc;
use super::ipc_nccl::IpcNccl;
use super::lease::Lease;
use super::meetings::Meetings;
use super::nccl::Nccl;
use super::peer::Peer;
use super::proxy::Proxy;
use super::rendezvous::Rendezvous;
use super::staged::{self, Background, LaterRounds, Rounds};
use super::watch::Watch;
use super::{gpus, identity, nccl_handle, signals};
use crate::backend::host::routes::Host;
use crate::model::call::{Call, Mode};
use crate::model::describe::DeviceArrays;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::{self, Choice, DeviceFacts, Route};
use crate::progress::member::Member;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Awaited;
use crate::sys::output::{warn, warn_once};

#[derive(Debug)]
pub(crate) struct Devices {
    pub choice: Choice,
    /// The number of different GPUs that the ranks use.
    pub gpus: usize,
    /// The most ranks on one of them.
    fullest: usize,
    /// Whether its launches [keep the program's order](route::kernels_wait_unaided) with those of other communicators.
    is_ordered: bool,
    /// Whether halos have been [set up](Self::set_up_halos).
    pub has_halos: bool,
    backend: DeviceBackend,
    /// For the calls that `ipc` leaves to it, from the first of them.
    short_calls: Option<Stager>,
    pub(crate) backlog: Backlog,
    rendezvous: Rendezvous,
    proxy: Option<Proxy>,
}

/// Two routes have one algorithm for calls that wait, and set up another at the first that doesn't.
#[derive(Debug)]
enum DeviceBackend {
    Nccl(Nccl),
    Peer(Peer),
    IpcNccl(IpcNccl),
    Ipc(Ipc, Option<Peer>),
    Staged(Stager, Option<Option<Arc<Background>>>),
}

/// What carries a halo's cells.
#[derive(Clone, Copy)]
pub(crate) enum HaloRoute<'a> {
    Slabs(&'a Peer),
    Nccl(&'a Nccl),
    Pinned,
}

impl Devices {
    /// Once all ranks are known to have a GPU.
    pub fn set_up(team: Team, member: &Arc<Member>, host: &Host, device: &Device) -> Outcome<Self> {
        let (groups, gpus) = gpus::survey(team, device)?;
        let comm = team.comm();
        let mut facts = DeviceFacts {
            wanted: member.settings.device_route,
            ranks: comm.size(),
            gpus,
            fullest: groups.node_sizes().max().unwrap_or(1),
            nodes: member.topology.nodes(),
            are_threads: comm.ranks_are_threads(),
            reproducible: member.settings.reproducible,
            failures: Vec::new(),
            has_nccl: false,
        };
        let backlog = team.confirm(Backlog::new(member, device))?;
        let rendezvous = Rendezvous::set_up(team)?;
        let (choice, backend) = loop {
            let choice = route::for_devices(&facts).map_err(Stop::Refused)?;
            if route::kernels_wait_unaided(choice.route, &facts) {
                // Setting up launches kernels that wait for the other ranks, so it needs the call's place in the order.
                await_earlier_launches(team)?;
            }
            let mut attempted = choice.route;
            let backend = match choice.route {
                Route::Nccl => Nccl::set_up(team, device, Some((comm.rank, comm.size())))
                    .map(|nccl| DeviceBackend::Nccl(nccl.expect("it has a place"))),
                Route::Peer => Peer::set_up(team, device, gpus == 1).map(DeviceBackend::Peer),
                Route::IpcNccl => {
                    IpcNccl::set_up(team, device, groups.clone()).and_then(|unconnected| {
                        attempted = Route::Nccl;
                        unconnected.connect(team).map(DeviceBackend::IpcNccl)
                    })
                }
                Route::Ipc => Ipc::set_up(team, device).map(|ipc| DeviceBackend::Ipc(ipc, None)),
                _ => Ok(DeviceBackend::Staged(staged::set_up(team, host, device)?, None)),
            };
            match backend {
                Err(Stop::Refused(error)) => {
                    if attempted == Route::Nccl {
                        let is_installed = nccl_handle::is_installed(&member.settings);
                        facts.has_nccl = team.first(is_installed.then_some(0u8))?.is_some();
                    }
                    facts.failures.push((attempted, error.to_string()));
                }
                backend => break (choice, backend?),
            }
        };
        if comm.rank == 0 && comm.size() > 1 && !facts.failures.is_empty() && gpus > 1 {
            warn_once!(
                "device arrays will pass through host memory, which is slower: {}. To choose that without this \
                 warning, set ALLCOMM_DEVICE_ROUTE=staged",
                choice.why
            );
        }
        let is_ordered = route::kernels_wait_unaided(choice.route, &facts);
        if is_ordered {
            let lacks_threads = team.first((!comm.is_threaded()).then_some(0u8))?.is_some();
            backlog.watch.lease.get_or_init(|| Lease::new(!lacks_threads));
        }
        let (slabs, nccl) = match &backend {
            DeviceBackend::Nccl(nccl) => (None, Some(nccl)),
            DeviceBackend::Peer(peer) => (Some(&peer.slabs), None),
            DeviceBackend::IpcNccl(both) => (Some(&both.slabs), both.nccl.as_ref()),
            _ => (None, None),
        };
        slabs.inspect(|&slabs| _ = backlog.watch.slabs.set(slabs.clone()));
        nccl.inspect(|nccl| _ = backlog.watch.nccl.set(nccl.handle.clone()));
        Ok(Self {
            choice,
            gpus,
            fullest: facts.fullest,
            is_ordered,
            has_halos: false,
            backend,
            short_calls: None,
            backlog,
            rendezvous,
            proxy: None,
        })
    }

    /// Waits until this communicator's present call may be launched.
    #[inline]
    pub(crate) fn await_turn(&self, team: Team) -> Result<()> {
        if self.is_ordered { await_earlier_launches(team) } else { Ok(()) }
    }

    /// Collective.
    fn set_up_slabs(&mut self, team: Team) -> Outcome<()> {
        if let DeviceBackend::Ipc(_, none @ None) = &mut self.backend {
            let peer = none.insert(Peer::set_up(team, &self.backlog.device, true)?);
            self.backlog.watch.slabs.get_or_init(|| peer.slabs.clone());
        }
        Ok(())
    }

    /// Collective. After it, an exchange needs only its neighbours.
    pub fn set_up_halos(&mut self, team: Team) -> Outcome<()> {
        team.confirm(self.backlog.device.driver().load_kernels())?;
        self.set_up_slabs(team).map(|()| self.has_halos = true)
    }

    pub(crate) fn for_halo(&mut self) -> (HaloRoute<'_>, &mut Backlog, &Rendezvous) {
        let route = match &self.backend {
            DeviceBackend::Peer(peer) | DeviceBackend::Ipc(_, Some(peer)) => HaloRoute::Slabs(peer),
            DeviceBackend::Nccl(nccl) => HaloRoute::Nccl(nccl),
            _ => HaloRoute::Pinned,
        };
        (route, &mut self.backlog, &self.rendezvous)
    }

    pub(crate) fn for_proxy(
        &mut self,
        team: Team,
    ) -> Result<(&mut Proxy, &mut Backlog, &Rendezvous)> {
        let proxy = match &mut self.proxy {
            Some(proxy) => proxy,
            none => none.insert(Proxy::start(
                team.member,
                &self.backlog.device,
                self.backlog.watch.clone(),
            )?),
        };
        Ok((proxy, &mut self.backlog, &self.rendezvous))
    }

    /// Lets go of the other ranks' memory and of the proxy, before this one leaves. If that is `orderly`, its work is over.
    pub fn unmap(&mut self, orderly: bool) {
        match &mut self.backend {
            DeviceBackend::Ipc(ipc, _) => ipc.unmap(orderly),
            DeviceBackend::Staged(_, background) => drop(background.take()),
            _ => {}
        }
        self.backlog.watch.slabs.get().inspect(|slabs| slabs.unmap(orderly));
        self.proxy = None;
    }

    /// The work that calls have left in streams.
    #[inline]
    pub fn watch(&self) -> &Arc<Watch> {
        &self.backlog.watch
    }

    /// Waits for that work.
    pub fn synchronize(&self, team: Team) -> Result<()> {
        self.backlog.wait(team)
    }

    pub fn scratch_bytes(&self) -> usize {
        let own = match &self.backend {
            DeviceBackend::Ipc(ipc, _) => {
                ipc.scratch_bytes() + self.short_calls.as_ref().map_or(0, Stager::scratch_bytes)
            }
            DeviceBackend::Nccl(nccl) => nccl.scratch_bytes(),
            DeviceBackend::Peer(_) => 0,
            DeviceBackend::IpcNccl(both) => both.nccl.as_ref().map_or(0, Nccl::scratch_bytes),
            DeviceBackend::Staged(stager, background) => {
                stager.scratch_bytes()
                    + background.iter().flatten().map(|it| it.ring.own_bytes()).sum::<usize>()
            }
        };
        own + self.backlog.watch.slabs.get().map_or(0, |slabs| slabs.own_bytes())
    }

    /// Refuses unless the route's work can be replayed, which that of the host and of flags with fixed values can't.
    pub fn allow_capture(&self) -> Outcome<()> {
        let Choice { route, why } = &self.choice;
        let sharers = self.fullest;
        let message = match route {
            Route::Nccl => return Ok(()),
            Route::Peer if sharers <= hardware_queues() => return Ok(()),
            // A whole graph goes into a queue, and holds back another rank's behind it.
            Route::Peer => format!(
                "the graphs of {sharers} ranks on one GPU would wait for each other in its {} hardware queues; set \
                 CUDA_DEVICE_MAX_CONNECTIONS to at least the ranks, which may be up to 32",
                hardware_queues()
            ),
            _ => format!(
                "a graph can hold calls on the peer and nccl routes, but this communicator takes {route} ({why})"
            ),
        };
        Err(Stop::Refused(Error::new(ErrorKind::Unavailable, message)))
    }

    /// Enqueues a replay, on which the ranks have agreed.
    pub fn launch(&mut self, team: Team, graph: &Executable) -> Result<()> {
        self.await_turn(team)?;
        let _launching = self.rendezvous.is_needed().then(Launching::begin);
        // The ticket waits for the graph, so it comes after all ranks' graphs in a queue that they share.
        let launch =
            || graph.launch().and_then(|()| self.rendezvous.meet(team, 0..team.comm().size()));
        // SAFETY: the graph keeps its stream, and the caller has found that it isn't being captured.
        unsafe { self.backlog.enqueue(&[graph.stream().raw()], None, Mode::Enqueued, |_| launch()) }
    }

    /// Runs or enqueues `call`. Where some ranks enqueue it, `all_wait` is false on all.
    ///
    /// # Safety
    /// `plan` is valid until its work is over, all ranks pass matching ones, and [`prepare`] has accepted `arrays`
    /// and returned `capture`.
    pub unsafe fn run(
        &mut self,
        (team, host): (Team, &mut Host),
        (call, plan): (&Call, &Plan),
        (arrays, capture): (DeviceArrays, Option<Arc<Capture>>),
        all_wait: bool,
    ) -> Outcome<Route> {
        if let Some(capture) = &capture {
            self.allow_capture()?;
            plan.sends().then(|| capture.keep_memory(plan.src));
            plan.writes().then(|| capture.keep_memory(plan.dst));
        }
        let launches = &team.member.job.launches;
        if arrays.is_started && !self.is_ordered {
            launches.note_launch(team.member.id());
        }
        self.await_turn(team)?;
        let route = self.choice.route;
        let mut rounds = Rounds { host, waiter: team.waiter() };
        match &mut self.backend {
            DeviceBackend::Nccl(nccl) if nccl.lacks_scratch(plan) => {
                Nccl::make_scratch(Some(nccl), team)?;
            }
            DeviceBackend::Ipc(..) if !all_wait => self.set_up_slabs(team)?,
            DeviceBackend::Staged(_, none @ None) if !all_wait => {
                *none = Some(Background::set_up(team, &self.backlog.device)?);
            }
            _ => {}
        }
        // SAFETY: the caller's promise. The agreement was the barrier that the stager needs.
        unsafe {
            let device = &self.backlog.device;
            let fill = || match plan.gets_identity() {
                true => identity::fill(call, plan, (device, arrays.streams[1]))
                    .and(drain(device, arrays)),
                false => Ok(()),
            };
            match &mut self.backend {
                DeviceBackend::Ipc(ipc, _) if all_wait => {
                    fill()?;
                    while !ipc.run(plan, &mut rounds)? {
                        let stager = match &mut self.short_calls {
                            Some(stager) => stager,
                            none => match staged::set_up(team, rounds.host, device) {
                                Err(Stop::Refused(_)) => {
                                    ipc.may_stage = false;
                                    continue;
                                }
                                made => none.insert(made?),
                            },
                        };
                        stager.run(plan, &mut rounds)?;
                        return Ok(Route::Staged);
                    }
                }
                DeviceBackend::Staged(stager, _) if all_wait => {
                    fill().and_then(|()| stager.run(plan, &mut rounds))?;
                }
                DeviceBackend::Staged(stager, Some(None)) => {
                    team.confirm(drain(device, arrays).and_then(|()| fill()))?;
                    stager.run(plan, &mut rounds)?;
                }
                _ => {
                    let mut outcome =
                        self.enqueue((team, &mut rounds), (call, plan), (arrays, capture));
                    if arrays.is_started && self.is_ordered {
                        launches.note_launch(team.member.id());
                    }
                    if arrays.mode == Mode::Blocking {
                        outcome = outcome.and_then(|()| self.backlog.wait_with_all(team));
                        outcome.is_err().then(|| self.backlog.let_go(team, arrays.streams[1]));
                    }
                    outcome?;
                }
            }
        }
        Ok(route)
    }

    unsafe fn enqueue(
        &mut self,
        (team, rounds): (Team, &mut Rounds),
        (call, plan): (&Call, &Plan),
        (arrays, capture): (DeviceArrays, Option<Arc<Capture>>),
    ) -> Result<()> {
        if matches!(self.backend, DeviceBackend::Staged(..)) {
            self.for_proxy(team)?;
        }
        let Self { backend, backlog, rendezvous, proxy, .. } = self;
        let device = &backlog.device.clone();
        let call = Call { mode: Mode::Blocking, ..*call };
        let watch = &backlog.watch.clone();
        let header = signals::header(&call, team.history.number());
        let holds_all_ranks = plan.size == team.member.job.ranks
            && !arrays.is_started
            && rendezvous.has_own_streams(plan.rank);
        // SAFETY: the promise made to `run`.
        unsafe {
            backlog.enqueue(&arrays.streams, capture, arrays.mode, |turn| {
                identity::fill(&call, plan, (device, turn.stream))?;
                match (backend, proxy) {
                    _ if plan.block == 0 => Ok(()),
                    (DeviceBackend::Nccl(nccl), _) => {
                        rendezvous.launch_in_step(team, turn, 0..plan.size, |stream| {
                            nccl.enqueue(team, plan, stream)
                        })
                    }
                    (DeviceBackend::Peer(peer) | DeviceBackend::Ipc(_, Some(peer)), _) => {
                        let slabs = &peer.slabs.clone();
                        peer.enqueue(
                            plan,
                            &mut Meetings {
                                team,
                                slabs,
                                rendezvous,
                                turn,
                                header,
                                holds_all_ranks,
                            },
                            rounds,
                        )
                    }
                    (DeviceBackend::IpcNccl(both), _) => {
                        let slabs = &*both.slabs;
                        let holds_all_ranks = false;
                        both.enqueue(
                            plan,
                            &mut Meetings {
                                team,
                                slabs,
                                rendezvous,
                                turn,
                                header,
                                holds_all_ranks,
                            },
                            watch,
                        )
                    }
                    (DeviceBackend::Staged(_, Some(Some(background))), Some(proxy)) => {
                        let stream = turn.stream;
                        let mut rounds =
                            LaterRounds { team, call, background, proxy, rendezvous, stream };
                        allcomm_fallback::enqueue(
                            &background.ring,
                            plan,
                            (device, stream),
                            &mut rounds,
                        )
                    }
                    _ => unreachable!("the route has been set up for enqueued calls"),
                }
            })
        }
    }
}

/// Waits until the calls that the program has started before this one, on the rank's other communicators, are launched.
/// Each of those keeps its own deadline.
#[inline]
fn await_earlier_launches(team: Team) -> Result<()> {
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

/// How many streams the driver runs apart from each other.
fn hardware_queues() -> usize {
    let asked =
        std::env::var("CUDA_DEVICE_MAX_CONNECTIONS").ok().and_then(|text| text.trim().parse().ok());
    asked.unwrap_or(8).clamp(1, 32)
}

/// This rank's part before the agreement, so that its failures join it. It finds the capture that the call joins, and for
/// a blocking call waits for the arrays' streams, unless the route runs on them. It fails if they hold the results of
/// work that has failed.
pub(crate) fn prepare(
    devices: Option<&Devices>,
    member: &Member,
    arrays: DeviceArrays,
) -> Result<Option<Arc<Capture>>> {
    let device = member.placement.device_at(arrays.ordinal)?;
    devices.inspect(|devices| devices.rendezvous.name_streams(member.comm().rank, arrays.streams));
    // SAFETY: the buffers are borrowed for the call, and keep their streams alive.
    let capture = unsafe { capture_of(member, &arrays.streams, arrays.mode) }?;
    let uses_host = |devices: &Devices| matches!(devices.choice.route, Route::Ipc | Route::Staged);
    if arrays.mode == Mode::Blocking && devices.is_none_or(uses_host) {
        // SAFETY: as above.
        unsafe { drain(device, arrays) }?;
        devices.map_or(Ok(()), |devices| devices.watch().check())?;
    }
    match devices {
        Some(devices) => devices.backlog.check_others(&arrays.streams)?,
        None => device.ledger().check(&arrays.streams)?,
    }
    Ok(capture)
}

/// Waits for the arrays' streams, and fails if enqueued work in them has.
///
/// # Safety
/// The streams are live.
unsafe fn drain(device: &Device, arrays: DeviceArrays) -> Result<()> {
    let [from, to] = arrays.streams;
    // SAFETY: the caller's promise.
    unsafe {
        device.driver().synchronize_stream(from)?;
        if to != from {
            device.driver().synchronize_stream(to)?;
        }
    }
    device.ledger().check(&arrays.streams)
}
