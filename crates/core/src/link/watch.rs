//! The deadline for calls into MPI and NCCL that can't be interrupted.
//!
//! Such a call holds the caller's memory, so it can't return `Timeout`. A watchdog thread reports it
//! and ends the job instead. The caller pays two plain stores: it makes a counter odd on the way in
//! and even on the way out, and the watchdog times how long an odd value stays.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use allcomm_types::{Error, Result};

use super::{lock, registry};
use crate::call::Call;
use crate::mpi::runtime;
use crate::record::name_call;

const TICK: Duration = Duration::from_millis(100);

/// How long one wait may last. `None` is for ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub warn_after: Option<Duration>,
    pub timeout: Option<Duration>,
}

/// What one communicator is doing. One thread at a time writes it.
#[derive(Debug)]
pub(crate) struct Watch {
    limits: Limits,
    counter: AtomicU64,
    header: AtomicU64,
    number: AtomicU64,
}

struct Watched {
    watch: Weak<Watch>,
    counter: u64,
    /// Counted in ticks, so that time for which the whole job was suspended is left out.
    stuck: Duration,
}

static WATCHED: Mutex<Vec<Watched>> = Mutex::new(Vec::new());

impl Watch {
    pub fn new(limits: Limits) -> Arc<Self> {
        let watch =
            Arc::new(Self { limits, counter: 0.into(), header: 0.into(), number: 0.into() });
        lock(&WATCHED).push(Watched {
            watch: Arc::downgrade(&watch),
            counter: 0,
            stuck: Duration::ZERO,
        });
        watch
    }

    pub fn limits(&self) -> Limits {
        self.limits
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
        let counter = self.counter.load(Relaxed);
        self.counter.store(counter + 1, Relaxed);
        let result = call();
        self.counter.store(counter + 2, Relaxed);
        result
    }
}

impl Watched {
    fn tick(&mut self, watch: &Watch) {
        let counter = watch.counter.load(Relaxed);
        if counter.is_multiple_of(2) || counter != self.counter {
            (self.counter, self.stuck) = (counter, Duration::ZERO);
            return;
        }
        self.stuck += TICK;
        let report = |limit: Duration| {
            let collective = Call::from_header([watch.header.load(Relaxed), 0, 0]).collective;
            let call = name_call(collective, watch.number.load(Relaxed));
            format!(
                "{call}: MPI or NCCL has not returned for {limit:?}, so a rank has stopped or the network has stalled"
            )
        };
        let just_reached = |limit: &Duration| self.stuck >= *limit && self.stuck - TICK < *limit;
        if let Some(limit) = watch.limits.timeout.filter(just_reached) {
            runtime::abort(
                1,
                &format!("Timeout: {}; that can't be interrupted, so the job ends", report(limit)),
            );
        }
        if let Some(limit) = watch.limits.warn_after.filter(just_reached) {
            runtime::warn(&report(limit));
        }
    }
}

/// Starts the watchdog, which runs until the process ends.
pub(crate) fn start() -> Result<()> {
    let patrol = || {
        loop {
            thread::sleep(TICK);
            lock(&WATCHED).retain_mut(|watched| {
                watched.watch.upgrade().map(|watch| watched.tick(&watch)).is_some()
            });
            registry::deliver_farewells();
        }
    };
    let spawned = thread::Builder::new().name("allcomm-watch".into()).spawn(patrol);
    spawned.map(drop).map_err(|error| Error::io("starting the watchdog thread", error))
}
