//! Waiting for any of several operations, under our deadline or the program's own.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::operation::{Look, Operation, State};
use crate::progress::member::Member;
use crate::progress::waits::label::Label;
use crate::progress::waits::message_wait::Pauses;

/// A function that is shown each operation in turn, with the index that stands for it.
pub type Visitor<'a> = &'a mut dyn FnMut(usize, &mut Operation);

/// While this lasts, a communicator's started collectives have no deadline.
struct SuspendedDeadline {
    timed_waits: Arc<AtomicUsize>,
}

impl SuspendedDeadline {
    fn new(timed_waits: &Arc<AtomicUsize>) -> Self {
        timed_waits.fetch_add(1, Relaxed);
        Self { timed_waits: timed_waits.clone() }
    }
}

impl Drop for SuspendedDeadline {
    fn drop(&mut self) {
        self.timed_waits.fetch_sub(1, Relaxed);
    }
}

/// An operation that is over. The greatest is the one that has been passed over most often, and of those the first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    seen_over: u32,
    index: Reverse<usize>,
}

/// The first message that is under way. A collective keeps its own deadline, and this message keeps that of the rest.
struct FirstMessage {
    member: Arc<Member>,
    label: Label,
}

/// What one look at each operation has found.
#[derive(Default)]
struct Survey {
    best: Option<Candidate>,
    has_pending: bool,
    watched: Option<FirstMessage>,
    /// The last pause has failed, so the first message is waited for, which gives it that error.
    has_failed: bool,
}

impl Survey {
    fn look_at(&mut self, index: usize, operation: &mut Operation) {
        if matches!(operation.state, State::Reported(_)) {
            return;
        }
        let is_first_message =
            self.watched.is_none() && matches!(operation.state, State::InFlight(_));
        let mut look = Look::Test;
        if is_first_message && self.has_failed {
            self.has_failed = false;
            look = Look::Wait;
        }
        if operation.is_over(look) {
            operation.seen_over = operation.seen_over.saturating_add(1);
            let candidate = Candidate { seen_over: operation.seen_over, index: Reverse(index) };
            self.best = self.best.take().max(Some(candidate));
            return;
        }
        self.has_pending = true;
        if is_first_message && let State::InFlight(message) = &operation.state {
            self.watched =
                Some(FirstMessage { member: message.world.member.clone(), label: message.label });
        }
    }
}

/// Waits until one of the operations that `visit` shows has an outcome that has not been reported, and returns its index.
/// Of several, it is the one that has been passed over most often. `None` means that all have been reported, that a signal
/// has come, or that the `timeout` has passed. That replaces our own deadline.
pub fn wait_any(mut visit: impl FnMut(Visitor), timeout: Option<Duration>) -> Option<usize> {
    let start = Instant::now();
    let mut suspended = Vec::new();
    if timeout.is_some() {
        visit(&mut |_, operation| {
            if let State::Queued(collective) = &operation.state {
                suspended.push(SuspendedDeadline::new(&collective.timed_waits));
            }
        });
    }
    let mut pauses = Pauses::default();
    let mut has_failed = false;
    loop {
        let mut survey = Survey { has_failed, ..Survey::default() };
        visit(&mut |index, operation| survey.look_at(index, operation));
        if let Some(Candidate { index: Reverse(index), .. }) = survey.best {
            return Some(index);
        }
        if !survey.has_pending || timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            return None;
        }
        let member = survey.watched.as_ref().map(|watched| &*watched.member);
        // A pause with no label has no deadline, and fails only for a signal.
        let label = match &survey.watched {
            Some(watched) if timeout.is_none() => Some(watched.label),
            _ => None,
        };
        has_failed = pauses.take(member, label).is_err();
        if has_failed && label.is_none() {
            return None;
        }
    }
}
