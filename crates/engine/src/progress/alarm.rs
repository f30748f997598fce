//! What the ranks of a process share with their watchdog.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::Thread;

/// How ranks wake the watchdog, and the time that it keeps for them.
#[derive(Debug, Default)]
pub(crate) struct Alarm {
    /// The watchdog's thread, once it runs.
    pub(super) thread: OnceLock<Thread>,
    /// An operation has been started since the watchdog last looked.
    pub(super) has_rung: AtomicBool,
    /// The watchdog is in a long sleep, and so must be woken.
    pub(super) is_asleep: AtomicBool,
    ticks: AtomicU32,
}

impl Alarm {
    /// Tells the watchdog that an operation is under way, which it must keep moving.
    #[inline]
    pub fn ring(&self) {
        if self.has_rung.load(Relaxed) {
            return;
        }
        self.has_rung.store(true, SeqCst);
        if let Some(thread) = self.thread.get()
            && self.is_asleep.load(SeqCst)
        {
            thread.unpark();
        }
    }

    /// The watchdog's ticks so far, ten a second. It is a clock that costs one load to read, and it wraps.
    #[inline]
    pub fn ticks(&self) -> u32 {
        self.ticks.load(Relaxed)
    }

    pub(super) fn tick(&self) {
        self.ticks.fetch_add(1, Relaxed);
    }
}
