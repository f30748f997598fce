//! What a thread waits for when it has nothing to do.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A sleep that is being planned. It ends when a descriptor is readable, or its time is up.
#[derive(Default)]
pub(crate) struct Sleep {
    descriptors: Vec<RawFd>,
    limit: Option<Duration>,
}

impl Sleep {
    /// Ends the sleep when the `descriptor` is readable. Whoever closes that meanwhile must also wake the thread.
    pub fn watch(&mut self, descriptor: impl AsRawFd) {
        self.descriptors.push(descriptor.as_raw_fd());
    }

    pub fn at_most(&mut self, limit: Duration) {
        self.limit = Some(self.limit.map_or(limit, |earlier| earlier.min(limit)));
    }

    /// Whether there is something to do already.
    pub fn is_over(&self) -> bool {
        self.limit == Some(Duration::ZERO)
    }

    /// Sleeps as planned, or until `wakeup` is readable.
    pub fn take(self, wakeup: impl AsFd) {
        let mut watched = vec![PollFd::new(&wakeup, PollFlags::IN)];
        for descriptor in self.descriptors {
            // SAFETY: the descriptor is only polled, never read or closed. If another thread closes it meanwhile,
            // that also writes `wakeup`, so the poll returns and its result is ignored.
            let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
            watched.push(PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
        }
        let limit = self.limit.and_then(|limit| Timespec::try_from(limit).ok());
        // However this ends, the thread then looks for something to do.
        let _ = poll(&mut watched, limit.as_ref());
    }
}
