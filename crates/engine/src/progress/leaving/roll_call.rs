//! How the ranks of a large communicator learn that all have left, though each hears only from its audience.
//!
//! It is a dissemination barrier: in round `k` a rank writes to the one `2^k` after it, once it has heard in all earlier
//! rounds. A rank joins when it has left and has its whole audience's notices. A contact's notice shows that the contact knows of
//! it, so when the barrier ends, no rank can still get a packet from one that it doesn't expect to hear from.

/// One rank's part in the barrier.
#[derive(Debug)]
pub(super) struct RollCall {
    rounds: u32,
    /// The number of rounds in which this rank has written.
    written: u32,
    /// A bit for each round in which it has heard.
    heard: u64,
    /// All the ranks that it has heard of left in order, and after the same call.
    pub is_tidy: bool,
}

impl RollCall {
    pub fn among(ranks: usize) -> Self {
        Self { rounds: ranks.next_power_of_two().ilog2(), written: 0, heard: 0, is_tidy: true }
    }

    pub fn has_joined(&self) -> bool {
        self.written > 0
    }

    pub fn hear(&mut self, round: u32, is_tidy: bool) {
        self.heard |= 1 << round;
        self.is_tidy &= is_tidy;
    }

    /// A round in which a rank that has joined must now write.
    pub fn next_round(&mut self) -> Option<u32> {
        let round = self.written;
        if round == self.rounds || round > self.heard.trailing_ones() {
            return None;
        }
        self.written += 1;
        Some(round)
    }

    pub fn is_over(&self) -> bool {
        self.written == self.rounds && self.heard.trailing_ones() == self.rounds
    }
}
