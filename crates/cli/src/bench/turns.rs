//! How the contenders share the time.
//!
//! They take turns in batches of calls, so that a drift in the machine's speed falls on all alike.
//! A call takes as long as its slowest rank, and a contender's figure is the median of its calls.

use std::time::Instant;

use allcomm::{Communicator, Op, Result, Route};

use super::barrier::Barrier;
use crate::job::Job;

/// Each contender runs this many batches, so this is also the fewest calls behind a figure.
pub const ROUNDS: usize = 7;

/// A batch has at most this many calls, which bounds the memory for their times.
const MAX_BATCH: usize = 1 << 20;

/// The warm-up trusts its estimate for a batch that is up to this many times as long as its own.
const MAX_EXTRAPOLATION: usize = 4;

/// The report calls our own contender by this name.
pub const OUR_NAME: &str = "allcomm";

/// A contender's figure.
pub struct Timing {
    pub name: String,
    pub seconds: f64,
    pub calls: usize,
}

/// What one rank needs for all of a launch's measurements. All ranks take the same decisions in it.
#[derive(Clone, Copy)]
pub struct Session<'a> {
    pub job: &'a Job<'a>,
    pub barrier: &'a Barrier<'a>,
    pub world: &'a Communicator,
    /// The time to spend on each contender at each size, filling and checking included.
    pub seconds: f64,
}

impl Session<'_> {
    /// Times the contenders that have these `names`. `batch(index, calls)` makes that many calls of
    /// one of them, and returns the slowest rank's time for each.
    pub fn take_turns(
        self,
        names: Vec<String>,
        mut batch: impl FnMut(usize, usize) -> Result<Vec<f64>>,
    ) -> Result<Vec<Timing>> {
        let mut batch_sizes = Vec::new();
        for index in 0..names.len() {
            batch_sizes.push(self.warm_up(|calls| batch(index, calls))?);
        }
        let mut times = vec![Vec::new(); names.len()];
        for _ in 0..ROUNDS {
            for (index, &calls) in batch_sizes.iter().enumerate() {
                times[index].extend(batch(index, calls)?);
            }
        }
        let mut timings = Vec::new();
        for (name, mut times) in names.into_iter().zip(times) {
            timings.push(Timing { name, seconds: median(&mut times), calls: times.len() });
        }
        Ok(timings)
    }

    /// Finds the route of host messages and halos, which is that of host collectives. It is collective.
    pub fn host_route(self) -> Result<Route> {
        self.world.all_reduce_scalar(0u8, Op::Sum)?;
        Ok(self.world.stats().last_route().expect("a call has just completed"))
    }

    /// Runs ever longer batches, and returns how many calls fit in one round's share of the time.
    fn warm_up(self, mut batch: impl FnMut(usize) -> Result<Vec<f64>>) -> Result<usize> {
        let share = self.seconds / ROUNDS as f64;
        // The first call connects ranks and faults pages in, so its time says nothing.
        batch(1)?;
        let mut calls = 1;
        loop {
            let start = Instant::now();
            batch(calls)?;
            let mut elapsed = [start.elapsed().as_secs_f64()];
            self.job.maximize(&mut elapsed);
            let fitting = ((calls as f64 * share / elapsed[0]) as usize).clamp(1, MAX_BATCH);
            if fitting <= MAX_EXTRAPOLATION * calls {
                return Ok(fitting);
            }
            calls *= 2;
        }
    }
}

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[test]
fn the_median_ignores_outliers() {
    assert_eq!(median(&mut [900.0, 1.0, 2.0]), 2.0);
    assert_eq!(median(&mut [900.0, 1.0, 2.0, 3.0]), 2.5);
}
