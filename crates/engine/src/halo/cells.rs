//! Lists of a field's cells, and copying those cells to and from packed memory.
//!
//! A cell's *index* says where it lies in the field. Its *position* says where it comes in the list, which is also where it
//! lies once packed.

use std::iter::zip;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use allcomm_reduce::{Listed, fold_listed};
use allcomm_types::boxes::MAX_AXES;
use allcomm_types::{Order, Reduction};

use super::block_fold::fold_block;
use super::index_list::{IndexList, Stretch};
use crate::model::walk::{self, Dimension};

/// Listed cells of more bytes than this are unlikely to be in a core's own cache, so each is fetched [`AHEAD`] cells early.
const CACHED: usize = 512 << 10;
const AHEAD: usize = 128;

/// The most axes of a run: those of a field, and one across two blocks that are interleaved.
const MAX_RUN_AXES: usize = MAX_AXES + 1;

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
    Block {
        offset: usize,
        axes: Box<[Dimension]>,
    },
    Listed(ListedRun),
}

/// Cells whose indices are `base` plus the lower halves in a `part` of a `list`. A rank's edges share one list, so that none
/// is copied.
#[derive(Debug)]
struct ListedRun {
    list: Arc<IndexList>,
    part: Range<usize>,
    base: usize,
}

impl ListedRun {
    #[inline]
    fn low_halves(&self) -> &[u32] {
        &self.list.low[self.part.clone()]
    }

    /// The cells at some `positions` of the run, counted from its base.
    #[inline]
    fn at(&self, positions: Range<usize>, cell_size: usize) -> Listed<'_> {
        let all = self.low_halves();
        let is_cached = all.len() * cell_size <= CACHED;
        let upcoming = if is_cached { None } else { all.get(positions.start + AHEAD..) };
        Listed { indices: &all[positions], upcoming: upcoming.unwrap_or_default() }
    }
}

/// A list of cells of a field. A cell may come more than once.
#[derive(Debug)]
pub(crate) struct Cells {
    /// The bytes of one cell.
    cell_size: usize,
    runs: Vec<Run>,
    len: usize,
    /// Whether the indices of its one listed run never fall, once an accumulation has asked.
    does_ascend: OnceLock<bool>,
}

