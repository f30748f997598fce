//! The blocking, started and enqueued forms of each collective.
