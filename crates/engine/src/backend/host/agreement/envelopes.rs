//! The messages of an [agreement](super): a one-byte code for the sender's header, and then its [payloads](super::payloads).
//!
//! Programs repeat their calls, so all senders keep the same table of headers on which they have agreed, and the code is
//! usually a place in that table. A message with a scalar is then as short as MPI's own, and fits in the same cache line.
//!
//! | the sender's call | its message |
//! |---|---|
//! | has a header in the table | the header's place, the payloads |
//! | has a new header | [`SPELLED`], the header, the payloads |
//! | is known to differ from some rank's | [`DIFFERS`] |
//!
//! Every receive has room for the longest message, so it is safe whatever call its sender is in.

use std::task::{Poll, ready};

use allcomm_shm::{Header, Verdict};
use allcomm_types::Result;
use allcomm_types::units::CACHE_LINE;

use super::payloads::MAX_PIGGYBACK;
use crate::progress::waits::waiter::Waiter;
use crate::transport::comm::{Comm, tags};
use crate::transport::in_flight::InFlight;

/// The number of headers in the table. The codes below this are places in it.
const TABLE_SIZE: u8 = 32;
/// The code that says that the header comes next.
const SPELLED: u8 = TABLE_SIZE;
/// The code that says that the sender knows of a difference.
const DIFFERS: u8 = TABLE_SIZE + 1;

/// Where a buffer has the payloads, so that they are aligned. An outgoing message is built backwards from there. An incoming
/// one is received one byte before, so its payloads are there too unless its header is spelled out.
const PAYLOADS: usize = CACHE_LINE;

#[derive(Debug)]
#[repr(align(64))]
struct Buffer {
    bytes: [u8; PAYLOADS + size_of::<Header>() + MAX_PIGGYBACK],
}

/// The index of the outgoing message among the buffers. The incoming ones follow it.
const OUTGOING: usize = 0;

/// One rank's buffers and table of headers. After an error it must not be used again.
#[derive(Debug)]
pub(super) struct Envelopes {
    /// The buffers, which the first call allocates.
    messages: Vec<InFlight<Box<Buffer>>>,
    /// The number of incoming messages that can be posted at once.
    receives: usize,
    table: Vec<Header>,
    /// The header of the call in progress.
    header: Header,
    /// The code for that header.
    code: u8,
}

/// The place in the table at which `header` is kept.
fn place_of(header: &Header) -> usize {
    /// This is 2^64 over the golden ratio. Multiplying by it mixes all bits into the highest.
    const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;
    // The words are turned, so that their low bytes, which change the most, don't cancel.
    let word = header[0] ^ header[1].rotate_left(24) ^ header[2].rotate_left(8);
    (word.wrapping_mul(MIXER) >> (u64::BITS - TABLE_SIZE.ilog2())) as usize
}

impl Envelopes {
    /// Makes the state for a rank that posts up to so many `receives` at once.
    pub fn new(receives: usize) -> Self {
        let header = Header::default();
        Self { messages: Vec::new(), receives, table: Vec::new(), header, code: SPELLED }
    }

    /// Starts a call that has this `header`.
    #[inline]
    pub fn begin(&mut self, header: &Header) {
        if self.messages.is_empty() {
            let empty = || InFlight::new(Box::new(Buffer { bytes: [0; _] }));
            self.messages.resize_with(1 + self.receives, empty);
            self.table.resize(TABLE_SIZE.into(), Header::default());
        }
        let place = place_of(header);
        self.header = *header;
        self.code = if self.table[place] == *header { place as u8 } else { SPELLED };
    }

    /// Ends the call with the `verdict` that all ranks have reached, so that all tables change alike.
    #[inline]
    pub fn end(&mut self, verdict: Verdict) {
        if self.code == SPELLED && verdict == Verdict::Agreed {
            self.table[place_of(&self.header)] = self.header;
        }
    }

    /// Where to put the payloads of the next message, up to [`MAX_PIGGYBACK`] bytes.
    #[inline]
    pub fn outbox(&mut self) -> *mut u8 {
        self.messages[OUTGOING].memory().bytes[PAYLOADS..].as_mut_ptr()
    }

    /// Starts to send the `verdict` so far, and if that is `Agreed`, `len` bytes of the outbox.
    ///
    /// # Safety
    /// The outbox is left alone until the message has been [sent](Self::poll_sent).
    #[inline]
    pub unsafe fn send(
        &mut self,
        comm: &Comm,
        to: usize,
        verdict: Verdict,
        len: usize,
    ) -> Result<()> {
        let is_agreed = verdict == Verdict::Agreed;
        let code = if is_agreed { self.code } else { DIFFERS };
        let end = if is_agreed { PAYLOADS + len.min(MAX_PIGGYBACK) } else { PAYLOADS };
        let flight = &mut self.messages[OUTGOING];
        let buffer = &mut flight.memory().bytes;
        let mut start = PAYLOADS;
        if code == SPELLED {
            start -= size_of::<Header>();
            buffer[start..PAYLOADS].copy_from_slice(bytemuck::bytes_of(&self.header));
        }
        start -= 1;
        buffer[start] = code;
        let message = &buffer[start..end];
        // SAFETY: the flight keeps the bytes for as long as the transfer needs them, and the caller leaves them alone.
        let transfer = unsafe { comm.send(to, tags::AGREE, message.as_ptr(), message.len()) }?;
        flight.add(transfer);
        Ok(())
    }

    /// Is ready once the message to rank `to` has left, if one is being sent.
    #[inline]
    pub fn poll_sent(&mut self, to: usize, waiter: &mut Waiter) -> Poll<Result<()>> {
        waiter.poll_transfers(&mut self.messages[OUTGOING], to)
    }

    /// Posts the receive with this `index`, whose last message has been [received](Self::poll_received).
    #[inline]
    pub fn post_receive(&mut self, comm: &Comm, from: usize, index: usize) -> Result<()> {
        let flight = &mut self.messages[OUTGOING + 1 + index];
        let room = &mut flight.memory().bytes[PAYLOADS - 1..];
        // SAFETY: the flight keeps the bytes, which only `poll_received` reads, and `send` makes no longer message.
        let transfer =
            unsafe { comm.receive(Some(from), tags::AGREE, room.as_mut_ptr(), room.len()) }?;
        flight.add(transfer);
        Ok(())
    }

    /// Is ready once the receive with this `index` is complete. It gives the address of the message's payloads, or `None` if
    /// its sender has another header or knows of a difference.
    #[inline]
    pub fn poll_received(
        &mut self,
        from: usize,
        index: usize,
        waiter: &mut Waiter,
    ) -> Poll<Result<Option<*const u8>>> {
        let flight = &mut self.messages[OUTGOING + 1 + index];
        ready!(waiter.poll_transfers(flight, from))?;
        let buffer = &flight.memory().bytes;
        let code = buffer[PAYLOADS - 1];
        let rest = &buffer[PAYLOADS..];
        let payloads = if code != self.code {
            None
        } else if code == SPELLED {
            rest.strip_prefix(bytemuck::bytes_of(&self.header))
        } else {
            Some(rest)
        };
        Poll::Ready(Ok(payloads.map(<[u8]>::as_ptr)))
    }
}
