//! How long one wait may last, and how much stack a thread gets.

use std::time::Duration;

/// When a wait warns, and when it gives up. `None` is never.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub warn_after: Option<Duration>,
    pub timeout: Option<Duration>,
}

/// The stack of a thread of ours that runs the program's code. It is what a main thread usually gets.
pub(crate) const PROGRAM_STACK: usize = 8 << 20;
