//! One rank's state of a communicator's collectives, and the steps that every call takes.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use allcomm_device::Executable;
use allcomm_reduce::repeat;
use allcomm_types::plan::Plan;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Error, ErrorKind, Result, lock};

use super::scratch::Scratch;
use crate::backend::device::download::DownloadBuffer;
use crate::backend::device::routes::{self as device, Devices};
use crate::backend::host::routes::Host;
use crate::model::call::{Call, MemoryKind, Mode};
use crate::model::describe::{Arguments, Shape, Work};
use crate::model::header::PackedCall;
use crate::model::history::History;
use crate::model::mismatch::{self, MAX_NOTES, Notes};
use crate::model::outcome::{Outcome, Severity, Stop};
use crate::model::parts::Tables;
use crate::model::repeats::Repeats;
use crate::model::route::Route;
use crate::model::stats::Stats;
use crate::progress::leaving::notice::Notice;
use crate::progress::leaving::peers::Waiting;
use crate::progress::member::Member;
use crate::progress::team::Team;
use crate::transport::comm::Comm;
#[cfg(feature = "mpi")]
use crate::transport::mpi::handle::OwnedHandle;

#[derive(Debug)]
pub(crate) struct Engine {
    pub member: Arc<Member>,
    pub host: Host,
    devices: Option<Devices>,
    /// Where the device arrays of exact sums come to the host.
    pub download_buffer: Option<DownloadBuffer>,
    pub tables: Tables,
    /// Of the calls that are made of several runs.
    pub scratch: Scratch,
    /// The MPI communicator that the program may use.
    #[cfg(feature = "mpi")]
    pub lent: Option<OwnedHandle>,
    pub history: History,
    repeats: Repeats,
    stats: Stats,
    /// The route and the bytes of the call in progress, once it has moved any.
    pub moved: Option<(Route, usize)>,
    /// The last agreement found ranks that enqueue a call and ranks that wait for it.
    is_mixed: bool,
    /// What every later call returns.
    pub ended: Option<Error>,
    closed: bool,
}

impl Engine {
    pub fn new(member: Arc<Member>) -> Self {
        let host = Host::new(member.comm());
        let history = History::new();
        let stats = Stats::default();
        Self {
            member,
            host,
            devices: None,
            download_buffer: None,
            tables: Tables::default(),
            scratch: Scratch::default(),
            #[cfg(feature = "mpi")]
            lent: None,
            history,
            repeats: Repeats::default(),
            stats,
            moved: None,
            is_mixed: false,
            ended: None,
            closed: false,
        }
    }

    #[inline]
    pub fn comm(&self) -> &Comm {
        self.member.comm()
    }

