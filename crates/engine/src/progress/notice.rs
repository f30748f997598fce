//! The close notice, which is a rank's last word on a communicator.

use std::time::Duration;

use allcomm_types::{Error, ErrorKind};
use bytemuck::{Pod, Zeroable};

use crate::transport::packet::{Envelope, MAX_BODY, Packet};

/// The most ranks that a notice blames.
const MAX_BLAMED: usize = 256;

/// The kinds of error that a notice can carry.
const CAUSES: [ErrorKind; 3] = [ErrorKind::PeerLeft, ErrorKind::PeerFailed, ErrorKind::Timeout];

/// A rank's last word on a communicator.
#[derive(Clone, Debug)]
pub(crate) struct Notice {
    /// It takes no part in this call, nor in any later one.
    pub misses: u64,
    /// What a rank that waits for it reports.
    pub cause: Error,
    /// It left between calls, so it has no transfer unfinished.
    pub orderly: bool,
    /// How long it has waited for other ranks, where that is timed.
    pub waited: Duration,
}

/// What a notice says to one rank alone.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Postscript {
    /// How many of that rank's short messages have arrived. Any later ones are lost.
    pub arrivals: u64,
    /// The halo exchanges that the two ranks have begun with each other.
    pub exchanges: u32,
    /// It is 1 if all messages to the rank that leaves are discarded on purpose.
    pub discards_rest: u32,
}

impl Notice {
    /// From a rank that meets `error` in the middle of call `number`.
    pub fn failing(rank: usize, number: u64, error: &Error) -> Self {
        let cause = match CAUSES.contains(&error.kind()) {
            true => error.clone(),
            false => Error::new(ErrorKind::PeerFailed, format!("rank {rank} failed: {error}"))
                .blaming([rank]),
        };
        Self { misses: number, cause, orderly: false, waited: Duration::ZERO }
    }

    /// What stands in for that of a rank whose process has ended without one. Nothing is known of its calls.
    pub fn of_lost(rank: usize) -> Self {
        let message = format!("the process of rank {rank} has died");
        let cause = Error::new(ErrorKind::PeerLeft, message).blaming([rank]);
        Self { misses: u64::MAX, cause, orderly: false, waited: Duration::ZERO }
    }

    /// Whether it stands in for that of a rank that has died.
    pub fn is_of_lost(&self) -> bool {
        self.misses == u64::MAX
    }

    /// The packet, but for the [`Postscript`] that goes in front of its body.
    pub(super) fn encode(&self) -> (Envelope, Vec<u8>) {
        let ranks = self.cause.ranks().iter().take(MAX_BLAMED);
        let envelope = Envelope {
            number: self.misses,
            detail: CAUSES.iter().position(|&kind| kind == self.cause.kind()).unwrap_or(0) as u8,
            blocks: self.orderly.into(),
            id: ranks.len() as u16,
            ..Envelope::default()
        };
        let ranks = ranks.flat_map(|&rank| (rank as u32).to_le_bytes());
        let waited = (self.waited.as_nanos() as u64).to_le_bytes().into_iter();
        let body = waited.chain(ranks).chain(self.cause.to_string().into_bytes());
        (envelope, body.take(MAX_BODY - size_of::<Postscript>()).collect())
    }

    pub(super) fn decode(packet: Packet) -> (Self, Postscript) {
        let Envelope { number, detail, blocks, id, .. } = packet.envelope;
        let (postscript, body) = packet.body.split_at(size_of::<Postscript>());
        let (&waited, rest) = body.split_first_chunk().expect("a notice has a time");
        let waited = Duration::from_nanos(u64::from_le_bytes(waited));
        let (ranks, text) = rest.split_at(4 * usize::from(id));
        let ranks = ranks.as_chunks().0.iter().map(|&rank| u32::from_le_bytes(rank) as usize);
        let cause =
            Error::new(CAUSES[usize::from(detail)], String::from_utf8_lossy(text)).blaming(ranks);
        let notice = Self { misses: number, cause, orderly: blocks != 0, waited };
        (notice, bytemuck::pod_read_unaligned(postscript))
    }
}
