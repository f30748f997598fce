//! The close notice, and the ranks that get it.

use std::time::Duration;

use allcomm_types::{Error, ErrorKind};

use crate::transport::packet::{Envelope, MAX_BODY, Packet};

/// Up to this many ranks, each writes to all the others. Beyond it that would cost too many
/// connections, so a notice goes to a logarithmic number.
pub(super) const EVERYONE: usize = 256;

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

    pub(super) fn encode(&self) -> (Envelope, Vec<u8>) {
        let ranks = self.cause.ranks().iter().take(EVERYONE);
        let envelope = Envelope {
            number: self.misses,
            detail: CAUSES.iter().position(|&kind| kind == self.cause.kind()).unwrap_or(0) as u8,
            blocks: self.orderly.into(),
            id: ranks.len() as u16,
            ..Envelope::default()
        };
        let ranks = ranks.flat_map(|&rank| (rank as u32).to_le_bytes());
        let waited = (self.waited.as_nanos() as u64).to_le_bytes().into_iter();
        (
            envelope,
            waited.chain(ranks).chain(self.cause.to_string().into_bytes()).take(MAX_BODY).collect(),
        )
    }

    pub(super) fn decode(packet: Packet) -> Self {
        let Envelope { number, detail, blocks, id, .. } = packet.envelope;
        let (&waited, rest) = packet.body.split_first_chunk().expect("a notice has a time");
        let waited = Duration::from_nanos(u64::from_le_bytes(waited));
        let (ranks, text) = rest.split_at(4 * usize::from(id));
        let ranks = ranks.as_chunks().0.iter().map(|&rank| u32::from_le_bytes(rank) as usize);
        let cause =
            Error::new(CAUSES[usize::from(detail)], String::from_utf8_lossy(text)).blaming(ranks);
        Self { misses: number, cause, orderly: blocks != 0, waited }
    }
}

/// The ranks that `rank` writes to, which are also those that write to it. Its halos' `neighbours` are among them.
pub(super) fn audience_of(
    rank: usize,
    size: usize,
    neighbours: impl IntoIterator<Item = usize>,
) -> Vec<usize> {
    let mut ranks: Vec<_> = match size <= EVERYONE {
        true => (0..size).collect(),
        false => (0..=(size - 1).ilog2())
            .flat_map(|bit| [rank + (1 << bit), rank + size - (1 << bit)])
            .collect(),
    };
    ranks.extend(neighbours);
    ranks.iter_mut().for_each(|other| *other %= size);
    ranks.retain(|&other| other != rank);
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn audiences_are_mutual_and_small_in_a_large_job() {
        for size in [1, 2, 5, EVERYONE + 1, 512, 1000] {
            for rank in (0..size).step_by(7) {
                let audience = audience_of(rank, size, None);
                assert!(
                    audience.iter().all(|&other| audience_of(other, size, None).contains(&rank))
                );
                assert!(if size <= EVERYONE {
                    audience.len() == size - 1
                } else {
                    audience.len() <= 20
                });
            }
        }
    }
}
