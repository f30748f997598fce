//! The header of a payload, by which neighbours check that they are in the same exchange.

use std::fmt;

use allcomm_types::Op;
use bytemuck::{Pod, Zeroable};

use super::edge::CellKind;

/// What must be equal in two neighbours' exchanges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ExchangeHeader {
    /// The number of the call that made the halo. In a mixed exchange it is a digest of that and of the fields' types.
    pub halo: u32,
    /// The number of fields. A mixed exchange counts each byte of all its fields' cells as a field.
    pub fields: u16,
    /// For an accumulation this is one more than the operator's number, and otherwise [`NO_OP`](Self::NO_OP).
    op: u8,
    flags: u8,
}

impl ExchangeHeader {
    pub const SIZE: usize = size_of::<Self>();

    const NO_OP: u8 = 0;

    /// The flag for fields that are on a GPU.
    const ON_GPU: u8 = 1;
    /// The flag for an exchange that is being captured into a graph.
    const CAPTURED: u8 = 2;
    /// The flag for a greeting.
    const GREETING: u8 = 4;
    /// The flag of a greeting that offers to send the cells through the host. Neighbours may differ in this alone.
    const OFFERS_COPIES: u8 = 8;
    /// The flag for an exchange of fields of several types.
    const MIXED: u8 = 16;

    /// The header of an exchange on the host, or with an `op` of an accumulation.
    #[inline]
    pub fn new(halo: u32, fields: u16, op: Option<Op>) -> Self {
        Self { halo, fields, op: op.map_or(Self::NO_OP, |op| op as u8 + 1), flags: 0 }
    }

    /// The header of a mixed exchange on the host, whose fields have so many `bytes` to a cell in all.
    pub fn mixed(digest: u32, bytes: u16) -> Self {
        Self { halo: digest, fields: bytes, op: Self::NO_OP, flags: Self::MIXED }
    }

    #[inline]
    pub fn is_mixed(self) -> bool {
        self.flags & Self::MIXED != 0
    }

    /// The bytes at each position of a payload, on a halo for cells of that size.
    #[inline]
    pub fn unit(self, cell_size: usize) -> usize {
        if self.is_mixed() { 1 } else { cell_size }
    }

    pub fn on_gpu(self) -> Self {
        Self { flags: self.flags | Self::ON_GPU, ..self }
    }

    /// The header of the same exchange, captured into a graph or not.
    pub fn with_capture(self, is_captured: bool) -> Self {
        let captured = if is_captured { Self::CAPTURED } else { 0 };
        Self { flags: (self.flags & !Self::CAPTURED) | captured, ..self }
    }

    /// The header of a *greeting*: a payload with no cells, for an exchange whose cells go from GPU to GPU.
    pub fn as_greeting(self) -> Self {
        Self { flags: self.flags | Self::GREETING, ..self }
    }

    /// The header of the same greeting, with an offer to send the cells through the host.
    pub fn offering_copies(self) -> Self {
        Self { flags: self.flags | Self::OFFERS_COPIES, ..self }
    }

    #[inline]
    pub fn offers_copies(self) -> bool {
        self.flags & Self::OFFERS_COPIES != 0
    }

    /// Whether it is of the same exchange as a neighbour's.
    #[inline]
    pub fn matches(self, theirs: Self) -> bool {
        self.offering_copies() == theirs.offering_copies()
    }

    #[inline]
    pub fn is_on_gpu(self) -> bool {
        self.flags & Self::ON_GPU != 0
    }

    /// The number of fields whose cells follow the header.
    #[inline]
    pub fn carried_fields(self) -> u16 {
        if self.flags & Self::GREETING == 0 { self.fields } else { 0 }
    }

    #[inline]
    pub fn accumulates(self) -> bool {
        self.op != Self::NO_OP
    }

    /// The kind of cell that is sent.
    #[inline]
    pub fn sent(self) -> CellKind {
        if self.accumulates() { CellKind::Ghosts } else { CellKind::Owned }
    }

    /// The kind of cell that the received values are for.
    #[inline]
    pub fn received(self) -> CellKind {
        if self.accumulates() { CellKind::Owned } else { CellKind::Ghosts }
    }

    /// A neighbour's header may hold any number, so this looks it up with care.
    fn op(self) -> Option<Op> {
        let number = self.op.checked_sub(1)?;
        Op::ALL.get(usize::from(number)).copied()
    }
}

impl fmt::Display for ExchangeHeader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.op() {
            None => f.write_str("exchanges")?,
            Some(op) => write!(f, "accumulates the {op} of")?,
        }
        let place = match self.flags & (Self::ON_GPU | Self::CAPTURED) {
            0 => "",
            Self::ON_GPU => " on the GPU",
            _ => " on the GPU, into a graph",
        };
        let Self { halo, fields, .. } = self;
        if self.is_mixed() {
            write!(
                f,
                " mixed fields with {fields} bytes to a cell{place} (its halo and types are #{halo:08x})"
            )
        } else {
            write!(f, " {fields} field(s) on the halo from call {halo}{place}")
        }
    }
}
