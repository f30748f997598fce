//! Edges: the cells that a rank shares with each of its neighbours.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use super::cells::Cells;

/// The two kinds of cell in a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CellKind {
    Owned,
    Ghosts,
}

/// A value for each kind of cell.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ByKind<T> {
    pub owned: T,
    pub ghosts: T,
}

impl<T> Index<CellKind> for ByKind<T> {
    type Output = T;

    #[inline]
    fn index(&self, kind: CellKind) -> &T {
        match kind {
            CellKind::Owned => &self.owned,
            CellKind::Ghosts => &self.ghosts,
        }
    }
}

impl<T> IndexMut<CellKind> for ByKind<T> {
    fn index_mut(&mut self, kind: CellKind) -> &mut T {
        match kind {
            CellKind::Owned => &mut self.owned,
            CellKind::Ghosts => &mut self.ghosts,
        }
    }
}

/// The cells that a rank shares with each neighbour, by the neighbour's rank.
pub(super) type SharedCells = BTreeMap<usize, ByKind<Cells>>;

/// What a rank shares with one neighbour, which may be itself.
///
/// The neighbour has an edge too. Its owned cells are the originals of these ghosts, in the same order, and the reverse.
#[derive(Debug)]
pub(crate) struct Edge {
    pub peer: usize,
    pub cells: ByKind<Cells>,
    /// Where each list begins once a GPU has packed a field: all edges' owned cells come first, and then all their ghosts.
    pub first: ByKind<usize>,
}

impl Edge {
    /// A rank's edges, in order of their neighbours' ranks. That is the order in which they are accumulated.
    pub(super) fn all(shared: SharedCells) -> Vec<Self> {
        let all_owned = shared.values().map(|cells| cells.owned.len()).sum();
        let mut next = ByKind { owned: 0, ghosts: all_owned };
        let mut edges = Vec::with_capacity(shared.len());
        for (peer, cells) in shared {
            let first = next;
            next.owned += cells.owned.len();
            next.ghosts += cells.ghosts.len();
            edges.push(Self { peer, cells, first });
        }
        edges
    }

    /// The number of cells in the longer of its two lists.
    #[inline]
    pub fn longest(&self) -> usize {
        self.cells.owned.len().max(self.cells.ghosts.len())
    }
}
