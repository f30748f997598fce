//! Keeps a closed socket's descriptor from other connections until UCX has forgotten its events.
//!
//! When UCX's own thread finds a worker busy, it queues the event under its descriptor, and the worker handles the queue at the end of
//! its next progress. Before 1.18 the event stays queued if that very progress closes the socket. Should the descriptor be given to another
//! worker meanwhile, the event goes there, without that worker's lock, and a build with assertions aborts.
//!
//! Descriptors get their handlers in our calls that make UCX's objects, and in UCX's thread, which accepts connections. So a progress
//! that may close a socket excludes those calls by a lock, and holds that thread in the callback of a timer. Timers come after the events
//! that the thread has collected, so it holds none of those meanwhile.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use allcomm_types::lock;

use super::bindings::{UCS_OK, ucs_status_t};
use super::library::{NAME, version};

/// The first release that drops a closed socket's events.
const FIXED_IN: [u32; 2] = [1, 18];

/// `UCS_ASYNC_MODE_THREAD_SPINLOCK`, which has UCX's thread run the callback.
const IN_THREAD: c_int = 1;

/// How long UCX's thread gets to reach the callback. After that the progress goes ahead without it.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// The timer is due after this many ticks of UCX's clock, which is at once.
const TICKS: u64 = 1;

type Callback = extern "C" fn(id: c_int, events: u8, argument: *mut c_void);

/// Two functions of `ucs/async/async_fwd.h`, which only the affected releases are asked for.
struct Timers {
    add: unsafe extern "C" fn(
        mode: c_int,
        ticks: u64,
        callback: Callback,
        argument: *mut c_void,
        context: *mut c_void,
        id: *mut c_int,
    ) -> ucs_status_t,
    remove: unsafe extern "C" fn(id: c_int, waits: c_int) -> ucs_status_t,
}

/// This is `None` where UCX needs no help.
static TIMERS: LazyLock<Option<Timers>> = LazyLock::new(|| {
    let mut numbers = version().split('.').map(|number| number.parse().unwrap_or(0));
    if [numbers.next()?, numbers.next()?] >= FIXED_IN {
        return None;
    }
    // SAFETY: the library is already loaded, and stays so. The functions have these types from 1.13 to 1.17.
    unsafe {
        let library = libloading::Library::new(NAME).ok()?;
        let add = *library.get(b"ucs_async_add_timer\0").ok()?;
        let remove = *library.get(b"ucs_async_remove_handler\0").ok()?;
        Some(Timers { add, remove })
    }
});

/// Whoever may open or close a descriptor holds this.
static TURN: Mutex<()> = Mutex::new(());

/// The state of UCX's own thread.
#[derive(PartialEq)]
enum Thread {
    Free,
    AskedToStop,
    Stopped,
}

static THREAD: Mutex<Thread> = Mutex::new(Thread::Free);
static THREAD_CHANGED: Condvar = Condvar::new();

extern "C" fn on_timer(_: c_int, _: u8, _: *mut c_void) {
    let mut thread = lock(&THREAD);
    if *thread == Thread::AskedToStop {
        *thread = Thread::Stopped;
        THREAD_CHANGED.notify_all();
        drop(THREAD_CHANGED.wait_while(thread, |thread| *thread == Thread::Stopped));
    }
}

/// Returns a guard to hold while one of UCX's workers, listeners or endpoints is made.
pub(crate) fn opening() -> Option<MutexGuard<'static, ()>> {
    TIMERS.as_ref().map(|_| lock(&TURN))
}

/// Makes a `progress` that may close a socket.
pub(crate) fn closing<T>(progress: impl FnOnce() -> T) -> T {
    let Some(timers) = &*TIMERS else { return progress() };
    let _turn = lock(&TURN);
    *lock(&THREAD) = Thread::AskedToStop;
    let mut id = 0;
    // SAFETY: the callback needs no argument and no context, and `id` can be written.
    let status = unsafe {
        (timers.add)(IN_THREAD, TICKS, on_timer, ptr::null_mut(), ptr::null_mut(), &mut id)
    };
    if status == UCS_OK {
        let is_on_its_way = |thread: &mut Thread| *thread == Thread::AskedToStop;
        drop(THREAD_CHANGED.wait_timeout_while(lock(&THREAD), STOP_TIMEOUT, is_on_its_way));
    }
    let outcome = progress();
    *lock(&THREAD) = Thread::Free;
    THREAD_CHANGED.notify_all();
    if status == UCS_OK {
        let waits = 0;
        // SAFETY: the timer is ours. Its callback uses only statics, so there is no need to wait for it.
        unsafe { (timers.remove)(id, waits) };
    }
    outcome
}
