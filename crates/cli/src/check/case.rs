//! One call, as data: which rank sends which block to whom, and what is wrong with it, if anything.
//!
//! A new collective is a variant, its row in [`Collective::flow`], its forms in `table` and its call
//! in `runner`.

use std::fmt;

use allcomm::{ElementType, ErrorKind, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Collective {
    AllReduce,
    AllReduceScalar,
    ReduceScatter,
    AllGather,
    Broadcast,
    Reduce,
    ReduceScalar,
    Gather,
    Scatter,
    AllToAll,
    AllGatherVarying,
    GatherVarying,
    ScatterVarying,
    AllToAllVarying,
    Scan,
    ExclusiveScan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Who {
    All,
    Root,
}

/// How a collective moves its blocks.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub name: &'static str,
    pub senders: Who,
    pub receivers: Who,
    /// Whether a sender has a block for each receiver, rather than one for all.
    pub personal: bool,
    /// Whether a receiver combines its blocks, rather than laying them out in rank order.
    pub folds: bool,
}

impl Collective {
    pub fn flow(self) -> Flow {
        use Who::*;
        let (name, senders, receivers, personal, folds) = match self {
            Self::AllReduce => ("all_reduce", All, All, false, true),
            Self::AllReduceScalar => ("all_reduce_scalar", All, All, false, true),
            Self::ReduceScatter => ("reduce_scatter", All, All, true, true),
            Self::AllGather => ("all_gather", All, All, false, false),
            Self::Broadcast => ("broadcast", Root, All, false, false),
            Self::Reduce => ("reduce", All, Root, false, true),
            Self::ReduceScalar => ("reduce_scalar", All, Root, false, true),
            Self::Gather => ("gather", All, Root, false, false),
            Self::Scatter => ("scatter", Root, All, true, false),
            Self::AllToAll => ("all_to_all", All, All, true, false),
            Self::AllGatherVarying => ("all_gather_varying", All, All, false, false),
            Self::GatherVarying => ("gather_varying", All, Root, false, false),
            Self::ScatterVarying => ("scatter_varying", Root, All, true, false),
            Self::AllToAllVarying => ("all_to_all_varying", All, All, true, false),
            Self::Scan => ("scan", All, All, false, true),
            Self::ExclusiveScan => ("exclusive_scan", All, All, false, true),
        };
        Flow { name, senders, receivers, personal, folds }
    }

    /// Whether its blocks differ in length, and lie where the caller says.
    pub fn varies(self) -> bool {
        self.flow().name.ends_with("_varying")
    }

    pub fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    pub fn has_root(self) -> bool {
        self.flow().senders == Who::Root || self.flow().receivers == Who::Root
    }
}

/// A run of elements that travels as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub from: usize,
    /// `None` if every receiver gets it.
    pub to: Option<usize>,
}

/// Why a call must be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The element type lacks the operator.
    Operator,
    /// The root is not a rank.
    Root,
    /// The destination is an element too long, on one rank or on all.
    Length(Option<usize>),
    /// This rank's blocks are an element longer than the others'.
    Count(usize),
}

impl Fault {
    /// The error that `rank` must get.
    pub fn error_on(self, rank: usize) -> ErrorKind {
        match self {
            Self::Length(Some(culprit)) if culprit != rank => ErrorKind::PeerFailed,
            Self::Count(_) => ErrorKind::Mismatch,
            _ => ErrorKind::InvalidArgument,
        }
    }
}

/// A call that all ranks make together.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub in_place: bool,
    pub element: ElementType,
    pub op: Option<Op>,
    /// The elements in a block, or in the longest if they vary.
    pub count: usize,
    pub root: usize,
    pub ranks: usize,
    pub fault: Option<Fault>,
    /// Decides the values, and where the buffers lie.
    pub seed: u64,
}

impl Case {
    fn members(&self, who: Who) -> std::ops::Range<usize> {
        match who {
            Who::All => 0..self.ranks,
            Who::Root => self.root..self.root + 1,
        }
    }

    /// The elements that `rank` takes `block` to have.
    pub fn len_of(&self, block: Block, rank: usize) -> usize {
        let draw = super::digest::digest((self.seed, block.from, block.to)) as usize;
        let len = match (self.collective.varies(), draw % 4) {
            (true, 0) => 0,
            (true, 1 | 2) => draw / 4 % (self.count + 1),
            _ => self.count,
        };
        len + usize::from(self.fault == Some(Fault::Count(rank)))
    }

    /// The blocks in `rank`'s source, in order.
    pub fn outgoing(&self, rank: usize) -> Vec<Block> {
        let flow = self.collective.flow();
        let block = |to| Block { from: rank, to };
        match (self.members(flow.senders).contains(&rank), flow.personal) {
            (false, _) => Vec::new(),
            (true, false) => vec![block(None)],
            (true, true) => self.members(flow.receivers).map(Some).map(block).collect(),
        }
    }

    /// For each place in `rank`'s destination, in order, the blocks that may be combined there.
    pub fn incoming(&self, rank: usize) -> Vec<Vec<Block>> {
        let flow = self.collective.flow();
        let to = flow.personal.then_some(rank);
        let blocks = self.members(flow.senders).map(|from| Block { from, to });
        match (self.members(flow.receivers).contains(&rank), flow.folds) {
            (false, _) => Vec::new(),
            (true, false) => blocks.map(|block| vec![block]).collect(),
            (true, true) => vec![blocks.collect()],
        }
    }

    /// How many of those, from the first on, a fold takes for `rank`.
    pub fn operands(&self, rank: usize) -> usize {
        match self.collective {
            Collective::Scan => rank + 1,
            Collective::ExclusiveScan => rank,
            _ => self.ranks,
        }
    }

    /// Whether all ranks must end with the same destination.
    pub fn replicates(&self) -> bool {
        let flow = self.collective.flow();
        self.fault.is_none()
            && flow.receivers == Who::All
            && !flow.personal
            && !self.collective.is_scan()
    }

    /// Whether the order of the operands can change the result.
    pub fn rounds(&self) -> bool {
        !self.element.is_integer() && matches!(self.op, Some(Op::Sum | Op::Prod | Op::Avg))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flow = self.collective.flow();
        let place = if self.in_place { " in place" } else { "" };
        write!(f, "{}{place}, blocks of {} x {}", flow.name, self.count, self.element)?;
        if let Some(op) = self.op {
            write!(f, ", {op}")?;
        }
        if self.collective.has_root() {
            write!(f, ", root {}", self.root)?;
        }
        match self.fault {
            None => Ok(()),
            Some(Fault::Operator) => write!(f, ", which is not defined"),
            Some(Fault::Root) => write!(f, ", which is not a rank"),
            Some(Fault::Length(None)) => write!(f, ", into destinations that are too long"),
            Some(Fault::Length(Some(rank))) => write!(f, ", rank {rank}'s destination too long"),
            Some(Fault::Count(rank)) => write!(f, ", one element more on rank {rank}"),
        }
    }
}
