//! Moving a halo's cells between a GPU and the host with copy engines alone.
//!
//! A copy engine moves *rows*: equally long runs of bytes at equal distances. A plan cuts the cells into few such copies,
//! between a field and a *staged field* on the host. It takes the quicker of two stagings:
//!
//! - The rows lie *packed*, and uploads write just the cells that the exchange changes.
//! - The staged field is an *image* of the field, which one copy brings down. An upload may then write a ghost's own value
//!   back, where that joins rows. The six faces of a small cube take 3 uploads that way, and 14 otherwise.
//!
//! No upload writes an owned cell that the exchange doesn't change, since a kernel in another stream may be working on it.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use allcomm_device::driver::{Rows, RowsOnHost};
use allcomm_types::Result;

use super::owned_block::OwnedBlock;
use super::work::ExchangePart;
use crate::halo::cells::Cells;
use crate::halo::edge::{ByKind, CellKind, Edge, SharedCells};
use crate::halo::index_list::IndexList;

// These estimates only have to tell a few copies from very many.
const NANOS_FOR_A_COPY: usize = 4000;
const NANOS_FOR_A_ROW: usize = 25;
const BUS_BYTES_A_NANO: usize = 20;
const HOST_BYTES_A_NANO: usize = 4;

/// A row is tried with so many of the next ones of its length, which finds the rows of faces that alternate in memory.
const STRIDES_TRIED: usize = 4;

/// The most bytes of an image. Planning one looks at each of its cells.
const LARGEST_IMAGE: usize = 1 << 20;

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

/// What becomes of the values that a rank receives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrivals {
    /// They replace the ghosts.
    Ghosts,
    /// The host folds them into the owned cells.
    Folded,
    /// They are left for a kernel to fold. The uploads go to the packed memory of a lone field, with a row for each cell.
    Packed,
}

impl Arrivals {
    /// The kinds of cell that are sent, and that the arrivals are for.
    fn kinds(self) -> [CellKind; 2] {
        match self {
            Self::Ghosts => [CellKind::Owned, CellKind::Ghosts],
            Self::Folded | Self::Packed => [CellKind::Ghosts, CellKind::Owned],
        }
    }
}

/// The copies for some of a halo's edges.
pub(super) struct CopyPlan {
    pub arrivals: Arrivals,
    /// How the rows lie in a staged field.
    pub staging: RowsOnHost,
    /// The downloads of a whole exchange.
    downloads: Vec<RowCopy>,
    /// Which of those a start makes, and which a finish makes.
    at_start: Range<usize>,
    at_finish: Range<usize>,
    pub uploads: Vec<RowCopy>,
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
        cells.saturating_mul(cell_size) / HOST_BYTES_A_NANO
    }

    /// Plans the copies of the `edges`, whose cells have a size that is not zero.
    pub fn new(
        edges: &[&Edge],
        cell_size: usize,
        arrivals: Arrivals,
        owned: &OwnedBlock,
    ) -> Result<Self> {
        let mut indices = ByKind::<Vec<usize>>::default();
        for edge in edges {
            edge.cells.ghosts.list(&mut indices.ghosts);
            if arrivals == Arrivals::Packed {
                indices.owned.extend(edge.first.owned..edge.first.owned + edge.cells.owned.len());
            } else {
                edge.cells.owned.list(&mut indices.owned);
            }
        }
        let planner = Planner { edges, cell_size, arrivals, indices };
        let packed = planner.packed()?;
        Ok(planner.image(owned)?.filter(|image| image.time < packed.time).unwrap_or(packed))
    }

    /// The downloads that a `part` of an exchange begins with.
    pub fn downloads(&self, part: ExchangePart) -> &[RowCopy] {
        match part {
            ExchangePart::Whole => &self.downloads,
            ExchangePart::Start => &self.downloads[self.at_start.clone()],
            ExchangePart::Finish => &self.downloads[self.at_finish.clone()],
        }
    }
}

/// What both stagings are planned from.
struct Planner<'a> {
    edges: &'a [&'a Edge],
    cell_size: usize,
    arrivals: Arrivals,
    /// Where the cells of all the edges lie on the GPU, in the order of the edges.
    indices: ByKind<Vec<usize>>,
}

