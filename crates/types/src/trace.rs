//! Where the time goes: totals by phase for each thread, and a timeline for each rank.
//!
//! A moment counts for the innermost open [`Timer`] of its thread. While nothing has asked for timing, a
//! timer costs one load and one branch.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// What a rank is doing inside a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// Waiting for other ranks to get as far, which includes comparing calls.
    Waiting,
    /// Making routes and shared arrays, and pinning memory.
    SetUp,
    /// Copying on the host or to and from a GPU, and a call's bookkeeping.
    Copies,
    /// Our own arithmetic.
    Reduction,
    /// Inside MPI or NCCL, with whatever arithmetic they do.
    Network,
}

impl Phase {
    /// Every phase.
    pub const ALL: &[Self] =
        &[Self::Waiting, Self::SetUp, Self::Copies, Self::Reduction, Self::Network];

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::SetUp => "set-up",
            Self::Copies => "copies",
            Self::Reduction => "reduction",
            Self::Network => "network",
        }
    }
}

/// The time in each [`Phase`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Profile([Duration; Phase::ALL.len()]);

impl Profile {
    /// Runs `work`, and times the calls that it makes on this thread.
    ///
    /// ```
    /// # use allcomm_types::trace::{Phase, Profile};
    /// let (sum, profile) = Profile::of(|| 1 + 1);
    /// assert_eq!((sum, profile.time(Phase::Network).as_nanos()), (2, 0));
    /// ```
    pub fn of<T>(work: impl FnOnce() -> T) -> (T, Self) {
        let _timing = Timing::start();
        let before = TOTALS.get();
        let value = work();
        let after = TOTALS.get();
        (value, Self(std::array::from_fn(|phase| after.0[phase] - before.0[phase])))
    }

    /// The time in one phase.
    pub fn time(&self, phase: Phase) -> Duration {
        self.0[phase as usize]
    }
}

/// A stretch of the timeline.
#[derive(Clone, Copy, Debug)]
pub struct Interval {
    /// The name of the call, or else of the phase.
    pub name: &'static str,
    /// The thread's number within the process.
    pub thread: usize,
    /// When it began.
    pub start: Instant,
    /// How long it lasted.
    pub duration: Duration,
}

/// The timeline keeps the latest this many events, about 6 MiB.
const MAX_EVENTS: usize = 100_000;

/// A phase enters the timeline only if it lasts this long, or a pipeline's chunks would crowd out all else.
const NOTABLE: Duration = Duration::from_micros(10);

/// The number of live [`Timing`]s. The clocks are on while there is any.
static USERS: AtomicUsize = AtomicUsize::new(0);
/// The recorder of the threads that have entered no other.
static PROCESS: LazyLock<Arc<Recorder>> = LazyLock::new(Arc::default);
/// The number of threads that have been given a number for the timeline.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// The innermost phase of a thread.
#[derive(Clone, Copy)]
struct Current {
    phase: Phase,
    /// The moment up to which it has been charged.
    since: Instant,
}

thread_local! {
    static CURRENT: Cell<Option<Current>> = const { Cell::new(None) };
    static TOTALS: Cell<Profile> = const { Cell::new(Profile([Duration::ZERO; _])) };
    static RECORDER: RefCell<Option<Arc<Recorder>>> = const { RefCell::new(None) };
    static THREAD: usize = THREADS.fetch_add(1, Relaxed);
}

/// A guard that keeps the clocks on until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Timing(());

impl Timing {
    /// Turns the clocks on.
    pub fn start() -> Self {
        USERS.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Timing {
    fn drop(&mut self) {
        USERS.fetch_sub(1, Relaxed);
    }
}

/// The events that a [`Recorder`] has kept.
#[derive(Debug, Default)]
pub struct Recording {
    /// The latest events, in the order in which they ended.
    pub events: VecDeque<Interval>,
    /// The number of earlier events that made way for them.
    pub dropped: u64,
}

/// What the threads of one rank have been seen to do while the clocks were on.
#[derive(Debug, Default)]
pub struct Recorder {
    keeps_events: AtomicBool,
    timeline: Mutex<Recording>,
    waited_nanos: AtomicU64,
}

impl Recorder {
    /// The recorder of every thread that has not [entered](Self::enter) another.
    pub fn of_process() -> Arc<Self> {
        PROCESS.clone()
    }

    /// Makes it the recorder of this thread.
    pub fn enter(self: &Arc<Self>) {
        RECORDER.set(Some(self.clone()));
    }

    fn with_current(record: impl FnOnce(&Self)) {
        let _ = RECORDER.try_with(|own| record(own.borrow().as_ref().unwrap_or(&PROCESS)));
    }

    /// Starts the timeline.
    pub fn keep_events(&self) {
        self.keeps_events.store(true, Relaxed);
    }

    /// Takes the events so far.
    pub fn take_recording(&self) -> Recording {
        std::mem::take(&mut lock(&self.timeline))
    }

    /// How long the rank has waited for others or the network.
    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.waited_nanos.load(Relaxed))
    }

