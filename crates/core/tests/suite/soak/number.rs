//! Operands whose reductions are exact in any order, so that every route has one right answer.

use std::fmt::Debug;

use allcomm::{Element, Op};
use fastrand::Rng;

pub trait Number: Element + PartialEq + Debug {
    const OPS: &[Op];
    /// An operator that this type lacks.
    const UNDEFINED: Op;
    fn draw(random: &mut Rng) -> Self;
    fn fold(column: impl ExactSizeIterator<Item = Self>, op: Op) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const OPS: &[Op] = &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::BitXor];
            const UNDEFINED: Op = Op::Avg;

            fn draw(random: &mut Rng) -> Self {
                random.u64(..) as Self
            }

            fn fold(column: impl ExactSizeIterator<Item = Self>, op: Op) -> Self {
                let combine = |a: Self, b: Self| match op {
                    Op::Sum => a.wrapping_add(b),
                    Op::Prod => a.wrapping_mul(b),
                    Op::Min => a.min(b),
                    Op::Max => a.max(b),
                    _ => a ^ b,
                };
                column.reduce(combine).unwrap()
            }
        }
    )*};
}

macro_rules! floats {
    ($($type:ty),*) => {$(
        impl Number for $type {
            const OPS: &[Op] = &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg];
            const UNDEFINED: Op = Op::BitOr;

            /// Draws a whole number that is small enough for the product of six to be exact.
            fn draw(random: &mut Rng) -> Self {
                let limit = 1 << (Self::MANTISSA_DIGITS / 6);
                random.i32(-limit..=limit) as Self
            }

            fn fold(column: impl ExactSizeIterator<Item = Self>, op: Op) -> Self {
                let ranks = column.len() as Self;
                match op {
                    Op::Sum => column.sum(),
                    Op::Prod => column.product(),
                    Op::Min => column.fold(Self::MAX, Self::min),
                    Op::Max => column.fold(Self::MIN, Self::max),
                    _ => column.sum::<Self>() / ranks,
                }
            }
        }
    )*};
}

integers!(u8, i16, i32, u64);
floats!(f32, f64);
