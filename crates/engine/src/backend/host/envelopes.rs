//! The messages of an agreement: a code for the sender's header, and then its [payloads](super::payloads).
//!
//! Programs repeat their calls, so all members keep the same table of headers on which they have agreed, and one byte names a
//! header in it. A message with a scalar is then as short as MPI's own, and fits in the same cache line. No message is longer than
//! any receive, whatever call its sender is in.

use allcomm_shm::{Header, Verdict};
use allcomm_types::Result;

use super::payloads::PIGGYBACK;
use crate::progress::waits::waiter::Waiter;
use crate::transport::comm::{Comm, tags};
use crate::transport::in_flight::InFlight;

/// The codes below this are places in the table.
const KNOWN: u8 = 32;
/// The header comes next.
const SPELLED: u8 = KNOWN;
/// The sender knows of a difference, and nothing comes next.
const DIFFERS: u8 = KNOWN + 1;

/// Where an outgoing message has its payloads. An incoming one has them there unless its header is spelled out.
const PAYLOADS: usize = 64;

#[derive(Debug)]
#[repr(align(64))]
struct Buffer([u8; PAYLOADS + size_of::<Header>() + PIGGYBACK]);

/// One member's. After an error it must not be used again.
#[derive(Debug)]
pub(super) struct Envelopes {
    /// The outgoing message and then the incoming ones; made at first use.
    messages: Vec<InFlight<Box<Buffer>>>,
    incoming: usize,
    known: Vec<Header>,
    /// Of the call in progress.
    header: Header,
    code: u8,
}

fn place_of([a, b, c]: &Header) -> usize {
    let mixed = (a ^ b.rotate_left(24) ^ c.rotate_left(8)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed >> (u64::BITS - KNOWN.ilog2())) as usize
}

impl Envelopes {
    /// With room for so many `incoming` messages at once.
    pub fn new(incoming: usize) -> Self {
        let (messages, known, header) = Default::default();
        Self { messages, incoming, known, header, code: SPELLED }
    }

    /// Comes first in a call.
    #[inline]
    pub fn open(&mut self, header: &Header) {
        if self.messages.is_empty() {
            let empty = || InFlight::new(Box::new(Buffer([0; _])));
            self.messages.resize_with(1 + self.incoming, empty);
            self.known.resize(KNOWN.into(), Header::default());
        }
        let place = place_of(header);
        self.header = *header;
        self.code = if self.known[place] == *header { place as u8 } else { SPELLED };
    }

    /// Comes last, with the verdict that all members have reached.
    #[inline]
    pub fn close(&mut self, verdict: Verdict) -> Verdict {
        if self.code == SPELLED && verdict == Verdict::Agreed {
            self.known[place_of(&self.header)] = self.header;
        }
        verdict
    }

    /// Where to put the payloads of the next message, up to [`PIGGYBACK`] bytes.
    #[inline]
    pub fn outbox(&mut self) -> *mut u8 {
        self.messages[0].memory().0[PAYLOADS..].as_mut_ptr()
    }

    /// Starts to send the verdict so far, and if that allows, `len` bytes of the outbox.
    ///
    /// # Safety
    /// The outbox is left alone until the message has been [sent](Self::sent).
    #[inline]
    pub unsafe fn send(
        &mut self,
        comm: &Comm,
        to: usize,
        so_far: Verdict,
        len: usize,
    ) -> Result<()> {
        let (code, len) = if so_far == Verdict::Agreed { (self.code, len) } else { (DIFFERS, 0) };
        let flight = &mut self.messages[0];
        let mut start = PAYLOADS - 1;
        let buffer = &mut flight.memory().0;
        if code == SPELLED {
            start -= size_of::<Header>();
            buffer[start + 1..PAYLOADS].copy_from_slice(bytemuck::bytes_of(&self.header));
        }
        buffer[start] = code;
        let message = &buffer[start..PAYLOADS + len.min(PIGGYBACK)];
        // SAFETY: the flight keeps the bytes, and the caller leaves them alone.
        let transfer = unsafe { comm.send(to, tags::AGREE, message.as_ptr(), message.len()) }?;
        flight.add(transfer);
        Ok(())
    }

    #[inline]
    pub fn sent(&mut self, to: usize, waiter: &mut Waiter) -> Result<()> {
        waiter.finish_with(&mut self.messages[0], to)
    }

    /// Starts to receive message `index`, whose last use has been [received](Self::received).
    #[inline]
    pub fn post(&mut self, comm: &Comm, from: usize, index: usize) -> Result<()> {
        let flight = &mut self.messages[1 + index];
        let room = &mut flight.memory().0[PAYLOADS - 1..];
        // SAFETY: the flight keeps the bytes, which only `received` reads, and `send` makes no longer message.
        let transfer =
            unsafe { comm.receive(Some(from), tags::AGREE, room.as_mut_ptr(), room.len()) }?;
        flight.add(transfer);
        Ok(())
    }

    /// Waits for message `index`. Returns its payloads, unless its sender has another header or knows of a difference.
    #[inline]
    pub fn received(
        &mut self,
        from: usize,
        index: usize,
        waiter: &mut Waiter,
    ) -> Result<Option<*const u8>> {
        let flight = &mut self.messages[1 + index];
        waiter.finish_with(flight, from)?;
        let buffer = &flight.memory().0;
        let payloads = match buffer[PAYLOADS - 1] {
            code if code != self.code => None,
            SPELLED => buffer[PAYLOADS..].strip_prefix(bytemuck::bytes_of(&self.header)),
            _ => Some(&buffer[PAYLOADS..]),
        };
        Ok(payloads.map(<[u8]>::as_ptr))
    }
}
