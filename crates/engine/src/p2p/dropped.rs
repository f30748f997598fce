//! The rule for what is lost when the program drops a request without learning its outcome.

use allcomm_types::{Error, ErrorKind};

use super::message::Message;
use crate::sys::losses::Losses;

/// What a dropped request was doing.
#[derive(Clone, Copy)]
pub(crate) enum Dropped {
    /// A receive, with the message that had matched it, if one had.
    Receive(Option<Message>),
    SendOrCollective,
}

/// Records the loss, if there is one, in a `dropped` request. The `error` is its outcome, if it has failed.
///
/// A receive loses the message that had matched it. If none had, nothing was on its way, so dropping it is the same as
/// withdrawing it, and only a bad argument is worth a report. Any other request loses its error.
pub(crate) fn write_off(losses: &Losses, dropped: Dropped, error: Option<&Error>) {
    match (dropped, error) {
        (Dropped::Receive(Some(message)), _) => losses.add(message.dropped()),
        (Dropped::Receive(None), Some(error)) if error.kind() != ErrorKind::InvalidArgument => {}
        (_, Some(error)) => losses.add_dropped(error),
        (_, None) => {}
    }
}
