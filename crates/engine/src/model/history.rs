//! The last few calls, for error reports.

use super::call::{Call, Collective};

const REMEMBERED: usize = 4;

/// The latest calls, which are numbered from 1; `init` is call 0.
#[derive(Debug)]
pub(crate) struct History {
    calls: [Call; REMEMBERED],
    number: u64,
}

impl History {
    pub fn new() -> Self {
        Self { calls: [Call::bare(Collective::Init); REMEMBERED], number: 0 }
    }

    #[inline]
    pub fn begin(&mut self, call: &Call) {
        self.number += u64::from(call.collective != Collective::Init);
        self.calls[self.number as usize % REMEMBERED] = *call;
    }

    /// The number of the call in progress, or else of the last.
    #[inline]
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The collective of the call in progress, or else of the last.
    pub fn collective(&self) -> Collective {
        self.calls[self.number as usize % REMEMBERED].collective
    }

    /// The call in progress, as errors begin: `all_reduce (call 41)`.
    pub fn current(&self) -> String {
        name_call(self.collective(), self.number)
    }

    /// The calls before the one in progress, latest first.
    pub fn earlier(&self) -> String {
        let numbers = (1..self.number).rev().take(REMEMBERED - 1);
        let calls: Vec<_> = numbers
            .map(|n| format!("{} (call {n})", self.calls[n as usize % REMEMBERED]))
            .collect();
        if calls.is_empty() { "none".into() } else { calls.join(", ") }
    }
}

pub(crate) fn name_call(collective: Collective, number: u64) -> String {
    if number == 0 { collective.to_string() } else { format!("{collective} (call {number})") }
}
