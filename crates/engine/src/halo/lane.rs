//! Lanes: the ways between two neighbours that all their halos share.
//!
//! Each exchange sends one payload each way, even an empty one. Both ends number their exchanges from zero, and an exchange's
//! number is its *turn*. Payloads are written and read in turn, so nothing has to be matched, and one that comes early just
//! waits in the ring. All these numbers wrap.

use allcomm_shm::duplex::Duplex;
use allcomm_types::Error;

/// This rank's end of the way to one neighbour.
pub(super) struct Lane {
    pub peer: usize,
    /// The two rings, if the neighbour is on this node. Without them, payloads go by the transport.
    pub rings: Option<Duplex>,
    /// The number of exchanges that this rank has begun.
    pub begun: u32,
    /// The turn of the exchange that may write to the ring.
    pub writing_turn: u32,
    /// The turn of the exchange that may read from the ring.
    pub reading_turn: u32,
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
        Self { peer, rings: None, begun: 0, writing_turn: 0, reading_turn: 0, departure: None }
    }

    /// Counts one more exchange, and returns its turn.
    #[inline]
    pub fn take_turn(&mut self) -> u32 {
        let turn = self.begun;
        self.begun = turn.wrapping_add(1);
        turn
    }

    /// Notes that the neighbour has left. It will complete the exchanges that it has `begun`, or with `None` no more at all.
    pub fn note_departure(&mut self, cause: &Error, begun: Option<u32>) {
        self.departure = Some(Departure { cause: cause.clone(), begun });
    }

    /// Why the exchange with that `turn` will never complete, if the neighbour has left without it.
    #[inline]
    pub fn why_abandoned(&self, turn: u32) -> Option<&Error> {
        let departure = self.departure.as_ref()?;
        let had_begun = departure.begun.is_some_and(|begun| begun.wrapping_sub(turn) as i32 > 0);
        if had_begun { None } else { Some(&departure.cause) }
    }

    /// Whether the neighbour, if it has left, had begun just the exchanges that this rank has.
    pub fn is_settled(&self) -> bool {
        self.departure.as_ref().is_none_or(|departure| departure.begun == Some(self.begun))
    }
}
