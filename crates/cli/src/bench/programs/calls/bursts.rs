//! Times calls back to back.
//!
//! A *burst* is a number of calls that follow each other with nothing in between, so that a rank may run ahead. Each
//! has buffers of its own. All inputs are rewritten before the burst and all results are checked after it, so neither
//! counts towards the time. A call's time is that of its burst on the slowest rank, over the number of calls.

use std::fmt::Debug;
use std::iter::{repeat_n, repeat_with};
use std::time::Instant;

use allcomm::Result;

use crate::bench::peer::Peer;
use crate::bench::programs::steps::Figures;
use crate::bench::turns::{OUR_NAME, Session};
use crate::bench::values::Verdict;

/// The sizes of a burst's calls add up to no more than this, which keeps their buffers in a core's cache.
const BURST_BYTES: usize = 512 << 10;

/// Before anything is timed, each side uses up to this many sets of buffers. That maps all those of long or device calls.
const UNTIMED_CALLS: usize = 10;

/// Who makes a call.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Ours,
    /// The peer, in the way that has this index. This is chosen only while MPI is running.
    Peer(usize),
}

/// Whether a call blocks, or is started and at once awaited.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Blocking,
    Started,
}

/// Returns the ways of a peer that has just one.
pub fn one_way() -> Vec<String> {
    vec![Peer::Mpi.to_string()]
}

/// Returns the names of a peer's several `ways`.
pub fn names_of(ways: &[impl Debug]) -> Vec<String> {
    ways.iter().map(|way| format!("{way:?}").to_lowercase()).collect()
}

/// One call at one size, as both sides make it.
pub trait Workload {
    /// The input and the result of one call.
    type Buffers;

    /// A burst has at most this many calls.
    const MAX_BURST: usize = 100;

    /// Returns the names of the peer's ways to do the work. It gets the time of the fastest.
    fn ways(&self) -> Vec<String> {
        one_way()
    }

    /// All ranks call this together.
    fn allocate(&self) -> Result<Self::Buffers>;

    /// Writes the input of the call that has this `number`.
    fn fill(&mut self, side: Side, buffers: &mut Self::Buffers, number: usize) -> Result<()>;

    fn call(&mut self, side: Side, buffers: &mut Self::Buffers) -> Result<()>;

    /// Checks the whole result of the call that has this `number`.
    fn check(&mut self, side: Side, buffers: &mut Self::Buffers, number: usize) -> Verdict;
}

/// The measurement of one workload, which all ranks make together.
struct Bursts<'a, W: Workload> {
    session: Session<'a>,
    workload: W,
    /// There is a set for each call of the longest burst.
    buffers: Vec<W::Buffers>,
    /// The number of calls so far, by all sides.
    calls: usize,
}

impl<W: Workload> Bursts<'_, W> {
    /// Makes one burst of `len` calls, and returns this rank's time for each. It is an error if a call fails. A wrong
    /// result only goes into the `verdict`.
    fn burst(&mut self, side: Side, len: usize, verdict: &mut Verdict) -> Result<f64> {
        let Self { session, workload, .. } = self;
        let all_buffers = &mut self.buffers[..len];
        let first_number = self.calls;
        self.calls += len;
        for (buffers, number) in all_buffers.iter_mut().zip(first_number..) {
            workload.fill(side, buffers, number)?;
        }
        session.barrier.line_up();
        let start = Instant::now();
        for buffers in all_buffers.iter_mut() {
            workload.call(side, buffers)?;
        }
        let elapsed = start.elapsed();
        // A rank that went on to check would take bandwidth from those still in the burst.
        session.barrier.wait();
        for (buffers, number) in all_buffers.iter_mut().zip(first_number..) {
            if verdict.is_ok() {
                *verdict = workload.check(side, buffers, number);
            }
        }
        Ok(elapsed.as_secs_f64() / len as f64)
    }

    /// Returns the slowest rank's time for each of `calls` calls. Errors begin with the `context`.
    fn batch(&mut self, side: Side, calls: usize, context: &str) -> Result<Vec<f64>> {
        let job = self.session.job;
        let mut times = Vec::with_capacity(calls);
        let mut verdict = Ok(());
        while times.len() < calls {
            let len = self.buffers.len().min(calls - times.len());
            match self.burst(side, len, &mut verdict) {
                Ok(seconds) => times.extend(repeat_n(seconds, len)),
                Err(error) => job.abort(&error.during(context)),
            }
        }
        job.together(verdict).map_err(|error| error.during(context))?;
        job.maximize(&mut times);
        Ok(times)
    }
}

