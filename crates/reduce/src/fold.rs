//! One fused pass over all the sources: each result is accumulated in registers and stored once.

use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{ElementType, Op, Reduction};
use half::{bf16, f16};

use crate::copy::{Stores, end_streaming, stream_tile};
use crate::isa::{Isa, Level, prefetch, prefetch_near};
use crate::rules::{And, Avg, Complex, Located, Max, Min, Operator, Or, Prod, Stored, Sum, Xor};

/// Bytes folded at a time: four AVX-512 registers or eight AVX2 ones, so that the accumulators stay
/// in registers and the loop over the sources is amortised.
const TILE: usize = 256;

/// How far ahead of a source's read position to prefetch, in bytes. The sources sit in other
/// cores' caches, and the hardware prefetcher starts afresh at every page.
const PREFETCH: usize = 1024;

/// A fold of up to this many bytes is all start: it asks for every source's first lines at once, and then looks half as far ahead, into
/// the first-level cache. That takes a tenth off an all-reduce of 1 to 32 KiB on 8 Xeon cores.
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

/// A [`fold`] that also writes its result to each of `echoes`, which stay in the cache.
///
/// # Safety
/// As for `fold`, and what it asks of `dst` holds for each echo.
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
    let streams = stores == Stores::Streaming && dst.addr().is_multiple_of(16);
    let operands = FoldOperands { isa: Isa::best(), ranks, sources, dst, echoes, bytes, streams };
    // SAFETY: the caller vouches for the addresses, and `streams` is set only for an aligned `dst`.
    unsafe { dispatch(reduction, &operands) };
    if streams {
        end_streaming();
    }
}

struct FoldOperands<'a> {
    isa: Isa,
    ranks: usize,
    sources: &'a [*const u8],
    dst: *mut u8,
    echoes: &'a [*const u8],
    bytes: usize,
    /// Whether whole tiles bypass the cache. `dst` is then aligned to 16 bytes.
    streams: bool,
}

/// Types that give the same bits share code: signed and unsigned sums, complex and real sums.
unsafe fn dispatch(reduction: Reduction, operands: &FoldOperands) {
    use ElementType::*;
    macro_rules! kernel {
        ($stored:ty, $op:ty) => {
            run::<$stored, $op, { TILE / size_of::<$stored>() }>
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
    let kernel: unsafe fn(&FoldOperands) = match reduction.op() {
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
    // SAFETY: the addresses are valid as `fold` requires, and the kernel's type divides the element.
    unsafe { kernel(operands) }
}

unsafe fn run<T: Stored, O: Operator<T::Wide>, const N: usize>(operands: &FoldOperands) {
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn avx2<T: Stored, O: Operator<T::Wide>, const N: usize>(
        operands: &FoldOperands,
    ) -> usize {
        // SAFETY: `run` passes on its own operands, whose addresses are valid for `bytes`.
        unsafe { tiles::<T, O, N>(operands, 0) }
    }
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
    unsafe fn avx512<T: Stored, O: Operator<T::Wide>, const N: usize>(
        operands: &FoldOperands,
    ) -> usize {
        // SAFETY: `run` passes on its own operands, whose addresses are valid for `bytes`.
        unsafe { tiles::<T, O, N>(operands, 0) }
    }
    // SAFETY: the addresses are valid for `bytes`, and an `Isa` exists only for a level that this CPU has.
    unsafe {
        let done = match operands.isa.0 {
            _ if operands.bytes < TILE => 0,
            Level::Baseline => tiles::<T, O, N>(operands, 0),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => avx2::<T, O, N>(operands),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => avx512::<T, O, N>(operands),
        };
        let done = tiles::<T, O, 8>(operands, done);
        tiles::<T, O, 1>(operands, done);
    }
}

/// Folds whole tiles of `N` elements from byte `at` on, and returns where it stopped.
#[inline(always)]
unsafe fn tiles<T: Stored, O: Operator<T::Wide>, const N: usize>(
    operands: &FoldOperands,
    mut at: usize,
) -> usize {
    let &FoldOperands { ranks, sources, dst, echoes, bytes, streams, .. } = operands;
    let tile = size_of::<[T; N]>();
    for &source in sources.iter().filter(|_| tile == TILE && bytes <= SHORT) {
        (0..bytes.min(PREFETCH / 2))
            .step_by(64)
            .for_each(|line| prefetch_near(source.wrapping_add(line)));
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
            match tile == TILE && streams {
                true => stream_tile(&results, dst.add(at)),
                false => dst.add(at).cast::<[T; N]>().write_unaligned(results),
            }
        }
        at += tile;
    }
    at
}

#[inline(always)]
unsafe fn load<T: Stored, const N: usize>(
    source: *const u8,
    at: usize,
    bytes: usize,
) -> [T::Wide; N] {
    // Past the end lie lines that another core may be writing; fetching them would slow it down.
    let ahead = if bytes <= SHORT { PREFETCH / 2 } else { PREFETCH };
    if size_of::<[T; N]>() == TILE && at + ahead < bytes {
        let lines = (0..TILE).step_by(64).map(|line| source.wrapping_add(at + ahead + line));
        if bytes <= SHORT { lines.for_each(prefetch_near) } else { lines.for_each(prefetch) }
    }
    // SAFETY: the caller keeps the tile within the source.
    T::widen(unsafe { source.add(at).cast::<[T; N]>().read_unaligned() })
}

#[cfg(test)]
mod tests;
