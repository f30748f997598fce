//! Which thread may make a communicator's collectives, or a halo's exchanges.
//!
//! Ranks pair these calls by their order. If two threads made them, the order would be left to chance, and a call of one thread
//! would meet another thread's on the next rank. Rust's types rule that out; in Python it is checked on each call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// With this value, the next thread to ask becomes the owner.
const NOBODY: u64 = 0;

/// With this value, the caller keeps the calls in order, whichever threads make them.
const ANYBODY: u64 = u64::MAX;

static THREADS_SEEN: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// This thread's number. Unlike Python's and the system's ids, it is never given to a later thread.
    static THIS_THREAD: u64 = THREADS_SEEN.fetch_add(1, Relaxed) + 1;
}

/// The number of the thread that may make the calls. It starts as [`NOBODY`].
#[derive(Default)]
pub struct Owner(AtomicU64);

impl Owner {
    /// Tells whether this thread may make a call. The first to ask may, and no other after it.
    #[inline]
    pub fn admits_this_thread(&self) -> bool {
        let this = THIS_THREAD.with(|id| *id);
        match self.0.load(Relaxed) {
            NOBODY => self.0.compare_exchange(NOBODY, this, Relaxed, Relaxed).is_ok(),
            owner => owner == this || owner == ANYBODY,
        }
    }

    pub fn claim(&self) {
        self.0.store(THIS_THREAD.with(|id| *id), Relaxed);
    }

    pub fn admit_all(&self) {
        self.0.store(ANYBODY, Relaxed);
    }
}
