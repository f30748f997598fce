//! Sending records to ranks that don't expect them, in `log2 P` rounds and with no table of all ranks.
//!
//! Each rank owns a range of *keys*, and the ranges follow each other in rank order. A rank knows only where those of
//! the ranks `2^k` after it begin. In round `k`, from the highest, it hands that rank the records whose keys lie that
//! far on or further, counting round from the last rank to the first.

use std::ops::Range;

use allcomm_types::Result;
use bytemuck::Pod;

use super::team::Team;
use crate::model::fallible::{self, out_of_memory};

/// The most bytes in one transfer.
const PIECE: usize = 1 << 30;

pub(crate) struct KeyRanges {
    pub own: Range<u128>,
    pub total: u128,
    /// For each `k`, the keys of the `2^k` ranks from this one on.
    spans: Vec<u128>,
}

impl KeyRanges {
    /// Each rank owns its own number.
    pub fn of_ranks(team: Team) -> Self {
        let rank = team.comm().rank as u128;
        let size = team.comm().size() as u128;
        Self {
            own: rank..rank + 1,
            total: size,
            spans: team.distances().map(|distance| distance as u128).collect(),
        }
    }

    /// This rank owns `count` keys. Collective.
    pub fn new(team: Team, count: usize) -> Result<Self> {
        let rank = team.comm().rank;
        let size = team.comm().size();
        let mut span = count as u128;
        let mut to_the_end = count as u128;
        let mut spans = Vec::new();
        for distance in team.distances() {
            let next = team.pass(vec![span, to_the_end], 2, size - distance)?;
            spans.push(span);
            span += next[0];
            to_the_end += if rank + distance < size { next[1] } else { 0 };
        }
        let total = team.broadcast(to_the_end, 0)?;
        Ok(Self { own: total - to_the_end..total - to_the_end + count as u128, total, spans })
    }

    /// Gives each rank the records whose keys it owns, in no useful order. All keys are below the total. Collective.
    pub fn route<T: Pod + Send>(
        &self,
        team: Team,
        mut records: Vec<T>,
        key: impl Fn(&T) -> usize,
    ) -> Result<Vec<T>> {
        let ahead = |record: &T| (key(record) as u128 + self.total - self.own.start) % self.total;
        for (round, &span) in self.spans.iter().enumerate().rev() {
            let leaves = |record: &T| ahead(record) >= span;
            let mut leaving =
                fallible::with_capacity(records.iter().filter(|it| leaves(it)).count())?;
            leaving.extend(records.extract_if(.., |record| leaves(record)));
            let coming = team.pass(vec![leaving.len()], 1, 1 << round)?[0];
            records.try_reserve_exact(coming).map_err(out_of_memory)?;
            let most = PIECE / size_of::<T>();
            for at in (0..leaving.len().max(coming)).step_by(most) {
                let piece = fallible::collect(leaving.iter().skip(at).take(most).copied())?;
                let expected = coming.saturating_sub(at).min(most);
                records.extend(team.pass(piece, expected, 1 << round)?);
            }
        }
        Ok(records)
    }
}
