//! The calls that the check makes, and what each must do.
//!
//! [`Form::all`] takes the list of calls from the library's table of collectives. [`Form::flow`] says
//! what each call does, and must never ask that table, or a wrong row would pass.

use std::fmt;

use allcomm::table::{Collective, Counts, InPlace};

/// A collective, and the way in which its arrays are passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub collective: Collective,
    pub passing: Passing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Passing {
    /// There are a source and a destination.
    Separate,
    /// There is one buffer, which holds the rank's input before the call.
    InPlace,
    /// The call takes one value and returns one.
    Scalar,
}

/// The ranks that send, or that receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Who {
    All,
    Root,
}

/// What a sender's source holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sends {
    OneBlockToAll,
    OneBlockToEach,
}

/// What a receiver makes of the senders' blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Keeps {
    /// It lays them out in rank order.
    EachBlock,
    /// It reduces them all.
    Reduction,
    /// It reduces those of the ranks up to its own.
    Scan,
    /// It reduces those of the ranks before its own.
    ExclusiveScan,
}

/// How a collective moves its blocks. A *block* is a run of elements that travels as one.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub senders: Who,
    pub receivers: Who,
    pub sends: Sends,
    pub keeps: Keeps,
}

impl Flow {
    pub fn reduces(self) -> bool {
        self.keeps != Keeps::EachBlock
    }

    pub fn is_scan(self) -> bool {
        matches!(self.keeps, Keeps::Scan | Keeps::ExclusiveScan)
    }

    pub fn has_root(self) -> bool {
        self.senders == Who::Root || self.receivers == Who::Root
    }
}

impl Form {
    /// These calls take single values, which are always on the host.
    pub const SCALARS: [Self; 2] = [
        Self { collective: Collective::AllReduce, passing: Passing::Scalar },
        Self { collective: Collective::Reduce, passing: Passing::Scalar },
    ];

    /// Returns every call on arrays. A new row of the library's table is checked from then on, or
    /// fails the check until [`flow`](Self::flow) and `calls` know it.
    pub fn all() -> Vec<Self> {
        let mut forms = Vec::new();
        for &collective in Collective::ALL {
            let Some(row) = collective.definition() else { continue };
            if row.counts == Counts::Learned || has_own_sequence(collective) {
                continue;
            }
            if row.in_place != InPlace::Always {
                forms.push(Self { collective, passing: Passing::Separate });
            }
            // Only Python and the preload gather in place.
            if row.in_place != InPlace::Never && collective != Collective::Gather {
                forms.push(Self { collective, passing: Passing::InPlace });
            }
        }
        forms
    }

    pub fn flow(self) -> Flow {
        use Keeps::*;
        use Sends::*;
        use Who::*;
        let flow = |senders, receivers, sends, keeps| Flow { senders, receivers, sends, keeps };
        match self.collective {
            Collective::AllReduce => flow(All, All, OneBlockToAll, Reduction),
            Collective::Reduce => flow(All, Root, OneBlockToAll, Reduction),
            Collective::Scan => flow(All, All, OneBlockToAll, Scan),
            Collective::ExclusiveScan => flow(All, All, OneBlockToAll, ExclusiveScan),
            Collective::Broadcast => flow(Root, All, OneBlockToAll, EachBlock),
            Collective::ReduceScatter | Collective::ReduceScatterVarying => {
                flow(All, All, OneBlockToEach, Reduction)
            }
            Collective::AllGather | Collective::AllGatherVarying => {
                flow(All, All, OneBlockToAll, EachBlock)
            }
            Collective::Gather | Collective::GatherVarying => {
                flow(All, Root, OneBlockToAll, EachBlock)
            }
            Collective::Scatter | Collective::ScatterVarying => {
                flow(Root, All, OneBlockToEach, EachBlock)
            }
            Collective::AllToAll | Collective::AllToAllVarying => {
                flow(All, All, OneBlockToEach, EachBlock)
            }
            other => unreachable!("the check doesn't know what {other} does"),
        }
    }

    /// Tells whether the blocks differ in length, and lie where the caller says.
    pub fn varies(self) -> bool {
        self.collective.definition().is_some_and(|row| row.counts == Counts::Given)
    }

    pub fn is_in_place(self) -> bool {
        self.passing == Passing::InPlace
    }
}

/// Tells whether a collective takes more than arrays and an operator, so that a sequence checks it.
fn has_own_sequence(collective: Collective) -> bool {
    use Collective::*;
    matches!(collective, AllReduceMany | AllReduceWith | MaxWithRank | MinWithRank)
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match self.passing {
            Passing::Separate => "",
            Passing::InPlace => " in place",
            Passing::Scalar => "_scalar",
        };
        write!(f, "{}{suffix}", self.collective)
    }
}
