//! A communicator's engine, as the program's thread, the queue's thread and the exit handler share it.

use std::cell::UnsafeCell;
use std::sync::{Mutex, MutexGuard, TryLockError};

use allcomm_types::lock;

use super::calls::Engine;
use super::side_stream::SideStream;
use crate::model::stats::Stats;

pub(super) struct SharedEngine {
    /// It is locked for the length of a call, which also keeps the exit handler out.
    engine: UnsafeCell<Mutex<Engine>>,
    /// The statistics from before the started call that has the engine, which may keep it for long.
    stats_before: Mutex<Stats>,
    pub side_stream: Mutex<SideStream>,
}

// SAFETY: the cell is used only through its mutex, which is `Sync`, but for `with_engine_alone`, whose caller promises
// that no other thread uses it meanwhile.
unsafe impl Sync for SharedEngine {}

impl SharedEngine {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine: UnsafeCell::new(Mutex::new(engine)),
            stats_before: Mutex::default(),
            side_stream: Mutex::default(),
        }
    }

    #[inline(always)]
    pub fn mutex(&self) -> &Mutex<Engine> {
        // SAFETY: only `with_engine_alone` makes an exclusive reference, and its caller promises that none is made here
        // meanwhile.
        unsafe { &*self.engine.get() }
    }

    /// Locks the engine. If a panic has interrupted a call, that ends the communicator.
    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        self.mutex().lock().unwrap_or_else(|poisoned| {
            let mut engine = poisoned.into_inner();
            engine.poison();
            engine
        })
    }

    /// Locks the engine for a started call, during which the program may ask for [`stats`](Self::stats).
    pub fn lock_for_started_call(&self) -> MutexGuard<'_, Engine> {
        let mut stats_before = lock(&self.stats_before);
        let engine = self.lock();
        *stats_before = engine.stats();
        engine
    }

    /// The statistics of the calls that are over. It doesn't wait for one that is not.
    pub fn stats(&self) -> Stats {
        let stats_before = lock(&self.stats_before);
        match self.mutex().try_lock() {
            Ok(engine) => engine.stats(),
            Err(TryLockError::Poisoned(engine)) => engine.get_ref().stats(),
            Err(TryLockError::WouldBlock) => stats_before.clone(),
        }
    }

    /// Runs `body` on the engine without locking it.
    ///
    /// # Safety
    /// Until `body` returns, nothing else uses this.
    #[inline(always)]
    #[cfg(all(feature = "mpi", feature = "cuda"))]
    pub unsafe fn with_engine_alone<T>(&self, body: impl FnOnce(&mut Engine) -> T) -> T {
        /// Does for a panic what the mutex would.
        struct PoisonOnUnwind<'a>(&'a mut Engine);
        impl Drop for PoisonOnUnwind<'_> {
            fn drop(&mut self) {
                self.0.poison();
            }
        }
        // SAFETY: the caller has promised that there is no other use, so this reference is exclusive.
        let mutex = unsafe { &mut *self.engine.get() };
        let guard =
            PoisonOnUnwind(mutex.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner()));
        let value = body(guard.0);
        std::mem::forget(guard);
        value
    }
}
