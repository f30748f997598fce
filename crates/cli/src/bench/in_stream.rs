//! Times calls back to back in a stream, each after a short kernel: launched one by one, or replayed as a graph.
//!
//! One timing is a *burst* of steps and the wait for its end. Each step's kernel changes the head of every block of the
//! source, and notes that of the last result. All those notes are checked, and the whole of the burst's last result.

use std::time::Instant;

use allcomm::{Communicator, DeviceArray, Error, ErrorKind, Graph, Result, Stream};
use allcomm_device::{Executable, Recording};
use allcomm_types::units::Bytes;

use super::arrays::Arrays;
use super::barrier::Barrier;
use super::collectives::Case;
use super::contenders::Entry;
use super::kernels;
use super::measure::{Timing, median, take_turns};
use crate::job::Job;

/// The steps of a burst, for contenders that enqueue and for those that wait in every call.
const STEPS: usize = 100;
const WAITING_STEPS: usize = 4;

/// The elements in a block's head: 1 KiB.
const HEAD: usize = 128;

enum Replay {
    Ours(Graph),
    Theirs(Executable),
}

/// All ranks make one together.
pub struct Bursts<'a> {
    pub job: &'a Job<'a>,
    pub barrier: &'a Barrier<'a>,
    pub world: &'a Communicator,
    pub stream: &'a Stream,
    pub case: &'a Case,
    pub arrays: &'a mut Arrays,
}

impl Bursts<'_> {
    /// Gives each contender's time for a step, ours first, and the part of ours for which the host is held.
    pub fn run(
        mut self,
        entries: &mut [Entry],
        replays: bool,
        seconds: f64,
    ) -> Result<(Vec<Timing>, f64)> {
        let notes = DeviceArray::zeros(self.stream, STEPS * self.noted());
        let mut notes =
            self.job.together(notes.and_then(|notes| kernels::load().map(|_| notes)))?;
        let mut graphs = Vec::new();
        for (index, entry) in entries.iter_mut().enumerate() {
            let graph = (replays && entry.contender.enqueues())
                .then(|| self.capture(index == 0, entry, &mut notes));
            graphs.push(self.job.together(graph.transpose())?);
        }
        let names = entries.iter().map(|it| it.name.clone()).collect();
        let mut held = Vec::new();
        let mut bursts = 0;
        let timings = take_turns(self.job, names, seconds, |index, count| {
            let entry = &mut entries[index];
            let case = self.case;
            let context =
                format!("{} of {} by {}", case.collective.name, Bytes(case.bytes), entry.name);
            let [mut hosts, mut times] = [Vec::new(), Vec::new()];
            let mut verdict = Ok(());
            for _ in 0..count {
                bursts += 1;
                let burst = self.burst(bursts, entry, graphs[index].as_ref(), &mut notes);
                let (host, time, checked) =
                    burst.unwrap_or_else(|error| self.job.abort(&error.during(&context)));
                hosts.push(host);
                times.push(time);
                verdict = verdict.and(checked);
            }
            self.job.together(verdict).map_err(|error| error.during(&context))?;
            self.job.maximize(&mut hosts);
            self.job.maximize(&mut times);
            held.extend(hosts.into_iter().filter(|_| index == 0));
            Ok(times)
        })?;
        Ok((timings, median(&mut held)))
    }

    fn head(&self) -> usize {
        self.case.block.min(HEAD)
    }

    /// The elements noted in one step.
    fn noted(&self) -> usize {
        self.case.lens()[1] / self.case.block * self.head()
    }

    fn capture(
        &mut self,
        is_ours: bool,
        entry: &mut Entry,
        notes: &mut DeviceArray<f64>,
    ) -> Result<Replay> {
        let world = self.world;
        let stream = self.stream;
        if is_ours {
            return world.capture(stream, || self.enqueue(entry, notes)).map(Replay::Ours);
        }
        let recording = Recording::begin(stream, None)?;
        self.enqueue(entry, notes).and_then(|()| recording.finish()).map(Replay::Theirs)
    }

    /// The inputs count up to those that were filled in.
    fn enqueue(&mut self, entry: &mut Entry, notes: &mut DeviceArray<f64>) -> Result<()> {
        let steps = steps_of(entry);
        let head = self.head();
        let noted = self.noted();
        (0..steps).try_for_each(|step| {
            let change = if step == 0 { 1.0 - steps as f64 } else { 1.0 };
            let notes = notes.view_mut(step * noted..(step + 1) * noted)?;
            kernels::step(self.arrays.on_device(), (self.case.block, head), notes, change)?;
            entry.contender.enqueue(self.arrays)
        })
    }

    /// A step's share of the time for which the host is held and of the whole time, and the verdict on the results.
    fn burst(
        &mut self,
        number: usize,
        entry: &mut Entry,
        graph: Option<&Replay>,
        notes: &mut DeviceArray<f64>,
    ) -> Result<(f64, f64, Result<()>)> {
        let inputs = self.case.inputs(number);
        let steps = steps_of(entry);
        self.arrays.fill(&inputs)?;
        self.barrier.line_up();
        let start = Instant::now();
        match graph {
            Some(Replay::Ours(graph)) => graph.launch(),
            Some(Replay::Theirs(graph)) => graph.launch(),
            None => self.enqueue(entry, notes),
        }?;
        let held = start.elapsed();
        self.stream.synchronize().and_then(|()| self.world.synchronize())?;
        let [held, elapsed] = [held, start.elapsed()].map(|time| time.as_secs_f64() / steps as f64);
        self.barrier.wait();
        if entry.contender.is_reference() {
            return Ok((held, elapsed, Ok(())));
        }
        let notes = notes.to_vec()?;
        let head = self.head();
        let noted = self.noted();
        let last = self.arrays.result()?;
        let verdict = self
            .case
            .check(&inputs, last)
            .and_then(|()| check_notes(self.case, &notes[..steps * noted], head, last));
        Ok((held, elapsed, verdict))
    }
}

fn steps_of(entry: &Entry) -> usize {
    if entry.contender.enqueues() { STEPS } else { WAITING_STEPS }
}

/// Each step's `notes` hold the heads of the result before it, which lags the `last` by one for each input and step.
fn check_notes(case: &Case, notes: &[f64], head: usize, last: &[f64]) -> Result<()> {
    let inputs = if case.collective.name.contains("reduce") { case.place.ranks } else { 1 };
    let heads = Vec::from_iter(last.chunks(case.block).flat_map(|block| &block[..head]));
    let steps = notes.chunks(heads.len().max(1)).skip(1);
    for (lag, notes) in (1..).zip(steps.rev()) {
        let expected = heads.iter().map(|&&value| value - (lag * inputs) as f64);
        if let Some((found, expected)) =
            notes.iter().zip(expected).find(|(found, expected)| *found != expected)
        {
            let message =
                format!("wrong result {lag} call(s) before the last: {found}, not {expected}");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
    }
    Ok(())
}

#[test]
fn a_stale_result_in_the_middle_of_a_burst_is_caught() {
    use super::collectives::Collective;
    use super::place::Place;

    let case = Case::new(Collective::named("all-reduce").unwrap(), 24, Place { rank: 0, ranks: 4 })
        .unwrap();
    let mut notes = [0.0, 0.0, 2.0, 12.0, 6.0, 16.0];
    let last = [10.0, 20.0, 30.0];
    check_notes(&case, &notes, 2, &last).unwrap();
    notes[5] = notes[3];
    assert!(check_notes(&case, &notes, 2, &last).unwrap_err().to_string().contains("12, not 16"));
}
