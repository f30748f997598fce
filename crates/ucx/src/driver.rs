//! Who makes a worker progress: the future that waits for it, or else a thread of its own.
//!
//! A waiting future does the work itself, and asks its executor to poll it again at once, for as long as
//! things keep happening. That is what keeps latency low. When they stop, it parks, and the thread sleeps on
//! the worker's descriptor, which uses no CPU. While futures are about, the thread keeps out of their way.
//!
//! A forked child shares its parent's sockets and eventfd, and may have copied a lock that was held. So
//! every way in checks the [`Origin`] first.

use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, RwLock};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_types::process::Origin;
use allcomm_types::{Error, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::lock;
use crate::worker::Worker;

/// How long a future goes on polling after the last activity: many round trips of a fast network.
const SPIN: Duration = Duration::from_micros(200);

/// How long the thread stays away after a future has been there.
const DEFERENCE: Duration = Duration::from_millis(2);

/// Whoever drives a worker holds this, and an exiting process takes it for good.
static GATE: RwLock<()> = RwLock::new(());

/// The process that started UCX, which alone may use it.
static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// Fails in a forked child of the first process that called this.
pub(crate) fn check_process() -> Result<()> {
    ORIGIN.get_or_init(Origin::here).check()
}

pub(crate) fn is_forked() -> bool {
    ORIGIN.get().is_some_and(|origin| origin.is_inherited())
}

/// Keeps other threads out of UCX from before its destructors run. Call it once UCX is loaded.
pub(crate) fn stop_threads_at_exit() {
    extern "C" fn stop() {
        if is_forked() {
            return;
        }
        // The holder may be this very thread, in an allocator.
        for _ in 0..1000 {
            match GATE.try_write() {
                Ok(guard) => return std::mem::forget(guard),
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        }
    }
    // SAFETY: the handler is a plain function.
    unsafe { libc::atexit(stop) };
}

pub(crate) trait Task: Send + 'static {
    /// Does what can be done without waiting, and returns whether anything happened.
    fn advance(&mut self) -> bool;
    /// `None` once there is nothing left to drive.
    fn worker(&mut self) -> Option<&mut Worker>;
    /// How soon to advance again even if the worker has no news.
    fn patience(&self) -> Option<Duration>;
}

struct State<T> {
    task: T,
    parked: Vec<Waker>,
    attended: Option<Instant>,
    /// The thread is waiting on the worker, whose events a future would take from it.
    is_armed: bool,
}

pub(crate) struct Driver<T> {
    state: Mutex<State<T>>,
    bell: OwnedFd,
}

impl<T: Task> Driver<T> {
    pub fn start(task: T) -> Result<Arc<Self>> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|error| Error::io("making an eventfd", error))?;
        let state = Mutex::new(State { task, parked: Vec::new(), attended: None, is_armed: false });
        let driver = Arc::new(Self { state, bell });
        let (shared, thread) = (driver.clone(), thread::Builder::new().name("allcomm-ucx".into()));
        thread
            .spawn(move || shared.run())
            .map_err(|error| Error::io("starting a thread", error))?;
        Ok(driver)
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Changes the task for a future that is about to [wait](Self::until).
    pub fn with<R>(&self, change: impl FnOnce(&mut T) -> R) -> Result<R> {
        check_process().map(|()| change(&mut lock(&self.state).task))
    }

    /// Changes the task, and leaves the rest to the thread. A forked child leaks the task instead.
    pub fn hand_over(self: &Arc<Self>, change: impl FnOnce(&mut T)) {
        if is_forked() {
            return std::mem::forget(self.clone());
        }
        let mut state = lock(&self.state);
        change(&mut state.task);
        state.attended = None;
        self.ring();
        wake_all(state);
    }

    /// Drives the task until `done` has a value.
    pub async fn until<R>(&self, mut done: impl FnMut(&mut T) -> Option<Result<R>>) -> Result<R> {
        let mut last_activity = None;
        poll_fn(|context| {
            check_process()?;
            let (gate, mut state, now) = (GATE.read(), lock(&self.state), Instant::now());
            let mut value = done(&mut state.task);
            let moved = value.is_some() || state.task.advance();
            value = value.or_else(|| done(&mut state.task));
            let since =
                *if moved { last_activity.insert(now) } else { last_activity.get_or_insert(now) };
            let parks = value.is_none() && now - since > SPIN;
            state.attended = (!parks).then_some(now);
            if std::mem::take(&mut state.is_armed) || parks {
                self.ring();
            }
            if parks && !state.parked.iter().any(|waker| waker.will_wake(context.waker())) {
                state.parked.push(context.waker().clone());
            }
            drop(gate);
            if moved {
                wake_all(state)
            } else {
                drop(state)
            }
            if value.is_none() && !parks {
                context.waker().wake_by_ref();
            }
            value.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    fn run(&self) {
        loop {
            let gate = GATE.read();
            let mut state = lock(&self.state);
            let (mut descriptor, mut patience) = (None, Some(DEFERENCE));
            if state.attended.is_none_or(|when| when.elapsed() > DEFERENCE) {
                let moved = state.task.advance();
                let Some(worker) = state.task.worker() else { return wake_all(state) };
                descriptor = if moved { None } else { worker.arm() };
                if descriptor.is_none() {
                    drop(gate);
                    wake_all(state);
                    thread::yield_now();
                    continue;
                }
                (state.is_armed, patience) = (true, state.task.patience());
            }
            drop((state, gate));
            // SAFETY: at worst the worker is gone, and this wakes for nothing or until the bell.
            let worker =
                descriptor.map_or(self.bell.as_fd(), |it| unsafe { BorrowedFd::borrow_raw(it) });
            let mut watched =
                [self.bell.as_fd(), worker].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
            let _ = poll(
                &mut watched,
                patience.and_then(|wait| Timespec::try_from(wait).ok()).as_ref(),
            );
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }
}

/// Outside the lock, because an executor may poll a future from within its waker.
fn wake_all<T>(mut state: MutexGuard<State<T>>) {
    let parked = std::mem::take(&mut state.parked);
    drop(state);
    parked.into_iter().for_each(Waker::wake);
}
