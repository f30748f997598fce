//! A lock that one thread, its *owner*, takes and releases with plain stores.
//!
//! A mutex costs two atomic exchanges, and each waits until all earlier stores have reached the cache. After a store to a line
//! that another core polls, that takes longer than all the rest of a short send.
//!
//! While the lock is *biased*, the owner only marks itself as inside, and then checks that the bias is still there. Any other
//! thread takes the *latch*, which is an ordinary lock, ends the bias, and then checks that the owner is outside. Each side needs a
//! fence between its store and its load, and the other thread pays for both: `membarrier` runs one on every thread of the process.
//! So either the owner sees that the bias has ended, or the other thread sees the owner inside.
//!
//! The owner then takes the latch too, and brings the bias back once it has had the lock to itself for a while. Where the kernel
//! refuses `membarrier`, there is never a bias.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::RefUnwindSafe;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};
use std::time::Duration;
use std::{fmt, thread};

use rustix::thread::{MembarrierCommand, membarrier};

use super::exit::abort;

/// The owner gets the bias after taking the latch so often in a row. By then the latch has cost it as much as ending a bias does.
const STREAK_FOR_BIAS: u32 = 256;

/// A thread that waits for the lock yields so often, and then takes naps. Waking it instead would cost every release an atomic
/// exchange.
const YIELDS: u32 = 100;
const NAP: Duration = Duration::from_micros(50);

/// Whether any owner has earned the bias.
static IS_BIAS_WANTED: AtomicBool = AtomicBool::new(false);

/// Whether the kernel will run a fence on all threads of the process, once it has been asked.
static CAN_FENCE_ALL: OnceLock<bool> = OnceLock::new();

/// Makes biases possible, if any lock could use one. That blocks for some milliseconds, once, so it is left to a thread of ours.
pub(crate) fn allow_biases_if_wanted() {
    if IS_BIAS_WANTED.load(Relaxed) {
        CAN_FENCE_ALL.get_or_init(|| {
            membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
                && membarrier(MembarrierCommand::PrivateExpedited).is_ok()
        });
    }
}

/// A number that differs for each thread that is alive.
#[inline]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// Waits until `is_over`, which another thread's short hold on a lock keeps false.
fn wait_until(mut is_over: impl FnMut() -> bool) {
    let mut yields = 0;
    while !is_over() {
        if yields < YIELDS {
            yields += 1;
            thread::yield_now();
        } else {
            thread::sleep(NAP);
        }
    }
}

/// A value under a lock that its owner takes cheaply.
pub(crate) struct BiasedLock<T> {
    owner: Option<usize>,
    is_latched: AtomicBool,
    /// Only a thread with the latch changes it, and only the owner sets it.
    is_biased: AtomicBool,
    /// The number of times in a row that the owner has taken the latch. Only a thread with the latch uses it.
    streak: AtomicU32,
    /// Whether the owner has the lock, with or without the latch. Only the owner writes it.
    is_owner_inside: AtomicBool,
    /// Whether the thread that has the lock was unwinding when it took it.
    was_panicking: AtomicBool,
    /// Whether a thread has panicked while it had the lock.
    is_poisoned: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

// As with a mutex, a panic under the lock leaves its mark.
impl<T> RefUnwindSafe for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// A lock that is owned by the calling thread.
    pub fn owned(value: T) -> Self {
        Self { owner: Some(this_thread()), ..Self::unowned(value) }
    }

    /// A lock that is never biased.
    pub fn unowned(value: T) -> Self {
        Self {
            owner: None,
            is_latched: AtomicBool::new(false),
            is_biased: AtomicBool::new(false),
            streak: AtomicU32::new(0),
            is_owner_inside: AtomicBool::new(false),
            was_panicking: AtomicBool::new(false),
            is_poisoned: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock, even if a thread has panicked with it. This thread must not have it already.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        let holder = if self.enter_by_bias() { Holder::OwnerByBias } else { self.enter_by_latch() };
        self.guard(holder)
    }

    /// Takes the lock, unless any thread has it or has panicked with it.
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        if self.is_poisoned.load(Relaxed) || self.is_owner_inside.load(Relaxed) {
            return None;
        }
        if self.enter_by_bias() {
            return Some(self.guard(Holder::OwnerByBias));
        }
        if !self.try_latch() {
            return None;
        }
        if self.is_owner() {
            self.admit_owner();
            return Some(self.guard(Holder::OwnerByLatch));
        }
        self.end_bias();
        if self.is_owner_inside.load(Acquire) {
            self.is_latched.store(false, Release);
            return None;
        }
        Some(self.guard(Holder::Other))
    }

    #[inline]
    fn is_owner(&self) -> bool {
        self.owner == Some(this_thread())
    }

    /// Lets this thread in with no latch if it is the owner and has the bias, and returns whether it did.
    #[inline(always)]
    fn enter_by_bias(&self) -> bool {
        if !self.is_biased.load(Relaxed) || !self.is_owner() || self.is_owner_inside.load(Relaxed) {
            return false;
        }
        self.is_owner_inside.store(true, Relaxed);
        // A thread that ends the bias turns this into a real fence.
        compiler_fence(SeqCst);
        if self.is_biased.load(Acquire) {
            return true;
        }
        self.is_owner_inside.store(false, Release);
        false
    }

