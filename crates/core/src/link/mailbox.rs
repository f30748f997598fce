//! The meaning of the packets: farewells, the roll call that finds out who is absent, and messages.

use std::collections::BTreeMap;
use std::time::Duration;

use allcomm_types::{Error, ErrorKind, Result};

use super::post::{Envelope, MAX_PAYLOAD, Packet, Post};
use crate::messages::{self, Messages};
use crate::mpi::Comm;

/// Up to this many ranks, each writes to all the others. Beyond it that would cost too many
/// connections, so a farewell goes to a logarithmic number and there is no roll call.
pub(crate) const EVERYONE: usize = 256;

const FAREWELL: u8 = 0;
/// "Are you waiting in a collective too?"
const ASK: u8 = 1;
const HERE: u8 = 2;

/// The kinds of error that a farewell can carry.
const NEWS: [ErrorKind; 3] = [ErrorKind::PeerLeft, ErrorKind::PeerFailed, ErrorKind::Timeout];

/// A rank's last word on a communicator.
#[derive(Clone, Debug)]
pub(crate) struct Farewell {
    /// It takes no part in this call, nor in any later one.
    pub misses: u64,
    /// What a rank that waits for it reports.
    pub news: Error,
    /// It left between calls, so it has no transfer unfinished.
    pub orderly: bool,
    /// How long its process has waited for other ranks, where that is timed.
    pub waited: Duration,
}

impl Farewell {
    /// From a rank that meets `error` in the middle of call `number`.
    pub fn failing(rank: usize, number: u64, error: &Error) -> Self {
        let news = match NEWS.contains(&error.kind()) {
            true => error.clone(),
            false => Error::new(ErrorKind::PeerFailed, format!("rank {rank} failed: {error}"))
                .blaming([rank]),
        };
        Self { misses: number, news, orderly: false, waited: Duration::ZERO }
    }

    fn encode(&self) -> (Envelope, Vec<u8>) {
        let ranks = self.news.ranks().iter().take(EVERYONE);
        let envelope = Envelope {
            kind: FAREWELL,
            number: self.misses,
            detail: NEWS.iter().position(|&kind| kind == self.news.kind()).unwrap_or(0) as u8,
            tag: self.orderly.into(),
            extra: ranks.len() as u32,
            ..Envelope::default()
        };
        let ranks = ranks.flat_map(|&rank| (rank as u32).to_le_bytes());
        let waited = (self.waited.as_nanos() as u64).to_le_bytes().into_iter();
        (
            envelope,
            waited
                .chain(ranks)
                .chain(self.news.to_string().into_bytes())
                .take(MAX_PAYLOAD)
                .collect(),
        )
    }

