//! Which ranks share a node.

use std::collections::HashMap;
use std::ops::Range;

/// The ranks of a communicator, grouped by node. Nodes are numbered in the order of their first
/// ranks, and a node's ranks may be anywhere in the communicator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Topology {
    node_of: Vec<u32>,
    /// Each rank's place in the list of all ranks sorted by node.
    position: Vec<u32>,
    /// Where each node starts in that list, and at the end the number of ranks.
    starts: Vec<usize>,
    /// The ranks on this rank's node.
    node_ranks: Vec<usize>,
    rank: usize,
}

impl Topology {
    /// From a label for each rank, equal for ranks on one node.
    pub fn new(rank: usize, labels: impl Iterator<Item = u32>) -> Self {
        let mut numbers = HashMap::new();
        let mut starts = vec![0];
        let (node_of, mut position): (Vec<u32>, Vec<u32>) = labels
            .map(|label| {
                let node = *numbers.entry(label).or_insert_with(|| {
                    starts.push(0);
                    starts.len() - 2
                });
                starts[node + 1] += 1;
                (node as u32, starts[node + 1] as u32 - 1)
            })
            .unzip();
        (1..starts.len()).for_each(|node| starts[node] += starts[node - 1]);
        position
            .iter_mut()
            .zip(&node_of)
            .for_each(|(at, &node)| *at += starts[node as usize] as u32);
        let node_ranks =
            (0..node_of.len()).filter(|&other| node_of[other] == node_of[rank]).collect();
        Self { node_of, position, starts, node_ranks, rank }
    }

    pub fn nodes(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn node_of(&self, rank: usize) -> usize {
        self.node_of[rank] as usize
    }

    /// This rank's node.
    pub fn node(&self) -> usize {
        self.node_of(self.rank)
    }

    pub fn position(&self, rank: usize) -> usize {
        self.position[rank] as usize
    }

    /// How many ranks there are on the nodes before `node`.
    pub fn start(&self, node: usize) -> usize {
        self.starts[node]
    }

    /// The positions of the ranks on a run of `nodes`.
    pub fn positions(&self, nodes: Range<usize>) -> Range<usize> {
        self.start(nodes.start)..self.start(nodes.end)
    }

    /// The rank that has that `position`, found by a search.
    pub fn rank_at(&self, position: usize) -> usize {
        self.position.iter().position(|&at| at as usize == position).expect("a rank has it")
    }

    /// Whether each node has a run of the ranks, which are then their own positions.
    pub fn is_in_order(&self) -> bool {
        self.node_of.is_sorted()
    }

    /// How many ranks each node has.
    pub fn node_sizes(&self) -> impl Iterator<Item = usize> {
        self.starts.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// `rank`'s number within its node.
    pub fn local_rank_of(&self, rank: usize) -> usize {
        self.position(rank) - self.start(self.node_of(rank))
    }

    pub fn local_rank(&self) -> usize {
        self.local_rank_of(self.rank)
    }

    /// The ranks on this rank's node, itself included.
    pub fn node_ranks(&self) -> &[usize] {
        &self.node_ranks
    }

    /// The ranks that have that number within their nodes.
    pub fn ranks_numbered(&self, local_rank: usize) -> impl Iterator<Item = usize> {
        (0..self.node_of.len()).filter(move |&rank| self.local_rank_of(rank) == local_rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_and_interleaved_nodes() {
        let topology = Topology::new(4, [7, 3, 7, 9, 3, 7].into_iter());
        assert_eq!(topology.node_sizes().collect::<Vec<_>>(), [3, 2, 1]);
        assert_eq!(
            (0..6).map(|rank| topology.position(rank)).collect::<Vec<_>>(),
            [0, 3, 1, 5, 4, 2]
        );
        assert_eq!(topology.ranks_numbered(0).collect::<Vec<_>>(), [0, 1, 3]);
        assert_eq!(
            (topology.node(), topology.local_rank(), topology.node_ranks()),
            (1, 1, &[1, 4][..])
        );
    }
}
