//! The life of a collective call: describe, agree, route, run, record.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Instant;

use allcomm_device::Pinned;
use allcomm_types::plan::Plan;
use allcomm_types::trace::{Phase, Span};
use allcomm_types::{Error, ErrorKind, Result};

use crate::call::{Call, Collective};
use crate::config::Settings;
use crate::describe::{Arguments, Work};
use crate::device::{self, Devices};
use crate::disagreement;
use crate::host::Host;
use crate::link::{Farewell, Link, Waiter, registry};
use crate::mpi::{Comm, OwnedComm, runtime};
use crate::placement::Placement;
use crate::record::{self, History, Stats};
use crate::route::Route;
use crate::topology::Topology;
use crate::varying::Tables;

/// Why a call ends early.
#[derive(Debug)]
pub(crate) enum Stop {
    /// All ranks stop at the same point, with no buffer touched. The communicator still works.
    Refused(Error),
    /// This rank stops alone, so the ranks are out of step for good.
    Broken(Error),
}

pub(crate) type Outcome<T> = Result<T, Stop>;

// Assuming the worst is always safe.
impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Broken(error)
    }
}

/// Makes a failure on any rank a refusal on all. For set-up, when all are known to be in one call.
pub(crate) fn confirm<T>(comm: &Comm, local: Result<T>) -> Outcome<T> {
    comm.confirm(local)?.map_err(Stop::Refused)
}

/// What never changes about a communicator.
#[derive(Debug)]
pub(crate) struct Facts {
    pub link: Arc<Link>,
    pub settings: Arc<Settings>,
    pub topology: Arc<Topology>,
    pub placement: Arc<Placement>,
}

impl Facts {
    pub fn new(
        comm: Comm,
        settings: Arc<Settings>,
        topology: Arc<Topology>,
        placement: Arc<Placement>,
    ) -> Self {
        Self { link: Arc::new(Link::new(comm, settings.chunk_size)), settings, topology, placement }
    }
}

/// One rank's state of a communicator's collectives.
#[derive(Debug)]
pub(crate) struct Engine {
    facts: Arc<Facts>,
    host: Host,
    devices: Option<Devices>,
    /// Where the device arrays of exact sums come to the host.
    pub landing: Option<Pinned>,
    pub tables: Tables,
    /// The MPI communicator that the program may use.
    pub lent: Option<OwnedComm>,
    history: History,
    stats: Stats,
    /// The route and the bytes of the call in progress, once it has moved any.
    moved: Option<(Route, usize)>,
    /// What every later call returns.
    ended: Option<Error>,
    closed: bool,
}

impl Engine {
    pub fn new(facts: Arc<Facts>) -> Self {
        let host = Host::new(&facts.link.comm);
        let (history, stats) = (History::new(), Stats::default());
        Self {
            facts,
            host,
            devices: None,
            landing: None,
            tables: Tables::default(),
            lent: None,
            history,
            stats,
            moved: None,
            ended: None,
            closed: false,
        }
    }

    #[inline]
    pub fn comm(&self) -> &Comm {
        &self.facts.link.comm
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.stats.clone();
        stats.scratch_bytes =
            self.host.scratch_bytes() + self.devices.as_ref().map_or(0, Devices::scratch_bytes);
        stats.scratch_bytes += self.landing.as_ref().map_or(0, Pinned::size);
        stats
    }

    /// A collective whose blocks are all equally long.
    #[inline]
    pub fn collective(&mut self, arguments: &Arguments) -> Result<()> {
        let mut call = arguments.call();
        let work = arguments.uniform(&mut call, self.comm().rank(), self.comm().size());
        self.perform(&call, |engine| engine.run(&call, work))
    }

    /// Takes part in a call that this rank can't make.
    #[cold]
    pub fn refuse(&mut self, collective: Collective, error: Error) -> Error {
        let call = Call::bare(collective);
        let outcome = self.perform(&call, |engine| engine.run(&call, Err(error)));
        outcome.expect_err("a call with no work fails")
    }