    fn decode(packet: &Packet) -> Self {
        let Envelope { number, detail, tag, extra, .. } = packet.envelope;
        let (&waited, rest) = packet.payload().split_first_chunk().expect("a farewell has a time");
        let waited = Duration::from_nanos(u64::from_le_bytes(waited));
        let (ranks, text) = rest.split_at(4 * extra as usize);
        let ranks = ranks.as_chunks().0.iter().map(|&rank| u32::from_le_bytes(rank) as usize);
        let news =
            Error::new(NEWS[usize::from(detail)], String::from_utf8_lossy(text)).blaming(ranks);
        Self { misses: number, news, orderly: tag != 0, waited }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Mailbox {
    pub messages: Messages,
    /// Whether [`progress`](super::progress) has it on its list.
    pub(super) is_enlisted: bool,
    /// Whether the ranks' waits go in the statistics at exit.
    pub reports_waits: bool,
    post: Post,
    own: Option<Farewell>,
    own_is_posted: bool,
    /// The communicator may have been freed, and MPI finalized.
    is_shut: bool,
    farewells: BTreeMap<usize, Farewell>,
    /// The ranks that have answered the latest roll call.
    present: Vec<usize>,
}

impl Mailbox {
    pub fn new(chunk: Option<usize>) -> Self {
        Self { messages: Messages::new(chunk), ..Self::default() }
    }

    /// What starts a send or a receive, unless this rank has left.
    #[inline]
    pub fn open(&mut self) -> Result<(&mut Messages, &mut Post)> {
        match &self.own {
            None => Ok((&mut self.messages, &mut self.post)),
            Some(own) if own.orderly => Err(crate::mpi::runtime::finalized_error()),
            Some(own) => Err(own.news.clone().during("the communicator no longer works")),
        }
    }

    /// Reads all that has arrived, and drives MPI. Only a rank that is waiting `in_collective`
    /// answers a roll call.
    pub fn poll(&mut self, comm: &Comm, in_collective: bool) -> Result<()> {
        if self.is_shut {
            return Ok(());
        }
        if let Some(own) = self.own.as_ref().filter(|_| !self.own_is_posted) {
            self.own_is_posted = true;
            self.messages.leave((comm, &mut self.post), &own.news, own.orderly);
            let (envelope, payload) = own.encode();
            for to in audience(comm) {
                self.post.send(comm, to, envelope, &payload)?;
            }
        }
        while self.read(comm, in_collective)? {}
        self.advance(comm)
    }

    /// One step of a wait for a message: the time to look for a second packet would add to its latency.
    /// Returns whether it read one.
    #[inline]
    pub fn poll_once(&mut self, comm: &Comm) -> Result<bool> {
        if self.is_shut {
            return Ok(false);
        }
        if self.read(comm, false)? { Ok(true) } else { self.advance(comm).map(|()| false) }
    }

    #[inline]
    fn advance(&mut self, comm: &Comm) -> Result<()> {
        self.post.is_flushed()?;
        self.messages.advance((comm, &mut self.post));
        Ok(())
    }

    #[inline]
    fn read(&mut self, comm: &Comm, in_collective: bool) -> Result<bool> {
        let Some(packet) = self.post.receive(comm)? else { return Ok(false) };
        let from = packet.envelope.from as usize;
        match packet.envelope.kind {
            messages::FIRST_KIND.. => {
                self.messages.handle((comm, &mut self.post), packet);
                return Ok(true);
            }
            FAREWELL => {
                let farewell = Farewell::decode(&packet);
                self.messages.peer_left(from, &farewell.news);
                self.farewells.insert(from, farewell);
            }
            ASK if in_collective && self.own.is_none() => self.notify(comm, from, HERE)?,
            HERE => self.present.push(from),
            _ => {}
        }
        self.post.recycle(packet);
        Ok(true)
    }

    fn notify(&mut self, comm: &Comm, to: usize, kind: u8) -> Result<()> {
        self.post.send(comm, to, Envelope { kind, ..Envelope::default() }, &[]).map(drop)
    }

    /// Keeps `farewell` for the next poll to post. Returns false if there already is one.
    pub fn close(&mut self, farewell: Farewell) -> bool {
        let first = self.own.is_none();
        self.own.get_or_insert(farewell);
        first
    }

    /// How long each rank that has left in order had waited, with this one as `rank`.
    pub fn waits(&self, rank: usize) -> Vec<(usize, Duration)> {
        let all = self
            .own
            .iter()
            .map(|own| (rank, own))
            .chain(self.farewells.iter().map(|(&rank, it)| (rank, it)));
        all.filter(|(_, it)| it.orderly).map(|(rank, it)| (rank, it.waited)).collect()
    }

    pub fn needs_polling(&self) -> bool {
        !self.is_shut && (self.has_left() || !self.messages.is_idle())
    }

    pub fn has_left(&self) -> bool {
        self.own.is_some()
    }

    /// The news from a rank that takes no part in call `number`. A failure explains more than the
    /// departures that follow from it, so it comes first.
    pub fn bad_news(&self, number: u64) -> Option<&Error> {
        let missing = self.farewells.values().filter(|farewell| farewell.misses <= number);
        missing
            .min_by_key(|farewell| (farewell.misses, farewell.orderly))
            .map(|farewell| &farewell.news)
    }

    /// The error of a rank that is known to have given up waiting.
    pub fn timeout(&self) -> Option<&Error> {
        let mut news =
            self.own.iter().chain(self.farewells.values()).map(|farewell| &farewell.news);
        news.find(|news| news.kind() == ErrorKind::Timeout)
    }

    /// Asks every other rank whether it is waiting too.
    pub fn call_roll(&mut self, comm: &Comm) -> Result<()> {
        self.present.clear();
        let others = audience(comm).into_iter().filter(|rank| !self.farewells.contains_key(rank));
        others.collect::<Vec<_>>().into_iter().try_for_each(|to| self.notify(comm, to, ASK))
    }

    /// The ranks that have not answered.
    pub fn silent(&self, comm: &Comm) -> Vec<usize> {
        let answered =
            |rank: &usize| self.present.contains(rank) || self.farewells.contains_key(rank);
        audience(comm).into_iter().filter(|rank| !answered(rank)).collect()
    }

    /// Shuts the mailbox if this rank and all that write to it have left. Then returns whether
    /// nothing can be in flight, so that the communicator may be freed: MPI reuses a freed one's
    /// context, and would hand a stray message to its successor.
    pub fn shut_if_deserted(&mut self, comm: &Comm) -> Option<bool> {
        let own = self.own.as_ref().filter(|_| self.own_is_posted)?;
        if self.farewells.len() < audience(comm).len()
            || !self.messages.is_idle()
            || !self.post.is_flushed().unwrap_or(true)
        {
            return None;
        }
        self.post.shut();
        self.is_shut = true;
        Some(
            self.farewells
                .values()
                .chain([own])
                .all(|other| other.orderly && other.misses == own.misses),
        )
    }
}

fn audience(comm: &Comm) -> Vec<usize> {
    audience_of(comm.rank(), comm.size())
}

/// The ranks that `rank` writes to, which are also those that write to it.
fn audience_of(rank: usize, size: usize) -> Vec<usize> {
    let mut ranks: Vec<_> = match size <= EVERYONE {
        true => (0..size).collect(),
        false => (0..=(size - 1).ilog2())
            .flat_map(|bit| [rank + (1 << bit), rank + size - (1 << bit)])
            .collect(),
    };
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
                let audience = audience_of(rank, size);
                assert!(audience.iter().all(|&other| audience_of(other, size).contains(&rank)));
                assert!(if size <= EVERYONE {
                    audience.len() == size - 1
                } else {
                    audience.len() <= 20
                });
            }
        }
    }
}
