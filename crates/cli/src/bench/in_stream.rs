//! Times enqueued calls, which follow each other in a stream.
//!
//! A *step* is a short kernel and then one call. A *burst* is a run of steps and the wait for its
//! end, and gives one time. The *head* of a block is its first elements. Each step's kernel copies
//! the heads of the previous result to its *notes*, and changes the heads of the source. All the
//! notes are checked, and so is the whole of the burst's last result.

use std::time::Instant;

use allcomm::{DeviceArray, Graph, Result, Stream};
use allcomm_device::{Executable, Recording};

use super::arrays::{Arrays, SrcDst};
use super::case::Case;
use super::contenders::{Entry, OUR_INDEX};
use super::kernels::{Kernels, Step};
use super::turns::{Session, Timing, median};
use super::values::Verdict;
use crate::error;

/// The number of steps in a burst of a contender that enqueues.
const STEPS: usize = 100;

/// The number of steps in a burst of a contender that waits in every call.
const WAITING_STEPS: usize = 4;

/// A head has at most this many elements, which are 1 KiB.
const MAX_HEAD_LEN: usize = 128;

/// How the steps of a burst reach the stream.
#[derive(Clone, Copy, PartialEq)]
pub enum Submission {
    CallByCall,
    /// They are captured once, and replayed as a CUDA graph.
    Graph,
}

enum Replay {
    Ours(Graph),
    Peers(Executable),
}

pub struct Figures {
    /// Each contender's time for one step, ours first.
    pub timings: Vec<Timing>,
    /// The part of our time for which the host is held.
    pub host_seconds: f64,
}

/// What one rank learns from one burst. The times are one step's share.
struct Sample {
    host_seconds: f64,
    seconds: f64,
    verdict: Verdict,
}

/// The measurement of one case, which all ranks make together.
pub struct Bursts<'a> {
    session: Session<'a>,
    stream: &'a Stream,
    case: &'a Case,
    arrays: &'a mut Arrays,
    /// The notes of each step, one after another.
    notes: DeviceArray<f64>,
    /// The number of bursts so far, by all contenders.
    bursts: usize,
}

impl<'a> Bursts<'a> {
    pub fn new(
        session: Session<'a>,
        stream: &'a Stream,
        case: &'a Case,
        arrays: &'a mut Arrays,
    ) -> Result<Self> {
        let notes = session.job.together(DeviceArray::zeros(stream, STEPS * notes_len(case)))?;
        // The kernels are loaded now, so that no capture or timed burst has to.
        session.job.together(Kernels::load())?;
        Ok(Self { session, stream, case, arrays, notes, bursts: 0 })
    }

    pub fn run(mut self, entries: &mut [Entry], submission: Submission) -> Result<Figures> {
        let session = self.session;
        let job = session.job;
        let mut replays = Vec::new();
        for (index, entry) in entries.iter_mut().enumerate() {
            let mut replay = None;
            if submission == Submission::Graph && entry.contender.enqueues() {
                replay = Some(job.together(self.capture(index, entry))?);
            }
            replays.push(replay);
        }

        let names = entries.iter().map(|entry| entry.name.clone()).collect();
        let mut our_host_times = Vec::new();
        let timings = session.take_turns(names, |index, bursts| {
            let entry = &mut entries[index];
            let context = format!("{} by {}", self.case, entry.name);
            let mut host_times = Vec::new();
            let mut times = Vec::new();
            let mut verdict = Ok(());
            for _ in 0..bursts {
                let sample = match self.burst(entry, replays[index].as_ref()) {
                    Ok(sample) => sample,
                    Err(error) => job.abort(&error.during(&context)),
                };
                host_times.push(sample.host_seconds);
                times.push(sample.seconds);
                verdict = verdict.and(sample.verdict);
            }
            job.together(verdict).map_err(|error| error.during(&context))?;
            job.maximize(&mut host_times);
            job.maximize(&mut times);
            if index == OUR_INDEX {
                our_host_times.extend(host_times);
            }
            Ok(times)
        })?;
        Ok(Figures { timings, host_seconds: median(&mut our_host_times) })
    }

    /// Captures a burst of the contender at `index`.
    fn capture(&mut self, index: usize, entry: &mut Entry) -> Result<Replay> {
        let world = self.session.world;
        let stream = self.stream;
        if index == OUR_INDEX {
            let graph = world.capture(stream, || self.enqueue_steps(entry))?;
            return Ok(Replay::Ours(graph));
        }
        let recording = Recording::begin(stream, None)?;
        self.enqueue_steps(entry)?;
        Ok(Replay::Peers(recording.finish()?))
    }

