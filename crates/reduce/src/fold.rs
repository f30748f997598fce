//! One fused pass over all the sources: each result is accumulated in registers and stored once.

use allcomm_types::trace::{Phase, Timer};
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{ElementType, Op, Reduction};
use half::{bf16, f16};

use crate::copy::{STREAMED, Stores, end_streaming, stream_tile};
use crate::isa::{Isa, Level, prefetch, prefetch_near};
use crate::rules::{And, Avg, Complex, Located, Max, Min, Operator, Or, Prod, Stored, Sum, Xor};

/// The bytes of a *tile*, which are folded at a time: four AVX-512 registers or eight AVX2 ones, so that the accumulators stay
/// in registers and the loop over the sources is amortised.
const TILE: usize = 256;

/// How far ahead of a source's read position to prefetch, in bytes. The sources sit in other
/// cores' caches, and the hardware prefetcher starts afresh at every page.
const PREFETCH: usize = 1024;

/// A fold of up to this many bytes would end before prefetching paid. So it asks for every source's first lines at once, and
/// then looks half as far ahead, into the first-level cache. That takes a tenth off an all-reduce of 1 to 32 KiB on 8 Xeon cores.
const SHORT: usize = 8 << 10;

/// Writes the left fold of `sources`, each `bytes` long, to `dst`. An average divides by `ranks`.
///
/// # Safety
/// There is at least one source, `bytes` is a whole number of elements, and that many bytes can be
/// read at each source and written at `dst`. A source is either `dst` itself or disjoint from it.
#[inline]
pub unsafe fn fold(
    reduction: Reduction,
    ranks: usize,
    sources: &[*const u8],
    dst: *mut u8,
    bytes: usize,
    stores: Stores,
) {
    // SAFETY: the caller vouches for the sources and `dst`, and there are no echoes.
    unsafe { fold_and_echo(reduction, ranks, sources, dst, &[], bytes, stores) }
}

/// Makes a [`fold`], and also writes a copy of its result, an *echo*, to each of `echoes`. Those stay in the cache.
///
/// # Safety
/// There is at least one source, and `bytes` is a whole number of elements. That many bytes can be read at each source, and
/// written at `dst` and at each echo. Each place that is written is either one of the sources or disjoint from them all.
#[inline]
pub unsafe fn fold_and_echo(
    reduction: Reduction,
    ranks: usize,
    sources: &[*const u8],
    dst: *mut u8,
    echoes: &[*const u8],
    bytes: usize,
    stores: Stores,
) {
    let _timer = Timer::of(Phase::Reduction);
    let streams = stores == Stores::Streaming && dst.addr().is_multiple_of(STREAMED);
    let operands = FoldOperands { isa: Isa::best(), ranks, sources, dst, echoes, bytes, streams };
    // SAFETY: the caller vouches for the addresses, and `streams` is set only for an aligned `dst`.
    unsafe { dispatch(reduction, &operands) };
    if streams {
        end_streaming();
    }
}

/// The arguments of a fold. They are *valid* if they meet the needs of [`fold_and_echo`].
struct FoldOperands<'a> {
    isa: Isa,
    ranks: usize,
    sources: &'a [*const u8],
    dst: *mut u8,
    echoes: &'a [*const u8],
    bytes: usize,
    /// Whether whole tiles bypass the cache. `dst` is then aligned for that.
    streams: bool,
}

/// The operands of a loop that is compiled for each type and operator.
pub(crate) trait Kernel {
    /// Folds elements of type `T` with operator `O`. `N` of them are a tile.
    ///
    /// # Safety
    /// The operands are valid for elements of type `T`.
    unsafe fn run<T: Stored, O: Operator<T::Wide>, const N: usize>(&self);
}

impl Kernel for FoldOperands<'_> {
    unsafe fn run<T: Stored, O: Operator<T::Wide>, const N: usize>(&self) {
        // SAFETY: the caller promises operands that are valid for that type.
        unsafe { run::<T, O, N>(self) }
    }
}

/// Runs the kernel for `reduction`. Types that give the same bits share one: signed and unsigned sums, complex and real sums.
///
/// # Safety
/// The operands are valid for the reduction's elements.
pub(crate) unsafe fn dispatch<K: Kernel>(reduction: Reduction, operands: &K) {
    use ElementType::*;
    macro_rules! kernel {
        ($stored:ty, $op:ty) => {
            K::run::<$stored, $op, { TILE / size_of::<$stored>() }>
        };
    }
    macro_rules! by_type {
        ($op:ty; $($element:pat => $stored:ty),*) => {
            match reduction.element() {
                $($element => kernel!($stored, $op),)*
                _ => unreachable!("a `Reduction` is checked when it is made"),
            }
        };
    }
    macro_rules! ordered {
        ($op:ty) => {
            by_type!($op; I8 => i8, I16 => i16, I32 => i32, I64 => i64, U8 => u8, U16 => u16,
                U32 => u32, U64 => u64, F16 => f16, Bf16 => bf16, F32 => f32, F64 => f64)
        };
    }
    macro_rules! located {
        ($op:ty) => {
            match (reduction.element(), reduction.index()) {
                (F32, Some(I32)) => kernel!(Located<f32, i32, 0>, $op),
                (F64, Some(I32)) => kernel!(Located<f64, i32, 4>, $op),
                (I32, Some(I32)) => kernel!(Located<i32, i32, 0>, $op),
                (I64, Some(I32)) => kernel!(Located<i64, i32, 4>, $op),
                (F32, Some(F32)) => kernel!(Located<f32, f32, 0>, $op),
                (F64, Some(F64)) => kernel!(Located<f64, f64, 0>, $op),
                pair => unreachable!("no kernel for {pair:?}"),
            }
        };
    }
    let kernel: unsafe fn(&K) = match reduction.op() {
        Op::Min if reduction.index().is_some() => located!(Min),
        Op::Max if reduction.index().is_some() => located!(Max),
        Op::Sum => by_type!(Sum; I8 | U8 => u8, I16 | U16 => u16, I32 | U32 => u32,
            I64 | U64 => u64, F16 => f16, Bf16 => bf16, F32 | Complex32 => f32,
            F64 | Complex64 => f64),
        Op::Prod => by_type!(Prod; I8 | U8 => u8, I16 | U16 => u16, I32 | U32 => u32,
            I64 | U64 => u64, F16 => f16, Bf16 => bf16, F32 => f32, F64 => f64,
            Complex32 => Complex<f32>, Complex64 => Complex<f64>),
        Op::Avg => {
            by_type!(Avg; F16 => f16, Bf16 => bf16, F32 | Complex32 => f32, F64 | Complex64 => f64)
        }
        Op::Min => ordered!(Min),
        Op::Max => ordered!(Max),
        Op::BitAnd => kernel!(u8, And),
        Op::BitOr => kernel!(u8, Or),
        Op::BitXor => kernel!(u8, Xor),
        op => unreachable!("no kernel for {op}"),
    };
    // SAFETY: the caller promises valid operands, and an element is a whole number of the kernel's type.
    unsafe { kernel(operands) }
}