    #[inline]
    fn try_latch(&self) -> bool {
        !self.is_latched.load(Relaxed) && !self.is_latched.swap(true, Acquire)
    }

    #[inline(never)]
    fn enter_by_latch(&self) -> Holder {
        if self.is_owner() {
            assert!(!self.is_owner_inside.load(Relaxed), "this thread has the lock already");
            wait_until(|| self.try_latch());
            self.admit_owner();
            return Holder::OwnerByLatch;
        }
        wait_until(|| self.try_latch());
        self.end_bias();
        wait_until(|| !self.is_owner_inside.load(Acquire));
        Holder::Other
    }

    /// Lets in the owner, which has the latch, and gives it the bias if its streak is long enough.
    fn admit_owner(&self) {
        self.is_owner_inside.store(true, Relaxed);
        let streak = self.streak.load(Relaxed);
        if streak < STREAK_FOR_BIAS {
            self.streak.store(streak + 1, Relaxed);
            return;
        }
        match CAN_FENCE_ALL.get() {
            Some(&can_fence) => self.is_biased.store(can_fence, Relaxed),
            None => IS_BIAS_WANTED.store(true, Relaxed),
        }
    }

    /// Keeps the owner from coming in anew without the latch, which the caller has. The owner may still be inside.
    fn end_bias(&self) {
        self.streak.store(0, Relaxed);
        if self.is_biased.load(Relaxed) {
            self.is_biased.store(false, SeqCst);
            if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
                abort(1, &format!("the kernel no longer allows membarrier: {error}"));
            }
        }
    }

    #[inline(always)]
    fn guard(&self, holder: Holder) -> BiasedGuard<'_, T> {
        self.was_panicking.store(thread::panicking(), Relaxed);
        BiasedGuard { lock: self, holder, _on_this_thread: PhantomData }
    }
}

impl<T> fmt::Debug for BiasedLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BiasedLock").field("is_biased", &self.is_biased).finish_non_exhaustive()
    }
}

/// Who has a lock, and by what right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Holder {
    OwnerByBias,
    OwnerByLatch,
    Other,
}

/// A thread's hold on a [`BiasedLock`]. It fits in two registers, since waits pass it to and fro.
pub(crate) struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    holder: Holder,
    _on_this_thread: PhantomData<*mut T>,
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this is the lock's only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the lock's only guard, and it is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if thread::panicking() && !self.lock.was_panicking.load(Relaxed) {
            self.lock.is_poisoned.store(true, Relaxed);
        }
        if self.holder != Holder::Other {
            self.lock.is_owner_inside.store(false, Release);
        }
        if self.holder != Holder::OwnerByBias {
            self.lock.is_latched.store(false, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has the owner earn the bias, and returns whether the kernel allows one.
    fn earn_bias<T>(lock: &BiasedLock<T>) -> bool {
        for _ in 0..=STREAK_FOR_BIAS {
            drop(lock.lock());
        }
        allow_biases_if_wanted();
        drop(lock.lock());
        let can_fence = *CAN_FENCE_ALL.get().unwrap();
        assert_eq!(lock.is_biased.load(Relaxed), can_fence);
        can_fence
    }

    #[test]
    fn nobody_gets_it_while_the_owner_is_inside_and_another_thread_ends_the_bias() {
        let lock = BiasedLock::owned(());
        let can_another_take_it =
            || thread::scope(|scope| scope.spawn(|| lock.try_lock().is_some()).join().unwrap());
        let is_biased = earn_bias(&lock);
        let guard = lock.lock();
        assert_eq!(guard.holder == Holder::OwnerByBias, is_biased);
        assert!(lock.try_lock().is_none() && !can_another_take_it());
        drop(guard);
        assert!(can_another_take_it());
        assert_eq!(lock.lock().holder, Holder::OwnerByLatch);
    }

    #[test]
    fn no_update_is_lost_while_the_bias_comes_and_goes() {
        const VISITS: u64 = 2000;
        let lock = BiasedLock::owned(0_u64);
        let add_one = |count: &mut u64| *count = std::hint::black_box(*count) + 1;
        earn_bias(&lock);
        let mut by_owner = 0;
        thread::scope(|scope| {
            let visitor = scope.spawn(|| {
                for visit in 0..VISITS {
                    // The pause lets the owner earn the bias again.
                    thread::sleep(Duration::from_micros(10));
                    let tried = if visit % 2 == 0 { lock.try_lock() } else { None };
                    add_one(&mut tried.unwrap_or_else(|| lock.lock()));
                }
            });
            while !visitor.is_finished() {
                add_one(&mut lock.lock());
                by_owner += 1;
            }
        });
        assert_eq!(*lock.lock(), by_owner + VISITS);
    }

    #[test]
    fn after_a_panic_inside_it_can_be_taken_but_not_tried() {
        let lock = BiasedLock::owned(());
        earn_bias(&lock);
        let locking_twice = || drop((lock.lock(), lock.lock()));
        assert!(std::panic::catch_unwind(locking_twice).is_err());
        assert!(lock.try_lock().is_none());
        drop(lock.lock());
    }
}
