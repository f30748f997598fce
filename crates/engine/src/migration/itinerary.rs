//! Where each of a rank's items goes, and how many come from each other rank.

use std::sync::Arc;

use crate::engine::calls::Engine;
use crate::model::outcome::Outcome;
use crate::redistribution::ways::Direction;

/// One rank's side of a migration. Its fields agree with each other, and with those of the other ranks.
#[derive(Debug)]
pub(crate) struct Itinerary {
    /// The rank that each listed item goes to, or each row of items.
    pub(super) ranks: Arc<Vec<u32>>,
    /// Whether those ranks never fall, so that the listed items are packed already.
    pub(super) is_packed: bool,
    /// The number of items in each row, if they go in rows.
    pub(super) row_lengths: Option<Vec<usize>>,
    pub(super) parts: PartLengths,
}

/// The numbers of items in the parts of a migration.
#[derive(Debug)]
pub(super) struct PartLengths {
    /// The part that this rank has for each rank.
    pub sent: Vec<usize>,
    /// The part that each rank has for this one.
    pub arrived: Vec<usize>,
    /// The longest part that any rank has for another.
    pub longest_moved: usize,
    /// The longest part that any rank keeps.
    pub longest_kept: usize,
}

impl PartLengths {
    /// Collective, once the host route has been set up.
    pub fn new(engine: &mut Engine, sent: Vec<usize>, arrived: Vec<usize>) -> Outcome<Self> {
        let rank = engine.comm().rank;
        let moved = sent[..rank].iter().chain(&sent[rank + 1..]).copied().max().unwrap_or(0);
        let [longest_moved, longest_kept] = engine.greatest_of_all([moved, sent[rank]])?;
        Ok(Self { sent, arrived, longest_moved, longest_kept })
    }
}

/// The sum of some `counts`. No array has as many items as a sum that overflows.
pub(crate) fn total(counts: &[usize]) -> usize {
    counts.iter().copied().fold(0, usize::saturating_add)
}

impl Itinerary {
    /// Collective, inside a call on which the ranks have agreed. Item `i` goes to `ranks[i]`, which is one of the ranks.
    pub fn new(engine: &mut Engine, ranks: Vec<u32>) -> Outcome<Self> {
        engine.set_up_host()?;
        let mut sent = vec![0; engine.comm().size()];
        for &rank in &ranks {
            sent[rank as usize] += 1;
        }

        // Only the ranks that get something are told, each in a message of one number.
        let mut lengths = Vec::new();
        let mut receivers = Vec::new();
        for (rank, &len) in sent.iter().enumerate().filter(|&(_, &len)| len > 0) {
            lengths.push(len);
            receivers.push((rank, 1));
        }
        let (heard, numbers_heard) = engine.send_to_some::<usize>(&lengths, &receivers)?;
        let senders = (0..sent.len()).filter(|&rank| numbers_heard[rank] > 0);
        let mut arrived = vec![0; sent.len()];
        for (sender, len) in senders.zip(heard) {
            arrived[sender] = len;
        }

        let parts = PartLengths::new(engine, sent, arrived)?;
        Ok(Self { is_packed: ranks.is_sorted(), ranks: Arc::new(ranks), row_lengths: None, parts })
    }

    /// The number of items that arrive from each rank.
    pub fn arrived_counts(&self) -> &[usize] {
        &self.parts.arrived
    }

    /// The number of items in the source of a call that goes in that `direction`.
    pub fn source_count(&self, direction: Direction) -> usize {
        match direction {
            Direction::Forward => total(&self.parts.sent),
            Direction::Backward => total(&self.parts.arrived),
        }
    }

    /// The number of items in its destination.
    pub fn destination_count(&self, direction: Direction) -> usize {
        match direction {
            Direction::Forward => total(&self.parts.arrived),
            Direction::Backward => total(&self.parts.sent),
        }
    }
}
