//! What the ranks of a blocking `ipc` call tell the leader about their buffers.

use allcomm_device::driver::IpcHandle;
use allcomm_types::plan::{Plan, Span};
use bytemuck::{Pod, Zeroable};

/// The id of a rank's scratch slab. No real slab has it, or the next two.
pub(super) const SCRATCH: u64 = 0;
/// The id of a rank's wide scratch slab.
pub(super) const WIDE_SCRATCH: u64 = u64::MAX - 1;
/// The id for a buffer that the leader can use at its own address.
pub(super) const NO_SLAB: u64 = u64::MAX;

/// The most slabs that one descriptor can retire.
const MAX_RETIRED: usize = 4;

/// One of a call's two buffers. The number is its index in any pair.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BufferRole {
    Source = 0,
    Destination = 1,
}

impl BufferRole {
    pub const BOTH: [Self; 2] = [Self::Source, Self::Destination];

    pub fn address(self, plan: &Plan) -> *const u8 {
        match self {
            Self::Source => plan.src,
            Self::Destination => plan.dst,
        }
    }

    /// The blocks of this rank's buffer.
    pub fn blocks(self, plan: &Plan) -> impl Iterator<Item = Span> {
        let count = match self {
            Self::Source if plan.sends() => plan.outgoing_blocks(),
            Self::Destination if plan.receives() => plan.incoming_blocks(),
            _ => 0,
        };
        (0..count).map(move |index| match self {
            Self::Source => plan.outgoing(index),
            Self::Destination => plan.incoming(index),
        })
    }
}

/// Where the leader finds a buffer.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct BufferPlace {
    /// The id of the slab that holds it.
    pub slab: u64,
    /// Its offset within that slab, or with [`NO_SLAB`] its address.
    pub offset: usize,
    /// The handle by which the leader maps the slab, if it has not done so yet.
    pub handle: IpcHandle,
}

impl BufferPlace {
    /// Whether the buffer's rank copies it to or from a scratch slab, which is what the leader then uses.
    pub fn is_copied(&self) -> bool {
        matches!(self.slab, SCRATCH | WIDE_SCRATCH)
    }
}

/// One rank's account of its buffers.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Descriptor {
    /// The place of the buffer of each [`BufferRole`].
    pub places: [BufferPlace; 2],
    /// The ids of slabs that the leader is to unmap, followed by zeros.
    pub retired: [u64; MAX_RETIRED],
}

impl Descriptor {
    pub fn place(&self, role: BufferRole) -> &BufferPlace {
        &self.places[role as usize]
    }

    pub fn retired_slabs(&self) -> impl Iterator<Item = u64> {
        self.retired.into_iter().filter(|&id| id != 0)
    }
}

const DESCRIPTOR_WORDS: usize = size_of::<Descriptor>() / size_of::<usize>();

/// A span is its start and its length.
const SPAN_WORDS: usize = 2;

/// Every rank's *record* for one call, side by side, so that an all-gather in place fills them in.
///
/// A record is a descriptor. If the call's blocks vary, that is followed by a span for each rank in the source, and then by
/// one for each in the destination.
#[derive(Debug, Default)]
pub(super) struct Descriptors {
    words: Vec<usize>,
    record_words: usize,
}

impl Descriptors {
    /// Makes room for the records of `plan`, and writes this rank's.
    pub fn write_own(&mut self, plan: &Plan, descriptor: Descriptor) {
        let span_words = if plan.varying.is_some() { 2 * plan.size * SPAN_WORDS } else { 0 };
        self.record_words = DESCRIPTOR_WORDS + span_words;
        self.words.resize(plan.size * self.record_words, 0);
        let record = &mut self.words[plan.rank * self.record_words..];
        record[..DESCRIPTOR_WORDS].copy_from_slice(bytemuck::cast_slice(&[descriptor]));
        if plan.varying.is_none() {
            return;
        }
        for role in BufferRole::BOTH {
            for (index, span) in role.blocks(plan).enumerate() {
                let first_word = span_word(plan, role, index);
                record[first_word..][..SPAN_WORDS].copy_from_slice(&[span.at, span.len]);
            }
        }
    }

    /// The all-gather of the records of `plan`. It is valid until they are next written.
    pub fn gathering(&mut self, plan: &Plan) -> Plan<'static> {
        let all = self.words.as_mut_ptr();
        Plan {
            src: all.wrapping_add(plan.rank * self.record_words).cast(),
            dst: all.cast(),
            block: self.record_words * size_of::<usize>(),
            ..Plan::empty(plan.rank, plan.size)
        }
    }

    fn record(&self, rank: usize) -> &[usize] {
        &self.words[rank * self.record_words..]
    }

    pub fn of(&self, rank: usize) -> &Descriptor {
        &bytemuck::cast_slice(&self.record(rank)[..DESCRIPTOR_WORDS])[0]
    }

    /// Where block `index` lies in one of the buffers of `rank`.
    pub fn block(&self, plan: &Plan, rank: usize, role: BufferRole, index: usize) -> Span {
        if plan.varying.is_none() {
            return Span { at: index * plan.block, len: plan.block };
        }
        let words = &self.record(rank)[span_word(plan, role, index)..];
        Span { at: words[0], len: words[1] }
    }
}

/// Where the span of block `index` of a buffer starts in a record.
fn span_word(plan: &Plan, role: BufferRole, index: usize) -> usize {
    DESCRIPTOR_WORDS + SPAN_WORDS * (role as usize * plan.size + index)
}
