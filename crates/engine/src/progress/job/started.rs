//! A rank's communicators that have started collectives.
//!
//! A wait for anything advances them all, since the awaited rank may first be waiting for one of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, Weak};

use allcomm_types::lock;

use super::weak_list;

/// Who advances started collectives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Advancer {
    /// A thread that tests or waits for something, and so will soon do this again.
    Wait,
    /// The watchdog, while the program may be away for long.
    Watchdog,
}

/// What has come of advancing one communicator's started collectives.
#[derive(Clone, Copy)]
pub(crate) struct Advanced {
    /// Whether anything has happened that more may follow.
    pub has_moved: bool,
    /// Whether some may be left. If not, the communicator is taken off the list.
    pub is_busy: bool,
}

impl Advanced {
    pub const IDLE: Self = Self { has_moved: false, is_busy: false };
    pub const BUSY: Self = Self { has_moved: false, is_busy: true };
}

/// One communicator's started collectives.
pub(crate) trait StartedCalls: Send + Sync {
    /// Takes them as far as they go without waiting. The caller may have any link locked.
    fn advance(&self, advancer: Advancer) -> Advanced;
}

#[derive(Default)]
pub(crate) struct StartedList {
    list: Mutex<Vec<Weak<dyn StartedCalls>>>,
    /// Whether the list has any entry, which can be read without the lock.
    has_any: AtomicBool,
}

impl StartedList {
    /// Lists `calls`, which are not listed, until they are found idle.
    pub fn add(&self, calls: Weak<dyn StartedCalls>) {
        let mut list = lock(&self.list);
        weak_list::push(&mut list, calls, |calls| calls.strong_count() > 0);
        self.has_any.store(true, Relaxed);
    }

    /// Whether any communicator may have a started collective that is not over.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    /// Advances all, unless another thread is doing so. Returns whether anything happened.
    #[inline]
    pub(super) fn advance(&self, advancer: Advancer) -> bool {
        if !self.has_any() {
            return false;
        }
        let Ok(mut list) = self.list.try_lock() else { return false };
        let mut has_moved = false;
        list.retain(|weak| {
            let advanced = weak.upgrade().map_or(Advanced::IDLE, |calls| calls.advance(advancer));
            has_moved |= advanced.has_moved;
            advanced.is_busy
        });
        self.has_any.store(!list.is_empty(), Relaxed);
        has_moved
    }
}