    /// The first step lowers the heads of the source and each later one raises them by one, so that
    /// the last call gets the inputs that were filled in.
    fn enqueue_steps(&mut self, entry: &mut Entry) -> Result<()> {
        let steps = steps_of(entry);
        let block_len = self.case.block_len;
        let head_len = head_len(self.case);
        let notes_len = notes_len(self.case);
        for step in 0..steps {
            let change = if step == 0 { 1.0 - steps as f64 } else { 1.0 };
            let notes = self.notes.view_mut(step * notes_len..(step + 1) * notes_len)?;
            let SrcDst { src, dst } = self.arrays.on_device();
            Step { src, dst, block_len, head_len, notes, change }.enqueue()?;
            entry.contender.enqueue(self.arrays)?;
        }
        Ok(())
    }

    fn burst(&mut self, entry: &mut Entry, replay: Option<&Replay>) -> Result<Sample> {
        self.bursts += 1;
        let inputs = self.case.inputs(self.bursts);
        let steps = steps_of(entry);
        self.arrays.fill(&inputs)?;
        self.session.barrier.line_up();
        let start = Instant::now();
        match replay {
            Some(Replay::Ours(graph)) => graph.launch()?,
            Some(Replay::Peers(graph)) => graph.launch()?,
            None => self.enqueue_steps(entry)?,
        }
        let on_host = start.elapsed();
        self.stream.synchronize()?;
        self.session.world.synchronize()?;
        let elapsed = start.elapsed();
        self.session.barrier.wait();

        let mut verdict = Ok(());
        if !entry.contender.is_reference() {
            let notes = self.notes.to_vec()?;
            let notes = &notes[..steps * notes_len(self.case)];
            let last = self.arrays.result()?;
            verdict = self.case.check(&inputs, last);
            if verdict.is_ok() {
                verdict = check_notes(self.case, notes, head_len(self.case), last);
            }
        }
        Ok(Sample {
            host_seconds: on_host.as_secs_f64() / steps as f64,
            seconds: elapsed.as_secs_f64() / steps as f64,
            verdict,
        })
    }
}

fn steps_of(entry: &Entry) -> usize {
    if entry.contender.enqueues() { STEPS } else { WAITING_STEPS }
}

fn head_len(case: &Case) -> usize {
    case.block_len.min(MAX_HEAD_LEN)
}

/// Returns the number of elements in one step's notes.
fn notes_len(case: &Case) -> usize {
    case.lens.dst / case.block_len * head_len(case)
}

/// Checks the `notes` of all steps, given the `last` result. Each step raises every input by one, so
/// an earlier result is less than the last by one for each step since and each input that it sums.
fn check_notes(case: &Case, notes: &[f64], head_len: usize, last: &[f64]) -> Verdict {
    let last_heads =
        Vec::from_iter(last.chunks(case.block_len).flat_map(|block| &block[..head_len]));
    if last_heads.is_empty() {
        return Ok(());
    }
    let terms = if case.timed.reduces() { case.place.ranks } else { 1 };
    // The first step notes what was there before the burst.
    let newest_first = notes.chunks(last_heads.len()).skip(1).rev();
    for (lag, heads) in (1..).zip(newest_first) {
        for (&found, &&last) in heads.iter().zip(&last_heads) {
            let expected = last - (lag * terms) as f64;
            if found != expected {
                return Err(error::wrong_result(format!(
                    "wrong result {lag} call(s) before the last: {found}, not {expected}"
                )));
            }
        }
    }
    Ok(())
}

#[test]
fn a_stale_result_in_the_middle_of_a_burst_is_caught() {
    use super::case::Timed;
    use super::place::Place;

    let case = Case::new(Timed::AllReduce, 24, Place { rank: 0, ranks: 4 }).unwrap();
    let mut notes = [0.0, 0.0, 2.0, 12.0, 6.0, 16.0];
    let last = [10.0, 20.0, 30.0];
    check_notes(&case, &notes, 2, &last).unwrap();
    notes[5] = notes[3];
    assert!(check_notes(&case, &notes, 2, &last).unwrap_err().to_string().contains("12, not 16"));
}
