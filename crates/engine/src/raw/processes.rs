//! Ranks as the processes of an MPI job, and communicators from and for code that uses MPI itself.

use std::ffi::c_int;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::trace::Recorder;
use allcomm_types::{Error, ErrorKind, Result, lock};

use super::communicator::Communicator;
use super::join::{join, resolve};
use super::pairing::Arrival;
pub(super) use super::survey::Survey;
use crate::model::call::{Call, Collective};
use crate::model::config::{Config, ThreadLevel};
use crate::model::outcome::{Outcome, Stop};
use crate::progress::job::Job;
use crate::progress::team::Team;
use crate::progress::watchdog;
use crate::sys::exit::{self, abort};
use crate::sys::limits::Limits;
use crate::transport::heartbeat::Heartbeat;
use crate::transport::mpi::handle::{Handle, OwnedHandle};
use crate::transport::mpi::port::Port;
use crate::transport::mpi::runtime::{self, JoinOptions};

/// How long a failing process gives the others to report and exit, before it ends the job.
/// Open MPI's launcher then takes up to 2 s more, and a panic must end the job within 5 s.
const GRACE: Duration = Duration::from_secs(1);

static JOB: OnceLock<Result<Arc<Job>>> = OnceLock::new();

/// We are under another program's MPI calls.
pub(super) static IS_INTERPOSED: AtomicBool = AtomicBool::new(false);

/// This process's part in the job. With a `level` it starts MPI if nobody has.
pub(super) fn attach(level: Option<ThreadLevel>) -> Result<Arc<Job>> {
    let runtime = runtime::attach(&JoinOptions {
        level,
        checks_launcher: !IS_INTERPOSED.load(Relaxed),
        wind_down,
    })?;
    let start = || {
        let job = Job::new((runtime.rank, runtime.ranks), Recorder::of_process(), Arc::default());
        let jobs = [job.clone()];
        let spawned = thread::Builder::new()
            .name("allcomm-watch".into())
            .spawn(move || watchdog::run(&jobs, || false));
        spawned.map(|_| job).map_err(|error| Error::io("starting the watchdog thread", error))
    };
    JOB.get_or_init(start).clone()
}

/// Closes every communicator and waits for the other ranks to do the same, which is what `MPI_Finalize`
/// would wait for anyway. Aborts the job if that must fail.
fn wind_down(status: c_int) {
    let Some(Ok(job)) = JOB.get() else { return };
    job.gpu_may_be_gone.store(IS_INTERPOSED.load(Relaxed), Relaxed);
    job.write_timeline();
    let failing = status != 0;
    let mut deadline = None;
    let mut stirred = Instant::now();
    let (failure, is_over) = loop {
        job.close_open();
        if job.collect(usize::MAX) {
            stirred = Instant::now();
        }
        let failure = job.failure.get();
        let is_over = job.is_over();
        let is_late = (failing || failure.is_some())
            && Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + GRACE);
        // Ranks that have closed their communicators may have yet to report the timeout.
        if is_late || (is_over && (failing || failure.is_none())) {
            break (failure, is_over);
        }
        thread::sleep((stirred.elapsed() / 16).min(Duration::from_millis(5)));
    };
    job.print_report();
    // The cause is repeated, because the program may have dropped it or not yet printed it.
    match failure {
        _ if is_over && (failing || failure.is_none()) => {
            if job.losses.settle().is_some() {
                exit::fail_at_exit();
            }
        }
        Some(cause) => abort(status, &format!("ending the job: {cause:?}")),
        None => abort(status, "ending the job: this rank has failed, and others have not finished"),
    }
}

/// Ends the job, if this process is one of several in MPI's.
pub(super) fn fail(why: &str) {
    if let Some(Ok(job)) = JOB.get()
        && job.ranks > 1
        && !job.origin.is_inherited()
    {
        abort(1, &format!("ending the job: rank {} failed: {why}", job.rank));
    }
}

/// Makes blocking calls that belong to no communicator yet, under the watchdog.
pub(super) fn watched<T>(job: &Job, limits: Limits, calls: impl FnOnce() -> T) -> T {
    let heartbeat = Arc::new(Heartbeat::new(limits));
    job.watch(&heartbeat, Weak::new());
    heartbeat.blocking(calls)
}

