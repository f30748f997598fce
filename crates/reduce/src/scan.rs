//! All the ranks' results of a scan, from one pass over the sources.

use std::mem::MaybeUninit;

use allcomm_types::Reduction;
use allcomm_types::plan::Plan;

use crate::copy::{Stores, copy};
use crate::fold::fold;

/// The bytes that go down the ranks at a time, few enough that two running totals stay in the first-level cache.
const TILE: usize = 4096;

/// Room for a running total of one tile, aligned for any element.
type Total = [u128; TILE / size_of::<u128>()];

/// Writes the result for each receiver of `plan`, a scan, to the place that `result` gives for it.
///
/// # Safety
/// There is a source for each rank, and `bytes` is a whole number of elements. That many can be read at each source and
/// written at each `result`, which is either that same rank's source or disjoint from all.
pub unsafe fn scan(
    plan: &Plan,
    reduction: Reduction,
    sources: &[*const u8],
    result: impl Fn(usize) -> *mut u8,
    bytes: usize,
) {
    let fold = |sources: &[*const u8], dst, len| {
        // SAFETY: the calls below pass pieces of the caller's sources and results, and totals that have been made.
        unsafe { fold(reduction, plan.size, sources, dst, len, Stores::Cached) };
    };
    if reduction.rounds_once() {
        // Each result is folded from the sources. The last rank's goes first, since no lower rank needs its source.
        for to in plan.receivers().rev() {
            fold(&sources[..plan.operands(to)], result(to), bytes);
        }
        return;
    }
    let mut totals = MaybeUninit::<[Total; 2]>::uninit();
    let totals = totals.as_mut_ptr().cast::<u8>();
    // This is the place of the total of the first `count` sources. It lasts until the one after the next is made.
    let total_of = |count: usize| totals.wrapping_add(count % 2 * TILE);
    // A rank's result has its own source in an inclusive scan, and not in an exclusive one.
    let own_operands = plan.operands(0);
    for at in (0..bytes).step_by(TILE) {
        let len = TILE.min(bytes - at);
        for (rank, source) in sources.iter().enumerate() {
            let operands = [total_of(rank).cast_const(), source.wrapping_add(at)];
            let operands = if rank == 0 { &operands[1..] } else { &operands[..] };
            fold(operands, total_of(rank + 1), len);
            let count = rank + own_operands;
            if count > 0 {
                // SAFETY: that total has been made, and the rank's source, which its result may replace, has been read.
                unsafe { copy(total_of(count), result(rank).add(at), len, Stores::Cached) };
            }
        }
    }
}
