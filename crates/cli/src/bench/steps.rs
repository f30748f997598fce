//! Times the steps of a program that writes what it sends, communicates, and reads what it has received.

use std::time::Instant;

use allcomm::{Communicator, Result, Route};

use super::barrier::Barrier;
use super::machine::Machine;
use super::measure::{Timing, take_turns};
use super::peer::ArrayKind;
use super::report::{Report, Row};
use crate::job::Job;

/// Ways of communicating are numbered from ours, and the others are MPI's.
pub trait Steps {
    fn ways(&self) -> Vec<String>;

    /// Takes step `number` in that `way`, and returns the verdict on what it received. Its communication is what it
    /// passes to `timed`.
    fn step(
        &mut self,
        way: usize,
        number: u64,
        timed: impl FnMut(&mut dyn FnMut() -> Result<()>),
    ) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// The ranks are lined up before the communication, and only that is timed.
    OneByOne,
    /// Whole steps follow each other, and are timed with their writing and reading.
    BackToBack,
}

/// Ours, and then the fastest of MPI's, with the name of that if it had a choice.
pub fn measure(
    job: &Job,
    barrier: &Barrier,
    steps: &mut impl Steps,
    pace: Pace,
    seconds: f64,
) -> Result<(Vec<Timing>, Option<String>)> {
    let mut number = 0;
    let mut timings = take_turns(job, steps.ways(), seconds, |way, calls| {
        let mut times = Vec::with_capacity(calls);
        let mut verdict = Ok(());
        let run = |communicate: &mut dyn FnMut() -> Result<()>| {
            communicate().unwrap_or_else(|error| job.abort(&error));
        };
        barrier.line_up();
        let start = Instant::now();
        for _ in 0..calls {
            number += 1;
            verdict = verdict.and(match pace {
                Pace::BackToBack => steps.step(way, number, run),
                Pace::OneByOne => steps.step(way, number, |communicate| {
                    barrier.line_up();
                    let start = Instant::now();
                    run(communicate);
                    times.push(start.elapsed().as_secs_f64());
                    barrier.wait();
                }),
            });
        }
        times.resize(calls, start.elapsed().as_secs_f64() / calls as f64);
        job.together(verdict)?;
        job.maximize(&mut times);
        Ok(times)
    })?;
    let had_choice = timings.len() > 2;
    timings[1..].sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    timings.truncate(2);
    let way = timings.get_mut(1).map(|fastest| std::mem::replace(&mut fastest.name, "mpi".into()));
    Ok((timings, way.filter(|_| had_choice)))
}

/// The route of host messages and halos, which is that of host collectives. Collective.
pub fn route(world: &Communicator) -> Result<Route> {
    world.all_reduce_scalar(0u8, allcomm::Op::Sum)?;
    Ok(world.stats().last_route().expect("a call has just completed"))
}

pub fn report(job: &Job, world: &Communicator, seconds: f64, rows: Vec<Row>) -> Report {
    let not_run =
        job.meeting().map(|_| ("mpi".into(), "the ranks are threads, so there is no MPI".into()));
    Report::new(
        Machine::describe(job, world, None),
        (ArrayKind::Host, seconds),
        rows,
        not_run.into_iter().collect(),
    )
}
