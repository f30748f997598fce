//! A stand-in for the `allcomm` crate's communicator, over plain MPI, with the calls that all examples make.

use std::io::{Error, Result};
use std::ops::Range;

use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::traits::{Communicator as _, CommunicatorCollectives};

pub enum Op {
    Sum,
}

/// `MPI_COMM_WORLD`. Dropping it finalizes MPI.
pub struct Communicator {
    universe: Universe,
}

impl Communicator {
    pub fn init() -> Result<Self> {
        let universe = mpi::initialize().ok_or_else(|| Error::other("MPI can't be started"))?;
        Ok(Self { universe })
    }

    pub fn rank(&self) -> usize {
        self.universe.world().rank() as usize
    }

    pub fn size(&self) -> usize {
        self.universe.world().size() as usize
    }

    pub fn all_reduce_scalar(&self, value: f64, _: Op) -> Result<f64> {
        let mut total = 0.0;
        self.universe.world().all_reduce_into(&value, &mut total, SystemOperation::sum());
        Ok(total)
    }
}

/// The part of an axis of so many `cells` that the rank at this `coordinate` gets, out of so many `ranks`.
pub fn share(cells: usize, coordinate: usize, ranks: usize) -> Range<usize> {
    let start = |coordinate: usize| coordinate * (cells / ranks) + coordinate.min(cells % ranks);
    start(coordinate)..start(coordinate + 1)
}
