//! All the ranks' results of a scan, from one pass over the sources.

use std::mem::MaybeUninit;

use allcomm_types::Reduction;
use allcomm_types::plan::Plan;

use crate::copy::{Stores, copy};
use crate::fold::fold;

/// The bytes that go down the ranks at a time: two running totals stay in the first-level cache.
const TILE: usize = 4096;

/// Writes the result for each receiver of `plan`, a scan, to its place.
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
    // SAFETY: the callers below pass pieces of the sources, of the results and of the totals.
    let fold = |sources: &[*const u8], dst, len| unsafe {
        fold(reduction, plan.size, sources, dst, len, Stores::Cached);
    };
    if reduction.rounds_once() {
        // From the last, whose source no lower rank needs.
        let receivers = plan.receivers().rev();
        return receivers.for_each(|to| fold(&sources[..plan.operands(to)], result(to), bytes));
    }
    let mut totals = MaybeUninit::<[[u128; TILE / 16]; 2]>::uninit();
    let totals = totals.as_mut_ptr().cast::<u8>();
    let total = |count: usize| totals.wrapping_add(count % 2 * TILE);
    let lag = 1 - plan.operands(0);
    for at in (0..bytes).step_by(TILE) {
        let len = TILE.min(bytes - at);
        for (rank, source) in sources.iter().enumerate() {
            let operands = [total(rank).cast_const(), source.wrapping_add(at)];
            fold(&operands[usize::from(rank == 0)..], total(rank + 1), len);
            if rank >= lag {
                // SAFETY: that total has been made, and the rank's source has been read.
                unsafe { copy(total(rank + 1 - lag), result(rank).add(at), len, Stores::Cached) };
            }
        }
    }
}
