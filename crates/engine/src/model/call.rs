//! A call as plain data: all that the ranks compare before any of them touches a buffer.

use std::fmt;

pub(crate) use allcomm_types::digest;
use allcomm_types::{Datatype, Op, Order};

pub(crate) use super::collective::Collective;

/// Where a call's arrays live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Host,
    Device,
}

/// What a call on device arrays has done when it returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Its work is complete.
    Blocking,
    /// Its work is in a stream. Other ranks may block in the same call.
    Enqueued,
    /// Its work is recorded in a graph, and has not run.
    Captured,
}

/// What must be equal on all ranks. A call's number is not part of it: every call is compared, so
/// ranks that meet are at the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub collective: Collective,
    pub element: Option<Datatype>,
    pub op: Option<Op>,
    pub root: Option<u32>,
    /// The number of elements that one rank sends to one other.
    pub count: u64,
    pub order: Order,
    pub memory: MemoryKind,
    pub mode: Mode,
    /// A [`digest`] of whatever else must be equal.
    pub digest: u32,
    /// This rank can't go on. It still joins the agreement, or the others would wait for it.
    pub failed: bool,
}

impl Call {
    /// A call with no arguments.
    pub fn bare(collective: Collective) -> Self {
        Self {
            collective,
            element: None,
            op: None,
            root: None,
            count: 0,
            order: Order::C,
            memory: MemoryKind::Host,
            mode: Mode::Blocking,
            digest: 0,
            failed: false,
        }
    }

    /// The identity of a reduction's operator, and how many of those bytes make one element.
    pub fn identity(&self) -> ([u8; 16], usize) {
        let element = self.element.expect("a reduction has an element type");
        let op = self.op.expect("a reduction has an operator");
        (element.identity(op), element.size())
    }

    /// Describes it as call `number`. An exchange has no number, but keeps its halo's own count where a root would be.
    pub fn numbered(&self, number: u64) -> String {
        match self.root {
            Some(count) if self.collective == Collective::Exchange => {
                format!("exchange {count} of the halo from call {}", self.digest)
            }
            _ => format!("{self} (call {number})"),
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.element {
            Some(element) if self.count > 0 => {
                write!(f, "{} of {} x {element}", self.collective, self.count)
            }
            _ => self.collective.fmt(f),
        }
    }
}
