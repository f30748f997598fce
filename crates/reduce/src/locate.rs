//! The least or greatest of the ranks' values, and the first rank that has it.

use std::ops::BitAnd;

use allcomm_types::{ElementType, Reduction};

use crate::copy::Stores;
use crate::fold::fold;
use crate::isa::{Isa, Level};

/// The elements whose ranks stay in registers while the sources go by.
const TILE: usize = 32;

/// Writes the minimum or maximum of `sources` to `values`, and the first source with each to `ranks`. A NaN is both.
///
/// # Safety
/// There is at least one source. Each has `len` elements, as the disjoint `values` and `ranks` do. None need be aligned.
pub unsafe fn locate(
    reduction: Reduction,
    sources: &[*const u8],
    (values, ranks): (*mut u8, *mut usize),
    len: usize,
) {
    // SAFETY: the caller's sources, values and ranks each have `len` elements.
    unsafe { locate_extremes(reduction, sources, values, ranks, len) }
}

/// Writes the minimum or maximum of `sources` to `values`, and the first source with each to `ranks`. A NaN is both.
///
/// # Safety
/// There is at least one source. Each has `len` elements, as the disjoint `values` and `ranks` do. None need be aligned.
pub unsafe fn locate_extremes(
    reduction: Reduction,
    sources: &[*const u8],
    values: *mut u8,
    ranks: *mut usize,
    len: usize,
) {
    use ElementType::*;
    let element = reduction.element();
    let found = Found { sources, values, ranks, len };
    // SAFETY: the caller's promise, and each type of bits has the element's size.
    unsafe {
        fold(reduction, sources.len(), sources, values, len * element.size(), Stores::Cached);
        match element {
            I8 | U8 => find(&found, [0u8, 0]),
            I16 | U16 => find(&found, [0u16, 0]),
            I32 | U32 => find(&found, [0u32, 0]),
            I64 | U64 => find(&found, [0u64, 0]),
            F16 => find(&found, [u16::MAX >> 1, 0x7c00]),
            Bf16 => find(&found, [u16::MAX >> 1, 0x7f80]),
            F32 => find(&found, [u32::MAX >> 1, f32::INFINITY.to_bits()]),
            F64 => find(&found, [u64::MAX >> 1, f64::INFINITY.to_bits()]),
            _ => unreachable!("{element} has no order"),
        }
    }
}

struct Found<'a> {
    sources: &'a [*const u8],
    values: *mut u8,
    ranks: *mut usize,
    len: usize,
}

trait Bits: Copy + Ord + BitAnd<Output = Self> {}
impl<T: Copy + Ord + BitAnd<Output = T>> Bits for T {}

/// Bits are a NaN if, under the first of `nan`, they exceed the second.
unsafe fn find<T: Bits>(found: &Found, nan: [T; 2]) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn avx2<T: Bits>(found: &Found, nan: [T; 2]) -> usize {
        // SAFETY: `find` passes on its own addresses.
        unsafe { tiles::<T, TILE>(found, nan, 0) }
    }
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
    unsafe fn avx512<T: Bits>(found: &Found, nan: [T; 2]) -> usize {
        // SAFETY: `find` passes on its own addresses.
        unsafe { tiles::<T, TILE>(found, nan, 0) }
    }
    // SAFETY: the addresses are valid for `len`, and an `Isa` exists only for a level that this CPU has.
    unsafe {
        let done = match Isa::best().0 {
            _ if found.len < TILE => 0,
            Level::Baseline => tiles::<T, TILE>(found, nan, 0),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => avx2(found, nan),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => avx512(found, nan),
        };
        tiles::<T, 1>(found, nan, done);
    }
}

/// Does whole tiles of `N` elements from index `at` on, and returns where it stopped.
#[inline(always)]
unsafe fn tiles<T: Bits, const N: usize>(
    found: &Found,
    [magnitude, infinity]: [T; 2],
    mut at: usize,
) -> usize {
    while at + N <= found.len {
        // SAFETY: the tile lies within `len`.
        let load =
            |all: *const u8| unsafe { all.cast::<T>().add(at).cast::<[T; N]>().read_unaligned() };
        let best = load(found.values);
        let mut ranks = [0; N];
        for (rank, &source) in found.sources.iter().enumerate().rev() {
            let theirs = load(source);
            for lane in 0..N {
                let has_it = (theirs[lane] == best[lane]) | (theirs[lane] & magnitude > infinity);
                ranks[lane] = if has_it { rank } else { ranks[lane] };
            }
        }
        // SAFETY: the tile lies within `len`.
        unsafe { found.ranks.add(at).cast::<[usize; N]>().write_unaligned(ranks) };
        at += N;
    }
    at
}
