//! The messages that have arrived before their receives, and the limit on their memory.

use std::collections::TryReserveError;

use allcomm_types::units::Bytes;
use allcomm_types::{Error, ErrorKind, Result};

use super::message::Message;
use super::queues::{Key, Queues};
use crate::sys::output::warn;
use crate::sys::reserve::Reserve;
use crate::transport::packet::{Envelope, MAX_BODY, Packet};

const WARN_FROM: usize = 256 << 20;

/// What a message costs besides its body, in bytes.
const OVERHEAD: usize = 128;

/// Up to this many buffers are kept for reuse. A longer queue gets buffers that only just fit.
const SPARE: usize = 64;

/// The most messages that a report lists.
const LISTED: usize = 3;

#[derive(Debug)]
pub(super) struct StoredPacket {
    envelope: Envelope,
    body: Vec<u8>,
}

impl StoredPacket {
    #[inline]
    pub fn packet(&self) -> Packet<'_> {
        Packet { envelope: self.envelope, body: &self.body }
    }
}

#[derive(Debug, Default)]
pub(super) struct Unexpected {
    queues: Queues<StoredPacket>,
    spare: Vec<Vec<u8>>,
    /// Held once the queue is long.
    reserve: Reserve,
    count: usize,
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

    /// Keeps a copy of `packet` for `rank`, which is this one.
    pub fn push(&mut self, Packet { envelope, body }: Packet, rank: usize) -> Result<()> {
        let bytes = self.bytes + body.len() + OVERHEAD;
        let mut copy = self.spare.pop().unwrap_or_default();
        let state = || {
            let bytes = Bytes(bytes);
            let latest = Message::of(Packet { envelope, body });
            format!(
                "{bytes} of messages are waiting for rank {rank} to receive them, the latest {latest}"
            )
        };
        let room = if self.count < SPARE { body.len().max(MAX_BODY) } else { body.len() };
        if bytes > self.limit || self.make_room(&mut copy, room).is_err() {
            self.reserve.release();
            let why = if bytes > self.limit {
                "the limit is ALLCOMM_UNRECEIVED_LIMIT"
            } else {
                "there is no memory for more"
            };
            let error = Error::new(ErrorKind::OutOfMemory, format!("{}; {why}", state()));
            return Err(error.blaming([envelope.from as usize]));
        }
        if bytes >= WARN_FROM && !std::mem::replace(&mut self.has_warned, true) {
            warn(&format!("{}; receive them sooner, or use send_synchronous", state()));
        }
        copy.extend_from_slice(body);
        self.count += 1;
        self.bytes = bytes;
        self.queues.push((envelope.from, envelope.tag), StoredPacket { envelope, body: copy });
        Ok(())
    }

    /// Has the memory ready for one more message, whose `copy` needs so many `bytes`.
    fn make_room(&mut self, copy: &mut Vec<u8>, bytes: usize) -> Result<(), TryReserveError> {
        if self.count >= SPARE {
            self.reserve.hold()?;
        }
        self.queues.try_reserve()?;
        copy.try_reserve_exact(bytes)
    }

    #[inline]
    fn pop(&mut self, key: Key) -> Option<StoredPacket> {
        let stored = if self.count == 0 { None } else { self.queues.pop(key) }?;
        self.count -= 1;
        self.bytes = self.bytes - stored.body.len() - OVERHEAD;
        Some(stored)
    }

    /// Takes what [`find`](Self::find) finds.
    #[inline]
    pub fn take(&mut self, (peer, tag): (Option<usize>, Option<u32>)) -> Option<StoredPacket> {
        let found = || self.find(peer, tag).map(|message| (message.source(), message.tag()));
        let (peer, tag) = peer.zip(tag).or_else(found)?;
        self.pop((peer as u32, tag))
    }

    #[inline]
    pub fn recycle(&mut self, StoredPacket { mut body, .. }: StoredPacket) {
        if self.spare.len() < SPARE && body.capacity() >= MAX_BODY {
            body.clear();
            self.spare.push(body);
        }
    }

    fn from(&self, peer: Option<usize>) -> impl Iterator<Item = Packet<'_>> + Clone {
        let packets = self.queues.iter().map(StoredPacket::packet);
        packets.filter(move |packet| peer.is_none_or(|peer| peer == packet.from()))
    }

    /// The oldest from `peer` with `tag`, where `None` is any.
    pub fn find(&self, peer: Option<usize>, tag: Option<u32>) -> Option<Message> {
        let packet = match peer.zip(tag) {
            Some((peer, tag)) => self.queues.first((peer as u32, tag)).map(StoredPacket::packet),
            None => self.from(peer).find(|packet| tag.is_none_or(|tag| tag == packet.envelope.tag)),
        };
        packet.map(Message::of)
    }

    /// Whether `peer` can do nothing until this rank receives from it.
    pub fn blocks(&self, peer: usize) -> bool {
        self.from(Some(peer)).any(|packet| packet.envelope.blocks != 0)
    }

    /// Those from `peer` if there are any, or else all, in words.
    pub fn list(&self, peer: Option<usize>) -> Option<String> {
        let all = self.from(peer.filter(|_| self.from(peer).next().is_some()));
        let listed: Vec<_> =
            all.clone().take(LISTED).map(|it| Message::of(it).to_string()).collect();
        match all.count() {
            0 => None,
            1..=LISTED => Some(listed.join(", ")),
            count => Some(format!("{}, and {} more", listed.join(", "), count - LISTED)),
        }
    }
}
