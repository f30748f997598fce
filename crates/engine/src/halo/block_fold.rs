//! Folding packed values into a block of a field's cells, where the cells lie.

use std::ops::Range;

use allcomm_reduce::{Strided, fold_strided};
use allcomm_types::Reduction;

use crate::model::walk::Dimension;

/// Folds the packed `values` into a `range` of the cells along `axes`. Cell 0 is at `first`, and each has `size` bytes.
///
/// # Safety
/// Those cells lie in one field, which can be read and written, and has the type of the `reduction`. A value for each can be
/// read at `values`, which lie elsewhere.
pub(super) unsafe fn fold_block(
    reduction: Reduction,
    size: usize,
    axes: &[Dimension],
    range: Range<usize>,
    first: *mut u8,
    values: *const u8,
) {
    let fold_rows = |rows: Range<usize>, stride: isize, row_bytes: usize| {
        let start = first.wrapping_offset(rows.start as isize * stride);
        let rows = Strided { count: rows.len(), stride };
        // SAFETY: each use below passes rows that hold just the cells in the range, which the caller lends with their values.
        unsafe { fold_strided(reduction, row_bytes, rows, values, start) };
    };
    let is_contiguous = |row: Dimension| row.stride == size as isize;
    let is_whole_rows =
        |row: Dimension| range.start.is_multiple_of(row.len) && range.end.is_multiple_of(row.len);
    match *axes {
        [] => fold_rows(range, 0, size),
        [row] if is_contiguous(row) => {
            fold_rows(range.start..range.start + 1, row.stride, range.len() * size);
        }
        [cells] => fold_rows(range, cells.stride, size),
        [rows, row] if is_contiguous(row) && is_whole_rows(row) => {
            fold_rows(range.start / row.len..range.end / row.len, rows.stride, row.len * size);
        }
        [slowest, ref rest @ ..] => {
            let slice_len: usize = rest.iter().map(|axis| axis.len).product();
            for index in range.start / slice_len..range.end.div_ceil(slice_len) {
                let before = index * slice_len;
                let start = range.start.max(before);
                let in_slice = start - before..slice_len.min(range.end - before);
                let slice = first.wrapping_offset(index as isize * slowest.stride);
                let values = values.wrapping_add((start - range.start) * size);
                // SAFETY: these are the range's cells in one slice, and their values.
                unsafe { fold_block(reduction, size, rest, in_slice, slice, values) };
            }
        }
    }
}
