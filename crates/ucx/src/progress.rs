//! Who makes a worker progress: the future that waits for it, or else a thread of its own.
//!
//! A waiting future does the work itself, and asks its executor to poll it again at once, for as long as
//! things keep happening. That is what keeps latency low. When they stop, it parks, and the thread sleeps on
//! the worker's descriptor, which uses no CPU. While futures are about, the thread keeps out of their way.

use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result, lock};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::sys::process::{EXIT_LOCK, check_process, is_forked};
use crate::transport::worker::Worker;

/// How long a future goes on polling after the last activity: many round trips of a fast network.
const SPIN: Duration = Duration::from_micros(200);

/// How long the thread stays away after a future has been there.
const BACKOFF: Duration = Duration::from_millis(2);

pub(crate) trait Task: Send + 'static {
    /// Does what can be done without waiting, and returns whether anything happened.
    fn advance(&mut self) -> bool;
    /// `None` once there is nothing left to do.
    fn worker(&mut self) -> Option<&mut Worker>;
    /// How soon to advance again even if the worker has no event.
    fn poll_timeout(&self) -> Option<Duration>;
}

struct TaskState<T> {
    task: T,
    parked: Vec<Waker>,
    /// When a future last advanced the task, unless it then parked.
    last_polled: Option<Instant>,
    /// The thread is waiting on the worker, whose events a future would take from it.
    is_armed: bool,
    /// The thread has panicked, so the task may be in any state, and a future that parked would never be woken.
    has_panicked: bool,
}

/// A task, and the thread that advances it while no future does.
pub(crate) struct Progress<T> {
    state: Mutex<TaskState<T>>,
    /// Wakes the thread.
    wakeup: OwnedFd,
}

impl<T: Task> Progress<T> {
    pub fn start(task: T) -> Result<Arc<Self>> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::io("making an eventfd", error))?;
        let state = Mutex::new(TaskState {
            task,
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

    /// Changes the task for a future that is about to [wait](Self::until).
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        check_process().map(|()| change(&mut lock(&self.state).task))
    }

    /// Changes the task, and leaves the rest to the thread. A forked child leaks the task instead.
    pub fn update_and_wake(self: &Arc<Self>, change: impl FnOnce(&mut T)) {
        if is_forked() {
            return std::mem::forget(self.clone());
        }
        let mut state = lock(&self.state);
        change(&mut state.task);
        state.last_polled = None;
        self.wake_thread();
        wake_all(state);
    }

    /// Advances the task until `done` has a value.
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
            let mut value = done(&mut state.task);
            let moved = value.is_some() || state.task.advance();
            value = value.or_else(|| done(&mut state.task));
            let since =
                *if moved { last_activity.insert(now) } else { last_activity.get_or_insert(now) };
            let parks = value.is_none() && now - since > SPIN;
            state.last_polled = (!parks).then_some(now);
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
            let mut descriptor = None;
            let mut timeout = Some(BACKOFF);
            if state.last_polled.is_none_or(|when| when.elapsed() > BACKOFF) {
                let moved = state.task.advance();
                let Some(worker) = state.task.worker() else { return wake_all(state) };
                descriptor = if moved { None } else { worker.arm() };
                if descriptor.is_none() {
                    drop(exit_guard);
                    wake_all(state);
                    thread::yield_now();
                    continue;
                }
                state.is_armed = true;
                timeout = state.task.poll_timeout();
            }
            drop((state, exit_guard));
            // SAFETY: the descriptor is only polled, never read or closed. If another thread destroys the
            // worker meanwhile, it also writes `wakeup`, so the poll returns and its result is ignored.
            let worker =
                descriptor.map_or(self.wakeup.as_fd(), |it| unsafe { BorrowedFd::borrow_raw(it) });
            let mut watched =
                [self.wakeup.as_fd(), worker].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            let _ =
                poll(&mut watched, timeout.and_then(|wait| Timespec::try_from(wait).ok()).as_ref());
            let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        }
    }
}

/// Outside the lock, because an executor may poll a future from within its waker.
fn wake_all<T>(mut state: MutexGuard<TaskState<T>>) {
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
    impl Task for Panics {
        fn advance(&mut self) -> bool {
            false
        }
        /// Only the thread asks for this.
        fn worker(&mut self) -> Option<&mut Worker> {
            panic!("on purpose")
        }
        fn poll_timeout(&self) -> Option<Duration> {
            None
        }
    }
    let progress = Progress::start(Panics).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let never = progress.until(|_| None::<Result<()>>);
    let outcome =
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(30), never).await });
    assert!(outcome.unwrap().unwrap_err().to_string().contains("has panicked"));
}
