//! The least or greatest of the ranks' values, and the first rank that has it.

use std::ops::BitAnd;

use allcomm_types::{ElementType, Reduction};
use half::{bf16, f16};

use crate::copy::Stores;
use crate::fold::fold;
use crate::isa::{Isa, Level};

/// The elements whose ranks stay in registers while the sources go by.
const TILE: usize = 32;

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
    let search = &Search { sources, values, ranks, len };
    // SAFETY: the caller promises `len` elements at each address, and each type of bits below has the element's size.
    unsafe {
        fold(reduction, sources.len(), sources, values, len * element.size(), Stores::Cached);
        match element {
            I8 | U8 => find_ranks(search, NanTest::<u8>::default()),
            I16 | U16 => find_ranks(search, NanTest::<u16>::default()),
            I32 | U32 => find_ranks(search, NanTest::<u32>::default()),
            I64 | U64 => find_ranks(search, NanTest::<u64>::default()),
            F16 => find_ranks(search, F16_NAN),
            Bf16 => find_ranks(search, BF16_NAN),
            F32 => find_ranks(search, F32_NAN),
            F64 => find_ranks(search, F64_NAN),
            _ => unreachable!("{element} has no order"),
        }
    }
}

/// A search for the first source that has each of the extreme `values`. It is *valid* if each address has `len` elements,
/// and `ranks` can be written.
struct Search<'a> {
    sources: &'a [*const u8],
    values: *const u8,
    ranks: *mut usize,
    len: usize,
}

/// An unsigned integer that holds the bits of an element.
trait Bits: Copy + Ord + BitAnd<Output = Self> {}
impl<T: Copy + Ord + BitAnd<Output = T>> Bits for T {}

/// How to tell a NaN by its bits: without their sign they exceed those of infinity. The default finds none, as in integers.
#[derive(Clone, Copy, Default)]
struct NanTest<T> {
    without_sign: T,
    infinity: T,
}

const F16_NAN: NanTest<u16> =
    NanTest { without_sign: u16::MAX >> 1, infinity: f16::INFINITY.to_bits() };
const BF16_NAN: NanTest<u16> =
    NanTest { without_sign: u16::MAX >> 1, infinity: bf16::INFINITY.to_bits() };
const F32_NAN: NanTest<u32> =
    NanTest { without_sign: u32::MAX >> 1, infinity: f32::INFINITY.to_bits() };
const F64_NAN: NanTest<u64> =
    NanTest { without_sign: u64::MAX >> 1, infinity: f64::INFINITY.to_bits() };

/// Runs the search with the widest instructions that the CPU has.
///
/// # Safety
/// The search is valid for elements of type `T`.
unsafe fn find_ranks<T: Bits>(search: &Search, nan: NanTest<T>) {
    /// # Safety
    /// The CPU has AVX2, and the search is valid for elements of type `T`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn avx2<T: Bits>(search: &Search, nan: NanTest<T>) -> usize {
        // SAFETY: the caller promises a valid search.
        unsafe { tiles::<T, TILE>(search, nan, 0) }
    }
    /// # Safety
    /// The CPU has these parts of AVX-512, and the search is valid for elements of type `T`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
    unsafe fn avx512<T: Bits>(search: &Search, nan: NanTest<T>) -> usize {
        // SAFETY: the caller promises a valid search.
        unsafe { tiles::<T, TILE>(search, nan, 0) }
    }
    // SAFETY: the caller promises a valid search, and an `Isa` exists only for a level that this CPU has.
    unsafe {
        let done = match Isa::best().0 {
            _ if search.len < TILE => 0,
            Level::Baseline => tiles::<T, TILE>(search, nan, 0),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => avx2(search, nan),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => avx512(search, nan),
        };
        tiles::<T, 1>(search, nan, done);
    }
}

/// Searches whole tiles of `N` elements from index `at` on, and returns where it stopped.
///
/// # Safety
/// The search is valid for elements of type `T`.
#[inline(always)]
unsafe fn tiles<T: Bits, const N: usize>(search: &Search, nan: NanTest<T>, mut at: usize) -> usize {
    while at + N <= search.len {
        // SAFETY: the tile lies within the `len` elements that the caller promises at each address.
        let load =
            |all: *const u8| unsafe { all.cast::<T>().add(at).cast::<[T; N]>().read_unaligned() };
        let extremes = load(search.values);
        let mut ranks = [0; N];
        // The last source goes first, so that the lowest rank wins a tie.
        for (rank, &source) in search.sources.iter().enumerate().rev() {
            let theirs = load(source);
            for index in 0..N {
                let is_nan = theirs[index] & nan.without_sign > nan.infinity;
                let has_it = (theirs[index] == extremes[index]) | is_nan;
                ranks[index] = if has_it { rank } else { ranks[index] };
            }
        }
        // SAFETY: the tile lies within the `len` ranks that the caller promises room for.
        unsafe { search.ranks.add(at).cast::<[usize; N]>().write_unaligned(ranks) };
        at += N;
    }
    at
}