impl Cells {
    pub fn none(cell_size: usize) -> Self {
        Self { cell_size, runs: Vec::new(), len: 0, does_ascend: OnceLock::new() }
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

    /// The cells at one `part` of a `list`, in that order.
    pub fn listed(cell_size: usize, list: &Arc<IndexList>, mut part: Range<usize>) -> Self {
        let mut cells = Self::none(cell_size);
        while !part.is_empty() {
            let Stretch { len, base } = list.stretch_at(part.start, part.len());
            let run = ListedRun { list: list.clone(), part: part.start..part.start + len, base };
            part.start += len;
            if let [first, .., last] = *run.low_halves()
                && run.low_halves().iter().copied().eq(first..=last)
            {
                let range = base + first as usize..base + last as usize + 1;
                cells.add_block(&[range.end], Order::C, &[range]);
            } else {
                cells.add_run(Spacing::Listed(run), len);
            }
        }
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

    /// The cells' indices, if they are listed in one run, and never fall.
    #[inline]
    pub fn ascending(&self) -> Option<&[u32]> {
        let [Run { pattern: Spacing::Listed(run), .. }] = &self.runs[..] else { return None };
        let does_ascend =
            self.does_ascend.get_or_init(|| run.base == 0 && run.low_halves().is_sorted());
        does_ascend.then(|| run.low_halves())
    }

    /// Appends the index of each cell. It allocates nothing if `list` has room for them.
    pub fn list(&self, list: &mut Vec<usize>) {
        for run in &self.runs {
            match &run.pattern {
                Spacing::Block { offset, axes } => self.list_block(*offset, axes, list),
                Spacing::Listed(run) => {
                    list.extend(run.low_halves().iter().map(|&low| run.base + low as usize));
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

    /// The index of the cell at a `position` of the list.
    pub fn index_at(&self, position: usize) -> usize {
        let run = &self.runs_from(position)[0];
        let mut in_run = position - run.positions.start;
        match &run.pattern {
            Spacing::Block { offset, axes } => {
                let mut offset = *offset;
                for &Dimension { len, stride } in axes.iter().rev() {
                    offset = offset.wrapping_add_signed((in_run % len) as isize * stride);
                    in_run /= len;
                }
                offset / self.cell_size
            }
            Spacing::Listed(run) => run.base + run.low_halves()[in_run] as usize,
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

    /// Reduces the packed `values` into the cells at some `positions`, in the order of the list.
    ///
    /// # Safety
    /// Each of the `fields` has these cells, can be read and written, and has the type of the `reduction`. A value for each
    /// position can be read at `values`, which lie elsewhere.
    pub unsafe fn fold(
        &self,
        fields: &[*mut u8],
        positions: Range<usize>,
        mut values: *const u8,
        reduction: Reduction,
    ) {
        let size = self.cell_size;
        self.for_each_part(fields, positions, |field, pattern, in_run| {
            let bytes = in_run.len() * size;
            match pattern {
                // SAFETY: the caller's field has the run's cells, and there is a value for each position left.
                Spacing::Block { offset, axes } => unsafe {
                    fold_block(reduction, size, axes, in_run, field.add(*offset), values);
                },
                // SAFETY: the caller's field has the listed cells, and there is a value for each position left.
                Spacing::Listed(run) => unsafe {
                    let base = field.add(run.base * size);
                    fold_listed(reduction, size, run.at(in_run, size), values, base);
                },
            }
            values = values.wrapping_add(bytes);
        });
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
        let size = self.cell_size;
        self.for_each_part(fields, positions, |field, pattern, in_run| {
            packed = match pattern {
                // SAFETY: the caller's field has the run's cells, and `packed` has a cell for each position left.
                Spacing::Block { offset, axes } => unsafe {
                    walk::strided::<PACKS>(size, axes, in_run, field.add(*offset), packed)
                },
                // SAFETY: the caller's field has the listed cells, and `packed` has a cell for each position left.
                Spacing::Listed(run) => unsafe {
                    let base = field.add(run.base * size);
                    walk::listed::<PACKS>(size, run.at(in_run, size), base, packed)
                },
            };
        });
    }

    /// Does what [`copy`](Self::copy) does, for one `field` whose cells have another `size` than the list was made for.
    ///
    /// # Safety
    /// The field has these cells, `packed` has a cell for each position, and the side that is written can be.
    pub unsafe fn copy_resized<const PACKS: bool>(
        &self,
        field: *mut u8,
        size: usize,
        positions: Range<usize>,
        mut packed: *mut u8,
    ) {
        self.for_each_part(&[field], positions, |field, pattern, in_run| {
            packed = match pattern {
                Spacing::Block { offset, axes } => {
                    let mut resized = [Dimension { len: 1, stride: 0 }; MAX_RUN_AXES];
                    let resized = &mut resized[..axes.len()];
                    for (resized, &Dimension { len, stride }) in zip(&mut *resized, axes) {
                        let stride = stride / self.cell_size as isize * size as isize;
                        *resized = Dimension { len, stride };
                    }
                    let first = field.wrapping_add(offset / self.cell_size * size);
                    // SAFETY: the caller's field has the run's cells, and `packed` has a cell for each position left.
                    unsafe { walk::strided::<PACKS>(size, resized, in_run, first, packed) }
                }
                // SAFETY: the caller's field has the listed cells, and `packed` has a cell for each position left.
                Spacing::Listed(run) => unsafe {
                    let base = field.add(run.base * size);
                    walk::listed::<PACKS>(size, run.at(in_run, size), base, packed)
                },
            };
        });
    }

    /// Cuts some `positions` into parts that each lie in one run of one of the `fields`. For each part in turn, `visit` gets
    /// the field, the run's pattern, and the part's positions within the run.
    #[inline(always)]
    fn for_each_part(
        &self,
        fields: &[*mut u8],
        positions: Range<usize>,
        mut visit: impl FnMut(*mut u8, &Spacing, Range<usize>),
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
                visit(field, &run.pattern, in_run);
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

#[test]
fn indices_past_32_bits_are_kept() {
    let far = 1 << 32;
    let indices = [5, far + 5, far + 6, far + 7, 3 * far + 9, 3 * far + 1, far - 1, 0];
    let list = Arc::new(IndexList::of(&indices).unwrap());
    let mut listed = Vec::new();
    Cells::listed(8, &list, 1..indices.len()).list(&mut listed);
    assert_eq!(listed, indices[1..]);
}
