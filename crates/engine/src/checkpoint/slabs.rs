//! Cutting the global array into slabs, and sharing those among the ranks.

use allcomm_types::{Layout, Order};

use crate::redistribution::block::Block;

/// A slab has at most this many bytes. That is several stripes of a parallel file system, and takes far longer than a round's plan.
const MAX_BYTES: usize = 8 << 20;

/// A small file is not cut into slabs of much under this many bytes, even if that leaves ranks idle. It is Lustre's usual stripe.
const MIN_BYTES: usize = 1 << 20;

/// A box of the global array that is contiguous in the file. It is empty for a rank that has nothing to do in a round.
pub(super) struct Slab {
    pub block: Block,
    /// The number of the cells that come before it in the file.
    pub first: usize,
    /// The number of its cells.
    pub len: usize,
}

/// The slabs of one file.
///
/// One axis is *cut* into parts. A slab has one of those, one index along each slower axis, and the whole of each faster one.
pub(super) struct Slabs {
    /// The lengths of the axes as they lie in the file, from the slowest.
    shape: Vec<usize>,
    order: Order,
    cut_axis: usize,
    parts: usize,
    count: usize,
    ranks: usize,
    /// No slab has more cells than this.
    pub capacity: usize,
}

impl Slabs {
    /// Cuts a file with that `layout` of cells of `cell_size` bytes, for so many `ranks`.
    pub fn new(layout: &Layout, cell_size: usize, ranks: usize) -> Self {
        let share = layout.len().div_ceil(ranks);
        let capacity = share.clamp(MIN_BYTES / cell_size, MAX_BYTES / cell_size);
        Self::with_capacity(layout, capacity.min(layout.len()).max(1), ranks)
    }

    fn with_capacity(layout: &Layout, capacity: usize, ranks: usize) -> Self {
        let order = layout.order();
        let mut shape = layout.shape().to_vec();
        if order == Order::Fortran {
            shape.reverse();
        }
        if layout.is_empty() {
            return Self { shape, order, cut_axis: 0, parts: 0, count: 0, ranks, capacity };
        }
        let cut_axis = (0..shape.len())
            .find(|&axis| stride_of(&shape, axis) <= capacity)
            .expect("the fastest axis has a stride of one cell");
        let parts = shape[cut_axis].div_ceil(capacity / stride_of(&shape, cut_axis));
        let count = shape[..cut_axis].iter().product::<usize>() * parts;
        Self { shape, order, cut_axis, parts, count, ranks, capacity }
    }

    /// The slab of `rank` in each round. All ranks have as many rounds.
    pub fn of_rank(&self, rank: usize) -> impl Iterator<Item = Slab> {
        let own =
            even_cut(self.count, self.ranks, rank)..even_cut(self.count, self.ranks, rank + 1);
        let rounds = self.count.div_ceil(self.ranks);
        (own.start..own.start + rounds)
            .map(move |number| if own.contains(&number) { self.slab(number) } else { self.empty() })
    }

    fn slab(&self, number: usize) -> Slab {
        let mut cells = Vec::from_iter(self.shape.iter().map(|&len| 0..len));
        let part = number % self.parts;
        let cut = |part| even_cut(self.shape[self.cut_axis], self.parts, part);
        cells[self.cut_axis] = cut(part)..cut(part + 1);
        let mut slower = number / self.parts;
        for axis in (0..self.cut_axis).rev() {
            let index = slower % self.shape[axis];
            cells[axis] = index..index + 1;
            slower /= self.shape[axis];
        }
        let first =
            (0..cells.len()).map(|axis| cells[axis].start * stride_of(&self.shape, axis)).sum();
        let len = cells.iter().map(|range| range.len()).product();
        if self.order == Order::Fortran {
            cells.reverse();
        }
        Slab { block: Block::new(cells).in_order(self.order), first, len }
    }

    fn empty(&self) -> Slab {
        Slab { block: Block::new(vec![0..0; self.shape.len()]), first: 0, len: 0 }
    }
}

/// The cells from one index to the next along an `axis`.
fn stride_of(shape: &[usize], axis: usize) -> usize {
    shape[axis + 1..].iter().product()
}

/// Where a `part` starts, if `len` things are cut into so many `parts` of nearly one size.
fn even_cut(len: usize, parts: usize, part: usize) -> usize {
    (len as u128 * part as u128).div_ceil(parts as u128) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_slabs_follow_each_other_through_the_file() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let shape = Vec::from_iter((0..random.usize(1..=4)).map(|_| random.usize(0..7)));
            let order = if random.bool() { Order::C } else { Order::Fortran };
            let layout = Layout::new(&shape, order);
            let ranks = random.usize(1..6);
            let slabs = Slabs::with_capacity(&layout, random.usize(1..60), ranks);
            let mut next = 0;
            for rank in 0..ranks {
                assert_eq!(slabs.of_rank(rank).count(), slabs.of_rank(0).count());
                for Slab { block, first, len } in slabs.of_rank(rank).filter(|slab| slab.len > 0) {
                    let place_of = |index_along: &dyn Fn(usize) -> usize| {
                        block.order.iter().fold(0, |at, &axis| at * shape[axis] + index_along(axis))
                    };
                    assert!(first == next && len <= slabs.capacity);
                    assert_eq!(place_of(&|axis| block.cells[axis].start), first);
                    assert_eq!(place_of(&|axis| block.cells[axis].end - 1), first + len - 1);
                    next += len;
                }
            }
            assert_eq!(next, layout.len());
        }
    }

    #[test]
    fn a_large_file_has_long_slabs_on_every_rank() {
        let slabs = Slabs::new(&Layout::from([512; 3]), size_of::<f64>(), 16);
        for rank in 0..16 {
            let lens = Vec::from_iter(slabs.of_rank(rank).map(|slab| slab.len));
            assert_eq!(lens, [MAX_BYTES / size_of::<f64>(); 8]);
        }
    }
}
