//! A rank and its role in the benchmark's calls.

use crate::job::Job;

/// This rank is the root of every collective that has one.
pub const ROOT: usize = 0;

/// A rank's place in the job.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
}

/// What a rank does when each even rank sends one message to the next.
#[derive(Clone, Copy, Debug)]
pub enum Pairing {
    SendsTo(usize),
    ReceivesFrom(usize),
    /// The last of an odd number of ranks has no partner.
    Idle,
}

impl Place {
    pub fn of(job: &Job) -> Self {
        Self { rank: job.rank, ranks: job.ranks }
    }

    pub fn is_root(self) -> bool {
        self.rank == ROOT
    }

    pub fn pairing(self) -> Pairing {
        if !self.rank.is_multiple_of(2) {
            Pairing::ReceivesFrom(self.rank - 1)
        } else if self.rank + 1 < self.ranks {
            Pairing::SendsTo(self.rank + 1)
        } else {
            Pairing::Idle
        }
    }
}
