//! Times the contenders on one case.
//!
//! They take turns in batches, so that a drift in the machine's speed falls on all alike. Before
//! each call the inputs are rewritten, as a solver would, and the ranks are lined up; after it, the
//! whole result is checked. A call takes as long as its slowest rank, and the figure is the median.

use std::time::Instant;

use allcomm::Result;
use allcomm_types::units::Bytes;

use super::arrays::Arrays;
use super::barrier::Barrier;
use super::collectives::Case;
use super::contenders::Entry;
use crate::job::Job;

/// The batches that each contender runs, and so the fewest calls behind a figure.
const ROUNDS: usize = 7;

/// The most calls in a batch, which bounds the memory for their times.
const MAX_BATCH: usize = 1 << 20;

/// A contender's figure.
pub struct Timing {
    pub name: String,
    pub seconds: f64,
    pub calls: usize,
}

/// Spends about `seconds` on each of the contenders with these `names`. `batch` makes so many calls of one, and gives
/// the slowest rank's time for each.
pub fn take_turns(
    job: &Job,
    names: Vec<String>,
    seconds: f64,
    mut batch: impl FnMut(usize, usize) -> Result<Vec<f64>>,
) -> Result<Vec<Timing>> {
    let warm_up = |index| warm_up(job, seconds / ROUNDS as f64, |calls| batch(index, calls));
    let sizes: Vec<_> = (0..names.len()).map(warm_up).collect::<Result<_>>()?;
    let mut times = vec![Vec::new(); names.len()];
    for _ in 0..ROUNDS {
        for (index, (&calls, times)) in sizes.iter().zip(&mut times).enumerate() {
            times.extend(batch(index, calls)?);
        }
    }
    let timing = |(name, mut times): (String, Vec<f64>)| Timing {
        name,
        seconds: median(&mut times),
        calls: times.len(),
    };
    Ok(names.into_iter().zip(times).map(timing).collect())
}

/// Runs ever longer batches, and returns how many calls fit in `seconds`.
fn warm_up(
    job: &Job,
    seconds: f64,
    mut batch: impl FnMut(usize) -> Result<Vec<f64>>,
) -> Result<usize> {
    // The first call connects ranks and faults pages in, so its time says nothing.
    batch(1)?;
    let mut calls = 1;
    loop {
        let start = Instant::now();
        batch(calls)?;
        let mut elapsed = [start.elapsed().as_secs_f64()];
        job.maximize(&mut elapsed);
        let fit = ((calls as f64 * seconds / elapsed[0]) as usize).clamp(1, MAX_BATCH);
        if fit <= 4 * calls {
            return Ok(fit);
        }
        calls *= 2;
    }
}

/// All ranks make one together, and take the same decisions in it.
pub struct Measurement<'a> {
    job: &'a Job<'a>,
    barrier: &'a Barrier<'a>,
    case: &'a Case,
    arrays: &'a mut Arrays,
    /// The calls so far, by all contenders.
    calls: usize,
}

impl<'a> Measurement<'a> {
    pub fn new(
        job: &'a Job<'a>,
        barrier: &'a Barrier<'a>,
        case: &'a Case,
        arrays: &'a mut Arrays,
    ) -> Self {
        Self { job, barrier, case, arrays, calls: 0 }
    }

    /// Spends about `seconds` on each contender, filling and checking included.
    pub fn run(mut self, entries: &mut [Entry], seconds: f64) -> Result<Vec<Timing>> {
        let names = entries.iter().map(|entry| entry.name.clone()).collect();
        take_turns(self.job, names, seconds, |index, calls| self.batch(&mut entries[index], calls))
    }

