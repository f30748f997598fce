//! Makes a worker progress, from the future that waits for it or else from a thread of its own.
//!
//! A waiting future does the work itself, and asks its executor to poll it again at once, for as long as
//! things keep happening. That is what keeps latency low. When they stop, it parks, and the thread sleeps on
//! the worker's descriptor and the sockets, which uses no CPU. While futures are about, the thread keeps out of their way.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result, lock};
use rustix::event::{EventfdFlags, eventfd};

use crate::sys::process::{EXIT_LOCK, check_process, is_forked};
use crate::sys::sleep::Sleep;

/// How long a future goes on polling after the last activity: many round trips of a fast network.
const SPIN: Duration = Duration::from_micros(200);

/// How long the thread stays away after a future has been there.
const BACKOFF: Duration = Duration::from_millis(2);

/// The state of a connection, a listener or a call to one, which moves on only when it is advanced.
pub(crate) trait StateMachine: Send + 'static {
    /// Does what can be done without waiting, and returns whether anything happened.
    fn advance(&mut self) -> bool;
    /// Whether there is nothing left for the thread to do, ever.
    fn is_finished(&self) -> bool;
    /// Adds to the `sleep` whatever would give it something to do.
    fn plan_sleep(&mut self, sleep: &mut Sleep);
}

/// What the futures and the thread share.
struct Shared<T> {
    machine: T,
    /// The futures that have stopped polling, and wait for the thread to wake them.
    parked: Vec<Waker>,
    /// When a future last advanced the machine, unless it then parked.
    last_polled: Option<Instant>,
    /// The thread is waiting on the machine, whose events a future would take from it.
    is_armed: bool,
    /// The thread has panicked, so the machine may be in any state, and a future that parked would never be woken.
    has_panicked: bool,
}

/// A machine, and the thread that advances it while no future does.
pub(crate) struct Progress<T> {
    state: Mutex<Shared<T>>,
    /// Writing to this eventfd wakes the thread.
    wakeup: OwnedFd,
}

impl<T: StateMachine> Progress<T> {
    pub fn start(machine: T) -> Result<Arc<Self>> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::io("making an eventfd", error))?;
        let state = Mutex::new(Shared {
            machine,
            parked: Vec::new(),
            last_polled: None,
            is_armed: false,
            has_panicked: false,
        });
        let progress = Arc::new(Self { state, wakeup });
        let own = progress.clone();
        let thread = thread::Builder::new().name("allcomm-ucx".into());
        thread
            .spawn(move || own.run_until_panic())
            .map_err(|error| Error::io("starting a thread", error))?;
        Ok(progress)
    }

    fn wake_thread(&self) {
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    /// Changes the machine for a future that is about to [wait](Self::until).
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        check_process()?;
        Ok(change(&mut lock(&self.state).machine))
    }

    /// Changes the machine, and leaves the rest to the thread. A forked child leaks the machine instead.
    pub fn update_and_wake(self: &Arc<Self>, change: impl FnOnce(&mut T)) {
        if is_forked() {
            return std::mem::forget(self.clone());
        }
        // The change may call UCX, whose destructors an exiting process is about to run.
        let Ok(_exit_guard) = EXIT_LOCK.try_read() else { return std::mem::forget(self.clone()) };
        let mut state = lock(&self.state);
        change(&mut state.machine);
        state.last_polled = None;
        self.wake_thread();
        wake_all(state);
    }

    /// Advances the machine until `done` has a value.
    pub async fn until<R>(&self, mut done: impl FnMut(&mut T) -> Option<Result<R>>) -> Result<R> {
        let mut last_activity = None;
        poll_fn(|context| {
            check_process()?;
            let exit_guard = EXIT_LOCK.read();
            let mut state = lock(&self.state);
            let now = Instant::now();
            if state.has_panicked {
                let message = "allcomm-ucx's thread has panicked, so this endpoint or listener no longer works";
                return Poll::Ready(Err(Error::new(ErrorKind::Io, message)));
            }
            let mut value = done(&mut state.machine);
            let mut moved = value.is_some();
            if value.is_none() {
                moved = state.machine.advance();
                value = done(&mut state.machine);
            }
            if moved {
                last_activity = Some(now);
            }
            let quiet_since = *last_activity.get_or_insert(now);
            let parks = value.is_none() && now - quiet_since > SPIN;
            state.last_polled = if parks { None } else { Some(now) };
            if std::mem::take(&mut state.is_armed) || parks {
                self.wake_thread();
            }
            if parks && !state.parked.iter().any(|waker| waker.will_wake(context.waker())) {
                state.parked.push(context.waker().clone());
            }
            drop(exit_guard);
            if moved {
                wake_all(state);
            } else {
                drop(state);
            }
            if value.is_none() && !parks {
                context.waker().wake_by_ref();
            }
            value.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    fn run_until_panic(&self) {
        allcomm_device::mark_background_thread();
        if catch_unwind(AssertUnwindSafe(|| self.run())).is_err() {
            let mut state = lock(&self.state);
            state.has_panicked = true;
            wake_all(state);
        }
    }

    fn run(&self) {
        loop {
            let exit_guard = EXIT_LOCK.read();
            let mut state = lock(&self.state);
            let mut sleep = Sleep::default();
            if state.last_polled.is_none_or(|when| when.elapsed() > BACKOFF) {
                let moved = state.machine.advance();
                if state.machine.is_finished() {
                    return wake_all(state);
                }
                if !moved {
                    state.machine.plan_sleep(&mut sleep);
                }
                if moved || sleep.is_over() {
                    drop(exit_guard);
                    wake_all(state);
                    thread::yield_now();
                    continue;
                }
                state.is_armed = true;
            } else {
                sleep.at_most(BACKOFF);
            }
            drop(state);
            drop(exit_guard);
            sleep.take(&self.wakeup);
            let _ = rustix::io::read(&self.wakeup, &mut [0; size_of::<u64>()]);
        }
    }
}

/// Wakes the parked futures. That happens outside the lock, because an executor may poll a future from within its waker.
fn wake_all<T>(mut state: MutexGuard<Shared<T>>) {
    let parked = std::mem::take(&mut state.parked);
    drop(state);
    for waker in parked {
        // One executor's panic, which has been printed, must not leave the other futures asleep.
        let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
    }
}

#[test]
fn a_panic_on_the_thread_fails_the_futures() {
    struct Panics;
    impl StateMachine for Panics {
        fn advance(&mut self) -> bool {
            false
        }
        /// Only the thread asks for this.
        fn is_finished(&self) -> bool {
            panic!("on purpose")
        }
        fn plan_sleep(&mut self, _: &mut Sleep) {}
    }
    let progress = Progress::start(Panics).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let never = progress.until(|_| None::<Result<()>>);
    let outcome =
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(30), never).await });
    assert!(outcome.unwrap().unwrap_err().to_string().contains("has panicked"));
}
