//! Times blocking calls, one at a time.
//!
//! Before each call the inputs are rewritten, as a solver would, and the ranks are lined up. After
//! it, the whole result is checked.

use std::time::Instant;

use allcomm::Result;

use super::arrays::Arrays;
use super::case::Case;
use super::contenders::Entry;
use super::turns::{Session, Timing};
use super::values::Verdict;

/// The measurement of one case, which all ranks make together.
pub struct Measurement<'a> {
    session: Session<'a>,
    case: &'a Case,
    arrays: &'a mut Arrays,
    /// The number of calls so far, by all contenders.
    calls: usize,
}

/// What one rank learns from one call.
struct Sample {
    seconds: f64,
    verdict: Verdict,
}

impl<'a> Measurement<'a> {
    pub fn new(session: Session<'a>, case: &'a Case, arrays: &'a mut Arrays) -> Self {
        Self { session, case, arrays, calls: 0 }
    }

    pub fn run(mut self, entries: &mut [Entry]) -> Result<Vec<Timing>> {
        let names = entries.iter().map(|entry| entry.name.clone()).collect();
        self.session.take_turns(names, |index, calls| self.batch(&mut entries[index], calls))
    }

    /// Returns the slowest rank's time for each of `calls` calls.
    fn batch(&mut self, entry: &mut Entry, calls: usize) -> Result<Vec<f64>> {
        let job = self.session.job;
        let context = format!("{} by {}", self.case, entry.name);
        let mut times = Vec::with_capacity(calls);
        let mut verdict = Ok(());
        for _ in 0..calls {
            let sample = match self.call(entry) {
                Ok(sample) => sample,
                Err(error) => job.abort(&error.during(&context)),
            };
            times.push(sample.seconds);
            verdict = verdict.and(sample.verdict);
        }
        job.together(verdict).map_err(|error| error.during(&context))?;
        job.maximize(&mut times);
        Ok(times)
    }

    fn call(&mut self, entry: &mut Entry) -> Result<Sample> {
        self.calls += 1;
        let inputs = self.case.inputs(self.calls);
        let arrays = entry.own_arrays.as_mut().unwrap_or(self.arrays);
        arrays.fill(&inputs)?;
        self.session.barrier.line_up();
        let start = Instant::now();
        entry.contender.call(arrays)?;
        let elapsed = start.elapsed();
        // A rank that went on to check would take bandwidth from those still in the call.
        self.session.barrier.wait();
        let verdict = if entry.contender.is_reference() {
            Ok(())
        } else {
            arrays.check(&inputs, |block| self.case.expected(&inputs, block))?
        };
        Ok(Sample { seconds: elapsed.as_secs_f64(), verdict })
    }
}

#[cfg(all(test, feature = "mpi"))]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::bench::barrier::Barrier;
    use crate::bench::case::Timed;
    use crate::bench::contenders::{Contender, PlainMpi};
    use crate::bench::place::Place;
    use crate::bench::turns::ROUNDS;
    use crate::job::Job;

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
            (self.meddle)(self.calls, arrays.on_host().dst);
            Ok(())
        }
    }

    fn measure_where_rank_1(mut meddle: impl FnMut(usize, &mut [f64])) -> Result<Vec<Timing>> {
        let world = allcomm::init().unwrap();
        let job = Job::of_mpi().unwrap();
        let barrier = Barrier::new(&job, &world).unwrap();
        let case = Case::new(Timed::AllReduce, 80, Place::of(&job)).unwrap();
        let meddle = |call, dst: &mut [f64]| {
            if case.place.rank == 1 {
                meddle(call, dst);
            }
        };
        let entry = Entry::new("meddler", Meddler { plain: PlainMpi(case), calls: 0, meddle });
        let mut arrays = Arrays::host(case.lens).unwrap();
        let session = Session { job: &job, barrier: &barrier, world: &world, seconds: 0.0 };
        Measurement::new(session, &case, &mut arrays).run(&mut [entry])
    }

    #[test]
    fn mpi_one_wrong_element_of_one_call_fails_every_rank() {
        allcomm_launch::Job::new(3).test(|| {
            let outcome = measure_where_rank_1(|call, dst| dst[9] += f64::from(call == 5));
            let error = outcome.err().unwrap().to_string();
            let start = "all-reduce of 80 B by meddler: rank 1: wrong result: element 9 is";
            assert!(error.starts_with(start), "{error}");
        });
    }

    #[test]
    fn mpi_a_call_takes_as_long_as_its_slowest_rank() {
        allcomm_launch::Job::new(2).test(|| {
            let delay = Duration::from_millis(5);
            let timings = measure_where_rank_1(|_, _| thread::sleep(delay)).unwrap();
            assert_eq!(timings[0].calls, ROUNDS);
            assert!(timings[0].seconds >= delay.as_secs_f64());
        });
    }
}
