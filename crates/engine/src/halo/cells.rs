//! Lists of a field's cells, and copying those cells to and from packed memory.
//!
//! A cell's *index* says where it lies in the field. Its *position* says where it comes in the list, which is also where it
//! lies once packed.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use allcomm_reduce::{Stores, fold, fold_listed};
use allcomm_types::{Order, Reduction};

use crate::model::walk::{self, Dimension};

/// A stretch of a list.
#[derive(Debug)]
struct Run {
    positions: Range<usize>,
    pattern: Spacing,
}

/// Where the cells of a run lie in the field.
#[derive(Debug)]
enum Spacing {
    /// They lie along the `axes`, slowest first, and the first cell is `offset` bytes into the field. None comes twice.
    Block { offset: usize, axes: Box<[Dimension]> },
    /// Their indices are in `indices`, from `first` on. A rank's edges share one list, so that none is copied.
    Listed { indices: Arc<Vec<usize>>, first: usize },
}

/// A list of cells of a field. A cell may come more than once.
#[derive(Debug)]
pub(crate) struct Cells {
    /// The bytes of one cell.
    cell_size: usize,
    runs: Vec<Run>,
    len: usize,
}

impl Cells {
    pub fn none(cell_size: usize) -> Self {
        Self { cell_size, runs: Vec::new(), len: 0 }
    }

    /// The cells whose indices are in `range`.
    pub fn consecutive(cell_size: usize, range: Range<usize>) -> Self {
        Self::block(cell_size, &[range.end], Order::C, &[range])
    }

    /// The cells of a field of that `shape` and `order` that lie in a range along each axis, in memory order.
    pub fn block(cell_size: usize, shape: &[usize], order: Order, ranges: &[Range<usize>]) -> Self {
        let mut cells = Self::none(cell_size);
        cells.add_block(shape, order, ranges);
        cells
    }

    /// Appends a [`block`](Self::block).
    pub fn add_block(&mut self, shape: &[usize], order: Order, ranges: &[Range<usize>]) {
        let mut fastest_first = Vec::from_iter(zip(shape, ranges));
        if order == Order::C {
            fastest_first.reverse();
        }
        let mut axes = Vec::<Dimension>::new();
        let mut offset = 0;
        let mut stride = self.cell_size;
        for (extent, range) in fastest_first {
            match axes.last_mut() {
                _ if range.len() == 1 => {}
                // This axis goes on where the faster one ends, so the two are walked as one.
                Some(faster) if faster.len * faster.stride as usize == stride => {
                    faster.len *= range.len();
                }
                _ => axes.push(Dimension { len: range.len(), stride: stride as isize }),
            }
            offset += range.start * stride;
            stride *= extent;
        }
        axes.reverse();
        let len = ranges.iter().map(Range::len).product();
        self.add_run(Spacing::Block { offset, axes: axes.into() }, len);
    }

    /// Merges the last two blocks, so that the list takes a plane of each in turn. A plane has the fastest `plane_axes`.
    ///
    /// The blocks must have the same shape, and no cell in common.
    pub fn interleave(&mut self, plane_axes: usize) {
        if let [.., earlier, later] = &mut self.runs[..]
            && let Spacing::Block { offset, axes } = &mut earlier.pattern
            && let Spacing::Block { offset: later_offset, .. } = later.pattern
            && axes.len() > plane_axes
        {
            let (outer, plane) = axes.split_at(axes.len() - plane_axes);
            let stride = later_offset.wrapping_sub(*offset) as isize;
            let across_blocks = Dimension { len: 2, stride };
            *axes = [outer, &[across_blocks], plane].concat().into();
            earlier.positions.end = self.len;
            self.runs.pop();
        }
    }

    /// The cells at one `part` of the `indices`, in that order.
    pub fn listed(cell_size: usize, indices: &Arc<Vec<usize>>, part: Range<usize>) -> Self {
        let listed = &indices[part.clone()];
        if let [first, .., last] = *listed
            && listed.iter().copied().eq(first..last + 1)
        {
            return Self::consecutive(cell_size, first..last + 1);
        }
        let mut cells = Self::none(cell_size);
        cells.add_run(Spacing::Listed { indices: indices.clone(), first: part.start }, part.len());
        cells
    }

