//! Ragged rows: from the plan of some items to that of a row of entries for each.

use std::iter::zip;

use allcomm_types::{Error, Result};

use super::itinerary::{Itinerary, PartLengths, total};
use crate::engine::calls::Engine;
use crate::model::fallible;
use crate::model::outcome::Outcome;
use crate::redistribution::ways::Direction;

/// The length of each of so many `rows`, if the `offsets` cut that number of `entries` into them.
pub(super) fn row_lengths(offsets: &[usize], rows: usize, entries: usize) -> Result<Vec<usize>> {
    if offsets.len() != rows + 1 {
        return Err(Error::invalid(format!(
            "there are {} offsets for {rows} rows; pass the start of each row, and then the end of the last",
            offsets.len()
        )));
    }
    if let Some(row) = offsets.windows(2).position(|ends| ends[0] > ends[1]) {
        return Err(Error::invalid(format!(
            "the offsets fall from {} to {} in row {row}; pass where the rows start, and not their lengths",
            offsets[row],
            offsets[row + 1]
        )));
    }
    if offsets[0] != 0 || offsets[rows] != entries {
        return Err(Error::invalid(format!(
            "the offsets run from {} to {}, but must run from 0 to the number of entries, which is {entries}",
            offsets[0], offsets[rows]
        )));
    }
    fallible::collect(offsets.windows(2).map(|ends| ends[1] - ends[0]))
}

/// The start of each of the rows with these `lengths`, and then the end of the last.
fn offsets_of(lengths: &[usize]) -> Result<Vec<usize>> {
    let mut offsets = fallible::with_capacity(lengths.len() + 1)?;
    let mut end = 0usize;
    offsets.push(end);
    for &len in lengths {
        end = end.saturating_add(len);
        offsets.push(end);
    }
    Ok(offsets)
}

impl Itinerary {
    /// Collective. Each item of a source in that `direction` has a row of one of the `lengths`. It returns the itinerary of the rows'
    /// entries, and the offsets of the rows in the destination.
    ///
    /// # Safety
    /// The itinerary was made on this engine and has no rows. The ranks have agreed on a call that names it, and the direction.
    pub(super) unsafe fn of_rows(
        &self,
        engine: &mut Engine,
        direction: Direction,
        lengths: Vec<usize>,
    ) -> Outcome<(Self, Vec<usize>)> {
        // SAFETY: the caller promises that all ranks are here with this itinerary and this direction.
        let carried = unsafe { self.carry(engine, direction, Ok(&lengths[..])) }?;
        let offsets = engine.refuse_if_any_failed(offsets_of(&carried))?;
        let (listed_lengths, arrived_lengths) = match direction {
            Direction::Forward => (lengths, carried),
            Direction::Backward => (carried, lengths),
        };

        let mut sent = vec![0usize; self.parts.sent.len()];
        for (&rank, &len) in zip(self.ranks.iter(), &listed_lengths) {
            let part = &mut sent[rank as usize];
            *part = part.saturating_add(len);
        }
        let mut arrived = Vec::with_capacity(sent.len());
        let mut first_row = 0;
        for &rows in &self.parts.arrived {
            arrived.push(total(&arrived_lengths[first_row..][..rows]));
            first_row += rows;
        }
        let of_entries = Self {
            ranks: self.ranks.clone(),
            is_packed: self.is_packed,
            row_lengths: Some(listed_lengths),
            parts: PartLengths::new(engine, sent, arrived)?,
        };
        Ok((of_entries, offsets))
    }
}
