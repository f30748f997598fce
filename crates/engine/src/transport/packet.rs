//! What travels on the packet channel: an envelope, and a body.

use bytemuck::{Pod, Zeroable};

/// The longest body on any path. MPI libraries deliver up to 4 KiB, their own header included, without the sender's
/// further help. Only a message of structs that has several axes and is nearly as long as it may be goes past that.
pub(crate) const MAX_BODY: usize = 4032;

pub(crate) const ENVELOPE: usize = size_of::<Envelope>();

/// What a packet says about itself. The channel sets `from` and `len`, and its users give the other fields
/// their meaning.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub number: u64,
    pub from: u32,
    pub tag: u32,
    pub len: u16,
    pub id: u16,
    pub kind: u8,
    pub detail: u8,
    pub axes: u8,
    pub blocks: u8,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet<'a> {
    pub envelope: Envelope,
    pub body: &'a [u8],
}

impl<'a> Packet<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Self {
        let envelope: Envelope = bytemuck::pod_read_unaligned(&bytes[..ENVELOPE]);
        Self { envelope, body: &bytes[ENVELOPE..][..envelope.len.into()] }
    }

    #[inline]
    pub fn from(&self) -> usize {
        self.envelope.from as usize
    }
}
