//! What each operator does to each element type. The GPU kernels follow the same rules.
//!
//! CPUs and GPUs disagree on the sign and payload of a NaN that arithmetic makes, so every NaN that
//! leaves a fold is the canonical one: positive, quiet, with no payload.

use std::hint::select_unpredictable;
use std::ops::{BitAnd, BitOr, BitXor};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// An element as it lies in memory, and the type in which it accumulates.
pub(crate) trait Stored: Copy {
    type Wide: Copy;
    fn widen<const N: usize>(values: [Self; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(values: [Self::Wide; N]) -> [Self; N];
}

/// An operator on accumulators of type `W`.
pub(crate) trait Operator<W> {
    fn combine(left: W, right: W) -> W;

    /// Turns the combination of all operands into the result.
    #[inline(always)]
    fn finish(total: W, _ranks: usize) -> W {
        total
    }
}

pub(crate) struct Sum;
pub(crate) struct Prod;
pub(crate) struct Min;
pub(crate) struct Max;
pub(crate) struct Avg;
pub(crate) struct And;
pub(crate) struct Or;
pub(crate) struct Xor;

/// A complex number.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Complex<F> {
    re: F,
    im: F,
}

/// A value and its index, with the padding that C gives them.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Located<V, I, const PADDING: usize> {
    value: V,
    index: I,
    padding: [u8; PADDING],
}

impl<V: Copy + PartialOrd, I: Copy + PartialOrd, const PADDING: usize> Located<V, I, PADDING> {
    /// Picks the one whose value `beats` the other's, or is a NaN, or else the one with the lower index. It has no branches.
    #[inline(always)]
    fn winner(self, other: Self, beats: impl Fn(V, V) -> bool) -> Self {
        let is_nan = |value: V| value.partial_cmp(&value).is_none();
        let wins = |ours: V, theirs: V| beats(ours, theirs) | (is_nan(ours) & !is_nan(theirs));
        let other_wins = wins(other.value, self.value)
            | (!wins(self.value, other.value) & (other.index < self.index));
        Self {
            value: select_unpredictable(other_wins, other.value, self.value),
            index: select_unpredictable(other_wins, other.index, self.index),
            padding: [0; PADDING],
        }
    }
}

impl<V: Copy, I: Copy, const PADDING: usize> Stored for Located<V, I, PADDING> {
    type Wide = Self;
    #[inline(always)]
    fn widen<const N: usize>(values: [Self; N]) -> [Self; N] {
        values
    }
    #[inline(always)]
    fn narrow<const N: usize>(values: [Self; N]) -> [Self; N] {
        values
    }
}

impl<V: Copy + PartialOrd, I: Copy + PartialOrd, const P: usize> Operator<Located<V, I, P>>
    for Min
{
    #[inline(always)]
    fn combine(left: Located<V, I, P>, right: Located<V, I, P>) -> Located<V, I, P> {
        left.winner(right, |a, b| a < b)
    }
}

impl<V: Copy + PartialOrd, I: Copy + PartialOrd, const P: usize> Operator<Located<V, I, P>>
    for Max
{
    #[inline(always)]
    fn combine(left: Located<V, I, P>, right: Located<V, I, P>) -> Located<V, I, P> {
        left.winner(right, |a, b| a > b)
    }
}

/// Gives the accumulator `$wide` the operator `$op`.
macro_rules! operator {
    ($op:ty, $wide:ty, $combine:expr) => {
        impl Operator<$wide> for $op {
            #[inline(always)]
            fn combine(left: $wide, right: $wide) -> $wide {
                let combine: fn($wide, $wide) -> $wide = $combine;
                combine(left, right)
            }
        }
    };
}

/// Has a type accumulate in itself, and pass through `$tidy` on the way out.
macro_rules! stored_as_itself {
    ($type:ty, $tidy:expr) => {
        impl Stored for $type {
            type Wide = Self;
            #[inline(always)]
            fn widen<const N: usize>(values: [Self; N]) -> [Self; N] {
                values
            }
            #[inline(always)]
            fn narrow<const N: usize>(mut values: [Self; N]) -> [Self; N] {
                for value in &mut values {
                    *value = $tidy(*value);
                }
                values
            }
        }
    };
}

macro_rules! integers {
    ($($int:ty),*) => {$(
        stored_as_itself!($int, std::convert::identity);
        operator!(Sum, $int, <$int>::wrapping_add);
        operator!(Prod, $int, <$int>::wrapping_mul);
        operator!(Min, $int, Ord::min);
        operator!(Max, $int, Ord::max);
        operator!(And, $int, BitAnd::bitand);
        operator!(Or, $int, BitOr::bitor);
        operator!(Xor, $int, BitXor::bitxor);
    )*};
}
integers!(i8, i16, i32, i64, u8, u16, u32, u64);

trait Float: Copy {
    /// The value itself, or the canonical NaN for any NaN.
    fn canonical(self) -> Self;
    /// The lesser of the two, where -0 is below +0, or a NaN if either is one.
    fn least(self, other: Self) -> Self;
}

macro_rules! floats {
    ($($float:ty, NaN = $nan:literal);*) => {$(
        impl Float for $float {
            #[inline(always)]
            fn canonical(self) -> Self {
                if self.is_nan() { Self::from_bits($nan) } else { self }
            }
            // The two selections differ only for zeros of both signs and for a NaN, and in both
            // cases the union of their bits is the answer. This is three vector instructions.
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                let one = if self < other { self } else { other };
                let two = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | two.to_bits())
            }
        }
        stored_as_itself!($float, Float::canonical);
        stored_as_itself!(Complex<$float>, |z: Self| Complex {
            re: z.re.canonical(),
            im: z.im.canonical(),
        });
        operator!(Sum, $float, |a, b| a + b);
        operator!(Prod, $float, |a, b| a * b);
        operator!(Min, $float, Float::least);
        operator!(Max, $float, |a, b| -(-a).least(-b));
        operator!(Prod, Complex<$float>, |a, b| Complex {
            re: a.re * b.re - a.im * b.im,
            im: a.re * b.im + a.im * b.re,
        });
        impl Operator<$float> for Avg {
            #[inline(always)]
            fn combine(left: $float, right: $float) -> $float {
                left + right
            }
            #[inline(always)]
            fn finish(total: $float, ranks: usize) -> $float {
                total / ranks as $float
            }
        }
    )*};
}
floats!(f32, NaN = 0x7fc0_0000; f64, NaN = 0x7ff8_0000_0000_0000);

macro_rules! halves {
    ($($half:ty),*) => {$(
        impl Stored for $half {
            type Wide = f32;
            #[inline(always)]
            fn widen<const N: usize>(values: [Self; N]) -> [f32; N] {
                let mut wide = [0.0; N];
                values.convert_to_f32_slice(&mut wide);
                wide
            }
            #[inline(always)]
            fn narrow<const N: usize>(values: [f32; N]) -> [Self; N] {
                let mut narrow = [Self::ZERO; N];
                narrow.convert_from_f32_slice(&f32::narrow(values));
                narrow
            }
        }
    )*};
}
halves!(f16, bf16);