    fn add_run(&mut self, pattern: Spacing, len: usize) {
        if len > 0 {
            self.runs.push(Run { positions: self.len..self.len + len, pattern });
            self.len += len;
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends the index of each cell. It allocates nothing if `list` has room for them.
    pub fn list(&self, list: &mut Vec<usize>) {
        for run in &self.runs {
            match &run.pattern {
                Spacing::Block { offset, axes } => self.list_block(*offset, axes, list),
                Spacing::Listed { indices, first } => {
                    list.extend(&indices[*first..][..run.positions.len()]);
                }
            }
        }
    }

    fn list_block(&self, offset: usize, axes: &[Dimension], indices: &mut Vec<usize>) {
        let Some((&Dimension { len, stride }, inner)) = axes.split_first() else {
            indices.push(offset / self.cell_size);
            return;
        };
        for step in 0..len {
            self.list_block(offset.wrapping_add_signed(step as isize * stride), inner, indices);
        }
    }

    /// Copies the cells at some `positions` to `packed`. The positions count through the list once for each of the `fields`.
    ///
    /// # Safety
    /// Each field has these cells and can be read, and as many cells as there are positions can be written at `packed`.
    #[inline]
    pub unsafe fn pack(&self, fields: &[*mut u8], positions: Range<usize>, packed: *mut u8) {
        // SAFETY: the caller lends fields with these cells, and room at `packed`, which is the side that is written.
        unsafe { self.copy::<true>(fields, positions, packed) }
    }

    /// The reverse of [`pack`](Self::pack).
    ///
    /// # Safety
    /// Each field has these cells and can be written, and as many cells as there are positions can be read at `packed`.
    #[inline]
    pub unsafe fn unpack(&self, fields: &[*mut u8], positions: Range<usize>, packed: *const u8) {
        // SAFETY: the caller lends writable fields with these cells, and the cells at `packed`, which are only read.
        unsafe { self.copy::<false>(fields, positions, packed.cast_mut()) }
    }

    /// Reduces the packed `values` into these cells of a `field`, in the order of the list.
    ///
    /// # Safety
    /// The field has these cells, can be written, and has the type of the `reduction`. There is a value for each cell, and
    /// `scratch` has room for as many. The three don't overlap.
    pub unsafe fn accumulate(
        &self,
        field: *mut u8,
        values: *const u8,
        reduction: Reduction,
        scratch: *mut u8,
    ) {
        let size = self.cell_size;
        for Run { positions, pattern } in &self.runs {
            let values = values.wrapping_add(positions.start * size);
            let bytes = positions.len() * size;
            // SAFETY: both callers below pass a place for the run's cells, and our caller has a value for each.
            let fold_into = |totals: *mut u8| unsafe {
                fold(reduction, 2, &[totals.cast_const(), values], totals, bytes, Stores::Cached);
            };
            match pattern {
                Spacing::Listed { indices, first } => {
                    let indices = &indices[*first..][..positions.len()];
                    // SAFETY: the caller lends a field that has the listed cells, and a value for each.
                    unsafe { fold_listed(reduction, size, indices, values, field) };
                }
                Spacing::Block { offset, axes } if is_contiguous(axes, size) => {
                    fold_into(field.wrapping_add(*offset));
                }
                // SAFETY: the caller lends a field that has the block, and scratch memory with room for it.
                Spacing::Block { .. } => unsafe {
                    self.pack(&[field], positions.clone(), scratch);
                    fold_into(scratch);
                    self.unpack(&[field], positions.clone(), scratch);
                },
            }
        }
    }

    /// Copies the cells at some `positions` to `packed` if it `PACKS`, and otherwise from there.
    ///
    /// # Safety
    /// Each field has these cells, `packed` has a cell for each position, and the side that is written can be.
    #[inline]
    unsafe fn copy<const PACKS: bool>(
        &self,
        fields: &[*mut u8],
        positions: Range<usize>,
        mut packed: *mut u8,
    ) {
        if positions.is_empty() {
            return;
        }
        // Most copies begin in the first field, and are spared the division.
        let first_field = if positions.start < self.len { 0 } else { positions.start / self.len };
        for (number, &field) in fields.iter().enumerate().skip(first_field) {
            let before = number * self.len;
            if before >= positions.end {
                break;
            }
            let start = positions.start.saturating_sub(before);
            let end = positions.end - before;
            for run in self.runs_from(start) {
                let Range { start: run_start, end: run_end } = run.positions;
                if run_start >= end {
                    break;
                }
                let in_run = start.saturating_sub(run_start)..end.min(run_end) - run_start;
                let size = self.cell_size;
                packed = match &run.pattern {
                    // SAFETY: the caller's field has the run's cells, and `packed` has a cell for each position left.
                    Spacing::Block { offset, axes } => unsafe {
                        walk::strided::<PACKS>(size, axes, in_run, field.add(*offset), packed)
                    },
                    Spacing::Listed { indices, first } => {
                        let indices = &indices[*first..][in_run];
                        // SAFETY: the caller's field has the listed cells, and `packed` has a cell for each position left.
                        unsafe { walk::listed::<PACKS>(size, indices, field, packed) }
                    }
                };
            }
        }
    }

    /// The run that holds `position`, and those after it.
    #[inline]
    fn runs_from(&self, position: usize) -> &[Run] {
        if position == 0 {
            return &self.runs;
        }
        &self.runs[self.runs.partition_point(|run| run.positions.end <= position)..]
    }
}

/// Whether the cells along a block's `axes` follow each other with no gap.
fn is_contiguous(axes: &[Dimension], cell_size: usize) -> bool {
    match axes {
        [] => true,
        [only] => only.stride == cell_size as isize,
        _ => false,
    }
}
