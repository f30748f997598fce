//! Lanes: the ways between two neighbours that all their halos share.
//!
//! Each exchange sends one payload each way, even an empty one. Both ends number their exchanges from zero, and an exchange's
//! number is its *sequence number*. Payloads are written and read in that order, so nothing has to be matched, and one that
//! comes early just waits in the lane. All these numbers wrap.

use allcomm_shm::duplex::Duplex;
use allcomm_types::Error;

/// This rank's end of the way to one neighbour.
pub(super) struct Lane {
    pub peer: usize,
    /// The way through shared memory, if the neighbour is on this node. Without it, payloads go by the transport.
    pub duplex: Option<Duplex>,
    /// The number of exchanges that this rank has begun.
    pub begun: u32,
    /// The sequence number of the exchange that may write to the duplex.
    pub sequence_to_write: u32,
    /// The sequence number of the exchange that may read from the duplex.
    pub sequence_to_read: u32,
    departure: Option<Departure>,
}

/// What is known of a neighbour that has left.
struct Departure {
    cause: Error,
    /// The number of exchanges that it had begun, all of which it will complete. With `None` it has failed or died, and
    /// completes no more.
    begun: Option<u32>,
}

impl Lane {
    pub fn new(peer: usize) -> Self {
        Self {
            peer,
            duplex: None,
            begun: 0,
            sequence_to_write: 0,
            sequence_to_read: 0,
            departure: None,
        }
    }

    /// Counts one more exchange, and returns its sequence number.
    #[inline]
    pub fn next_sequence(&mut self) -> u32 {
        let sequence = self.begun;
        self.begun = sequence.wrapping_add(1);
        sequence
    }

    /// Notes that the neighbour has left. It will complete the exchanges that it has `begun`, or with `None` no more at all.
    pub fn note_departure(&mut self, cause: &Error, begun: Option<u32>) {
        self.departure = Some(Departure { cause: cause.clone(), begun });
    }

    /// Why the exchange with that `sequence` number will never complete, if the neighbour has left without it.
    #[inline]
    pub fn why_abandoned(&self, sequence: u32) -> Option<&Error> {
        let departure = self.departure.as_ref()?;
        let had_begun =
            departure.begun.is_some_and(|begun| begun.wrapping_sub(sequence) as i32 > 0);
        if had_begun { None } else { Some(&departure.cause) }
    }

    /// Whether the neighbour, if it has left, had begun just the exchanges that this rank has.
    pub fn is_settled(&self) -> bool {
        self.departure.as_ref().is_none_or(|departure| departure.begun == Some(self.begun))
    }
}
