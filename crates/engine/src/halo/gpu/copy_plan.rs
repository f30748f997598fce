//! Moving a halo's cells between a GPU and the host with copy engines alone.
//!
//! A copy engine moves *rows*: equally long runs of bytes at equal distances. A plan cuts the owned cells and the ghosts into
//! few such copies, whose rows lie packed in a *staged field* on the host. An upload writes nothing but ghosts. A download
//! may also read the cells between those that are sent, where that saves copies.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use allcomm_device::driver::Rows;

use crate::halo::cells::Cells;
use crate::halo::edge::{ByKind, CellKind, Edge, SharedCells};

// These estimates, in nanoseconds and in bytes for each, only have to tell a few copies from very many.
const COPY_TIME: usize = 4000;
const ROW_TIME: usize = 25;
const BUS_SPEED: usize = 20;
const HOST_SPEED: usize = 4;

/// A row is tried with so many of the next ones of its length, which finds the rows of faces that alternate in memory.
const STRIDES_TRIED: usize = 4;

/// One copy between a field and its staged field.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowCopy {
    /// The bytes before the first row, in the field and in the staged field.
    pub field_offset: usize,
    pub staged_offset: usize,
    /// The rows as they lie in the field.
    pub rows: Rows,
}

impl RowCopy {
    fn bytes(&self) -> usize {
        self.rows.bytes * self.rows.count
    }
}

/// The copies for some of a halo's edges.
pub(super) struct CopyPlan {
    /// The downloads of the owned cells, and the uploads of the ghosts.
    pub copies: ByKind<Vec<RowCopy>>,
    /// The bytes of a staged field.
    pub staged_bytes: usize,
    /// The same edges, with their cells where they lie in a staged field.
    pub edges: Arc<[Edge]>,
    /// The estimated nanoseconds that an exchange takes for each field.
    pub time: usize,
}

impl CopyPlan {
    /// The part of a plan's [`time`](Self::time) that the host spends on the cells, which is known without making the plan.
    pub fn time_on_host<'a>(edges: impl Iterator<Item = &'a Edge>, cell_size: usize) -> usize {
        let cells: usize = edges.map(|edge| edge.cells.owned.len() + edge.cells.ghosts.len()).sum();
        cells.saturating_mul(cell_size) / HOST_SPEED
    }

    /// Plans the copies of the `edges`, whose cells have a size that is not zero.
    pub fn new(edges: &[&Edge], cell_size: usize) -> Self {
        let [owned, ghosts] = [CellKind::Owned, CellKind::Ghosts].map(|kind| {
            let mut indices = Vec::new();
            for edge in edges {
                edge.cells[kind].list(&mut indices);
            }
            indices
        });
        let downloads = downloads_of(&stretches(&owned, cell_size));
        let uploads = exact_copies(&stretches(&ghosts, cell_size));
        let mut copies = ByKind { owned: downloads, ghosts: uploads };
        let mut staged_bytes = 0;
        for copy in copies.owned.iter_mut().chain(&mut copies.ghosts) {
            copy.staged_offset = staged_bytes;
            staged_bytes += copy.bytes();
        }

        let staged = ByKind {
            owned: staged_indices(owned, &copies.owned, cell_size),
            ghosts: staged_indices(ghosts, &copies.ghosts, cell_size),
        };
        let mut next = ByKind { owned: 0, ghosts: 0 };
        let mut shared = SharedCells::new();
        for edge in edges {
            let [owned, ghosts] = [CellKind::Owned, CellKind::Ghosts].map(|kind| {
                let start = next[kind];
                next[kind] += edge.cells[kind].len();
                Cells::listed(cell_size, &staged[kind], start..next[kind])
            });
            shared.insert(edge.peer, ByKind { owned, ghosts });
        }
        let time = time_of(&copies.owned)
            + time_of(&copies.ghosts)
            + Self::time_on_host(edges.iter().copied(), cell_size);
        Self { copies, staged_bytes, edges: Edge::all(shared).into(), time }
    }
}

fn time_of(copies: &[RowCopy]) -> usize {
    let time = |copy: &RowCopy| COPY_TIME + copy.rows.count * ROW_TIME + copy.bytes() / BUS_SPEED;
    copies.iter().map(time).sum()
}

