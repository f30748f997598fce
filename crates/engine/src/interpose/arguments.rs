//! The arguments of an interposer's call, and the [`Call`] and [`Plan`] that follow from them.

use allcomm_types::plan::{Pattern, Plan, Span, Varying};
use allcomm_types::{ElementType, Reduction};

use crate::model::call::Call;
use crate::model::collective::{Collective, Counts};

/// This bit of a call's digest says that the rank declines the call, and nothing else.
pub(super) const DECLINES: u32 = 1;

/// The arguments that all ranks of a valid MPI program pass alike.
#[derive(Clone, Copy, Debug)]
pub struct CommonArguments<'a> {
    /// The barrier, or a collective that takes arrays.
    pub collective: Collective,
    /// The operator and the type of the elements. Without a reduction, the elements are bytes.
    pub reduction: Option<Reduction>,
    /// The root, if the collective has one. It is one of the ranks.
    pub root: Option<usize>,
    /// The bytes that one rank sends to one other, or the most where they vary.
    pub block: usize,
    /// The place of each rank's block, where they vary: in the destination of an all-gather, or in
    /// the source of a reduce-scatter. Only their lengths are alike on all ranks.
    pub parts: Option<&'a [Span]>,
}

/// One rank's buffers, which are aligned and don't overlap.
#[derive(Clone, Copy, Debug)]
pub struct Arrays {
    /// The source, or `None` in place, which an all-to-all, a reduce-scatter and a scan can't be.
    pub src: Option<*const u8>,
    /// The destination, which is unused on a rank that receives nothing.
    pub dst: *mut u8,
    /// The GPU that both are on, which the interposer [takes](super::Interposer::takes_gpu).
    pub gpu: Option<usize>,
}

impl Arrays {
    /// The buffers of a call that moves nothing.
    pub const NONE: Self =
        Self { src: None, dst: std::ptr::dangling_mut::<u128>().cast(), gpu: None };
}

impl CommonArguments<'_> {
    /// Whether an interposer makes this call only on the host, and only
    /// [in one node](super::Interposer::is_in_one_node). Those calls are the varying ones, the scans,
    /// the gathers and scatters, and the reductions of values with their indices.
    #[inline(always)]
    pub fn needs_shared_memory(&self) -> bool {
        let Some(row) = self.collective.definition() else { return false };
        row.counts != Counts::Equal
            || row.scan().is_some()
            || (row.takes_root() && !row.is_elementwise())
            || self.reduction.is_some_and(|reduction| reduction.index().is_some())
    }

    /// Returns what the ranks compare.
    #[inline(always)]
    pub(super) fn call(&self) -> Call {
        let element = self.reduction.map_or(ElementType::U8, Reduction::element);
        let index = self.reduction.and_then(Reduction::index);
        // A value with its index takes the room of two values. A shift is quicker than a division.
        let log_operand_size = element.size().ilog2() + u32::from(index.is_some());
        Call {
            element: self.collective.definition().map(|_| element.into()),
            op: self.reduction.map(Reduction::op),
            root: self.root.map(|root| root as u32),
            count: (self.block >> log_operand_size) as u64,
            digest: digest(index, self.parts),
            ..Call::bare(self.collective)
        }
    }

    #[inline(always)]
    pub(super) fn pattern(&self) -> Pattern {
        match self.collective.definition() {
            Some(row) => row.pattern(self.root.unwrap_or(0), self.reduction),
            // A barrier is an all-gather of nothing.
            None => Pattern::ALL_GATHER,
        }
    }

    /// Where blocks vary, returns the one span of the buffer that holds only the block of `rank`.
    #[inline(always)]
    pub(super) fn own_part(&self, rank: usize) -> Option<Span> {
        self.parts.map(|parts| Span { at: 0, len: parts[rank].len })
    }

    /// Returns the plan of `rank`, of so many as `size`. `own_part` is that [rank's](Self::own_part).
    #[inline(always)]
    pub(super) fn plan<'a>(
        &'a self,
        arrays: Arrays,
        rank: usize,
        size: usize,
        own_part: &'a Option<Span>,
    ) -> Plan<'a> {
        let pattern = self.pattern();
        let own = own_part.as_slice();
        let varying = match self.parts {
            None => None,
            Some(parts) if pattern.personal => Some(Varying { outgoing: parts, incoming: own }),
            Some(parts) => Some(Varying { outgoing: own, incoming: parts }),
        };
        let dst = arrays.dst;
        let plan = Plan { pattern, rank, size, block: self.block, varying, src: dst, dst };
        let src = arrays.src.unwrap_or_else(|| plan.dst_at(plan.incoming(rank)));
        Plan { src, ..plan }
    }
}

/// Hashes what a [`Call`] has no field for: the type of a value's `index`, and the lengths of `parts`.
#[inline(always)]
fn digest(index: Option<ElementType>, parts: Option<&[Span]>) -> u32 {
    /// This is a prime near 2^32 divided by the golden ratio, which spreads each bit over the higher ones.
    const MULTIPLIER: u32 = 0x9e37_79b1;
    /// This brings the high bits, which are the best mixed, back down.
    const ROTATION: u32 = 15;

    // The index's type stays clear of the bit `DECLINES`.
    let mut hash = index.map_or(0, |index| (1 + index as u32) << 1);
    let Some(parts) = parts else { return hash };
    for part in parts {
        hash = (hash.rotate_left(ROTATION) ^ part.len as u32).wrapping_mul(MULTIPLIER);
    }
    hash.rotate_left(u32::BITS / 2)
}
