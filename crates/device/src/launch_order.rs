//! Keeps one rank's launches in the order of its calls, when threads of ours make some of them.
//!
//! A kernel that waits for other ranks can keep every later launch of its GPU from running. So if two ranks launch the
//! kernels of two communicators in different orders, each may wait for the other for good.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use allcomm_types::lock;

/// One rank's calls on device arrays that have been started, and have yet to be launched.
#[derive(Debug, Default)]
pub struct LaunchOrder {
    has_waiting: AtomicBool,
    line: Mutex<Line>,
}

#[derive(Debug, Default)]
struct Line {
    /// Oldest first.
    waiting: Vec<Started>,
    next_number: u64,
}

#[derive(Debug)]
struct Started {
    number: u64,
    communicator: usize,
}

/// A started call's place in the order. Dropping it gives the place up.
#[derive(Debug)]
pub struct Reservation {
    order: Arc<LaunchOrder>,
    number: u64,
}

impl LaunchOrder {
    /// Gives the last place to a call that the program is starting on `communicator`.
    pub fn reserve(self: &Arc<Self>, communicator: usize) -> Reservation {
        let mut line = lock(&self.line);
        let number = line.next_number;
        line.next_number += 1;
        line.waiting.push(Started { number, communicator });
        self.has_waiting.store(true, Ordering::Release);
        Reservation { order: self.clone(), number }
    }

    /// The place of the call that `communicator` is running, or `None` if no call is waiting to be launched.
    ///
    /// A communicator runs its started calls in order, and any other call only after them all. So the place is its first
    /// reservation, or else the end of the line.
    #[inline]
    pub fn place_of(&self, communicator: usize) -> Option<u64> {
        if !self.has_waiting.load(Ordering::Acquire) {
            return None;
        }
        let line = lock(&self.line);
        let own = line.waiting.iter().find(|call| call.communicator == communicator);
        Some(own.map_or(line.next_number, |call| call.number))
    }

    /// Whether every call before `place` has been launched, or has failed.
    pub fn is_due(&self, place: u64) -> bool {
        lock(&self.line).waiting.first().is_none_or(|first| first.number >= place)
    }

    /// Lets the calls behind the started one that `communicator` is running go ahead.
    pub fn note_launch(&self, communicator: usize) {
        self.remove_first(|call| call.communicator == communicator);
    }

    fn remove_first(&self, is_it: impl Fn(&Started) -> bool) {
        let mut line = lock(&self.line);
        if let Some(index) = line.waiting.iter().position(is_it) {
            line.waiting.remove(index);
        }
        self.has_waiting.store(!line.waiting.is_empty(), Ordering::Release);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.order.remove_first(|call| call.number == self.number);
    }
}
