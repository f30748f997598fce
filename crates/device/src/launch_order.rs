//! Keeps one rank's launches in the order of its calls, when threads of ours make some of them.
//!
//! A kernel that waits for other ranks can keep every later launch of its GPU from running. So if two ranks launch the
//! kernels of two communicators in different orders, each may wait for the other for good.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use allcomm_types::{Error, ErrorKind, lock};

/// One rank's calls on device arrays that have been started, and have yet to be launched.
#[derive(Debug, Default)]
pub struct LaunchOrder {
    has_waiting: AtomicBool,
    line: Mutex<Line>,
}

#[derive(Debug, Default)]
struct Line {
    /// The calls that have yet to be launched, oldest first.
    waiting: Vec<UnlaunchedCall>,
    next_number: u64,
    /// The last call that another had to wait for.
    last_awaited: Option<u64>,
}

#[derive(Debug)]
struct UnlaunchedCall {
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
    /// What a program must do, in the words of a warning or an error.
    pub const RULE: &str = "on this route every rank must make its calls on device arrays in the same order, across all \
        its communicators and threads";

    /// Adds the likely cause to the `error` of a call that has waited for another, or has kept one waiting.
    #[cold]
    pub fn explain(error: Error) -> Error {
        if error.kind() != ErrorKind::Timeout || error.to_string().contains(Self::RULE) {
            return error;
        }
        error.during(format!(
            "calls on two communicators were in line to be launched ({})",
            Self::RULE
        ))
    }

    /// Gives the last place to a call that the program is starting on `communicator`.
    pub fn reserve(self: &Arc<Self>, communicator: usize) -> Reservation {
        let mut line = lock(&self.line);
        let number = line.next_number;
        line.next_number += 1;
        line.waiting.push(UnlaunchedCall { number, communicator });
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
        let mut line = lock(&self.line);
        match line.waiting.first() {
            Some(first) if first.number < place => {
                line.last_awaited = Some(first.number);
                false
            }
            _ => true,
        }
    }

    /// Lets the calls behind the started one that `communicator` is running go ahead.
    pub fn note_launch(&self, communicator: usize) {
        self.remove_first(|call| call.communicator == communicator);
    }

    fn remove_first(&self, is_wanted: impl Fn(&UnlaunchedCall) -> bool) {
        let mut line = lock(&self.line);
        if let Some(index) = line.waiting.iter().position(is_wanted) {
            line.waiting.remove(index);
        }
        self.has_waiting.store(!line.waiting.is_empty(), Ordering::Release);
    }
}

impl Reservation {
    /// Whether its call is the last that has kept another waiting.
    pub fn was_awaited(&self) -> bool {
        lock(&self.order.line).last_awaited == Some(self.number)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.order.remove_first(|call| call.number == self.number);
    }
}
