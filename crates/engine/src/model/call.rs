//! A call as plain data: all that the ranks compare before any of them touches a buffer.

use std::fmt;
use std::ops::Deref;

pub(crate) use allcomm_types::digest;
use allcomm_types::{Datatype, Op, Order};

use super::collective::Collective;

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
    /// The number of a halo's exchange, which has no root.
    pub exchange: Option<u32>,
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
            exchange: None,
            count: 0,
            order: Order::C,
            memory: MemoryKind::Host,
            mode: Mode::Blocking,
            digest: 0,
            failed: false,
        }
    }

    /// Exchange `number` of the halo that call `halo` made, on so many `fields`. Only the GPU compares such calls.
    pub fn of_exchange(halo: u32, number: u32, fields: usize) -> Self {
        Self {
            count: fields as u64,
            exchange: Some(number),
            digest: halo,
            ..Self::bare(Collective::Exchange)
        }
    }

    /// The identity of a reduction's operator.
    pub fn identity_bytes(&self) -> Identity {
        let element = self.element.expect("a reduction has an element type");
        let op = self.op.expect("a reduction has an operator");
        Identity { bytes: element.identity(op), len: element.size() }
    }

    /// Describes it as call `number`. A halo's exchanges are not numbered among the calls, and have numbers of their own.
    pub fn numbered(&self, number: u64) -> String {
        match self.exchange {
            Some(exchange) => format!("exchange {exchange} of the halo from call {}", self.digest),
            None => format!("{self} (call {number})"),
        }
    }
}

/// The bytes of one element that is an operator's identity.
pub(crate) struct Identity {
    bytes: [u8; size_of::<u128>()],
    len: usize,
}

impl Deref for Identity {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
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
