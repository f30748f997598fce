//! Folding an accumulation's values as they come, with the bits of a fold of one edge after another.
//!
//! Only values for the same cell have to keep their order. So an edge may fold a value once no earlier edge has one left for
//! that cell. Edges whose lists ascend then go through the field side by side, and each cell is fetched once. An edge with
//! any other list waits, in each field, for the earlier ones.

use super::cells::Cells;

/// The first place in the fields for which some edges may still have a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Frontier {
    field: usize,
    index: usize,
}

impl Frontier {
    /// The frontier of edges that have no value left.
    pub const NONE: Self = Self { field: usize::MAX, index: 0 };

    /// The frontier of an edge that has `folded` so many values into its `cells`, and has more.
    #[inline]
    pub fn of(cells: &Cells, folded: usize) -> Self {
        let position = folded % cells.len();
        let index = cells.ascending().map_or(0, |indices| indices[position] as usize);
        Self { field: folded / cells.len(), index }
    }

    /// How many values, from the start of its payload, a later edge with those `cells` may fold.
    #[inline]
    pub fn limit(self, cells: &Cells) -> usize {
        if self == Self::NONE {
            return usize::MAX;
        }
        let indices = cells.ascending().unwrap_or_default();
        self.field * cells.len() + indices.partition_point(|&index| (index as usize) < self.index)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::halo::index_list::IndexList;

    fn listed(indices: &[usize]) -> Cells {
        Cells::listed(1, &Arc::new(IndexList::of(indices).unwrap()), 0..indices.len())
    }

    #[test]
    fn a_later_edge_stops_before_any_cell_that_an_earlier_one_may_come_to() {
        let ascending = listed(&[1, 4, 4, 7]);
        let shuffled = listed(&[7, 1, 4]);
        let later = listed(&[0, 2, 4, 6, 9]);
        let limits = |earlier: &Cells, later: &Cells| {
            let folded = 0..2 * earlier.len();
            Vec::from_iter(folded.map(|folded| Frontier::of(earlier, folded).limit(later)))
        };
        assert_eq!(limits(&ascending, &later), [1, 2, 2, 4, 6, 7, 7, 9]);
        assert_eq!(limits(&shuffled, &later), [0, 0, 0, 5, 5, 5]);
        assert_eq!(limits(&ascending, &shuffled), [0, 0, 0, 0, 3, 3, 3, 3]);
    }
}
