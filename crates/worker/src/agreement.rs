//! Making the ranks' decisions, and their failures, common to all of them.

use allcomm::{Communicator, Error, ErrorKind, Op, Result};

/// The bytes of a failure's text that the other ranks are told.
const CAUSE_BYTES: usize = 1024;

/// Stands for the first rank that has failed, where none has.
const NO_RANK: usize = usize::MAX;

/// The ranks that agree on something.
#[derive(Clone, Copy)]
pub(crate) struct Group<'a> {
    ranks: &'a Communicator,
    /// The job's number for each rank, unless they are all of its ranks.
    job_ranks: Option<&'a [usize]>,
}

impl<'a> Group<'a> {
    pub fn world(world: &'a Communicator) -> Self {
        Self { ranks: world, job_ranks: None }
    }

    pub fn node(node: &'a Communicator, job_ranks: &'a [usize]) -> Self {
        Self { ranks: node, job_ranks: Some(job_ranks) }
    }

    fn job_rank(self, rank: usize) -> usize {
        self.job_ranks.map_or(rank, |job_ranks| job_ranks[rank])
    }

    /// Returns `local` if it is a success on all ranks, and they all have the same `value`. An error calls that by its `name`.
    pub fn all_ok<T>(self, name: &str, value: usize, local: Result<T>) -> Result<T> {
        // The least of the complements is the complement of the greatest, so one all-reduce finds all three.
        let mut words = [value, !value, if local.is_err() { self.ranks.rank() } else { NO_RANK }];
        self.ranks.all_reduce_in_place(&mut words, Op::Min)?;
        let [least, complement_of_greatest, failed_rank] = words;
        if least != !complement_of_greatest {
            return Err(self.mismatch(name, value)?);
        }
        if failed_rank == NO_RANK {
            return local;
        }
        let mut cause = local.as_ref().err().map(Error::to_string).unwrap_or_default().into_bytes();
        cause.resize(CAUSE_BYTES, 0);
        self.ranks.broadcast(&mut cause, failed_rank)?;
        // A rank that has failed too returns its own error.
        local?;
        let failed_rank = self.job_rank(failed_rank);
        let cause = String::from_utf8_lossy(&cause);
        let message = format!("rank {failed_rank} failed: {}", cause.trim_end_matches('\0'));
        Err(Error::new(ErrorKind::PeerFailed, message).blaming([failed_rank]))
    }

    /// Makes the error for ranks whose `value`s are known to differ. All ranks call it together.
    #[cold]
    pub fn mismatch(self, name: &str, value: usize) -> Result<Error> {
        let values = self.ranks.all_gather_shaped(&[value], 0)?;
        let first = values[0];
        let odd = values.iter().position(|&other| other != first).unwrap_or(0);
        let theirs = values[odd];
        let odd = self.job_rank(odd);
        let leader = self.job_rank(0);
        let message = format!(
            "rank {odd}'s {name} is {theirs}, but rank {leader}'s is {first}; all must be the same"
        );
        Ok(Error::new(ErrorKind::Mismatch, message).blaming([odd]))
    }
}
