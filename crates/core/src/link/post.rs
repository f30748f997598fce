//! Short messages between any two ranks, in buffers that we own.
//!
//! Owning both ends is what makes it safe to stop waiting: MPI never holds a caller's memory. All
//! packets share one tag, so those from one rank arrive in the order sent.

use std::mem::ManuallyDrop;

use allcomm_types::Result;
use bytemuck::{Pod, Zeroable};

use crate::mpi::{Comm, Pending, tags};

/// The longest payload. With its envelope and MPI's own header it stays under 4 KiB, up to which
/// MPI libraries deliver a message without the sender's further help.
pub(crate) const MAX_PAYLOAD: usize = 3968;

/// What a packet says about itself. The mailbox gives the fields their meaning.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Envelope {
    pub number: u64,
    pub from: u32,
    pub tag: u32,
    pub len: u16,
    pub kind: u8,
    pub detail: u8,
    pub extra: u32,
}

// SAFETY: it holds only integers, with no padding between them.
unsafe impl Zeroable for Envelope {}
// SAFETY: as above.
unsafe impl Pod for Envelope {}

const ENVELOPE: usize = size_of::<Envelope>();

/// A buffer that MPI may be using. It is leaked unless the transfer is seen to end.
#[derive(Debug)]
struct InFlight {
    pending: Pending,
    packet: ManuallyDrop<Vec<u8>>,
    serial: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Post {
    incoming: Option<InFlight>,
    outgoing: Vec<InFlight>,
    spare: Vec<Vec<u8>>,
    sent: u64,
}

/// A received packet. [Recycling](Post::recycle) it saves an allocation.
#[derive(Debug)]
pub(crate) struct Packet {
    pub envelope: Envelope,
    bytes: Vec<u8>,
}

impl Packet {
    #[inline]
    pub fn payload(&self) -> &[u8] {
        &self.bytes[ENVELOPE..][..self.envelope.len.into()]
    }
}

impl Post {
    /// More spare buffers than this are freed: a burst of messages must not hold memory for good.
    const MAX_SPARE: usize = 256;

    #[inline]
    fn buffer(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_else(|| vec![0; ENVELOPE + MAX_PAYLOAD])
    }

    #[inline]
    fn keep(&mut self, buffer: Vec<u8>) {
        if self.spare.len() < Self::MAX_SPARE && buffer.len() == ENVELOPE + MAX_PAYLOAD {
            self.spare.push(buffer);
        }
    }

    #[inline]
    pub fn recycle(&mut self, packet: Packet) {
        self.keep(packet.bytes);
    }

    /// The same packet, in no more memory than it needs.
    pub fn shrink(&mut self, packet: Packet) -> Packet {
        let bytes = packet.bytes[..ENVELOPE + packet.payload().len()].to_vec();
        self.keep(packet.bytes);
        Packet { bytes, ..packet }
    }

    /// Starts sending a copy of `payload`, and returns its number for [`is_sent`](Self::is_sent).
    #[inline]
    pub fn send(
        &mut self,
        comm: &Comm,
        to: usize,
        envelope: Envelope,
        payload: &[u8],
    ) -> Result<u64> {
        let envelope = Envelope { from: comm.rank() as u32, len: payload.len() as u16, ..envelope };
        let mut packet = self.buffer();
        packet[..ENVELOPE].copy_from_slice(bytemuck::bytes_of(&envelope));
        packet[ENVELOPE..][..payload.len()].copy_from_slice(payload);
        let packet = ManuallyDrop::new(packet);
        // SAFETY: the buffer is not touched or freed until the transfer is seen to end.
        let pending = unsafe {
            Pending::send(comm, to, tags::POST, packet.as_ptr(), ENVELOPE + payload.len())
        }?;
        self.sent += 1;
        self.outgoing.push(InFlight { pending, packet, serial: self.sent });
        Ok(self.sent)
    }

    /// Whether the last [`is_flushed`](Self::is_flushed) found MPI done with that packet.
    #[inline]
    pub fn is_sent(&self, serial: u64) -> bool {
        self.outgoing.binary_search_by_key(&serial, |sending| sending.serial).is_err()
    }

    /// Whether MPI is done with everything sent.
    #[inline]
    pub fn is_flushed(&mut self) -> Result<bool> {
        for index in (0..self.outgoing.len()).rev() {
            if self.outgoing[index].pending.test()? {
                let sent = self.outgoing.remove(index);
                self.keep(ManuallyDrop::into_inner(sent.packet));
            }
        }
        Ok(self.outgoing.is_empty())
    }

    /// The next packet, if one has arrived. Drives MPI either way.
    #[inline]
    pub fn receive(&mut self, comm: &Comm) -> Result<Option<Packet>> {
        if self.incoming.is_none() {
            let mut packet = ManuallyDrop::new(self.buffer());
            // SAFETY: as in `send`, and no packet is longer than a buffer.
            let pending = unsafe {
                Pending::receive(comm, None, tags::POST, packet.as_mut_ptr(), packet.len())
            }?;
            self.incoming = Some(InFlight { pending, packet, serial: 0 });
        }
        let arrived =
            self.incoming.as_mut().map_or(Ok(false), |incoming| incoming.pending.test())?;
        Ok(self.incoming.take_if(|_| arrived).map(|incoming| {
            let bytes = ManuallyDrop::into_inner(incoming.packet);
            Packet { envelope: bytemuck::pod_read_unaligned(&bytes[..ENVELOPE]), bytes }
        }))
    }

    /// Stops receiving, and frees the buffers.
    pub fn shut(&mut self) {
        if let Some(incoming) = self.incoming.take() {
            incoming.pending.cancel();
            drop(ManuallyDrop::into_inner(incoming.packet));
        }
        self.spare = Vec::new();
    }
}
