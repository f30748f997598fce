//! A rank and its role in the benchmark's calls.

use std::ops::Range;

use crate::job::Job;

pub const ROOT: usize = 0;

/// A rank's place in the job.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
}

impl Place {
    pub fn of(job: &Job) -> Self {
        Self { rank: job.rank, ranks: job.ranks }
    }

    pub fn is_root(self) -> bool {
        self.rank == ROOT
    }

    /// The rank that this one sends a message to, and the one that it receives from, if any.
    pub fn partners(self) -> [Range<usize>; 2] {
        let Self { rank, ranks } = self;
        if rank % 2 == 0 { [rank + 1..ranks.min(rank + 2), 0..0] } else { [0..0, rank - 1..rank] }
    }
}