impl Communicator {
    /// Joins all the ranks that the launcher started, for a call at that `place` in the program.
    pub fn init(config: Config, place: &Location) -> Result<Self> {
        // Two threads must not duplicate `MPI_COMM_WORLD` at once.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        runtime::check_origin().map_err(|error| error.during(Collective::Init))?;
        let arrival = Arrival::new(place);
        let _turn = lock(&ONE_AT_A_TIME);
        let world = Self::adopt(config, true, || Ok(Handle::world()), |team| arrival.check(team))?;
        arrival.remember(&world.instance.member);
        Ok(world)
    }

    /// A communicator of the ranks of C's `MPI_Comm`, which `raw` gives once MPI is known to be running.
    ///
    /// # Safety
    /// It is null, or a live communicator of the MPI that this was built with.
    pub unsafe fn from_raw(raw: impl FnOnce() -> usize, config: Config) -> Result<Self> {
        // SAFETY: the caller's promise, and MPI is running by then.
        Self::adopt(config, false, || unsafe { Handle::from_raw(raw()) }, |_| Ok(()))
    }

    /// [`from_raw`](Self::from_raw), for Fortran's handle.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn from_fortran(fortran: i32, config: Config) -> Result<Self> {
        // SAFETY: the caller's promise, and MPI is running by the time of the conversion.
        unsafe { Self::from_raw(|| Handle::raw_of_fortran(fortran), config) }
    }

    /// A communicator of these `ranks` of the launcher's, which alone make the call. MPI must be running.
    pub fn of_world_ranks(ranks: &[usize], config: Config) -> Result<Self> {
        let mut own = None;
        Self::adopt(
            config,
            false,
            || Ok(own.insert(OwnedHandle(Handle::of_world_ranks(ranks)?)).0),
            |_| Ok(()),
        )
    }

    fn adopt(
        config: Config,
        may_start: bool,
        parent: impl FnOnce() -> Result<Handle>,
        check: impl FnOnce(Team) -> Outcome<()>,
    ) -> Result<Self> {
        let (settings, resolved) = resolve(config);
        let during_init = |error: Error| error.during(Collective::Init);
        let job = attach(may_start.then_some(settings.thread_level)).map_err(during_init)?;
        job.opening(|| {
            let survey = || {
                let private = parent()?.duplicate()?;
                Ok((private, private.place()?, Survey::of(private, &job)?))
            };
            let (private, (rank, size), survey) =
                watched(&job, settings.limits, survey).map_err(during_init)?;
            join(
                survey.member(job.clone(), (Port::new(private), rank), 0..size, settings),
                resolved,
                true,
                check,
            )
        })
    }

    /// C's and Fortran's handles of an MPI communicator of the same ranks, which lasts as long as this one.
    pub fn handles(&self) -> Result<(usize, i32)> {
        self.with_handle(|lent, _| Ok((lent.to_raw(), lent.to_fortran())))
    }

    /// C's handle of a new MPI communicator of the same ranks, which the caller frees.
    pub fn new_handle(&self) -> Result<usize> {
        self.with_handle(|lent, heartbeat| {
            heartbeat.blocking(|| lent.duplicate_for_others()).map(Handle::to_raw)
        })
    }

    fn with_handle<T>(&self, convert: impl FnOnce(Handle, &Heartbeat) -> Result<T>) -> Result<T> {
        let call = Call::bare(Collective::Handle);
        let comm = self.member().comm();
        self.perform(&call, |engine| {
            engine.agree(&call, Ok(()), &"")?;
            let none = || {
                Stop::Refused(Error::new(
                    ErrorKind::Unavailable,
                    "ranks that are threads have no MPI communicator",
                ))
            };
            let native = comm.port().ok_or_else(none)?.native();
            let heartbeat = &comm.heartbeat;
            let lent = match &mut engine.lent {
                Some(lent) => lent,
                empty => {
                    empty.insert(OwnedHandle(heartbeat.blocking(|| native.duplicate_for_others())?))
                }
            };
            Ok(convert(lent.0, heartbeat)?)
        })
    }
}
