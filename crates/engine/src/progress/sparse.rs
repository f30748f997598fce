//! Sending records to ranks that don't expect them, in `log2 P` rounds and with no table of all ranks.
//!
//! Each rank owns a range of *keys*, and the ranges follow each other in rank order. A rank knows only where those of
//! the ranks `2^k` after it begin. In round `k`, from the highest, it hands that rank the records whose keys lie that
//! far on or further, counting round from the last rank to the first.

use std::ops::Range;

use allcomm_types::Result;
use bytemuck::{Pod, Zeroable};

use super::team::Team;
use crate::model::fallible::{self, out_of_memory};

/// The most bytes in one transfer.
const MAX_TRANSFER: usize = 1 << 30;

/// What one rank knows of who owns which keys. Keys are wide so that no sum of the ranks' counts overflows.
pub(crate) struct KeyRanges {
    /// This rank's keys.
    pub own: Range<u128>,
    /// The number of keys of all ranks.
    pub total: u128,
    /// For each `k`, the number of keys of the `2^k` ranks from this one on.
    spans: Vec<u128>,
}

/// The number of keys in a run of ranks that begins with this one. Each round doubles the run.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RunKeys {
    /// The keys of the whole run, which goes on from the last rank to the first.
    all: u128,
    /// The keys of that part of the run which ends with the last rank.
    up_to_last_rank: u128,
}

impl KeyRanges {
    /// The ranges in which each rank owns one key, which is its own number.
    pub fn of_ranks(team: Team) -> Self {
        let rank = team.comm().rank as u128;
        let size = team.comm().size() as u128;
        Self {
            own: rank..rank + 1,
            total: size,
            spans: team.distances().map(|distance| distance as u128).collect(),
        }
    }

    /// Finds the ranges in which this rank owns `count` keys. All ranks call it together.
    pub fn new(team: Team, count: usize) -> Result<Self> {
        let rank = team.comm().rank;
        let size = team.comm().size();
        let count = count as u128;
        let mut run = RunKeys { all: count, up_to_last_rank: count };
        let mut spans = Vec::new();
        for distance in team.distances() {
            // Passing nearly all the way round gives this rank the run that begins `distance` after it.
            let next_run = team.pass(vec![run], 1, size - distance)?[0];
            spans.push(run.all);
            run.all += next_run.all;
            if rank + distance < size {
                run.up_to_last_rank += next_run.up_to_last_rank;
            }
        }
        let total = team.broadcast(run.up_to_last_rank, 0)?;
        let first = total - run.up_to_last_rank;
        Ok(Self { own: first..first + count, total, spans })
    }

    /// Gives each rank the records whose keys it owns, in no useful order. All ranks call it together.
    ///
    /// Every record's `key` must be below the total.
    pub fn route<T: Pod + Send>(
        &self,
        team: Team,
        mut records: Vec<T>,
        key: impl Fn(&T) -> usize,
    ) -> Result<Vec<T>> {
        let keys_ahead =
            |record: &T| (key(record) as u128 + self.total - self.own.start) % self.total;
        for (round, &span) in self.spans.iter().enumerate().rev() {
            let distance = 1 << round;
            let leaves = |record: &T| keys_ahead(record) >= span;
            let leaving_count = records.iter().filter(|record| leaves(record)).count();
            let mut leaving = fallible::with_capacity(leaving_count)?;
            leaving.extend(records.extract_if(.., |record| leaves(record)));
            let coming_count = team.pass(vec![leaving_count], 1, distance)?[0];
            records.try_reserve_exact(coming_count).map_err(out_of_memory)?;
            let per_transfer = MAX_TRANSFER / size_of::<T>();
            for done in (0..leaving_count.max(coming_count)).step_by(per_transfer) {
                let sent =
                    fallible::collect(leaving.iter().skip(done).take(per_transfer).copied())?;
                let expected = coming_count.saturating_sub(done).min(per_transfer);
                records.extend(team.pass(sent, expected, distance)?);
            }
        }
        Ok(records)
    }
}
