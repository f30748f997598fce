//! Where the blocks of a call on `ipc+nccl` lie in a leader's areas.
//!
//! The leaders run the call's own pattern among themselves, each for all the ranks of its GPU. So a *leader's block* is made
//! of several ranks' blocks. Every GPU has places for as many ranks as the fullest, so that those are equally long. All
//! positions here are counted in ranks' blocks.

use allcomm_types::plan::{Pattern, Ranks};
use allcomm_types::{Op, Reduction, Result};

use crate::model::topology::Topology;

/// The layout of the input and the output, for one pattern.
pub(super) struct Arrangement<'a> {
    /// The ranks grouped by GPU. Each of this topology's nodes is a GPU.
    by_gpu: &'a Topology,
    /// The call's pattern, or an all-gather if that is a scan.
    pub pattern: Pattern,
    /// The places in a leader's block for ranks that send.
    senders: usize,
    /// The places for ranks that receive, for each of those.
    receivers: usize,
}

/// A rank's GPU and its place there. Both are zero where a pattern has only one place for such a rank.
#[derive(Default)]
struct Seat {
    gpu: usize,
    place: usize,
}

impl<'a> Arrangement<'a> {
    /// The fullest GPU has so many `places`.
    pub fn new(by_gpu: &'a Topology, places: usize, pattern: Pattern) -> Self {
        let pattern = if pattern.scan.is_some() { Pattern::ALL_GATHER } else { pattern };
        let senders = if pattern.from == Ranks::All { places } else { 1 };
        let receivers = if pattern.personal { places } else { 1 };
        Self { by_gpu, pattern, senders, receivers }
    }

    /// The blocks that one rank has places for in the input.
    pub fn per_sender(&self) -> usize {
        if self.pattern.personal { self.by_gpu.nodes() * self.receivers } else { 1 }
    }

    /// The blocks in a leader's block.
    pub fn per_leader(&self) -> usize {
        if self.pattern.fold.is_some() { self.receivers } else { self.senders * self.receivers }
    }

    /// Whether the output has a block from every rank.
    fn gathers(&self) -> bool {
        self.pattern.from == Ranks::All && self.pattern.fold.is_none()
    }

    /// The most blocks in any area.
    pub fn most_in_area(&self) -> usize {
        let in_input = self.senders * self.per_sender();
        let gathered = if self.gathers() { self.by_gpu.nodes() * self.per_leader() } else { 0 };
        in_input.max(gathered)
    }

    fn seat_of(&self, rank: usize) -> Seat {
        Seat { gpu: self.by_gpu.node_of(rank), place: self.by_gpu.local_rank_of(rank) }
    }

    fn receivers_seat(&self, rank: usize) -> Seat {
        if self.pattern.personal { self.seat_of(rank) } else { Seat::default() }
    }

    /// Where rank `from` puts its block for rank `to`, in its own GPU's input.
    pub fn input(&self, from: usize, to: usize) -> usize {
        let sender =
            if self.pattern.from == Ranks::All { self.seat_of(from) } else { Seat::default() };
        let receiver = self.receivers_seat(to);
        if self.pattern.fold.is_some() {
            sender.place * self.per_sender() + receiver.gpu * self.receivers + receiver.place
        } else {
            receiver.gpu * self.per_leader() + sender.place * self.receivers + receiver.place
        }
    }

    /// Where rank `to` finds its block from rank `from`, in its own GPU's output.
    pub fn output(&self, from: usize, to: usize) -> usize {
        let sender = if self.gathers() { self.seat_of(from) } else { Seat::default() };
        sender.gpu * self.per_leader()
            + sender.place * self.receivers
            + self.receivers_seat(to).place
    }

    /// The pattern that the leaders run. An average has been divided on each GPU, so that 16-bit floats don't overflow.
    pub fn among_leaders(&self) -> Result<Pattern> {
        let leader_of = |ranks| match ranks {
            Ranks::Only(root) => Ranks::Only(self.by_gpu.node_of(root)),
            Ranks::All => Ranks::All,
        };
        let fold = match self.pattern.fold {
            Some(fold) if fold.op() == Op::Avg => Some(Reduction::new(fold.element(), Op::Sum)?),
            fold => fold,
        };
        let from = leader_of(self.pattern.from);
        let to = leader_of(self.pattern.to);
        Ok(Pattern { from, to, fold, ..self.pattern })
    }
}

#[test]
fn each_block_comes_out_where_its_receiver_looks() {
    use allcomm_types::plan::Plan;

    let gpus = Topology::new(0, [5, 3, 5, 5, 8, 3].into_iter());
    let patterns = [
        Pattern::ALL_GATHER,
        Pattern::ALL_TO_ALL,
        Pattern::broadcast(5),
        Pattern::gather(2),
        Pattern::scatter(3),
    ];
    for pattern in patterns {
        let blocks = Arrangement::new(&gpus, 3, pattern);
        let plan = Plan { pattern, ..Plan::empty(0, 6) };
        let leaders = Plan {
            pattern: blocks.among_leaders().unwrap(),
            block: blocks.per_leader(),
            ..Plan::empty(0, 3)
        };
        let mut inputs = vec![vec![None; blocks.most_in_area()]; 3];
        let pairs = || plan.senders().flat_map(|from| plan.receivers().map(move |to| (from, to)));
        for (from, to) in pairs() {
            inputs[gpus.node_of(from)][blocks.input(from, to)] =
                Some((from, plan.outgoing_index(to)));
        }
        for (from, to) in pairs() {
            let sent = leaders.outgoing(gpus.node_of(to));
            let received = leaders.incoming(gpus.node_of(from));
            let at = blocks.output(from, to) - received.at;
            assert!(at < received.len && received.at + received.len <= blocks.most_in_area());
            assert_eq!(
                inputs[gpus.node_of(from)][sent.at + at],
                Some((from, plan.outgoing_index(to)))
            );
        }
    }
}