    fn add(&self, event: Interval) {
        if self.keeps_events.load(Relaxed) {
            let Recording { events, dropped } = &mut *lock(&self.timeline);
            if events.len() == MAX_EVENTS {
                events.pop_front();
                *dropped += 1;
            }
            events.push_back(event);
        }
    }
}

/// A guard that charges its thread's time to a phase until it is dropped.
#[must_use]
pub struct Timer(Option<Open>);

/// The state of a timer that was started while the clocks were on.
struct Open {
    /// The name of the call, if the timer is for a whole one.
    call: Option<&'static str>,
    /// The phase that it interrupted.
    outer: Option<Phase>,
    start: Instant,
}

impl Timer {
    /// Starts to time a part of a call.
    #[inline]
    pub fn of(phase: Phase) -> Self {
        Self(if USERS.load(Relaxed) == 0 { None } else { open(phase, None) })
    }

    /// Whether any clock is on.
    #[inline]
    pub fn is_on() -> bool {
        USERS.load(Relaxed) != 0
    }

    /// Starts to time a whole call, whose time is `phase`'s unless an inner timer says otherwise.
    #[inline]
    pub fn call(name: &'static str, phase: Phase) -> Self {
        Self(if USERS.load(Relaxed) == 0 { None } else { open(phase, Some(name)) })
    }
}

/// Charges the time up to `now` to the current phase, and goes on in the `next`. Returns the phase that was charged.
fn switch(next: Option<Phase>, now: Instant) -> Option<Phase> {
    let next = next.map(|phase| Current { phase, since: now });
    let Current { phase, since } = CURRENT.replace(next)?;
    let mut totals = TOTALS.get();
    totals.0[phase as usize] += now - since;
    TOTALS.set(totals);
    // While a node's first ranks are in the network, its others wait.
    if matches!(phase, Phase::Waiting | Phase::Network) {
        let nanos = (now - since).as_nanos() as u64;
        Recorder::with_current(|recorder| {
            recorder.waited_nanos.fetch_add(nanos, Relaxed);
        });
    }
    Some(phase)
}

#[cold]
fn open(phase: Phase, call: Option<&'static str>) -> Option<Open> {
    // All that happens during a set-up belongs to it.
    if CURRENT.get().is_some_and(|outer| outer.phase == Phase::SetUp) {
        return None;
    }
    let start = Instant::now();
    Some(Open { call, outer: switch(Some(phase), start), start })
}

#[cold]
fn close(&Open { call, outer, start }: &Open) {
    let now = Instant::now();
    let phase = switch(outer, now);
    let duration = now - start;
    let name = match (call, phase) {
        (Some(call), _) => call,
        (None, Some(phase)) if duration >= NOTABLE => phase.name(),
        _ => return,
    };
    let thread = THREAD.with(|&thread| thread);
    Recorder::with_current(|recorder| recorder.add(Interval { name, thread, start, duration }));
}

impl Drop for Timer {
    #[inline]
    fn drop(&mut self) {
        if let Some(open) = &self.0 {
            close(open);
        }
    }
}

#[test]
fn a_moment_counts_once_and_the_timeline_is_bounded() {
    let nap = |phase| {
        let _timer = Timer::of(phase);
        std::thread::sleep(Duration::from_millis(2));
    };
    let recorder = Arc::<Recorder>::default();
    let _timing = Timing::start();
    recorder.enter();
    recorder.keep_events();
    let start = Instant::now();
    let ((), profile) = Profile::of(|| {
        let _call = Timer::call("call", Phase::Copies);
        nap(Phase::Waiting);
        let _set_up = Timer::of(Phase::SetUp);
        nap(Phase::Network);
    });
    assert!(profile.0.iter().sum::<Duration>() <= start.elapsed());
    assert!(
        [Phase::Waiting, Phase::SetUp].iter().all(|&phase| profile.time(phase).as_millis() >= 2)
    );
    assert_eq!(profile.time(Phase::Network), Duration::ZERO);
    assert_eq!(recorder.waited(), profile.time(Phase::Waiting));
    for _ in 0..MAX_EVENTS {
        drop(Timer::call("call", Phase::Copies));
    }
    let Recording { events, dropped } = recorder.take_recording();
    assert_eq!(events.len(), MAX_EVENTS);
    assert_eq!(dropped, 3);
}