impl Planner<'_> {
    fn packed(&self) -> Result<CopyPlan> {
        let Self { cell_size, arrivals, ref indices, .. } = *self;
        let [sent, received] = arrivals.kinds();
        let mut downloads = downloads_of(&stretches(&indices[sent], cell_size));
        let written = stretches(&indices[received], cell_size);
        let mut uploads = if arrivals == Arrivals::Packed {
            written.iter().map(|stretch| cell_by_cell(stretch, cell_size)).collect()
        } else {
            exact_copies(&written)
        };
        let mut staged_bytes = 0;
        for copy in downloads.iter_mut().chain(&mut uploads) {
            copy.staged_offset = staged_bytes;
            staged_bytes += copy.bytes();
        }
        let mut staged = ByKind::default();
        staged[sent] = staged_indices(&indices[sent], &downloads, cell_size);
        staged[received] = staged_indices(&indices[received], &uploads, cell_size);

        let at_start = 0..downloads.len();
        if arrivals == Arrivals::Folded {
            downloads.extend(&uploads);
        }
        Ok(CopyPlan {
            arrivals,
            staging: RowsOnHost::Packed,
            time: time_of(&downloads) + time_of(&uploads) + self.time_on_host(),
            at_finish: at_start.end..downloads.len(),
            at_start,
            downloads,
            uploads,
            staged_bytes,
            edges: self.staged_edges(&staged)?,
        })
    }

    /// The plan with an image of all from the first of the cells to the last, if that is not too large.
    fn image(&self, owned: &OwnedBlock) -> Result<Option<CopyPlan>> {
        let Self { cell_size, arrivals, ref indices, .. } = *self;
        let all = indices.owned.iter().chain(&indices.ghosts);
        let Some((&first, &last)) = all.clone().min().zip(all.max()) else { return Ok(None) };
        let cells = first..last + 1;
        let staged_bytes = cells.len() * cell_size;
        if arrivals == Arrivals::Packed || staged_bytes > LARGEST_IMAGE {
            return Ok(None);
        }
        let [_, received] = arrivals.kinds();
        let in_image = |kind| Vec::from_iter(indices[kind].iter().map(|index| index - cells.start));
        let staged =
            ByKind { owned: in_image(CellKind::Owned), ghosts: in_image(CellKind::Ghosts) };

        let mut is_writable = Vec::from_iter(cells.clone().map(|index| !owned.contains(index)));
        for &index in &staged[received] {
            is_writable[index] = true;
        }
        let may_write = |bytes: Range<usize>| {
            !is_writable[bytes.start / cell_size..bytes.end / cell_size].contains(&false)
        };
        let written = join(stretches(&staged[received], cell_size), may_write);
        let mut uploads = covering_copies(&written, may_write);
        let mut downloads = exact_copies(&[Range { start: 0, end: staged_bytes }]);
        for copy in downloads.iter_mut().chain(&mut uploads) {
            copy.staged_offset = copy.field_offset;
            copy.field_offset += cells.start * cell_size;
        }
        // A whole exchange downloads once and a started one twice, so this is their mean.
        let time = time_of(&downloads) * 3 / 2 + time_of(&uploads) + self.time_on_host();
        Ok(Some(CopyPlan {
            arrivals,
            staging: RowsOnHost::Alike,
            downloads,
            at_start: 0..1,
            at_finish: 0..1,
            uploads,
            staged_bytes,
            edges: self.staged_edges(&staged)?,
            time,
        }))
    }

    fn time_on_host(&self) -> usize {
        CopyPlan::time_on_host(self.edges.iter().copied(), self.cell_size)
    }

    /// The edges, with their cells at the `staged` indices.
    fn staged_edges(&self, staged: &ByKind<Vec<usize>>) -> Result<Arc<[Edge]>> {
        let staged = ByKind {
            owned: Arc::new(IndexList::of(&staged.owned)?),
            ghosts: Arc::new(IndexList::of(&staged.ghosts)?),
        };
        let mut next = ByKind { owned: 0, ghosts: 0 };
        let mut shared = SharedCells::new();
        for edge in self.edges {
            let [owned, ghosts] = [CellKind::Owned, CellKind::Ghosts].map(|kind| {
                let start = next[kind];
                next[kind] += edge.cells[kind].len();
                Cells::listed(self.cell_size, &staged[kind], start..next[kind])
            });
            shared.insert(edge.peer, ByKind { owned, ghosts });
        }
        Ok(Edge::all(shared).into())
    }
}

