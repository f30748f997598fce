//! Seeded inputs, and the check of their sum.

use std::ops::RangeInclusive;

use allcomm::{Element, Result};
use fastrand::Rng;
use half::{bf16, f16};

use crate::error;

/// An element type whose sums can be checked in `f64`.
pub trait Number: Element {
    /// The relative error of one rounding.
    const ROUNDING: f64;
    /// The spacing of the smallest values.
    const SPACING: f64;
    fn narrow(value: f64) -> Self;
    fn widen(self) -> f64;
}

macro_rules! number {
    ($type:ty { rounding: $rounding:expr, spacing: $spacing:expr, narrow: $narrow:expr, widen: $widen:expr }) => {
        impl Number for $type {
            const ROUNDING: f64 = $rounding;
            const SPACING: f64 = $spacing;

            fn narrow(value: f64) -> Self {
                $narrow(value)
            }

            fn widen(self) -> f64 {
                $widen(self)
            }
        }
    };
}

// The check's own sum is in `f64`, so no type is judged more finely than that.
number!(f16 { rounding: 1e-3, spacing: 6e-8, narrow: f16::from_f64, widen: f16::to_f64 });
number!(bf16 { rounding: 8e-3, spacing: 1e-40, narrow: bf16::from_f64, widen: bf16::to_f64 });
number!(f32 { rounding: 1.2e-7, spacing: 2e-45, narrow: |value| value as f32, widen: f64::from });
number!(f64 { rounding: f64::EPSILON, spacing: 0.0, narrow: f64::from, widen: f64::from });
number!(i32 {
    rounding: 0.0,
    spacing: 0.0,
    narrow: |value: f64| value.round() as i32,
    widen: f64::from
});
number!(i64 {
    rounding: f64::EPSILON,
    spacing: 0.0,
    narrow: |value: f64| value.round() as i64,
    widen: |value| value as f64
});

/// The values that all ranks pass in one iteration.
pub struct Inputs {
    range: RangeInclusive<f64>,
    iteration: u64,
    ranks: usize,
}

impl Inputs {
    pub fn new(range: RangeInclusive<f64>, iteration: u64, ranks: usize) -> Self {
        Self { range, iteration, ranks }
    }

    /// Returns a function that gives the values of `rank`, one after another.
    fn generator<T: Number>(&self, rank: usize) -> impl FnMut() -> T + use<T> {
        let low = *self.range.start();
        let high = *self.range.end();
        let mut random = Rng::with_seed(self.iteration << u32::BITS | rank as u64);
        move || T::narrow(low + (high - low) * random.f64())
    }

    pub fn fill<T: Number>(&self, rank: usize, values: &mut [T]) {
        values.fill_with(self.generator(rank));
    }

    /// Checks the `sums` over all ranks. Each may have the rounding of any order of addition.
    pub fn check<T: Number>(&self, sums: &[T]) -> Result<()> {
        let mut generators = Vec::from_iter((0..self.ranks).map(|rank| self.generator::<T>(rank)));
        for (index, found) in sums.iter().map(|sum| sum.widen()).enumerate() {
            let mut sum = 0.0;
            let mut magnitude = 0.0;
            for next_value in &mut generators {
                let term = next_value().widen();
                sum += term;
                magnitude += term.abs();
            }
            let tolerance = self.ranks as f64 * (T::ROUNDING * magnitude + T::SPACING);
            let is_close = (found - sum).abs() <= tolerance;
            if !is_close {
                return Err(error::wrong_result(format!(
                    "element {index} is {found}, not about {sum}; if that overflows {}, narrow --range",
                    T::TYPE
                )));
            }
        }
        Ok(())
    }
}

#[test]
fn rounding_passes_and_a_wrong_sum_does_not() {
    let inputs = Inputs::new(-1.0..=1.0, 3, 2);
    let mut first = [0f32; 50];
    let mut second = [0f32; 50];
    inputs.fill(0, &mut first);
    inputs.fill(1, &mut second);
    let mut sums: Vec<_> = first.iter().zip(second).map(|(a, b)| a + b).collect();
    inputs.check(&sums).unwrap();
    for wrong in [sums[9] + 1e-4, f32::NAN] {
        sums[9] = wrong;
        assert!(inputs.check(&sums).unwrap_err().to_string().contains("element 9"));
    }
}