/// The kernel that folds elements of type `T` with operator `O`. `N` of them are a tile.
///
/// # Safety
/// The operands are valid for elements of type `T`.
unsafe fn run<T: Stored, O: Operator<T::Wide>, const N: usize>(operands: &FoldOperands) {
    /// # Safety
    /// The CPU has AVX2, and the operands are valid for elements of type `T`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn avx2<T: Stored, O: Operator<T::Wide>, const N: usize>(
        operands: &FoldOperands,
    ) -> usize {
        // SAFETY: the caller promises valid operands.
        unsafe { tiles::<T, O, N>(operands, 0) }
    }
    /// # Safety
    /// The CPU has these parts of AVX-512, and the operands are valid for elements of type `T`.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
    unsafe fn avx512<T: Stored, O: Operator<T::Wide>, const N: usize>(
        operands: &FoldOperands,
    ) -> usize {
        // SAFETY: the caller promises valid operands.
        unsafe { tiles::<T, O, N>(operands, 0) }
    }
    // SAFETY: the caller promises valid operands, and an `Isa` exists only for a level that this CPU has.
    unsafe {
        let done = match operands.isa.0 {
            _ if operands.bytes < TILE => 0,
            Level::Baseline => tiles::<T, O, N>(operands, 0),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => avx2::<T, O, N>(operands),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => avx512::<T, O, N>(operands),
        };
        // What is left of a tile goes eight elements at a time, and then one by one.
        let done = tiles::<T, O, 8>(operands, done);
        tiles::<T, O, 1>(operands, done);
    }
}

/// Folds whole tiles of `N` elements from byte `at` on, and returns where it stopped.
///
/// # Safety
/// The operands are valid for elements of type `T`, and `at` is where one starts.
#[inline(always)]
unsafe fn tiles<T: Stored, O: Operator<T::Wide>, const N: usize>(
    operands: &FoldOperands,
    mut at: usize,
) -> usize {
    let &FoldOperands { ranks, sources, dst, echoes, bytes, streams, .. } = operands;
    let tile = size_of::<[T; N]>();
    if tile == TILE && bytes <= SHORT {
        for &source in sources {
            for line in (0..bytes.min(PREFETCH / 2)).step_by(CACHE_LINE) {
                prefetch_near(source.wrapping_add(line));
            }
        }
    }
    while at + tile <= bytes {
        // SAFETY: the tile lies within `bytes`, and is read from every source before it is written.
        unsafe {
            let mut totals = load::<T, N>(sources[0], at, bytes);
            for &source in &sources[1..] {
                for (total, value) in totals.iter_mut().zip(&load::<T, N>(source, at, bytes)) {
                    *total = O::combine(*total, *value);
                }
            }
            for total in &mut totals {
                *total = O::finish(*total, ranks);
            }
            let results = T::narrow(totals);
            for &echo in echoes {
                echo.add(at).cast_mut().cast::<[T; N]>().write_unaligned(results);
            }
            if tile == TILE && streams {
                stream_tile(&results, dst.add(at));
            } else {
                dst.add(at).cast::<[T; N]>().write_unaligned(results);
            }
        }
        at += tile;
    }
    at
}

/// Reads `N` elements from byte `at` of a source of so many `bytes`, and prefetches a later tile.
///
/// # Safety
/// Those elements can be read.
#[inline(always)]
unsafe fn load<T: Stored, const N: usize>(
    source: *const u8,
    at: usize,
    bytes: usize,
) -> [T::Wide; N] {
    // Past the end lie lines that another core may be writing; fetching them would slow it down.
    let ahead = if bytes <= SHORT { PREFETCH / 2 } else { PREFETCH };
    if size_of::<[T; N]>() == TILE && at + ahead < bytes {
        let later_tile = source.wrapping_add(at + ahead);
        if bytes <= SHORT {
            for line in 0..TILE / CACHE_LINE {
                prefetch_near(later_tile.wrapping_add(line * CACHE_LINE));
            }
        } else {
            for line in 0..TILE / CACHE_LINE {
                prefetch(later_tile.wrapping_add(line * CACHE_LINE));
            }
        }
    }
    // SAFETY: the caller keeps the tile within the source.
    T::widen(unsafe { source.add(at).cast::<[T; N]>().read_unaligned() })
}

#[cfg(test)]
mod tests;
