//! A lock that one thread, its *owner*, takes and releases with plain stores.
//!
//! A mutex costs two atomic exchanges, and each waits until all earlier stores have reached the cache. After a store to a line
//! that another core polls, that takes longer than all the rest of a short send.
//!
//! While the lock is *biased*, the owner only marks itself as inside, and then checks that the bias is still there. Any other
//! thread takes a mutex, ends the bias, and then checks that the owner is outside. Each side needs a fence between its store and
//! its load, and the other thread pays for both: `membarrier` runs one on every thread of the process. So either the owner sees
//! that the bias has ended, or the other thread sees the owner inside.
//!
//! The owner then takes the mutex too, and brings the bias back once it has had the lock to itself for a while. Where the kernel
//! refuses `membarrier`, there is never a bias.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;
use std::{fmt, thread};

use allcomm_types::lock;
use rustix::thread::{MembarrierCommand, membarrier};

use super::exit::abort;

/// The owner gets the bias after taking the mutex so often in a row. By then the mutex has cost it as much as ending a bias does.
const STREAK_FOR_BIAS: u32 = 256;

/// A thread that has ended the bias yields so often to the owner that is still inside, and then takes naps.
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

/// A value under a lock that its owner takes cheaply.
pub(crate) struct BiasedLock<T> {
    owner: Option<usize>,
    /// It changes only under the mutex, and only the owner sets it.
    is_biased: AtomicBool,
    /// Whether the owner has the lock, with or without the mutex. Only the owner writes it.
    is_owner_inside: AtomicBool,
    /// Whether a thread has panicked while it had the lock.
    is_poisoned: AtomicBool,
    /// The mutex, over the number of times in a row that the owner has taken it.
    streak: Mutex<u32>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, of which there is one at a time.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

impl<T> BiasedLock<T> {
    /// A lock that is owned by the calling thread.
    pub fn owned(value: T) -> Self {
        Self { owner: Some(this_thread()), ..Self::unowned(value) }
    }

    /// A lock that is never biased.
    pub fn unowned(value: T) -> Self {
        Self {
            owner: None,
            is_biased: AtomicBool::new(false),
            is_owner_inside: AtomicBool::new(false),
            is_poisoned: AtomicBool::new(false),
            streak: Mutex::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock, even if a thread has panicked with it. This thread must not have it already.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        if self.enter_by_bias() {
            return self.guard(None, Holder::Owner);
        }
        let (streak, holder) = self.enter_by_mutex();
        self.guard(Some(streak), holder)
    }

    /// Takes the lock, unless any thread has it or has panicked with it.
    pub fn try_lock(&self) -> Option<BiasedGuard<'_, T>> {
        if self.is_poisoned.load(Relaxed) || self.is_owner_inside.load(Relaxed) {
            return None;
        }
        if self.enter_by_bias() {
            return Some(self.guard(None, Holder::Owner));
        }
        let mut streak = match self.streak.try_lock() {
            Ok(streak) => streak,
            Err(TryLockError::WouldBlock | TryLockError::Poisoned(_)) => return None,
        };
        if self.is_owner() {
            self.admit_owner(&mut streak);
            return Some(self.guard(Some(streak), Holder::Owner));
        }
        self.end_bias(&mut streak);
        if self.is_owner_inside.load(Acquire) {
            return None;
        }
        Some(self.guard(Some(streak), Holder::Other))
    }

    #[inline]
    fn is_owner(&self) -> bool {
        self.owner == Some(this_thread())
    }

    /// Lets this thread in with no mutex if it is the owner and has the bias, and returns whether it did.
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

    #[inline(never)]
    fn enter_by_mutex(&self) -> (MutexGuard<'_, u32>, Holder) {
        if self.is_owner() {
            assert!(!self.is_owner_inside.load(Relaxed), "this thread has the lock already");
            let mut streak = lock(&self.streak);
            self.admit_owner(&mut streak);
            return (streak, Holder::Owner);
        }
        let mut streak = lock(&self.streak);
        self.end_bias(&mut streak);
        let mut yields = 0;
        while self.is_owner_inside.load(Acquire) {
            if yields < YIELDS {
                yields += 1;
                thread::yield_now();
            } else {
                thread::sleep(NAP);
            }
        }
        (streak, Holder::Other)
    }

    /// Lets in the owner, which has the mutex, and gives it the bias if its `streak` is long enough.
    fn admit_owner(&self, streak: &mut u32) {
        self.is_owner_inside.store(true, Relaxed);
        if *streak < STREAK_FOR_BIAS {
            *streak += 1;
            return;
        }
        match CAN_FENCE_ALL.get() {
            Some(&can_fence) => self.is_biased.store(can_fence, Relaxed),
            None => IS_BIAS_WANTED.store(true, Relaxed),
        }
    }

    /// Keeps the owner from coming in anew without the mutex, which the caller has. The owner may still be inside.
    fn end_bias(&self, streak: &mut u32) {
        *streak = 0;
        if self.is_biased.load(Relaxed) {
            self.is_biased.store(false, SeqCst);
            if let Err(error) = membarrier(MembarrierCommand::PrivateExpedited) {
                abort(1, &format!("the kernel no longer allows membarrier: {error}"));
            }
        }
    }

    #[inline]
    fn guard<'a>(
        &'a self,
        mutex: Option<MutexGuard<'a, u32>>,
        holder: Holder,
    ) -> BiasedGuard<'a, T> {
        let was_panicking = thread::panicking();
        BiasedGuard { lock: self, holder, was_panicking, _mutex: mutex, _value: PhantomData }
    }
}

impl<T> fmt::Debug for BiasedLock<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BiasedLock").field("is_biased", &self.is_biased).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holder {
    Owner,
    Other,
}

/// A thread's hold on a [`BiasedLock`]. Like the mutex's guard in it, it can't be sent to another thread.
pub(crate) struct BiasedGuard<'a, T> {
    lock: &'a BiasedLock<T>,
    holder: Holder,
    was_panicking: bool,
    _mutex: Option<MutexGuard<'a, u32>>,
    _value: PhantomData<&'a mut T>,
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
    #[inline]
    fn drop(&mut self) {
        if !self.was_panicking && thread::panicking() {
            self.lock.is_poisoned.store(true, Relaxed);
        }
        if self.holder == Holder::Owner {
            self.lock.is_owner_inside.store(false, Release);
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
        assert_eq!(guard._mutex.is_none(), is_biased);
        assert!(lock.try_lock().is_none() && !can_another_take_it());
        drop(guard);
        assert!(can_another_take_it());
        assert!(lock.lock()._mutex.is_some());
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
        let locking_twice = std::panic::AssertUnwindSafe(|| drop((lock.lock(), lock.lock())));
        assert!(std::panic::catch_unwind(locking_twice).is_err());
        assert!(lock.try_lock().is_none());
        drop(lock.lock());
    }
}
