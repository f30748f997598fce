//! The inputs of each call, and the check of its result.
//!
//! An input is a ramp of whole numbers, and so is a sum of inputs. Every value stays below 2^53, so
//! any order of addition gives the same bits and a result is checked without a second array.

use std::ops::Range;

use allcomm::{Error, Result};

use super::place::Place;
use crate::error;

/// The inputs repeat after this many calls. It is also the gap between two ranks' first values.
const PERIOD: usize = 1 << 20;

/// The ranks have this many different slopes, so that no shift of one's input looks like its neighbour's.
const SLOPES: usize = 16;

/// The outcome of checking a result. A wrong one stops no rank, so that the ranks stay in step
/// until they have pooled their verdicts.
pub type Verdict = Result<()>;

/// A ramp has the values `first`, `first + step`, and so on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ramp {
    pub first: f64,
    pub step: f64,
}

impl Ramp {
    /// Returns the input of `rank` to the `call` of this number.
    pub fn of(rank: usize, call: usize) -> Self {
        let first = 1 + call % PERIOD + rank * PERIOD;
        Self { first: first as f64, step: (1 + rank % SLOPES) as f64 }
    }

    /// Returns the sum of the inputs of these `ranks` to a `call`.
    pub fn sum_of(ranks: Range<usize>, call: usize) -> Self {
        let mut sum = Self::default();
        for rank in ranks {
            let ramp = Self::of(rank, call);
            sum.first += ramp.first;
            sum.step += ramp.step;
        }
        sum
    }

    /// Returns the ramp without its first `count` values.
    pub fn skip(self, count: usize) -> Self {
        Self { first: self.at(count), ..self }
    }

    pub fn write(self, values: &mut [f64]) {
        for (index, value) in values.iter_mut().enumerate() {
            *value = self.at(index);
        }
    }

    /// Checks that `values` are on the ramp. They are the part of a result from the index `start` on.
    pub fn check(self, values: &[f64], start: usize) -> Verdict {
        let Some(index) = self.first_mismatch(values) else { return Ok(()) };
        Err(wrong_element(start + index, values[index], self.at(index)))
    }

    #[inline]
    pub fn at(self, index: usize) -> f64 {
        // An index fits, and from 32 bits the conversion vectorises on every x86-64.
        self.first + self.step * f64::from(index as i32)
    }

    fn first_mismatch(self, values: &[f64]) -> Option<usize> {
        // The pass that always runs has no early exit, so that it vectorises.
        let mut any_differs = false;
        for (index, &value) in values.iter().enumerate() {
            any_differs |= value != self.at(index);
        }
        if !any_differs {
            return None;
        }
        (0..values.len()).find(|&index| values[index] != self.at(index))
    }
}

pub fn wrong_element(index: usize, value: f64, expected: f64) -> Error {
    error::wrong_result(format!("wrong result: element {index} is {value}, not {expected}"))
}

/// What every rank passes to one call. It differs from call to call, so a stale result is wrong.
pub struct Inputs {
    pub place: Place,
    /// The number of elements in a block.
    pub block_len: usize,
    /// The call's number.
    pub call: usize,
}

impl Inputs {
    /// Returns the values in the source of `rank`, from the start of a `block` on.
    pub fn of(&self, rank: usize, block: usize) -> Ramp {
        Ramp::of(rank, self.call).skip(block * self.block_len)
    }

    /// Returns the values in this rank's whole source.
    pub fn own(&self) -> Ramp {
        self.of(self.place.rank, 0)
    }

    /// Returns the sum of all ranks' sources, from the start of a `block` on.
    pub fn sum(&self, block: usize) -> Ramp {
        Ramp::sum_of(0..self.place.ranks, self.call).skip(block * self.block_len)
    }

    /// Writes this rank's source.
    pub fn fill(&self, src: &mut [f64]) {
        self.own().write(src);
    }

    /// Checks every element of `dst` against the ramp that is `expected` in its block.
    pub fn check(&self, dst: &[f64], expected: impl Fn(usize) -> Ramp) -> Verdict {
        for (block, values) in dst.chunks(self.block_len).enumerate() {
            expected(block).check(values, block * self.block_len)?;
        }
        Ok(())
    }
}
