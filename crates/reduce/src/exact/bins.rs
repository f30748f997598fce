//! Sums values of any magnitudes in a table with one integer for each sign and exponent, after
//! Radford Neal's large superaccumulator. A value costs one addition to memory, and no shift.

use std::iter::zip;

use super::accumulator::{Accumulator, FRACTION_BITS, significand, unit_of};
use super::split::{LINE, prefetch_next_block};

/// The number of values that the exponent field of an `f64` can have.
const EXPONENTS: usize = 1 << 11;

/// Sums of significands, indexed by the bits above the fraction. There is one bank: a second
/// overflows the L1 cache, which cost wide data more than it saved on runs of one exponent.
pub(super) struct Bins([u64; 2 * EXPONENTS]);

impl Bins {
    /// The fewest terms that repay clearing the table and draining it.
    pub const MIN_TERMS: usize = 8192;

    pub fn new() -> Self {
        Self([0; 2 * EXPONENTS])
    }

    /// Adds finite `values`. What a bin can't hold goes to `total`.
    #[inline(always)]
    pub fn add(&mut self, total: &mut Accumulator, values: &[f64]) {
        let (lines, tail) = values.as_chunks::<LINE>();
        for line in lines {
            prefetch_next_block(line);
            for (&value, significand) in zip(line, line.map(significand)) {
                let index = (value.to_bits() >> FRACTION_BITS) as usize;
                let (sum, wrapped) = self.0[index].overflowing_add(significand);
                self.0[index] = sum;
                if wrapped {
                    carry_out(total, index);
                }
            }
        }
        for &value in tail {
            total.add_value(value);
        }
    }

    pub fn drain_into(&self, total: &mut Accumulator) {
        for (index, &sum) in self.0.iter().enumerate().filter(|&(_, &sum)| sum != 0) {
            add_bin(total, index, sum.into());
        }
    }
}

#[cold]
fn carry_out(total: &mut Accumulator, index: usize) {
    add_bin(total, index, 1 << u64::BITS);
}

fn add_bin(total: &mut Accumulator, index: usize, sum: i128) {
    let signed = if index < EXPONENTS { sum } else { -sum };
    total.add_scaled(signed, unit_of((index % EXPONENTS) as u32));
}
