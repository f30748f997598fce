//! Which ranks share a node.

use std::collections::HashMap;
use std::ops::Range;

/// The ranks of a communicator, grouped by node. Nodes are numbered in the order of their first
/// ranks, and a node's ranks may be anywhere in the communicator.
///
/// A rank's *position* is its place in the list of all ranks sorted by node. If ranks 0 and 2 share one node and 1 and 3
/// another, that list is 0, 2, 1, 3, and rank 1 has position 2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Topology {
    /// The node of each rank.
    node_of: Vec<u32>,
    /// The position of each rank.
    position: Vec<u32>,
    /// The first position of each node, and at the end the number of ranks.
    starts: Vec<usize>,
    /// The ranks on this rank's node.
    node_ranks: Vec<usize>,
    rank: usize,
}

impl Topology {
    /// Groups the ranks by their `labels`, which are equal for ranks on one node. This is `rank`'s view.
    pub fn new(rank: usize, labels: impl Iterator<Item = u32>) -> Self {
        let mut node_of_label = HashMap::new();
        let mut node_of = Vec::new();
        for label in labels {
            let unused = node_of_label.len() as u32;
            node_of.push(*node_of_label.entry(label).or_insert(unused));
        }
        let mut starts = vec![0; node_of_label.len() + 1];
        for &node in &node_of {
            starts[node as usize + 1] += 1;
        }
        for node in 1..starts.len() {
            starts[node] += starts[node - 1];
        }
        let mut next_position = starts.clone();
        let mut position = Vec::with_capacity(node_of.len());
        for &node in &node_of {
            position.push(next_position[node as usize] as u32);
            next_position[node as usize] += 1;
        }
        let node_ranks =
            (0..node_of.len()).filter(|&other| node_of[other] == node_of[rank]).collect();
        Self { node_of, position, starts, node_ranks, rank }
    }

    /// The number of nodes.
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

    /// The first position on `node`, which is the number of ranks on the nodes before it.
    pub fn start(&self, node: usize) -> usize {
        self.starts[node]
    }

    /// The positions of the ranks on a range of `nodes`.
    pub fn positions(&self, nodes: Range<usize>) -> Range<usize> {
        self.start(nodes.start)..self.start(nodes.end)
    }

    /// The rank that has that `position`, found by a search.
    pub fn rank_at(&self, position: usize) -> usize {
        self.position.iter().position(|&at| at as usize == position).expect("a rank has it")
    }

    /// Whether each node has a range of the ranks, whose positions are then their numbers.
    pub fn is_in_order(&self) -> bool {
        self.node_of.is_sorted()
    }

    /// How many ranks each node has.
    pub fn node_sizes(&self) -> impl Iterator<Item = usize> {
        self.starts.windows(2).map(|pair| pair[1] - pair[0])
    }

    /// The number of ranks on the emptiest node.
    pub fn fewest_on_a_node(&self) -> usize {
        self.node_sizes().min().expect("there is a node")
    }

    /// The number of ranks on the fullest node.
    pub fn most_on_a_node(&self) -> usize {
        self.node_sizes().max().expect("there is a node")
    }

    /// `rank`'s number within its node.
    #[inline]
    pub fn local_rank_of(&self, rank: usize) -> usize {
        self.position(rank) - self.start(self.node_of(rank))
    }

    /// This rank's number within its node.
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
        assert_eq!(topology.node(), 1);
        assert_eq!(topology.local_rank(), 1);
        assert_eq!(topology.node_ranks(), [1, 4]);
    }
}
