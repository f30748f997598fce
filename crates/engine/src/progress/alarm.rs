//! What the ranks of a process share with their watchdog.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread::Thread;

/// How ranks call on the watchdog, and the time that it keeps for them.
#[derive(Debug, Default)]
pub(crate) struct Alarm {
    pub thread: OnceLock<Thread>,
    /// An operation has been started since the watchdog last looked.
    pub has_rung: AtomicBool,
    /// The watchdog won't look soon.
    pub is_dozing: AtomicBool,
    ticks: AtomicU32,
}

impl Alarm {
    #[inline]
    pub fn ring(&self) {
        if !self.has_rung.load(Relaxed) {
            self.has_rung.store(true, SeqCst);
            self.thread.get().filter(|_| self.is_dozing.load(SeqCst)).map(Thread::unpark);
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
