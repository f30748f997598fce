//! Which cells of a field a halo sends to each neighbour, and which it fills.

use std::iter::zip;
use std::ops::Range;

use allcomm_types::{Order, Result};
use rustc_hash::FxHashSet;

use crate::model::fallible::out_of_memory;
use crate::model::walk::{self, Stride};

/// Cells of a field, in an order, none of them twice.
#[derive(Debug)]
enum Run {
    /// From the byte at which the first lies.
    Block(usize, Box<[Stride]>),
    /// Those at its place in the list of indices.
    Listed,
}

/// Cells of a field, in an order.
#[derive(Debug)]
pub(crate) struct Cells {
    /// The bytes of one.
    size: usize,
    /// Each with its place in the order.
    runs: Vec<(Run, Range<usize>)>,
    /// The index of each cell, if the runs are [listed](Run::Listed). Either all are, or none.
    indices: Vec<usize>,
    len: usize,
}

impl Cells {
    pub fn none(size: usize) -> Self {
        Self { size, runs: Vec::new(), indices: Vec::new(), len: 0 }
    }

    pub fn consecutive(size: usize, range: Range<usize>) -> Self {
        Self::block(size, (&[range.end], Order::C), &[range])
    }

    pub fn block(size: usize, field: (&[usize], Order), ranges: &[Range<usize>]) -> Self {
        let mut cells = Self::none(size);
        cells.add_block(field, ranges);
        cells
    }

    /// Appends the cells in `ranges` of a field of that `shape`, in memory order.
    pub fn add_block(&mut self, (shape, order): (&[usize], Order), ranges: &[Range<usize>]) {
        let mut fastest_first = Vec::from_iter(zip(shape, ranges));
        if order == Order::C {
            fastest_first.reverse();
        }
        let mut axes = Vec::<Stride>::new();
        let mut first = 0;
        let mut stride = self.size;
        for (extent, range) in fastest_first {
            match axes.last_mut() {
                _ if range.len() == 1 => {}
                Some((len, inner)) if *len * *inner as usize == stride => *len *= range.len(),
                _ => axes.push((range.len(), stride as isize)),
            }
            first += range.start * stride;
            stride *= extent;
        }
        axes.reverse();
        self.add(Run::Block(first, axes.into()), ranges.iter().map(Range::len).product());
    }

    /// Takes the last two blocks, which are alike and have no cell in common, a plane of each in turn. Those planes
    /// have so many `axes`.
    pub fn interleave(&mut self, axes: usize) {
        if let [.., (Run::Block(first, strides), place), (Run::Block(second, _), _)] =
            &mut self.runs[..]
            && strides.len() > axes
        {
            let (outer, inner) = strides.split_at(strides.len() - axes);
            *strides = [outer, &[(2, second.wrapping_sub(*first) as isize)], inner].concat().into();
            place.end = self.len;
            self.runs.pop();
        }
    }

    pub fn listed(size: usize, indices: Vec<usize>) -> Result<Self> {
        if let [first, .., last] = indices[..]
            && indices.iter().copied().eq(first..last + 1)
        {
            return Ok(Self::consecutive(size, first..last + 1));
        }
        let mut cells = Self::none(size);
        while cells.len < indices.len() {
            let mut seen = FxHashSet::default();
            for &index in &indices[cells.len..] {
                seen.try_reserve(1).map_err(out_of_memory)?;
                if !seen.insert(index) {
                    break;
                }
            }
            cells.runs.try_reserve(1).map_err(out_of_memory)?;
            cells.add(Run::Listed, seen.len());
        }
        Ok(Self { indices, ..cells })
    }

    fn add(&mut self, run: Run, len: usize) {
        self.runs.extend((len > 0).then_some((run, self.len..self.len + len)));
        self.len += len;
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Cuts `0..len` into ranges in which no cell comes twice.
    pub fn distinct(&self) -> impl Iterator<Item = Range<usize>> {
        self.runs.iter().map(|(_, place)| place.clone())
    }

    /// Appends the index of each. It allocates nothing if `indices` has room for them.
    pub fn list(&self, indices: &mut Vec<usize>) {
        indices.extend(&self.indices);
        for (run, _) in &self.runs {
            if let Run::Block(first, axes) = run {
                self.list_block(*first, axes, indices);
            }
        }
    }

    fn list_block(&self, first: usize, axes: &[Stride], indices: &mut Vec<usize>) {
        let Some((&(len, stride), inner)) = axes.split_first() else {
            return indices.push(first / self.size);
        };
        for index in 0..len {
            self.list_block(first.wrapping_add_signed(index as isize * stride), inner, indices);
        }
    }

    /// Copies a `range` of them to `packed`, or else from there. The range counts through one field after another.
    ///
    /// # Safety
    /// Each field has these cells, the range has room at `packed`, and the side that is written can be.
    #[inline]
    pub unsafe fn copy<const PACKS: bool>(
        &self,
        fields: &[*mut u8],
        range: Range<usize>,
        mut packed: *mut u8,
    ) {
        let skipped =
            if range.start < self.len || range.is_empty() { 0 } else { range.start / self.len };
        for (index, &field) in fields
            .iter()
            .enumerate()
            .skip(skipped)
            .take_while(|(index, _)| index * self.len < range.end)
        {
            let range = range.start.saturating_sub(index * self.len)..range.end - index * self.len;
            let first = if range.start == 0 {
                0
            } else {
                self.runs.partition_point(|(_, place)| place.end <= range.start)
            };
            for (run, place) in
                self.runs[first..].iter().take_while(|(_, place)| place.start < range.end)
            {
                let part =
                    range.start.saturating_sub(place.start)..range.end.min(place.end) - place.start;
                // SAFETY: the caller's promise, and the part lies in the run.
                packed = unsafe {
                    match run {
                        Run::Block(first, axes) => {
                            walk::strided::<PACKS>(self.size, axes, part, field.add(*first), packed)
                        }
                        Run::Listed => {
                            let indices = &self.indices[place.clone()];
                            walk::listed::<PACKS>(self.size, &indices[part], field, packed)
                        }
                    }
                };
            }
        }
    }
}

/// The two kinds of cell, as indices.
pub(crate) const OWNED: usize = 0;
pub(crate) const GHOSTS: usize = 1;

/// What a rank shares with one neighbour, which may be itself. The neighbour has an edge too, in which the owned
/// cells are these ghosts, in the same order, and the reverse.
#[derive(Debug)]
pub(crate) struct Edge {
    pub peer: usize,
    pub cells: [Cells; 2],
    /// Where they start in a field that has been packed: all edges' owned cells, and then all their ghosts.
    pub first: [usize; 2],
}

impl Edge {
    /// In order of rank, which is the order in which they are accumulated.
    pub fn all(cells: std::collections::BTreeMap<usize, [Cells; 2]>) -> Box<[Self]> {
        let mut at = [0, cells.values().map(|cells| cells[OWNED].len).sum()];
        let edge = |(peer, cells): (usize, [Cells; 2])| {
            let first = at;
            at = [OWNED, GHOSTS].map(|kind| first[kind] + cells[kind].len);
            Self { peer, cells, first }
        };
        cells.into_iter().map(edge).collect()
    }
}
