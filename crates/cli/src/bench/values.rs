//! The inputs of each call, and the check of its result.
//!
//! An input is a ramp of whole numbers, and so is a sum of inputs. Every value stays below 2^53, so
//! any order of addition gives the same bits and a result is checked without a second array.

use allcomm::{Error, ErrorKind, Result};

use super::place::Place;

/// Calls after which the inputs repeat, and the gap between two ranks' first values.
const PERIOD: usize = 1 << 20;

/// Ranks differ in slope too, so that no shift of one's input looks like its neighbour's.
const SLOPES: usize = 16;

/// The values `first`, `first + step`, and so on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ramp {
    pub first: f64,
    pub step: f64,
}

impl Ramp {
    #[inline]
    fn at(self, index: usize) -> f64 {
        // An index fits, and from 32 bits the conversion vectorises on every x86-64.
        self.first + self.step * f64::from(index as i32)
    }

    fn first_mismatch(self, values: &[f64]) -> Option<usize> {
        let differs = |(index, &value): (usize, &f64)| value != self.at(index);
        // The pass that always runs has no early exit, so that it vectorises.
        let any = values.iter().enumerate().fold(false, |any, item| any | differs(item));
        if any { values.iter().enumerate().position(differs) } else { None }
    }
}

/// What every rank passes to one call. It differs from call to call, so a stale result is wrong.
pub struct Inputs {
    pub place: Place,
    /// The elements in a block.
    pub block: usize,
    pub call: usize,
}

impl Inputs {
    pub fn rank(&self) -> usize {
        self.place.rank
    }

    /// `rank`'s source, from the start of a block.
    pub fn of(&self, rank: usize, block: usize) -> Ramp {
        let step = 1 + rank % SLOPES;
        let first = 1 + self.call % PERIOD + rank * PERIOD + step * block * self.block;
        Ramp { first: first as f64, step: step as f64 }
    }

    /// The sum of all ranks' sources, from the start of a block.
    pub fn sum(&self, block: usize) -> Ramp {
        let ramps = (0..self.place.ranks).map(|rank| self.of(rank, block));
        ramps.fold(Ramp::default(), |a, b| Ramp { first: a.first + b.first, step: a.step + b.step })
    }

    /// Writes this rank's source.
    pub fn fill(&self, src: &mut [f64]) {
        let ramp = self.of(self.rank(), 0);
        src.iter_mut().enumerate().for_each(|(index, value)| *value = ramp.at(index));
    }

    /// Checks every element of `dst` against the ramp that is `expected` in its block.
    pub fn check(&self, dst: &[f64], expected: fn(&Self, usize) -> Ramp) -> Result<()> {
        for (block, values) in dst.chunks(self.block).enumerate() {
            let ramp = expected(self, block);
            if let Some(index) = ramp.first_mismatch(values) {
                let found = values[index];
                let expected = ramp.at(index);
                let index = block * self.block + index;
                let message = format!("wrong result: element {index} is {found}, not {expected}");
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }
}
