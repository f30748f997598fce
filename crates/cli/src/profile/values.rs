//! Seeded inputs, and the check of their sum.

use allcomm::{Element, Error, ErrorKind, Result};
use fastrand::Rng;
use half::{bf16, f16};

pub trait Number: Element {
    /// The relative error of one rounding, and the spacing of the smallest values.
    const ERRORS: [f64; 2];
    fn narrow(value: f64) -> Self;
    fn widen(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $errors:expr, $narrow:expr, $widen:expr;)*) => {$(
        impl Number for $type {
            const ERRORS: [f64; 2] = $errors;

            fn narrow(value: f64) -> Self {
                $narrow(value)
            }

            fn widen(self) -> f64 {
                $widen(self)
            }
        }
    )*};
}

// The check's own sum is in f64, so no type is judged more finely than that.
numbers! {
    f16: [1e-3, 6e-8], f16::from_f64, f16::to_f64;
    bf16: [8e-3, 1e-40], bf16::from_f64, bf16::to_f64;
    f32: [1.2e-7, 2e-45], |value| value as f32, f64::from;
    f64: [f64::EPSILON, 0.0], f64::from, f64::from;
    i32: [0.0, 0.0], |value: f64| value.round() as i32, f64::from;
    i64: [f64::EPSILON, 0.0], |value: f64| value.round() as i64, |value| value as f64;
}

/// What all ranks pass in one iteration.
pub struct Inputs {
    range: [f64; 2],
    iteration: u64,
    ranks: usize,
}

impl Inputs {
    pub fn new(range: [f64; 2], iteration: u64, ranks: usize) -> Self {
        Self { range, iteration, ranks }
    }

    fn stream<T: Number>(&self, rank: usize) -> impl FnMut() -> T + use<T> {
        let [low, high] = self.range;
        let mut random = Rng::with_seed(self.iteration << 32 | rank as u64);
        move || T::narrow(low + (high - low) * random.f64())
    }

    pub fn fill<T: Number>(&self, rank: usize, values: &mut [T]) {
        values.fill_with(self.stream(rank));
    }

    /// Allows each sum the rounding of any order of addition.
    pub fn check<T: Number>(&self, sums: &[T]) -> Result<()> {
        let mut streams: Vec<_> = (0..self.ranks).map(|rank| self.stream::<T>(rank)).collect();
        for (index, found) in sums.iter().map(|sum| sum.widen()).enumerate() {
            let terms = streams.iter_mut().map(|next| next().widen());
            let (sum, magnitude) =
                terms.fold((0.0, 0.0), |(sum, size), x| (sum + x, size + x.abs()));
            let is_close = (found - sum).abs()
                <= self.ranks as f64 * (T::ERRORS[0] * magnitude + T::ERRORS[1]);
            if !is_close {
                let message = format!(
                    "element {index} is {found}, not about {sum}; if that overflows {}, narrow --range",
                    T::TYPE
                );
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }
}

#[test]
fn rounding_passes_and_a_wrong_sum_does_not() {
    let inputs = Inputs::new([-1.0, 1.0], 3, 2);
    let mut ranks = [[0f32; 50]; 2];
    ranks.iter_mut().enumerate().for_each(|(rank, values)| inputs.fill(rank, values));
    let mut sums: Vec<_> = ranks[0].iter().zip(ranks[1]).map(|(a, b)| a + b).collect();
    inputs.check(&sums).unwrap();
    for wrong in [sums[9] + 1e-4, f32::NAN] {
        sums[9] = wrong;
        assert!(inputs.check(&sums).unwrap_err().to_string().contains("element 9"));
    }
}