/// Times our side of a `workload` of so many `bytes`, and the peer's if the job has MPI. Errors begin with the `title`.
pub fn measure<W: Workload>(
    session: Session,
    workload: W,
    bytes: usize,
    title: &str,
) -> Result<Figures> {
    let mut sides = vec![Side::Ours];
    let mut names = vec![OUR_NAME.to_owned()];
    if session.job.has_mpi() {
        for (way, name) in workload.ways().into_iter().enumerate() {
            sides.push(Side::Peer(way));
            names.push(name);
        }
    }
    let contexts = Vec::from_iter(names.iter().map(|name| format!("{title} by {name}")));

    let longest_burst = (BURST_BYTES / bytes.max(1)).clamp(1, W::MAX_BURST);
    let buffers = repeat_with(|| workload.allocate()).take(longest_burst).collect();
    let buffers = session.job.together(buffers).map_err(|error| error.during(title))?;
    let mut bursts = Bursts { session, workload, buffers, calls: 0 };
    let mut batch = |index: usize, calls| bursts.batch(sides[index], calls, &contexts[index]);
    // The warm-up itself begins with one call that it ignores.
    if longest_burst > 1 {
        for index in 0..sides.len() {
            batch(index, longest_burst.min(UNTIMED_CALLS))?;
        }
    }
    session.take_turns(names, batch).map(Figures::new)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::barrier::Barrier;
    use crate::bench::values::Ramp;
    use crate::ranks::Ranks;

    /// This copies its input, except in the call that has a certain number.
    struct Forgetful {
        forgotten_input: Option<f64>,
    }

    impl Workload for Forgetful {
        type Buffers = [f64; 2];

        fn allocate(&self) -> Result<[f64; 2]> {
            Ok([0.0; 2])
        }

        fn fill(&mut self, _: Side, [input, _]: &mut [f64; 2], number: usize) -> Result<()> {
            *input = Ramp::of(0, number).first;
            Ok(())
        }

        fn call(&mut self, _: Side, [input, result]: &mut [f64; 2]) -> Result<()> {
            if self.forgotten_input != Some(*input) {
                *result = *input;
            }
            Ok(())
        }

        fn check(&mut self, _: Side, [_, result]: &mut [f64; 2], number: usize) -> Verdict {
            Ramp::of(0, number).check(&[*result], 0)
        }
    }

    #[test]
    fn one_stale_result_on_one_rank_fails_every_rank() {
        let outcome = Ranks { threads: Some(2) }.run(allcomm::Config::new(), |job, world| {
            let barrier = Barrier::new(job, &world)?;
            let session = Session { job, barrier: &barrier, world: &world, seconds: 0.0 };
            measure(session, Forgetful { forgotten_input: None }, 8, "a copy")?;
            // The first call lies inside a burst, and the second reuses buffers.
            for number in [3, UNTIMED_CALLS + 4] {
                let forgotten_input = (job.rank == 1).then_some(Ramp::of(0, number).first);
                let outcome = measure(session, Forgetful { forgotten_input }, 8, "a copy");
                let error = outcome.err().expect("a stale result passed").to_string();
                assert!(error.starts_with("a copy by allcomm: rank 1: wrong result"), "{error}");
            }
            Ok(())
        });
        outcome.unwrap();
    }
}
