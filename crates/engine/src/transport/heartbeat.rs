//! What a communicator shows the watchdog of a call that it can't interrupt.
//!
//! The caller pays two plain stores: it makes a counter odd on the way in and even on the way out, and the
//! watchdog times how long an odd value stays.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use allcomm_types::lock;
use allcomm_types::trace::{Phase, Timer};

use crate::model::call::{Call, Collective};
use crate::model::history::name_call;
use crate::sys::limits::Limits;

/// One thread at a time writes it.
#[derive(Debug)]
pub(crate) struct Heartbeat {
    pub limits: Limits,
    /// What a front end has put in the place of the timeout, for collectives.
    own_timeout: Mutex<Option<Duration>>,
    counter: AtomicU64,
    collective: AtomicU64,
    /// Twice the call's number, and one more once this rank has done its part.
    number: AtomicU64,
}

impl Heartbeat {
    pub fn new(limits: Limits) -> Self {
        let [counter, collective, number] = Default::default();
        Self { limits, own_timeout: Mutex::default(), counter, collective, number }
    }

    /// Replaces the timeout of later collectives. `None` brings back that of the settings.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        *lock(&self.own_timeout) = timeout;
    }

    /// How long a collective may wait.
    pub fn call_limits(&self) -> Limits {
        Limits { timeout: lock(&self.own_timeout).or(self.limits.timeout), ..self.limits }
    }

    /// Notes the call to name in a report.
    #[inline]
    pub fn begin(&self, collective: Collective, number: u64) {
        self.collective.store(collective as u64, Relaxed);
        self.number.store(2 * number, Relaxed);
    }

    #[inline]
    pub fn end(&self) {
        self.number.store(self.number.load(Relaxed) | 1, Relaxed);
    }

    /// The first call in which this rank has yet to do its part.
    pub fn unfinished(&self) -> u64 {
        self.number.load(Relaxed).div_ceil(2)
    }

    /// The number of the call in progress, or else of the last.
    pub fn number(&self) -> u64 {
        self.number.load(Relaxed) / 2
    }

    /// That call, as errors begin.
    pub fn current(&self) -> String {
        let call = Call::from_header([self.collective.load(Relaxed), 0, 0]);
        name_call(call.collective, self.number())
    }

    pub fn counter(&self) -> u64 {
        self.counter.load(Relaxed)
    }

    /// Runs `call` under the watchdog. Not to be nested.
    #[inline]
    pub fn blocking<T>(&self, call: impl FnOnce() -> T) -> T {
        let _timer = Timer::of(Phase::Network);
        let counter = self.counter();
        self.counter.store(counter + 1, Relaxed);
        let result = call();
        self.counter.store(counter + 2, Relaxed);
        result
    }
}
