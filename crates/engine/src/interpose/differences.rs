//! The errors and the warning for ranks whose calls differ in a way that only two of them can see.

use std::collections::BTreeSet;
use std::fmt;

use allcomm_shm::{Halt, Header};
use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};

use crate::model::call::Call;
use crate::model::mismatch::{compare, unlike_calls};
use crate::sys::output::warn_once;

/// Checks that the bytes which rank `from` has `sent` fit in the `room` that rank `to` has.
///
/// More room than is needed gets a warning, since the standard forbids it and MPI runs it.
#[inline]
pub(super) fn check_fit(sent: usize, room: usize, from: usize, to: usize) -> Result<()> {
    if sent == room { Ok(()) } else { report_misfit(Misfit { from, to, sent, room }) }
}

#[cold]
fn report_misfit(misfit: Misfit) -> Result<()> {
    if misfit.sent > misfit.room {
        return Err(misfit.error());
    }
    warn_once!(
        "in a collective, {misfit}; they are delivered, but the MPI standard asks for equal counts"
    );
    Ok(())
}

/// A block whose receiver has `room` for other than the bytes that are `sent`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Misfit {
    pub from: usize,
    pub to: usize,
    pub sent: usize,
    pub room: usize,
}

impl Misfit {
    pub fn error(self) -> Error {
        let message = format!("{self}; senders and receivers must give the same counts");
        Error::new(ErrorKind::Mismatch, message).blaming(BTreeSet::from([self.from, self.to]))
    }
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, to, sent, room } = self;
        write!(f, "rank {from} sends {sent} bytes to rank {to}, which expects {room}")
    }
}

/// Makes an error of the reason that an eager call of `own_rank` has ended.
#[cold]
pub(super) fn explain(halt: Halt, own_rank: usize) -> Error {
    match halt {
        Halt::Failed(error) => error,
        Halt::Differed { rank, theirs, ours } => unlike_headers(rank, theirs, own_rank, ours),
    }
}

/// The error for a call of `own_rank` that has met a record of another `rank`'s, of another call or after other calls.
#[cold]
pub(super) fn unlike_headers(rank: usize, theirs: Header, own_rank: usize, ours: Header) -> Error {
    let theirs = describe(theirs);
    let ours = describe(ours);
    if theirs == ours {
        return unlike_calls(rank, own_rank);
    }
    let rule = "all ranks must make the same calls in the same order";
    compare([(rank, theirs), (own_rank, ours)].into_iter(), rule)
}

fn describe(header: Header) -> String {
    let call = Call::from_header(header);
    let op = call.op.map(|op| format!(" with {op}")).unwrap_or_default();
    let root = call.root.map(|root| format!(" with root {root}")).unwrap_or_default();
    format!("called {call}{op}{root}")
}
