//! One call, as data: which rank sends which block to whom, and what is wrong with it, if anything.

use std::fmt;
use std::ops::Range;

use allcomm::{ElementType, ErrorKind, Op};

use super::digest::digest;
use super::form::{Form, Keeps, Sends, Who};

/// A run of elements that travels as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub from: usize,
    /// This is `None` if every receiver gets the block.
    pub to: Option<usize>,
}

/// Why a call must be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The element type lacks the operator.
    Operator,
    /// The root is not a rank.
    Root,
    /// Every rank's destination is an element too long.
    LongDestinations,
    /// This rank's destination is an element too long.
    LongDestinationOn(usize),
    /// This rank's blocks are an element longer than the others'.
    CountOn(usize),
}

impl Fault {
    /// Returns the error that `rank` must get.
    pub fn error_on(self, rank: usize) -> ErrorKind {
        match self {
            Self::LongDestinationOn(culprit) if culprit != rank => ErrorKind::PeerFailed,
            Self::CountOn(_) => ErrorKind::Mismatch,
            _ => ErrorKind::InvalidArgument,
        }
    }
}

/// A call that all ranks make together.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub form: Form,
    pub element: ElementType,
    pub op: Option<Op>,
    /// The number of elements in a block, or in the longest if they vary.
    pub count: usize,
    pub root: usize,
    pub ranks: usize,
    pub fault: Option<Fault>,
    /// Whether the ranks use the call's `start_` form, and wait for its request.
    pub is_started: bool,
    /// The seed decides the values, where the buffers lie, and how each rank makes the call.
    pub seed: u64,
}

impl Case {
    fn members(&self, who: Who) -> Range<usize> {
        match who {
            Who::All => 0..self.ranks,
            Who::Root => self.root..self.root + 1,
        }
    }

    /// Returns the number of elements that `rank` takes `block` to have.
    pub fn len_of(&self, block: Block, rank: usize) -> usize {
        let len = if self.form.varies() { self.varying_len(block) } else { self.count };
        if self.fault == Some(Fault::CountOn(rank)) { len + 1 } else { len }
    }

    /// A quarter of the blocks are empty, a quarter are full, and the rest have any length.
    fn varying_len(&self, block: Block) -> usize {
        // Blocks that are reduced together must be equally long.
        let from = if self.form.flow().reduces() { 0 } else { block.from };
        let draw = digest((self.seed, from, block.to)) as usize;
        match draw % 4 {
            0 => 0,
            1 | 2 => draw / 4 % (self.count + 1),
            _ => self.count,
        }
    }

    /// Returns the number of elements by which the destination of `rank` is too long.
    pub fn excess_on(&self, rank: usize) -> usize {
        match self.fault {
            Some(Fault::LongDestinations) => 1,
            Some(Fault::LongDestinationOn(culprit)) if culprit == rank => 1,
            _ => 0,
        }
    }

    /// Returns the blocks in the source of `rank`, in order.
    pub fn outgoing(&self, rank: usize) -> Vec<Block> {
        let flow = self.form.flow();
        if !self.members(flow.senders).contains(&rank) {
            return Vec::new();
        }
        match flow.sends {
            Sends::OneBlockToAll => vec![Block { from: rank, to: None }],
            Sends::OneBlockToEach => {
                self.members(flow.receivers).map(|to| Block { from: rank, to: Some(to) }).collect()
            }
        }
    }

    /// Returns, for each place in the destination of `rank`, the blocks that may be combined there.
    pub fn incoming(&self, rank: usize) -> Vec<Vec<Block>> {
        let flow = self.form.flow();
        if !self.members(flow.receivers).contains(&rank) {
            return Vec::new();
        }
        let to = match flow.sends {
            Sends::OneBlockToAll => None,
            Sends::OneBlockToEach => Some(rank),
        };
        let blocks = self.members(flow.senders).map(|from| Block { from, to });
        if flow.reduces() {
            vec![blocks.collect()]
        } else {
            blocks.map(|block| vec![block]).collect()
        }
    }

    /// Returns how many ranks' blocks, from rank 0 on, are reduced for `rank`.
    pub fn operands(&self, rank: usize) -> usize {
        match self.form.flow().keeps {
            Keeps::Scan => rank + 1,
            Keeps::ExclusiveScan => rank,
            Keeps::Reduction | Keeps::EachBlock => self.ranks,
        }
    }

    /// Tells whether all ranks must end with the same destination.
    pub fn replicates(&self) -> bool {
        let flow = self.form.flow();
        self.fault.is_none()
            && flow.receivers == Who::All
            && flow.sends == Sends::OneBlockToAll
            && !flow.is_scan()
    }

    /// Tells whether the order of the operands can change the result.
    pub fn rounds(&self) -> bool {
        !self.element.is_integer() && matches!(self.op, Some(Op::Sum | Op::Prod | Op::Avg))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_started {
            write!(f, "start_")?;
        }
        write!(f, "{}, blocks of {} x {}", self.form, self.count, self.element)?;
        if let Some(op) = self.op {
            write!(f, ", {op}")?;
        }
        if self.form.flow().has_root() {
            write!(f, ", root {}", self.root)?;
        }
        match self.fault {
            None => Ok(()),
            Some(Fault::Operator) => write!(f, ", which is not defined"),
            Some(Fault::Root) => write!(f, ", which is not a rank"),
            Some(Fault::LongDestinations) => write!(f, ", into destinations that are too long"),
            Some(Fault::LongDestinationOn(rank)) => {
                write!(f, ", rank {rank}'s destination too long")
            }
            Some(Fault::CountOn(rank)) => write!(f, ", one element more on rank {rank}"),
        }
    }
}
