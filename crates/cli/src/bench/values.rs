//! The inputs of each call, and the check of its result.
//!
//! An input is a ramp of whole numbers, and so is a sum of inputs. Every value stays below 2^53, so
//! any order of addition gives the same bits and a result is checked without a second array.

use allcomm::{Error, ErrorKind, Result};

use super::collectives::Case;

/// Calls after which the inputs repeat, and the gap between two ranks' first values.
const PERIOD: usize = 1 << 20;

/// Ranks differ in slope too, so that no shift of one's input looks like its neighbour's.
const SLOPES: usize = 16;

/// The values `first`, `first + step`, and so on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ramp {
    first: f64,
    step: f64,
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
pub struct Inputs<'a> {
    case: &'a Case,
    call: usize,
}

impl<'a> Inputs<'a> {
    pub fn new(case: &'a Case, call: usize) -> Self {
        Self { case, call }
    }

    pub fn rank(&self) -> usize {
        self.case.place.rank
    }

    /// `rank`'s source, from the start of a block.
    pub fn of(&self, rank: usize, block: usize) -> Ramp {
        let step = 1 + rank % SLOPES;
        let first = 1 + self.call % PERIOD + rank * PERIOD + step * block * self.case.block;
        Ramp { first: first as f64, step: step as f64 }
    }

    /// The sum of all ranks' sources, from the start of a block.
    pub fn sum(&self, block: usize) -> Ramp {
        let ramps = (0..self.case.place.ranks).map(|rank| self.of(rank, block));
        ramps.fold(Ramp::default(), |a, b| Ramp { first: a.first + b.first, step: a.step + b.step })
    }

    /// Writes this rank's source.
    pub fn fill(&self, src: &mut [f64]) {
        let ramp = self.of(self.rank(), 0);
        src.iter_mut().enumerate().for_each(|(index, value)| *value = ramp.at(index));
    }

    /// Checks every element of this rank's destination.
    pub fn check(&self, dst: &[f64]) -> Result<()> {
        for (block, values) in dst.chunks(self.case.block).enumerate() {
            let ramp = (self.case.collective.expected)(self, block);
            if let Some(index) = ramp.first_mismatch(values) {
                let (found, expected) = (values[index], ramp.at(index));
                let index = block * self.case.block + index;
                let message = format!("wrong result: element {index} is {found}, not {expected}");
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::collectives::{Collective, Place};

    const RANKS: usize = 3;

    fn case(name: &str, rank: usize) -> Case {
        Case::new(Collective::named(name).unwrap(), 240, Place { rank, ranks: RANKS }).unwrap()
    }

    fn sources(name: &str, call: usize) -> [Vec<f64>; RANKS] {
        std::array::from_fn(|rank| {
            let case = case(name, rank);
            let mut src = vec![0.0; case.lens()[0]];
            Inputs::new(&case, call).fill(&mut src);
            src
        })
    }

    fn sum(sources: &[Vec<f64>]) -> Vec<f64> {
        (0..sources[0].len()).map(|i| sources.iter().map(|src| src[i]).sum()).collect()
    }

    #[test]
    fn only_the_right_result_of_this_call_passes() {
        let results = [
            ("all-reduce", sum(&sources("all-reduce", 5))),
            ("all-gather", sources("all-gather", 5).concat()),
            ("reduce-scatter", sum(&sources("reduce-scatter", 5))[10..20].to_vec()),
            ("broadcast", sources("broadcast", 5)[0].clone()),
        ];
        for (name, right) in results {
            let case = case(name, 1);
            let inputs = Inputs::new(&case, 5);
            assert_eq!(right.len(), case.lens()[1], "{name}");
            inputs.check(&right).unwrap();
            assert!(Inputs::new(&case, 6).check(&right).is_err(), "{name}: a stale result passed");
            for index in 0..right.len() {
                for value in [right[index].next_up(), f64::NAN] {
                    let mut wrong = right.clone();
                    wrong[index] = value;
                    let error = inputs.check(&wrong).unwrap_err().to_string();
                    assert!(error.contains(&format!("element {index} is")), "{name}: {error}");
                }
            }
        }
    }
}
