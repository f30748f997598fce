//! Times the steps of a program that writes what it sends, communicates, and reads what it has
//! received. The benchmarks of messages, halos and composite calls are such programs.

use std::mem;
use std::time::Instant;

use allcomm::{Communicator, Result, Route, Stream};

use crate::bench::machine::Machine;
use crate::bench::peer::{ArrayKind, Peer};
use crate::bench::report::{Report, Row, Title};
use crate::bench::turns::{OUR_NAME, Session, Timing};
use crate::bench::values::Verdict;

/// Who does a step's communication: allcomm, or MPI in one of its ways.
#[derive(Clone, Copy)]
pub enum Library<MpiWay> {
    Ours,
    /// This is chosen only while MPI is running.
    Mpi(MpiWay),
}

/// A program that repeats one step.
pub trait Steps {
    /// The ways to do the step's communication with MPI, or `()` if there is just one.
    type MpiWay: Copy + 'static;
    const MPI_WAYS: &'static [Self::MpiWay];

    /// Returns the name of a way, for the report and for errors.
    fn name_of(_way: Self::MpiWay) -> String {
        Peer::Mpi.to_string()
    }

    /// Takes the step of this `number`, and checks what it has received. It communicates inside
    /// [`Timer::communicate`].
    fn step(&mut self, library: Library<Self::MpiWay>, number: u64, timer: &mut Timer) -> Verdict;
}

pub fn name_of<S: Steps>(library: Library<S::MpiWay>) -> String {
    match library {
        Library::Ours => OUR_NAME.into(),
        Library::Mpi(way) => S::name_of(way),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// The ranks are lined up before the communication, and only that is timed.
    OneByOne,
    /// Whole steps follow each other, and are timed with their writing and reading.
    BackToBack,
}

/// Takes the times of one batch of steps.
pub struct Timer<'a> {
    session: Session<'a>,
    pace: Pace,
    times: Vec<f64>,
}

impl Timer<'_> {
    /// Makes the `call` with which a step communicates. If it fails, the job ends.
    #[inline]
    pub fn communicate(&mut self, call: impl FnOnce() -> Result<()>) {
        let mut start = None;
        if self.pace == Pace::OneByOne {
            self.session.barrier.line_up();
            start = Some(Instant::now());
        }
        if let Err(error) = call() {
            self.session.job.abort(&error);
        }
        if let Some(start) = start {
            self.times.push(start.elapsed().as_secs_f64());
            self.session.barrier.wait();
        }
    }
}

pub struct Figures {
    /// Our time and, if the job has MPI, that of MPI's fastest way.
    pub timings: Vec<Timing>,
    /// The name of that way, if MPI has several.
    mpi_way: Option<String>,
}

impl Figures {
    /// `timings` has ours first. If MPI's follow for several ways, only the fastest is kept.
    pub fn new(mut timings: Vec<Timing>) -> Self {
        let mut mpi_way = None;
        if timings.len() > 2 {
            timings[1..].sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            timings.truncate(2);
            mpi_way = Some(mem::replace(&mut timings[1].name, Peer::Mpi.to_string()));
        }
        Self { timings, mpi_way }
    }

    /// Adds the times of the `next` step, which has the same contenders.
    pub fn followed_by(mut self, next: Self) -> Self {
        for (timing, next) in self.timings.iter_mut().zip(next.timings) {
            timing.seconds += next.seconds;
            timing.calls = timing.calls.min(next.calls);
        }
        let ways = self.mpi_way.zip(next.mpi_way);
        Self { mpi_way: ways.map(|(first, second)| format!("{first}, {second}")), ..self }
    }

    /// `route` is the one that [`Session::host_route`] has found.
    pub fn into_row(self, title: Title, route: Route, world: &Communicator) -> Row {
        let scratch_bytes = world.stats().scratch_bytes();
        let mut row = Row::new(title, route, scratch_bytes, &self.timings);
        row.mpi_way = self.mpi_way;
        row
    }
}

pub fn measure<S: Steps>(session: Session, steps: &mut S, pace: Pace) -> Result<Figures> {
    let job = session.job;
    let mut libraries = vec![Library::Ours];
    if job.has_mpi() {
        libraries.extend(S::MPI_WAYS.iter().copied().map(Library::Mpi));
    }
    let names = libraries.iter().copied().map(name_of::<S>).collect();
    let mut number = 0;
    let timings = session.take_turns(names, |index, calls| {
        let library = libraries[index];
        let mut timer = Timer { session, pace, times: Vec::with_capacity(calls) };
        let mut verdict = Ok(());
        session.barrier.line_up();
        let start = Instant::now();
        for _ in 0..calls {
            number += 1;
            verdict = verdict.and(steps.step(library, number, &mut timer));
        }
        let mut times = timer.times;
        if pace == Pace::BackToBack {
            times.resize(calls, start.elapsed().as_secs_f64() / calls as f64);
        }
        job.together(verdict)?;
        job.maximize(&mut times);
        Ok(times)
    })?;
    Ok(Figures::new(timings))
}

/// `stream` is that of the arrays, if some were on a GPU.
pub fn report(session: Session, rows: Vec<Row>, stream: Option<&Stream>) -> Report {
    let machine = Machine::describe(session.job, session.world, stream);
    let mut report = Report::new(machine, ArrayKind::Host, session.seconds, rows);
    if !session.job.has_mpi() {
        report.note_lack_of_mpi(Peer::Mpi);
    }
    report
}