    /// Numbers a call, runs its `body`, and records how it went.
    #[inline]
    pub fn perform<T>(
        &mut self,
        call: &Call,
        body: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Result<T> {
        if let Some(error) = self.ended.as_ref().or(self.facts.link.gave_up.get()) {
            return Err(error
                .clone()
                .during(format!("{}: the communicator no longer works", call.collective)));
        }
        let _span = Span::call(call.collective.name(), Phase::Copies);
        self.history.begin(call);
        self.comm().watch().begin(call, self.history.number());
        let start = self.facts.settings.stats.then(Instant::now);
        self.moved = None;
        // A call from the wrong thread can't reach the others, so it leaves this rank out of step.
        let allowed = runtime::get().check_thread().map_err(Stop::Broken);
        let value = allowed.and_then(|()| body(self)).map_err(|stop| self.explain(stop))?;
        if let Some((route, bytes)) = self.moved {
            self.stats.count(route, bytes, start.map(|start| start.elapsed()).unwrap_or_default());
        }
        Ok(value)
    }

    #[cold]
    fn explain(&mut self, stop: Stop) -> Error {
        match stop {
            Stop::Refused(error) => error.during(self.history.current()),
            Stop::Broken(error) => {
                self.devices.iter_mut().for_each(|devices| devices.hang_up(false));
                self.facts.link.leave(Farewell::failing(
                    self.comm().rank(),
                    self.history.number(),
                    &error,
                ));
                self.ended.insert(error.during(self.history.current())).clone()
            }
        }
    }

    /// Agrees on `call`, and then does this rank's `work`, if all ranks have some.
    #[inline]
    pub fn run(&mut self, call: &Call, work: Result<Work>) -> Outcome<()> {
        let (route, plan) = match work {
            Ok(Work { plan, device: None, shape }) if self.host.choice().is_some() => {
                (self.on_host(call, &plan, Ok(()), &shape)?, plan)
            }
            work => self.agree_then_run(call, work)?,
        };
        self.moved = Some((route, plan.bytes()));
        Ok(())
    }

    /// The calls whose data can't travel with the headers: device calls, failed ones, and the first.
    fn agree_then_run<'a>(
        &mut self,
        call: &Call,
        work: Result<Work<'a>>,
    ) -> Outcome<(Route, Plan<'a>)> {
        let work = work.and_then(|work| match work.device {
            Some(arrays) => {
                device::prepare(self.devices.as_ref(), self.facts.placement.device()?, arrays)
                    .map(|()| work)
            }
            None => Ok(work),
        });
        let shape = work.as_ref().map(|work| work.shape).unwrap_or_default();
        let Work { plan, device, .. } = self.agree(call, work, &shape)?;
        self.set_up_host()?;
        let Some(arrays) = device else {
            return Ok((self.on_host(call, &plan, Ok(()), &shape)?, plan));
        };
        self.set_up_devices()?;
        let (facts, devices) =
            (&*self.facts, self.devices.as_mut().expect("they were just set up"));
        // SAFETY: `Work` holds a valid plan, the headers were equal, and the arrays are prepared.
        let route = unsafe {
            devices.run(
                &facts.link.comm,
                &mut self.host,
                &plan,
                arrays,
                &mut waiter(facts, &self.history),
            )
        }?;
        Ok((route, plan))
    }

    /// Returns `local`'s value once all ranks are known to be in the same call with nothing wrong.
    /// `note` spells out the call's digest, for the report if they differ.
    pub fn agree<T>(&mut self, call: &Call, local: Result<T>, note: &dyn Display) -> Outcome<T> {
        if !self.host.checks() {
            return Ok(local?);
        }
        let (call, plan) = (
            Call { failed: local.is_err(), ..*call },
            Plan::empty(self.comm().rank(), self.comm().size()),
        );
        self.on_host(&call, &plan, local.as_ref().map(drop).map_err(Error::clone), note)?;
        // If all ranks fail, their headers are equal, and each has its own error to report.
        local.map_err(Stop::Refused)
    }

    #[inline]
    pub fn on_host(
        &mut self,
        call: &Call,
        plan: &Plan,
        local: Result<()>,
        note: &dyn Display,
    ) -> Outcome<Route> {
        match self.compare(call, plan)? {
            Some(route) => Ok(route),
            None => Err(Stop::Refused(self.investigate(call, local, note)?)),
        }
    }

    /// Runs `plan` if all ranks pass the same `call`, and returns its route.
    #[inline]
    fn compare(&mut self, call: &Call, plan: &Plan) -> Result<Option<Route>> {
        let (facts, header) = (&*self.facts, call.header());
        // SAFETY: plans come from `describe`, which makes them valid and a function of the call.
        unsafe { self.host.run(&facts.link.comm, &header, plan, &mut waiter(facts, &self.history)) }
    }