/// The ranges of a field's bytes that the cells at `indices` fill, in order.
fn stretches(indices: &[usize], cell_size: usize) -> Vec<Range<usize>> {
    let mut sorted = indices.to_vec();
    sorted.sort_unstable();
    let adjacent = sorted.chunk_by(|&earlier, &later| later <= earlier + 1);
    adjacent.map(|cells| cells[0] * cell_size..(cells[cells.len() - 1] + 1) * cell_size).collect()
}

/// The quicker way to read the `stretches`: just those, or all from the first to the last.
fn downloads_of(stretches: &[Range<usize>]) -> Vec<RowCopy> {
    let exact = exact_copies(stretches);
    let [first, .., last] = stretches else { return exact };
    let all_between = exact_copies(&[Range { start: first.start, end: last.end }]);
    if time_of(&all_between) < time_of(&exact) { all_between } else { exact }
}

/// Copies whose rows are the `stretches`. Each takes the first one left, and as many as follow it at some stride.
fn exact_copies(stretches: &[Range<usize>]) -> Vec<RowCopy> {
    let mut starts_by_length = BTreeMap::<usize, BTreeSet<usize>>::new();
    for stretch in stretches {
        starts_by_length.entry(stretch.len()).or_default().insert(stretch.start);
    }
    let mut copies = Vec::new();
    for (bytes, mut starts) in starts_by_length {
        while let Some(first) = starts.pop_first() {
            let mut rows = Rows { bytes, stride: bytes as isize, count: 1 };
            for stride in starts.iter().take(STRIDES_TRIED).map(|next| next - first) {
                let later_rows = (1..).take_while(|row| starts.contains(&(first + row * stride)));
                let count = 1 + later_rows.count();
                if count > rows.count {
                    rows = Rows { bytes, stride: stride as isize, count };
                }
            }
            for row in 1..rows.count {
                starts.remove(&(first + row * rows.stride as usize));
            }
            copies.push(RowCopy { field_offset: first, staged_offset: 0, rows });
        }
    }
    copies
}

/// Turns the `indices` of cells in a field into those in the staged field, where the `copies` have their rows.
fn staged_indices(
    mut indices: Vec<usize>,
    copies: &[RowCopy],
    cell_size: usize,
) -> Arc<Vec<usize>> {
    let mut staged_of_row = BTreeMap::new();
    for &RowCopy { field_offset, staged_offset, rows } in copies {
        for row in 0..rows.count {
            let in_field = field_offset + row * rows.stride as usize;
            staged_of_row.insert(in_field, staged_offset + row * rows.bytes);
        }
    }
    for index in &mut indices {
        let offset = *index * cell_size;
        let (row, staged) = staged_of_row.range(..=offset).next_back().expect("a row has the cell");
        *index = (staged + offset - row) / cell_size;
    }
    Arc::new(indices)
}

#[cfg(test)]
mod tests {
    use allcomm_types::Order;

    use super::*;

    const CELL_SIZE: usize = 8;

    /// The plan for the faces of a block that has so many cells along each of its axes, with a neighbour on each side.
    fn plan_of_star(side: usize, axes: usize) -> CopyPlan {
        let shape = vec![side + 2; axes];
        let plane = |axis: usize, at: usize| {
            let mut ranges = vec![1..side + 1; axes];
            ranges[axis] = at..at + 1;
            Cells::block(CELL_SIZE, &shape, Order::C, &ranges)
        };
        let mut shared = SharedCells::new();
        for axis in 0..axes {
            shared.insert(2 * axis, ByKind { owned: plane(axis, 1), ghosts: plane(axis, 0) });
            let above = ByKind { owned: plane(axis, side), ghosts: plane(axis, side + 1) };
            shared.insert(2 * axis + 1, above);
        }
        CopyPlan::new(&Vec::from_iter(&Edge::all(shared)), CELL_SIZE)
    }

    #[test]
    fn faces_take_few_copies_and_uploads_only_ghosts() {
        for (side, axes, downloads, uploads) in [(1 << 20, 1, 1, 1), (1000, 2, 3, 3), (8, 3, 1, 14)]
        {
            let plan = plan_of_star(side, axes);
            assert_eq!(plan.copies.owned.len(), downloads, "{axes} axes");
            assert_eq!(plan.copies.ghosts.len(), uploads, "{axes} axes");
            let uploaded: usize = plan.copies.ghosts.iter().map(RowCopy::bytes).sum();
            assert_eq!(uploaded, 2 * axes * side.pow(axes as u32 - 1) * CELL_SIZE);
        }
    }
}
