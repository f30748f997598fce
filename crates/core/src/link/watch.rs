//! The watchdog thread, which acts for a rank that is not reading its own mail.
//!
//! A blocking call into MPI or NCCL holds the caller's memory, so it can't return an error. The
//! watchdog reports what the call would have, and ends the job instead. The caller pays two plain
//! stores: it makes a counter odd on the way in and even on the way out, and the watchdog times how
//! long an odd value stays.
//!
//! Where MPI allows a second thread, the watchdog also takes part in roll calls during such a call,
//! and keeps farewells and messages moving while the program is busy with other things.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use allcomm_types::trace::{Phase, Span};
use allcomm_types::{Error, Result};

pub(crate) use super::deadline::Limits;
use super::deadline::{Deadline, Overdue, speaks};
use super::{Link, lock, progress};
use crate::call::Call;
use crate::disagreement::RankList;
use crate::mpi::runtime;
use crate::record::name_call;

const TICK: Duration = Duration::from_millis(100);

/// How long a call that a rank has abandoned gets to return, in case it didn't need that rank.
const ABANDONED: Duration = Duration::from_secs(1);

/// What one communicator is doing. One thread at a time writes it.
#[derive(Debug)]
pub(crate) struct Watch {
    limits: Limits,
    /// Unset while the communicator is being made.
    link: OnceLock<Weak<Link>>,
    counter: AtomicU64,
    header: AtomicU64,
    number: AtomicU64,
}

struct Watched {
    watch: Weak<Watch>,
    counter: u64,
    stall: Stall,
}

/// One blocking call. Times are counted in ticks, which leaves out any suspension of the whole job.
#[derive(Default)]
struct Stall {
    waited: Duration,
    abandoned: Duration,
    deadline: Deadline,
}

static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

impl Watch {
    pub fn new(limits: Limits) -> Arc<Self> {
        let [counter, header, number] = Default::default();
        let watch = Arc::new(Self { limits, link: OnceLock::new(), counter, header, number });
        let watched =
            Watched { watch: Arc::downgrade(&watch), counter: 0, stall: Stall::default() };
        lock(&WATCHED).push(watched);
        watch
    }

    /// Gives the watchdog the communicator's mail.
    pub fn connect(&self, link: &Arc<Link>) {
        self.link.get_or_init(|| Arc::downgrade(link));
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The number of the call in progress, or else of the last.
    pub fn number(&self) -> u64 {
        self.number.load(Relaxed)
    }

    /// Notes the call to name in a report.
    #[inline]
    pub fn begin(&self, call: &Call, number: u64) {
        self.header.store(call.collective as u64, Relaxed);
        self.number.store(number, Relaxed);
    }

    /// Runs `call` under the watchdog. Not to be nested.
    #[inline]
    pub fn blocking<T>(&self, call: impl FnOnce() -> T) -> T {
        let (_span, counter) = (Span::of(Phase::Network), self.counter.load(Relaxed));
        self.counter.store(counter + 1, Relaxed);
        let result = call();
        self.counter.store(counter + 2, Relaxed);
        result
    }

    fn current(&self) -> String {
        let collective = Call::from_header([self.header.load(Relaxed), 0, 0]).collective;
        name_call(collective, self.number.load(Relaxed))
    }

    fn end_job(&self, why: &str) -> ! {
        let why = format!("{}: {why}; MPI and NCCL can't be interrupted", self.current());
        runtime::abort(1, &format!("{why}, so the job ends"))
    }
}

impl Watched {
    fn tick(&mut self, watch: &Watch) {
        let counter = watch.counter.load(Relaxed);
        let stalled = counter % 2 == 1 && counter == self.counter;
        let link = watch.link.get().and_then(Weak::upgrade).filter(|_| runtime::get().threaded);
        let has_left = link.as_ref().is_some_and(|link| link.mailbox().has_left());
        if let Some(link) = link.as_ref().filter(|_| stalled || has_left) {
            // If MPI fails here, the deadline still holds.
            let _ = link.mailbox().poll(&link.comm, stalled);
        }
        if stalled {
            self.stall.tick(watch, link.as_deref().filter(|_| !has_left));
        } else {
            (self.counter, self.stall) = (counter, Stall::default());
        }
    }
}

impl Stall {
    fn tick(&mut self, watch: &Watch, link: Option<&Link>) {
        self.waited += TICK;
        let number = watch.number.load(Relaxed);
        if let Some(news) = link.and_then(|link| link.mailbox().bad_news(number).cloned()) {
            self.abandoned += TICK;
            if self.abandoned >= ABANDONED {
                watch.end_job(&format!("{news:?}"));
            }
            return;
        }
        let Ok(Some(Overdue { limit, is_final, silent })) =
            self.deadline.check(watch.limits, self.waited, link)
        else {
            return;
        };
        let whom = match silent.as_deref() {
            None => "a rank that is absent, or a network that has stalled".into(),
            Some([]) => "a transfer that every rank has entered".into(),
            Some(absent) => RankList(absent).to_string(),
        };
        if is_final {
            watch.end_job(&format!(
                "Timeout: gave up after {limit:?} (ALLCOMM_TIMEOUT) of waiting for {whom}"
            ));
        }
        if link.zip(silent).is_none_or(|(link, absent)| speaks(link.comm.rank(), &absent)) {
            runtime::warn(&format!(
                "{}: MPI or NCCL has waited {limit:?} for {whom}",
                watch.current()
            ));
        }
    }
}

/// Starts the watchdog, which runs until the process ends.
pub(crate) fn start() -> Result<()> {
    let patrol = || {
        loop {
            thread::sleep(TICK);
            if runtime::is_threaded() {
                progress::drive();
            }
            lock(&WATCHED).retain_mut(|watched| {
                watched.watch.upgrade().map(|watch| watched.tick(&watch)).is_some()
            });
        }
    };
    let spawned = thread::Builder::new().name("allcomm-watch".into()).spawn(patrol);
    spawned.map(drop).map_err(|error| Error::io("starting the watchdog thread", error))
}