    /// For a guest, to which a difference is not yet an error. The host's route is set up.
    #[inline]
    #[cfg(feature = "cuda")]
    pub fn run_if_agreed(&mut self, call: &Call, plan: Option<Plan>) -> Result<bool> {
        let empty = Plan::empty(self.comm().rank(), self.comm().size());
        let route = self.compare(call, plan.as_ref().unwrap_or(&empty))?;
        self.moved = route.zip(plan.map(|plan| plan.bytes()));
        Ok(route.is_some())
    }

    /// Finds out why the headers differed. Only here does the cost grow with the number of ranks.
    #[cold]
    fn investigate(&self, call: &Call, local: Result<()>, note: &dyn Display) -> Result<Error> {
        let comm = self.comm();
        let calls: Vec<_> =
            comm.all_gather(&[call.header()])?.into_iter().map(Call::from_header).collect();
        if let Err(error) = comm.confirm(local)? {
            let failed = (0..calls.len()).filter(|&rank| calls[rank].failed && !call.failed);
            return Ok(error.blaming(failed));
        }
        let only_digests =
            calls.iter().all(|other| Call { digest: call.digest, ..*other } == *call);
        let (note, mut notes) = (note.to_string(), disagreement::Notes::new());
        for (rank, call) in calls.iter().enumerate().filter(|_| only_digests) {
            if notes.len() < disagreement::MAX_NOTES && !notes.contains_key(&call.digest) {
                notes.insert(call.digest, comm.broadcast_text(&note, rank)?);
            }
        }
        Ok(disagreement::mismatch(&calls, &notes))
    }

    /// Collective, inside an agreed call.
    pub fn set_up_host(&mut self) -> Outcome<()> {
        let Facts { link, topology, settings, .. } = &*self.facts;
        if self.host.choice().is_some() {
            return Ok(());
        }
        let _span = Span::of(Phase::SetUp);
        // The first poll allocates, which would otherwise fall to the first call that is kept waiting.
        link.mailbox().poll(&link.comm, false)?;
        self.host.set_up(&link.comm, topology, settings)
    }

    /// Collective, inside an agreed call, after the host's set-up.
    pub fn set_up_devices(&mut self) -> Outcome<&Devices> {
        let Facts { link, placement, settings, topology } = &*self.facts;
        Ok(match &mut self.devices {
            Some(devices) => devices,
            empty => {
                let _span = Span::of(Phase::SetUp);
                let device = confirm(&link.comm, placement.device())?;
                empty.insert(Devices::set_up(
                    &link.comm,
                    &self.host,
                    device,
                    topology.nodes(),
                    settings,
                )?)
            }
        })
    }

    /// Says farewell, and leaves what peers may still need with the registry. Never waits.
    pub fn close(&mut self, how: &str) {
        if std::mem::replace(&mut self.closed, true) {
            return;
        }
        let (link, rank, last) =
            (self.facts.link.clone(), self.comm().rank(), self.history.number());
        let (kind, how) = if std::thread::panicking() {
            (ErrorKind::PeerFailed, "panicked")
        } else {
            (ErrorKind::PeerLeft, how)
        };
        let news = Error::new(kind, format!("rank {rank} {how} after {}", self.history.current()))
            .blaming([rank]);
        if runtime::gpu_may_be_gone() {
            std::mem::forget(self.devices.take());
        }
        self.devices.iter_mut().for_each(|devices| devices.hang_up(kind == ErrorKind::PeerLeft));
        link.leave(Farewell {
            misses: last + 1,
            news,
            orderly: true,
            waited: allcomm_types::trace::waited(),
        });
        if self.facts.settings.stats && runtime::get().rank == 0 {
            record::add_to_totals(&self.stats);
        }
        self.ended.get_or_insert_with(runtime::finalized_error);
        let host = std::mem::replace(&mut self.host, Host::new(&link.comm));
        registry::close(
            link,
            Box::new((host, self.devices.take(), self.landing.take(), self.lent.take())),
        );
    }

    /// After a panic in the middle of a call, nothing is known about the other ranks.
    pub fn poison(&mut self) {
        if self.ended.is_none() {
            self.explain(Stop::Broken(Error::new(ErrorKind::Io, "a panic interrupted the call")));
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.close("dropped its communicator");
    }
}

#[inline]
fn waiter<'a>(facts: &'a Facts, history: &'a History) -> Waiter<'a> {
    Waiter::new(&facts.link, history, facts.topology.neighbours(), facts.placement.cores == 0)
}
