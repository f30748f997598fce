//! Waiting for any of several operations, under our deadline or the program's own.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::operation::{Operation, Standing};
use crate::progress::waits::message_wait::Pauses;

/// Is shown an operation, and the index that stands for it.
pub type Visitor<'a> = &'a mut dyn FnMut(usize, &mut Operation);

/// While this lasts, a communicator's started collectives have no deadline.
struct Patient(Arc<AtomicUsize>);

impl Patient {
    fn new(patience: &Arc<AtomicUsize>) -> Self {
        patience.fetch_add(1, Relaxed);
        Self(patience.clone())
    }
}

impl Drop for Patient {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Waits until one of the operations that `visit` shows has an outcome that has not been reported, and returns its index.
/// Of several, it is the one that has been passed over most often. `None` means that all have been reported, that a signal
/// has come, or that the `timeout` has passed. That replaces our own deadline.
pub fn wait_any(mut visit: impl FnMut(Visitor), timeout: Option<Duration>) -> Option<usize> {
    let start = Instant::now();
    let mut pauses = Pauses::default();
    let mut patient = Vec::new();
    visit(&mut |_, operation| {
        if let (Standing::Collective(.., patience), Some(_)) = (&operation.progress, timeout) {
            patient.push(Patient::new(patience));
        }
    });
    let mut has_failed = false;
    loop {
        let mut chosen = None;
        let mut is_pending = false;
        let mut watched = None;
        visit(&mut |index, operation| {
            // A collective keeps its own deadline, and the first message keeps that of the rest.
            let is_watched =
                watched.is_none() && matches!(operation.progress, Standing::Message(..));
            if matches!(operation.progress, Standing::Reported(_)) {
            } else if operation.is_over(is_watched && std::mem::take(&mut has_failed)) {
                operation.seen_over = operation.seen_over.saturating_add(1);
                chosen = chosen.max(Some((operation.seen_over, std::cmp::Reverse(index))));
            } else {
                is_pending = true;
                if let (Standing::Message(owner, label, _), true) =
                    (&operation.progress, is_watched)
                {
                    watched = Some((owner.member.clone(), *label));
                }
            }
        });
        if chosen.is_some()
            || !is_pending
            || timeout.is_some_and(|timeout| start.elapsed() >= timeout)
        {
            return chosen.map(|(_, index)| index.0);
        }
        let (member, label) = watched.unzip();
        let label = label.filter(|_| timeout.is_none());
        has_failed = pauses.take(member.as_deref(), label).is_err();
        if has_failed && label.is_none() {
            return None;
        }
    }
}