    pub fn team(&self) -> Team<'_> {
        Team { member: &self.member, history: &self.history }
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.stats.clone();
        stats.scratch_bytes =
            self.host.scratch_bytes() + self.devices.as_ref().map_or(0, Devices::scratch_bytes);
        stats.scratch_bytes += self.download_buffer.as_ref().map_or(0, DownloadBuffer::size);
        stats.scratch_bytes += self.scratch.size();
        stats
    }

    /// A collective whose blocks are all equally long.
    #[inline]
    pub fn collective(&mut self, arguments: &Arguments) -> Result<()> {
        let Some((&call, plan)) = self.repeats.find(arguments) else {
            return self.new_collective(arguments);
        };
        self.perform(&call, |engine| {
            engine.moved = Some((engine.run_on_host(&call, &plan, &Shape::FLAT)?, plan.bytes()));
            Ok(())
        })
    }

    #[inline(never)]
    fn new_collective(&mut self, arguments: &Arguments) -> Result<()> {
        let mut call = arguments.call();
        let work = arguments.uniform(&mut call, self.comm().rank, self.comm().size());
        if let (Ok(work), Some(_)) = (&work, self.host.choice()) {
            self.repeats.keep(arguments, &call, &work.plan);
        }
        self.perform(&call, |engine| engine.run(&call, work))
    }

    /// Takes part in a call that this rank can't make.
    #[cold]
    pub fn refuse(&mut self, call: &Call, error: Error) -> Error {
        let outcome = self.perform(call, |engine| engine.run(call, Err(error)));
        outcome.expect_err("a call with no work fails")
    }

    /// Fails if the communicator has ended, as enqueued work that has failed makes it do.
    #[inline(always)]
    pub fn expect_working(&self) -> Result<()> {
        let failure = self.devices.as_ref().and_then(|devices| devices.watch().check().err());
        let cause = self.ended.as_ref().or(self.member.comm().failure.get()).or(failure.as_ref());
        let Some(error) = cause else { return Ok(()) };
        self.member.note_reported(error, Severity::Broken);
        if let Some(devices) = &self.devices {
            devices.watch().note_heard();
        }
        Err(error.clone().during("the communicator no longer works"))
    }

    /// Waits for the work in streams.
    pub fn synchronize(&self) -> Result<()> {
        let outcome = self.expect_working().and_then(|()| {
            let Some(devices) = &self.devices else { return Ok(()) };
            devices
                .synchronize(self.team())
                .map_err(|error| self.member.present(error, Severity::Broken))
        });
        if let (Err(_), Some(devices)) = (&outcome, &self.devices) {
            devices.watch().note_synchronized();
        }
        outcome.map_err(|error| error.during("synchronize"))
    }

    /// The device route, once it is set up.
    pub fn devices(&mut self) -> Option<(Team<'_>, &mut Devices)> {
        Some((Team { member: &self.member, history: &self.history }, self.devices.as_mut()?))
    }

    /// Inside an agreed call.
    pub fn launch(&mut self, graph: &Executable) -> Result<()> {
        let (team, devices) = self.devices().expect("the capture set them up");
        let route = devices.launch(team, graph).map(|()| devices.choice.route)?;
        self.moved = Some((route, 0));
        Ok(())
    }

    /// Numbers a call, runs its `body`, and records how it went.
    #[inline(always)]
    pub fn perform<T>(
        &mut self,
        call: &Call,
        body: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Result<T> {
        self.expect_working().map_err(|error| error.during(call.collective))?;
        let _timer = Timer::call(call.collective.name(), Phase::Copies);
        self.history.begin(call);
        self.comm().heartbeat.begin(call.collective, self.history.number());
        let start = self.member.settings.stats.then(Instant::now);
        self.moved = None;
        // A call from the wrong thread can't reach the others, so it leaves this rank out of step.
        let allowed = self.comm().check_thread().map_err(Stop::Broken);
        // The call may have waited for a stream, and read what failed work had left in it.
        let sound = |this: &Self| this.devices.as_ref().map_or(Ok(()), |it| it.watch().check());
        let value = match allowed {
            Ok(()) => body(self),
            Err(stop) => Err(stop),
        };
        let value = value.and_then(|value| Ok(sound(self).map(|()| value)?));
        let value = value.map_err(|stop| self.explain(stop));
        self.comm().heartbeat.end();
        let value = value?;
        if let Some((route, bytes)) = self.moved {
            self.stats.count(route, bytes, start.map(|start| start.elapsed()).unwrap_or_default());
        }
        Ok(value)
    }

    #[cold]
    fn explain(&mut self, stop: Stop) -> Error {
        let is_broken = matches!(stop, Stop::Broken(_));
        let severity = if is_broken { Severity::Broken } else { Severity::Refused };
        let (Stop::Refused(error) | Stop::Broken(error)) = stop;
        if is_broken {
            if let Some(devices) = &mut self.devices {
                devices.watch().note_heard();
                devices.unmap(false);
            }
            self.member.fail(&error);
        }
        let error = self.member.present(error.during(self.history.current()), severity);
        if is_broken { self.ended.insert(error).clone() } else { error }
    }

    /// Agrees on `call`, and then does this rank's `work`, if all ranks have some.
    #[inline]
    pub fn run(&mut self, call: &Call, work: Result<Work>) -> Outcome<()> {
        let (route, plan) = match work {
            Ok(Work { plan, device: None, shape }) if self.host.choice().is_some() => {
                (self.run_on_host(call, &plan, &shape)?, plan)
            }
            work => self.agree_then_run(call, work)?,
        };
        self.moved = Some((route, plan.bytes()));
        Ok(())
    }

    #[inline]
    fn run_on_host(&mut self, call: &Call, plan: &Plan, note: &dyn Display) -> Outcome<Route> {
        let route = self.on_host(call, plan, Ok(()), note)?;
        if plan.gets_identity() {
            let (identity, size) = call.identity();
            // SAFETY: the plan is valid, and what it writes is one block on the host.
            unsafe { repeat(&identity[..size], plan.dst, plan.block) };
        }
        Ok(route)
    }

    /// Counts a call of several runs as one that moved so many `bytes`, by the route of the last.
    pub fn count_as(&mut self, bytes: usize) {
        self.moved = self.moved.map(|(route, _)| (route, bytes));
    }

    /// The calls whose data can't travel with the headers: device calls, failed ones, and the first.
    fn agree_then_run<'a>(
        &mut self,
        call: &Call,
        work: Result<Work<'a>>,
    ) -> Outcome<(Route, Plan<'a>)> {
        let mut call = *call;
        let mut capture = None;
        let work = work.and_then(|work| {
            if let Some(arrays) = work.device {
                capture = device::prepare(self.devices.as_ref(), &self.member, arrays)?;
                call.mode = if capture.is_some() { Mode::Captured } else { arrays.mode };
            }
            Ok(work)
        });
        let shape = work.as_ref().map_or(Shape::FLAT, |work| work.shape);
        self.is_mixed = false;
        // Even unchecked, the ranks must find out whether they all wait, unless that makes no difference.
        let is_nccl = self.devices.as_ref().is_some_and(|it| it.choice.route == Route::Nccl);
        self.host.insists = call.memory == MemoryKind::Device && !is_nccl;
        let agreed = self.agree(&call, work, &shape);
        self.host.insists = false;
        let Work { plan, device, .. } = agreed?;
        self.set_up_host()?;
        let Some(arrays) = device else {
            return Ok((self.run_on_host(&call, &plan, &shape)?, plan));
        };
        self.set_up_devices()?;
        let team = Team { member: &self.member, history: &self.history };
        let devices = self.devices.as_mut().expect("they were just set up");
        let all_wait = call.mode == Mode::Blocking && !self.is_mixed;
        // SAFETY: `Work` holds a valid plan, the headers were equal, and the arrays are prepared.
        let route = unsafe {
            devices.run((team, &mut self.host), (&call, &plan), (arrays, capture), all_wait)
        }?;
        Ok((route, plan))
    }

    /// Returns `local`'s value once all ranks are known to be in the same call with nothing wrong.
    /// `note` spells out the call's digest, for the report if they differ.
    pub fn agree<T>(&mut self, call: &Call, local: Result<T>, note: &dyn Display) -> Outcome<T> {
        if !self.host.checks() {
            return Ok(local?);
        }
        let call = Call { failed: local.is_err(), ..*call };
        let plan = Plan::empty(self.comm().rank, self.comm().size());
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
            None => self.investigate(call, local, note),
        }
    }

    /// Runs `plan` if all ranks pass the same `call`, and returns its route.
    #[inline]
    pub fn compare(&mut self, call: &Call, plan: &Plan) -> Result<Option<Route>> {
        let mut waiter = Team { member: &self.member, history: &self.history }.waiter();
        // SAFETY: plans come from `describe`, which makes them valid and a function of the call.
        unsafe { self.host.run(&call.header(), plan, &mut waiter) }
    }

    /// Finds out why the headers differed, and refuses the call unless ranks differ only in whether they wait for it.
    /// Only here does the cost grow with the number of ranks.
    #[cold]
    fn investigate(
        &mut self,
        call: &Call,
        local: Result<()>,
        note: &dyn Display,
    ) -> Outcome<Route> {
        let team = self.team();
        let waiting = |call: Call| match call.mode {
            Mode::Enqueued => Call { mode: Mode::Blocking, ..call },
            _ => call,
        };
        let calls = team.all_gather(PackedCall::of(call))?.into_iter().map(PackedCall::unpack);
        let calls = Vec::from_iter(calls.map(waiting));
        let call = &waiting(*call);
        if calls.iter().all(|other| other == call) {
            self.is_mixed = true;
            return Ok(self.host.choice().map_or(Route::Mpi, |choice| choice.route));
        }
        match team.confirm(local) {
            Ok(()) => {}
            Err(Stop::Refused(error)) => {
                let failed = (0..calls.len()).filter(|&rank| calls[rank].failed && !call.failed);
                return Err(Stop::Refused(error.blaming(failed)));
            }
            Err(broken) => return Err(broken),
        }
        let only_digests =
            calls.iter().all(|other| Call { digest: call.digest, ..*other } == *call);
        let note = note.to_string();
        let mut notes = Notes::new();
        while only_digests && notes.len() < MAX_NOTES {
            let unknown = Some(note.as_str()).filter(|_| !notes.contains_key(&call.digest));
            let Some((rank, note)) = team.first_text(unknown)? else { break };
            notes.insert(calls[rank].digest, note);
        }
        Err(Stop::Refused(mismatch::mismatch(&calls, &notes)))
    }

    /// Collective, inside an agreed call.
    pub fn set_up_host(&mut self) -> Outcome<()> {
        if self.host.choice().is_none() {
            let _timer = Timer::of(Phase::SetUp);
            // The first poll allocates, which would otherwise fall to the first call that is kept waiting.
            self.member.link().poll(Waiting::Not)?;
            self.host = Host::set_up(self.team())?;
        }
        Ok(())
    }

    /// Collective, inside an agreed call, after the host's set-up.
    pub fn set_up_devices(&mut self) -> Outcome<&Devices> {
        if self.devices.is_none() {
            let _timer = Timer::of(Phase::SetUp);
            let team = self.team();
            let device = team.confirm(self.member.placement.device())?;
            self.devices = Some(Devices::set_up(team, &self.member, &self.host, device)?);
        }
        Ok(self.devices.as_ref().expect("they were just set up"))
    }

    /// Sends the close notice, and leaves what peers may still need with the job. Never waits.
    pub fn close(&mut self, how: &str) {
        if std::mem::replace(&mut self.closed, true) {
            return;
        }
        let member = self.member.clone();
        let rank = self.comm().rank;
        let (kind, how) = if std::thread::panicking() {
            (ErrorKind::PeerFailed, "panicked")
        } else {
            (ErrorKind::PeerLeft, how)
        };
        let cause = Error::new(kind, format!("rank {rank} {how} after {}", self.history.current()))
            .blaming([rank]);
        let notice = Notice {
            misses: self.history.number() + 1,
            cause,
            orderly: true,
            waited: member.job.recorder.waited(),
        };
        if member.job.gpu_may_be_gone.load(Ordering::Relaxed) {
            std::mem::forget(self.devices.take());
        }
        if member.settings.stats && member.job.rank == 0 {
            lock(&member.job.report)
                .add(&self.stats().with_messages(member.link().messages.traffic));
        }
        if kind == ErrorKind::PeerLeft
            && self.ended.is_none()
            && member.comm().failure.get().is_none()
        {
            self.host.retire(&member);
        }
        self.ended.get_or_insert_with(|| member.comm().ended());
        let host = std::mem::replace(&mut self.host, Host::new(member.comm()));
        let resources = (host, self.download_buffer.take(), std::mem::take(&mut self.scratch));
        #[cfg(feature = "mpi")]
        let resources = (resources, self.lent.take());
        let mut devices = self.devices.take();
        let is_orderly = kind == ErrorKind::PeerLeft;
        if let Some(devices) = &devices {
            devices.watch().close();
        }
        let is_busy = devices.as_ref().is_some_and(|it| !it.watch().is_settled());
        if is_busy && !is_orderly {
            // The watch then fails the work soon, unless it ends by itself.
            member.leave(notice.clone());
        }
        let leave = move || {
            if let Some(devices) = &mut devices {
                devices.watch().see_out();
                devices.unmap(is_orderly && devices.watch().is_done());
            }
            member.leave(notice);
            member.job.close(member.shared_link.clone(), Box::new((resources, devices)));
        };
        // Once they have all notices the peers free what this rank's kernels use.
        if is_busy { self.member.job.cleanup.in_background(leave) } else { leave() }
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
