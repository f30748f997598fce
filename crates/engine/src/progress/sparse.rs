//! Sending records to ranks that don't expect them, in `log2 P` rounds.
//!
//! In round `k`, from the highest, a rank hands the one `2^k` after it the records whose receivers lie that far on or
//! further, counting round from the last rank to the first.

use allcomm_types::Result;
use bytemuck::Pod;

use super::team::Team;
use crate::model::fallible::{self, out_of_memory};

/// The most bytes in one transfer.
const MAX_TRANSFER: usize = 1 << 30;

/// Gives each rank the records whose `receiver` it is, in no useful order. All ranks call it together.
pub(crate) fn route<T: Pod + Send>(
    team: Team,
    mut records: Vec<T>,
    receiver: impl Fn(&T) -> usize,
) -> Result<Vec<T>> {
    let rank = team.comm().rank;
    let size = team.comm().size();
    for distance in Vec::from_iter(team.distances()).into_iter().rev() {
        let leaves = |record: &T| (receiver(record) + size - rank) % size >= distance;
        let leaving_count = records.iter().filter(|record| leaves(record)).count();
        let mut leaving = fallible::with_capacity(leaving_count)?;
        leaving.extend(records.extract_if(.., |record| leaves(record)));
        let coming_count = team.pass(vec![leaving_count], 1, distance)?[0];
        records.try_reserve_exact(coming_count).map_err(out_of_memory)?;
        let per_transfer = MAX_TRANSFER / size_of::<T>();
        for done in (0..leaving_count.max(coming_count)).step_by(per_transfer) {
            let sent = fallible::collect(leaving.iter().skip(done).take(per_transfer).copied())?;
            let expected = coming_count.saturating_sub(done).min(per_transfer);
            records.extend(team.pass(sent, expected, distance)?);
        }
    }
    Ok(records)
}
