//! The memory that an exchange reads its cells from and writes them to.

use std::ops::Range;

use allcomm_types::Reduction;

use super::cells::Cells;
use super::edge::{CellKind, Edge};
use super::mixed::{self, SizedField};

/// The caller's fields, in the host's memory.
///
/// They *fit* an exchange if they are as many as its header says, have the cells of all the halo's edges, and are used by
/// nothing else during the call. For a mixed exchange they have as many bytes to a cell as its header says, and are either
/// `Mixed`, or `Packed` with a `size` of 1.
#[derive(Clone, Copy)]
pub(crate) enum HostFields<'a> {
    /// The address of each whole field.
    Whole(&'a [*mut u8]),
    /// Each whole field of a mixed exchange.
    Mixed(&'a [SizedField]),
    /// Only the edges' cells of `count` fields, as a GPU has packed them. Each cell has `size` bytes. An edge's cells lie
    /// together, from [`Edge::first`], in an order that its neighbour shares.
    Packed { start: *mut u8, size: usize, count: usize },
}

impl<'a> HostFields<'a> {
    /// The cells of one `kind` that the fields share along an `edge`.
    #[inline]
    pub(super) fn cells(self, edge: &'a Edge, kind: CellKind) -> EdgeCells<'a> {
        match self {
            Self::Whole(fields) => EdgeCells::Scattered { cells: &edge.cells[kind], fields },
            Self::Mixed(fields) => EdgeCells::Mixed { cells: &edge.cells[kind], fields },
            Self::Packed { start, size, count } => {
                let start = start.wrapping_add(edge.first[kind] * count * size);
                EdgeCells::Packed { start, size }
            }
        }
    }
}

/// The fields that one step of an exchange may use. In the place of each that is missing, it uses the edges' buffers.
///
/// They are *valid* for an exchange if those that are given fit it, `to_read` can be read, `to_write` can be read and written,
/// and any `reduction` is that of its header and the halo's type.
#[derive(Clone, Copy)]
pub(super) struct FieldsAtHand<'a> {
    /// The fields that cells are sent from.
    pub to_read: Option<HostFields<'a>>,
    /// The fields that cells are received into.
    pub to_write: Option<HostFields<'a>>,
    /// How the values that come are folded into whole fields. With none, they replace the cells.
    pub reduction: Option<Reduction>,
}

impl FieldsAtHand<'_> {
    pub const NONE: Self = Self { to_read: None, to_write: None, reduction: None };
}

/// The cells of one payload, where they lie in the caller's fields.
#[derive(Clone, Copy)]
pub(super) enum EdgeCells<'a> {
    /// These cells of each of the fields.
    Scattered { cells: &'a Cells, fields: &'a [*mut u8] },
    /// The same, in a payload whose positions count bytes.
    Mixed { cells: &'a Cells, fields: &'a [SizedField] },
    /// Cells of `size` bytes, one after another from `start`.
    Packed { start: *mut u8, size: usize },
}

impl EdgeCells<'_> {
    /// Copies the cells at some `positions` of the payload to `packed`.
    ///
    /// # Safety
    /// The fields have those cells and can be read, and `packed` has room for them elsewhere.
    #[inline]
    pub unsafe fn pack(self, positions: Range<usize>, packed: *mut u8) {
        match self {
            // SAFETY: the caller lends readable fields that have the cells, and room for them.
            Self::Scattered { cells, fields } => unsafe { cells.pack(fields, positions, packed) },
            // SAFETY: the caller lends readable fields that have the cells, and room for these bytes of them.
            Self::Mixed { cells, fields } => unsafe {
                mixed::copy::<true>(cells, fields, positions, packed);
            },
            Self::Packed { start, size } => {
                let src = start.wrapping_add(positions.start * size);
                // SAFETY: the caller lends the cells at `src`, and room for them that doesn't overlap.
                unsafe { src.copy_to_nonoverlapping(packed, positions.len() * size) };
            }
        }
    }

    /// Copies the cells at `packed` to some `positions` of the payload.
    ///
    /// # Safety
    /// The fields have those cells and can be written, and as many can be read at `packed`, which lies elsewhere.
    #[inline]
    unsafe fn unpack(self, positions: Range<usize>, packed: *const u8) {
        match self {
            // SAFETY: the caller lends writable fields that have the cells, and their new values.
            Self::Scattered { cells, fields } => unsafe { cells.unpack(fields, positions, packed) },
            // SAFETY: the caller lends writable fields that have the cells, and the new bytes, which are only read.
            Self::Mixed { cells, fields } => unsafe {
                mixed::copy::<false>(cells, fields, positions, packed.cast_mut());
            },
            Self::Packed { start, size } => {
                let dst = start.wrapping_add(positions.start * size);
                // SAFETY: the caller lends the cells at `dst`, and new values for them that don't overlap.
                unsafe { packed.copy_to_nonoverlapping(dst, positions.len() * size) };
            }
        }
    }
}

/// What becomes of the values that an edge receives during one pass.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub cells: EdgeCells<'a>,
    /// How the values are folded into scattered cells. With none, they replace the cells.
    pub reduction: Option<Reduction>,
    /// The position in the payload before which values may be delivered yet.
    pub limit: usize,
    /// Whether a record that passes the limit is left in its lane. If not, it is copied to the edge's buffer.
    pub leaves_early_records: bool,
}

impl Destination<'_> {
    /// Writes the values at `packed` to some `positions` of the payload, or folds them in.
    ///
    /// # Safety
    /// The fields have those cells, can be read and written, and have the type of any reduction. As many values can be read at
    /// `packed`, which lies elsewhere.
    #[inline]
    pub unsafe fn deliver(self, positions: Range<usize>, packed: *const u8) {
        if let Some(reduction) = self.reduction
            && let EdgeCells::Scattered { cells, fields } = self.cells
        {
            // SAFETY: the caller lends fields of the reduction's type that have the cells, and a value for each.
            unsafe { cells.fold(fields, positions, packed, reduction) };
        } else {
            // SAFETY: the caller lends writable fields that have the cells, and their new values.
            unsafe { self.cells.unpack(positions, packed) };
        }
    }
}
