//! Packing fields whose cells differ in size.
//!
//! An exchange of such fields is *mixed*. Its payload has the cells of one field after another, as any other has. But its
//! positions count bytes, so a record may begin or end in the middle of a cell.

use std::ops::Range;

use super::cells::Cells;

/// One field of a mixed exchange.
#[derive(Clone, Copy)]
pub(crate) struct SizedField {
    pub address: *mut u8,
    /// The bytes of one of its cells, which are not zero.
    pub cell_size: usize,
}

/// Copies some `bytes` of the payload that has these `cells` of the `fields`: to `packed` if it `PACKS`, and otherwise from there.
///
/// # Safety
/// Each field has these cells, `packed` has that many bytes and lies elsewhere, and the side that is written can be.
pub(super) unsafe fn copy<const PACKS: bool>(
    cells: &Cells,
    fields: &[SizedField],
    bytes: Range<usize>,
    mut packed: *mut u8,
) {
    let mut before = 0;
    for &field in fields {
        let len = cells.len() * field.cell_size;
        let mut left =
            bytes.start.saturating_sub(before)..bytes.end.saturating_sub(before).min(len);
        while !left.is_empty() {
            // SAFETY: what is left lies in this field's part of the payload, and the caller lends both sides of its copy.
            let copied = unsafe { copy_first::<PACKS>(cells, field, left.clone(), packed) };
            left.start += copied;
            packed = packed.wrapping_add(copied);
        }
        before += len;
    }
}

/// Copies the whole cells with which some `bytes` of one field begin, or else the part of a cell. Returns the bytes copied.
///
/// # Safety
/// The `field` has these `cells`, and the bytes lie within those. `packed` has as many and lies elsewhere, and the side that is
/// written can be.
unsafe fn copy_first<const PACKS: bool>(
    cells: &Cells,
    field: SizedField,
    bytes: Range<usize>,
    packed: *mut u8,
) -> usize {
    let SizedField { address, cell_size } = field;
    let position = bytes.start / cell_size;
    let skipped = bytes.start % cell_size;
    if skipped == 0 && bytes.len() >= cell_size {
        let positions = position..bytes.end / cell_size;
        // SAFETY: the caller's field has these cells, and `packed` has their bytes.
        unsafe { cells.copy_resized::<PACKS>(address, cell_size, positions.clone(), packed) };
        return positions.len() * cell_size;
    }
    let len = bytes.len().min(cell_size - skipped);
    let in_field = address.wrapping_add(cells.index_at(position) * cell_size + skipped);
    let (src, dst) = if PACKS { (in_field, packed) } else { (packed, in_field) };
    // SAFETY: these bytes lie in one of the field's cells, and the caller has as many at `packed`, elsewhere.
    unsafe { src.copy_to_nonoverlapping(dst, len) };
    len
}