fn time_of(copies: &[RowCopy]) -> usize {
    let time = |copy: &RowCopy| {
        NANOS_FOR_A_COPY + copy.rows.count * NANOS_FOR_A_ROW + copy.bytes() / BUS_BYTES_A_NANO
    };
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

/// The copy of a `stretch` with a row for each cell.
fn cell_by_cell(stretch: &Range<usize>, cell_size: usize) -> RowCopy {
    let count = stretch.len() / cell_size;
    let rows = Rows { bytes: cell_size, stride: cell_size as isize, count };
    RowCopy { field_offset: stretch.start, staged_offset: 0, rows }
}

/// Joins the `stretches` across each gap that a copy `may_write`.
fn join(
    stretches: Vec<Range<usize>>,
    may_write: impl Fn(Range<usize>) -> bool,
) -> Vec<Range<usize>> {
    let together = stretches.chunk_by(|earlier, later| may_write(earlier.end..later.start));
    together.map(|parts| parts[0].start..parts[parts.len() - 1].end).collect()
}

/// Copies whose rows are the `stretches`.
fn exact_copies(stretches: &[Range<usize>]) -> Vec<RowCopy> {
    covering_copies(stretches, |_| false)
}

/// Copies whose rows are the `stretches`, and between those any others that they `may_write`. Each takes the first stretch
/// left, and as many as follow it at some stride.
fn covering_copies(
    stretches: &[Range<usize>],
    may_write: impl Fn(Range<usize>) -> bool,
) -> Vec<RowCopy> {
    let mut starts_by_length = BTreeMap::<usize, BTreeSet<usize>>::new();
    for stretch in stretches {
        starts_by_length.entry(stretch.len()).or_default().insert(stretch.start);
    }
    let mut copies = Vec::new();
    for (bytes, mut starts) in starts_by_length {
        while let Some(first) = starts.pop_first() {
            let last = starts.last().copied().unwrap_or(first);
            let mut rows = Rows { bytes, stride: bytes as isize, count: 1 };
            let mut most_taken = 0;
            for stride in starts.iter().take(STRIDES_TRIED).map(|next| next - first) {
                let mut taken = 0;
                let mut count = 1;
                for (row, start) in zip(1.., (first + stride..=last).step_by(stride)) {
                    if starts.contains(&start) {
                        taken += 1;
                        count = row + 1;
                    } else if !may_write(start..start + bytes) {
                        break;
                    }
                }
                if taken > most_taken {
                    most_taken = taken;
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

/// Turns the `indices` of cells in a field into those in the staged field, where the `copies` have their rows packed.
fn staged_indices(indices: &[usize], copies: &[RowCopy], cell_size: usize) -> Vec<usize> {
    let mut staged_of_row = BTreeMap::new();
    for &RowCopy { field_offset, staged_offset, rows } in copies {
        for row in 0..rows.count {
            let in_field = field_offset + row * rows.stride as usize;
            staged_of_row.insert(in_field, staged_offset + row * rows.bytes);
        }
    }
    let staged_index = |index: &usize| {
        let offset = index * cell_size;
        let (row, staged) = staged_of_row.range(..=offset).next_back().expect("a row has the cell");
        (staged + offset - row) / cell_size
    };
    indices.iter().map(staged_index).collect()
}

#[cfg(test)]
mod tests {
    use allcomm_types::{Layout, Order};

    use super::*;

    const CELL_SIZE: usize = 8;

    /// The faces of a block that has so many cells along each of its axes, with a neighbour on each side.
    fn star(side: usize, axes: usize) -> (Vec<Edge>, OwnedBlock) {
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
        let layout = Layout::new(&shape[..], Order::C);
        (Edge::all(shared), OwnedBlock::new(&layout, vec![1..side + 1; axes]))
    }

    /// The indices of the cells that the plan's uploads write.
    fn uploaded(plan: &CopyPlan) -> BTreeSet<usize> {
        let mut cells = BTreeSet::new();
        for &RowCopy { field_offset, rows, .. } in &plan.uploads {
            for row in 0..rows.count {
                let start = field_offset + row * rows.stride as usize;
                cells.extend(start / CELL_SIZE..(start + rows.bytes) / CELL_SIZE);
            }
        }
        cells
    }

    #[test]
    fn faces_take_few_copies_and_uploads_spare_the_other_owned_cells() {
        for (side, axes, arrivals, downloads, uploads) in [
            (1 << 20, 1, Arrivals::Ghosts, 1, 1),
            (1000, 2, Arrivals::Ghosts, 3, 3),
            (7, 3, Arrivals::Ghosts, 1, 3),
            (1 << 20, 1, Arrivals::Folded, 2, 1),
            (7, 3, Arrivals::Folded, 1, 3),
        ] {
            let (edges, owned) = star(side, axes);
            let plan = CopyPlan::new(&Vec::from_iter(&edges), CELL_SIZE, arrivals, &owned).unwrap();
            assert_eq!(plan.downloads(ExchangePart::Whole).len(), downloads, "{axes} axes");
            assert_eq!(plan.uploads.len(), uploads, "{axes} axes");

            let [_, received] = arrivals.kinds();
            let mut changed = Vec::new();
            for edge in &edges {
                edge.cells[received].list(&mut changed);
            }
            let changed = BTreeSet::from_iter(changed);
            let uploaded = uploaded(&plan);
            assert!(uploaded.is_superset(&changed));
            assert!(uploaded.difference(&changed).all(|&index| !owned.contains(index)));
        }
    }
}
