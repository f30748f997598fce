//! The messages that have arrived before their receives, and the limit on their memory.

use std::collections::TryReserveError;

use allcomm_types::units::Bytes;
use allcomm_types::{Error, ErrorKind, Result};

use super::announcement::Announcement;
use super::backlog::Backlog;
use super::message::Message;
use super::pattern::MatchPattern;
use super::wire::Delivery;
use crate::sys::output::warn;
use crate::sys::reserve::Reserve;
use crate::transport::packet::{Envelope, MAX_BODY, Packet};

/// A rank warns, once, when so many bytes of messages are waiting.
const WARN_FROM: usize = 256 << 20;

/// What a message costs besides its body, in bytes.
const OVERHEAD: usize = 128;

/// Up to this many buffers are kept for reuse. A longer queue gets buffers that only just fit.
const SPARE_BUFFERS: usize = 64;

/// The most messages that a report lists.
const MAX_LISTED: usize = 3;

/// A copy of an announcement.
#[derive(Debug)]
pub(super) struct Stored {
    delivery: Delivery,
    envelope: Envelope,
    body: Vec<u8>,
}

impl Stored {
    #[inline]
    pub fn announcement(&self) -> Announcement<'_> {
        let packet = Packet { envelope: self.envelope, body: &self.body };
        Announcement { delivery: self.delivery, packet }
    }
}

/// The announcements that no receive has matched.
#[derive(Debug, Default)]
pub(super) struct Unexpected {
    backlog: Backlog<Stored>,
    spare_buffers: Vec<Vec<u8>>,
    /// Memory that is held once the queue is long, so that running out can still be reported.
    reserve: Reserve,
    count: usize,
    /// The memory that the messages take, and the most that they may.
    bytes: usize,
    limit: usize,
    has_warned: bool,
}

impl Unexpected {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Keeps a copy of an `announcement` that has come to this `rank`.
    pub fn push(&mut self, announcement: Announcement, rank: usize) -> Result<()> {
        let Packet { envelope, body } = announcement.packet;
        let bytes = self.bytes + body.len() + OVERHEAD;
        let describe = || {
            let bytes = Bytes(bytes);
            let latest = announcement.message();
            format!(
                "{bytes} of messages are waiting for rank {rank} to receive them, the latest {latest}"
            )
        };
        let mut copy = self.spare_buffers.pop().unwrap_or_default();
        let is_over_limit = bytes > self.limit;
        if is_over_limit || self.make_room(&mut copy, body.len()).is_err() {
            self.reserve.release();
            let why = if is_over_limit {
                "the limit is ALLCOMM_UNRECEIVED_LIMIT"
            } else {
                "there is no memory for more"
            };
            let error = Error::new(ErrorKind::OutOfMemory, format!("{}; {why}", describe()));
            return Err(error.blaming([announcement.sender()]));
        }
        if bytes >= WARN_FROM && !self.has_warned {
            self.has_warned = true;
            warn(&format!("{}; receive them sooner, or use send_synchronous", describe()));
        }
        copy.extend_from_slice(body);
        self.count += 1;
        self.bytes = bytes;
        let stored = Stored { delivery: announcement.delivery, envelope, body: copy };
        self.backlog.push(announcement.key(), stored);
        Ok(())
    }

    /// Has the memory ready for one more message, whose `copy` needs so many `bytes`.
    fn make_room(&mut self, copy: &mut Vec<u8>, bytes: usize) -> Result<(), TryReserveError> {
        let is_long_queue = self.count >= SPARE_BUFFERS;
        if is_long_queue {
            self.reserve.hold()?;
        }
        self.backlog.try_reserve()?;
        copy.try_reserve_exact(if is_long_queue { bytes } else { bytes.max(MAX_BODY) })
    }

    /// Takes the oldest message that fits the `pattern`. Its buffer should be [recycled](Self::recycle).
    #[inline]
    pub fn take(&mut self, pattern: MatchPattern) -> Option<Stored> {
        if self.is_empty() {
            return None;
        }
        let stored = self.backlog.take(pattern)?;
        self.count -= 1;
        self.bytes -= stored.body.len() + OVERHEAD;
        Some(stored)
    }

    #[inline]
    pub fn recycle(&mut self, stored: Stored) {
        let mut buffer = stored.body;
        if self.spare_buffers.len() < SPARE_BUFFERS && buffer.capacity() >= MAX_BODY {
            buffer.clear();
            self.spare_buffers.push(buffer);
        }
    }

    /// The announcements that fit the `pattern`, from the oldest.
    fn matching(&self, pattern: MatchPattern) -> impl Iterator<Item = Announcement<'_>> + Clone {
        self.backlog.matching(pattern).map(Stored::announcement)
    }

    /// The oldest message that fits the `pattern`.
    #[inline]
    pub fn find(&self, pattern: MatchPattern) -> Option<Message> {
        if self.is_empty() {
            return None;
        }
        Some(self.matching(pattern).next()?.message())
    }

    /// Whether `peer` can do nothing until this rank receives from it.
    pub fn blocks(&self, peer: usize) -> bool {
        let from_peer = MatchPattern { peer: Some(peer), tag: None };
        self.matching(from_peer).any(|announcement| announcement.sender_blocks())
    }

    /// The messages from `peer` if there are any, or else all, in words.
    pub fn list(&self, peer: Option<usize>) -> Option<String> {
        let mut pattern = MatchPattern { peer, tag: None };
        if self.find(pattern).is_none() {
            pattern = MatchPattern::ANY;
        }
        let all = self.matching(pattern);
        let first_few = all.clone().take(MAX_LISTED);
        let listed = Vec::from_iter(first_few.map(|each| each.message().to_string())).join(", ");
        match all.count() {
            0 => None,
            1..=MAX_LISTED => Some(listed),
            count => Some(format!("{listed}, and {} more", count - MAX_LISTED)),
        }
    }
}