    /// The slowest rank's time for each of `calls` calls.
    fn batch(&mut self, entry: &mut Entry, calls: usize) -> Result<Vec<f64>> {
        let mut times = Vec::with_capacity(calls);
        let mut verdict = Ok(());
        let context = format!(
            "{} of {} by {}",
            self.case.collective.name,
            Bytes(self.case.bytes),
            entry.name
        );
        for _ in 0..calls {
            match self.call(entry) {
                Ok((seconds, checked)) => {
                    times.push(seconds);
                    verdict = verdict.and(checked);
                }
                Err(error) => self.job.abort(&error.during(&context)),
            }
        }
        self.job.together(verdict).map_err(|error| error.during(&context))?;
        self.job.maximize(&mut times);
        Ok(times)
    }

    /// This rank's time for one call, and the verdict on its result.
    fn call(&mut self, entry: &mut Entry) -> Result<(f64, Result<()>)> {
        self.calls += 1;
        let inputs = self.case.inputs(self.calls);
        let arrays = entry.arrays.as_mut().unwrap_or(self.arrays);
        arrays.fill(&inputs)?;
        self.barrier.line_up();
        let start = Instant::now();
        entry.contender.call(arrays)?;
        let elapsed = start.elapsed();
        // A rank that went on to check would take bandwidth from those still in the call.
        self.barrier.wait();
        let verdict = match entry.contender.is_reference() {
            true => Ok(()),
            false => arrays.check(&inputs, self.case.collective.expected)?,
        };
        Ok((elapsed.as_secs_f64(), verdict))
    }
}

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::bench::collectives::Collective;
    use crate::bench::contenders::{Contender, PlainMpi};
    use crate::bench::place::Place;

    /// A correct all-reduce, after which `meddle` gets the call's number and the result.
    struct Meddler<F> {
        plain: PlainMpi,
        calls: usize,
        meddle: F,
    }

    impl<F: FnMut(usize, &mut [f64])> Contender for Meddler<F> {
        fn call(&mut self, arrays: &mut Arrays) -> Result<()> {
            self.plain.call(arrays)?;
            self.calls += 1;
            (self.meddle)(self.calls, arrays.on_host()[1]);
            Ok(())
        }
    }

    fn measure_where_rank_1(mut meddle: impl FnMut(usize, &mut [f64])) -> Result<Vec<Timing>> {
        let _world = allcomm::init().unwrap();
        let job = Job::of_processes().unwrap();
        let barrier = Barrier::new(&job);
        let case =
            Case::new(Collective::named("all-reduce").unwrap(), 80, Place::of(&job)).unwrap();
        let meddle = |call, dst: &mut [f64]| {
            if case.place.rank == 1 {
                meddle(call, dst);
            }
        };
        let entry = Entry::new("meddler", Meddler { plain: PlainMpi(case), calls: 0, meddle });
        let mut arrays = Arrays::new(case.lens(), None).unwrap();
        let timings = Measurement::new(&job, &barrier, &case, &mut arrays).run(&mut [entry], 0.0);
        barrier.free();
        timings
    }

    #[test]
    fn one_wrong_element_of_one_call_fails_every_rank() {
        allcomm_launch::Job::new(3).test(|| {
            let outcome = measure_where_rank_1(|call, dst| dst[9] += f64::from(call == 5));
            let error = outcome.err().unwrap().to_string();
            let start = "all-reduce of 80 B by meddler: rank 1: wrong result: element 9 is";
            assert!(error.starts_with(start), "{error}");
        });
    }

    #[test]
    fn a_call_takes_as_long_as_its_slowest_rank() {
        allcomm_launch::Job::new(2).test(|| {
            let delay = Duration::from_millis(5);
            let timings = measure_where_rank_1(|_, _| thread::sleep(delay)).unwrap();
            assert_eq!(timings[0].calls, ROUNDS);
            assert!(timings[0].seconds >= delay.as_secs_f64());
        });
    }

    #[test]
    fn the_median_ignores_outliers() {
        assert_eq!(median(&mut [900.0, 1.0, 2.0]), 2.0);
        assert_eq!(median(&mut [900.0, 1.0, 2.0, 3.0]), 2.5);
    }
}
