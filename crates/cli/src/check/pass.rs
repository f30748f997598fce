//! A pass: one route, chunk size and mode, run on a fresh communicator through to a verdict.

use std::fmt;
use std::time::Instant;

use allcomm::table::Collective;
use allcomm::{Communicator, Config, ErrorKind, Op, Result, Route, Stream};

use super::barrier;
use super::buffers::Buffers;
use super::case::Case;
use super::digest::digest;
use super::form::Passing;
use super::reference::Evaluation;
use super::report::Verdict;
use super::runner::{Aftermath, Runner};
use super::scope::Scope;
use super::sequences::{Sequence, Sequences};
use super::storage::{Host, Storage};
use super::survey::Survey;
use super::table::Table;
use super::target::Target;
use crate::job::Job;
use crate::memory::Memory;
use crate::ranks::Ranks;
use crate::{error, output};

/// A rank's share of a tiny chunk has this many bytes: two cache lines, so that it can be cut.
const TINY_SHARE: usize = 128;

/// A rank describes this many failures in a pass, and only counts the rest.
const DESCRIBED: u64 = 5;

/// `--quick` divides the number of cases by this.
const QUICK_DIVISOR: usize = 10;

/// A reproducible pass changes only which code reduces, so a third of the cases will do.
const REPRODUCIBLE_DIVISOR: usize = 3;

/// The long arrays of sequences fill this many chunks, which is several rounds of any pipeline.
const LONG_CHUNKS: usize = 5;

/// For those arrays, a tiny chunk counts as at least the first of these sizes, and the default chunk
/// as the second.
const LEAST_CHUNK: usize = 1 << 10;
const USUAL_CHUNK: usize = 1 << 20;

#[derive(Debug)]
pub struct Pass {
    target: Target,
    is_reproducible: bool,
    table: Table,
}

/// The numbers of cases that a route can afford.
struct Budget {
    /// If this is `None`, the whole table is run.
    tiny_chunks: Option<usize>,
    default_chunks: usize,
}

impl Budget {
    /// On a GPU that ranks share, any operation waits about 0.6 ms for its turn, and a call of NCCL's
    /// takes 12 ms or more.
    fn of(survey: &Survey, target: Target) -> Self {
        match target.device {
            None => Self { tiny_chunks: None, default_chunks: 150 },
            Some(Route::Nccl) if survey.shares_gpus => {
                Self { tiny_chunks: Some(550), default_chunks: 40 }
            }
            Some(Route::IpcNccl) if survey.has_one_gpu => {
                Self { tiny_chunks: Some(200), default_chunks: 30 }
            }
            Some(Route::Peer) => Self { tiny_chunks: Some(2400), default_chunks: 150 },
            Some(_) if survey.shares_gpus => Self { tiny_chunks: Some(550), default_chunks: 60 },
            Some(_) => Self { tiny_chunks: Some(1200), default_chunks: 100 },
        }
    }
}

/// What all ranks have found in a pass.
struct Tally {
    cases: usize,
    failures: u64,
}

/// What one rank has found in a pass.
struct Findings<'a> {
    pass: &'a Pass,
    rank: usize,
    cases: usize,
    failures: u64,
    /// For each case whose result may round in its own way, but must be alike on all ranks, this has
    /// a hash of that result.
    digests: Vec<u64>,
}

impl Findings<'_> {
    fn fail(&mut self, during: &dyn fmt::Display, what: &dyn fmt::Display) {
        self.failures += 1;
        if self.failures <= DESCRIBED {
            output::eprint(format_args!("rank {}: {}: {during}: {what}", self.rank, self.pass));
        }
    }

    fn record(&mut self, case: &dyn fmt::Display, outcome: Result<(), String>) {
        self.cases += 1;
        if let Err(what) = outcome {
            self.fail(case, &what);
        }
    }
}

impl Pass {
    /// Returns the passes on `target`.
    pub fn all(survey: &Survey, target: Target, scope: Scope) -> Vec<Self> {
        let budget = Budget::of(survey, target);
        let memory = if target.device.is_some() { Memory::Device } else { Memory::Host };
        let default = Table {
            ranks: survey.ranks,
            tiny_chunk: None,
            memory,
            only_reductions: false,
            budget: budget.default_chunks,
            seed: 0,
        };
        let mut tiny = Table { tiny_chunk: Some(TINY_SHARE * survey.ranks), ..default };
        tiny.budget = budget.tiny_chunks.unwrap_or_else(|| tiny.whole_budget());

        // These routes reduce in rank order in either mode, but for `ipc+nccl`, which has only one.
        let has_one_mode =
            matches!(target.reducer(), Route::Shm | Route::Ipc | Route::Peer | Route::IpcNccl);
        let mut passes = Vec::new();
        for is_reproducible in [false, true] {
            if is_reproducible && has_one_mode {
                continue;
            }
            for mut table in [tiny, default] {
                if is_reproducible {
                    table.only_reductions = true;
                    table.budget = table.budget.div_ceil(REPRODUCIBLE_DIVISOR);
                }
                if scope.quick {
                    table.budget = table.budget.div_ceil(QUICK_DIVISOR);
                }
                table.seed =
                    digest((target.host, target.device, table.tiny_chunk, is_reproducible));
                passes.push(Self { target, is_reproducible, table });
            }
        }
        passes
    }

    /// All processes call this together.
    pub fn run(&self, base: &Config, ranks: Ranks) -> Verdict {
        let start = Instant::now();
        let mut config = self.target.config(base).reproducible(self.is_reproducible);
        if let Some(chunk) = self.table.tiny_chunk {
            config = config.chunk_size(chunk);
        }
        let cases = self.table.cases();
        match ranks.run(config, |job, world| Ok(self.run_on_rank(job, world, &cases))) {
            Ok(Tally { cases, failures: 0 }) => Verdict::Passed { cases, time: start.elapsed() },
            Ok(Tally { failures, .. }) => {
                Verdict::Failed(format!("the ranks found {failures} fault(s)"))
            }
            Err(why) if why.kind() == ErrorKind::Unavailable => Verdict::Skipped(why.to_string()),
            Err(error) => Verdict::Failed(error.to_string()),
        }
    }

    /// A wrong result stops no rank, so they stay in step.
    fn run_on_rank(&self, job: &Job, world: Communicator, cases: &[Case]) -> Tally {
        let digests = vec![0; cases.len()];
        let mut findings = Findings { pass: self, rank: job.rank, cases: 0, failures: 0, digests };
        if let Err(error) = self.run_all(job, &world, cases, &mut findings) {
            findings.fail(&"giving up", &error);
        }
        // This ends the others' calls, if this rank has given up.
        drop(world);
        let mut digests_of_first =
            if job.rank == 0 { findings.digests.clone() } else { vec![0; cases.len()] };
        job.broadcast(&mut digests_of_first, 0);
        for (index, case) in cases.iter().enumerate() {
            if findings.digests[index] != digests_of_first[index] {
                findings.fail(case, &"the result's bits are not those of rank 0");
            }
        }
        let pooled: u64 = job.all_gather(findings.failures).into_iter().sum();
        // A rank's own findings count, whatever has become of them on the way.
        Tally { cases: findings.cases, failures: pooled.max(findings.failures) }
    }

    /// An error is a sequence's, or one of the check's own use of the GPU.
    fn run_all(
        &self,
        job: &Job,
        world: &Communicator,
        cases: &[Case],
        findings: &mut Findings,
    ) -> Result<()> {
        let mut stream = None;
        if self.target.device.is_some() {
            stream = Some(world.device()?.new_stream()?);
        } else if !self.is_reproducible {
            // The first rank is late in one pass, and the last rank in the other.
            let late = if self.table.tiny_chunk.is_some() { 0 } else { world.size() - 1 };
            findings.record(&"barrier", barrier::check(job, world, late));
        }
        self.run_cases(world, stream.as_ref(), cases, findings)?;
        if self.is_reproducible {
            return Ok(());
        }
        let chunk = self.table.tiny_chunk.map_or(USUAL_CHUNK, |tiny| tiny.max(LEAST_CHUNK));
        // A few more elements leave a last chunk that is short.
        let long = LONG_CHUNKS * chunk / size_of::<u64>() + 3;
        match &stream {
            None => {
                run_sequences(&Sequences::new(world, &Host, long), Sequences::host_only(), findings)
            }
            Some(stream) => run_sequences(
                &Sequences::new(world, stream, long),
                Sequences::device_only(),
                findings,
            ),
        }
    }

    fn run_cases(
        &self,
        world: &Communicator,
        stream: Option<&Stream>,
        cases: &[Case],
        findings: &mut Findings,
    ) -> Result<()> {
        let mut runner = Runner::new(world, stream)?;
        let mut buffers = Buffers::new(world.rank(), self.table.seed);
        for (index, case) in cases.iter().enumerate() {
            let evaluation = self.evaluation_of(case);
            buffers.set(case, evaluation);
            let Aftermath { outcome, memory } = runner.run(case, &buffers)?;
            if evaluation == Evaluation::AnyOrder && case.replicates() {
                findings.digests[index] = digest(&memory[buffers.dst.bytes.clone()]);
            }
            let verdict = self.judge_outcome(world, case, outcome);
            findings.record(case, verdict.and_then(|()| buffers.judge(case, memory)));
        }
        Ok(())
    }

    /// MPI or NCCL may do a case's rounding in any order. All else must match bit for bit.
    fn evaluation_of(&self, case: &Case) -> Evaluation {
        let is_complex_product = case.element.is_complex() && case.op == Some(Op::Prod);
        let is_delegated = match self.target.reducer() {
            Route::Mpi | Route::ShmMpi | Route::Nccl => !is_complex_product,
            Route::IpcNccl => true,
            _ => false,
        };
        if is_delegated && case.rounds() && !self.is_reproducible && !case.form.flow().is_scan() {
            Evaluation::AnyOrder
        } else {
            Evaluation::RankOrder
        }
    }

    /// Checks that a call was refused with the right error, or else ran on the right route.
    fn judge_outcome(
        &self,
        world: &Communicator,
        case: &Case,
        outcome: Result<()>,
    ) -> Result<(), String> {
        let Some(fault) = case.fault else {
            outcome.map_err(|error| format!("expected success, found {error:?}"))?;
            return self.judge_route(case, world.stats().last_route());
        };
        let kind = fault.error_on(world.rank());
        match outcome {
            Err(error) if error.kind() == kind => Ok(()),
            Err(error) => Err(format!("expected {kind:?}, found {error:?}")),
            Ok(()) => Err(format!("expected {kind:?}, found success")),
        }
    }

    fn judge_route(&self, case: &Case, found: Option<Route>) -> Result<(), String> {
        let expected = self.target.device.unwrap_or(self.target.host);
        // Across nodes, these calls always use shared memory too. The others may go to MPI alone.
        let is_scalar = case.form.passing == Passing::Scalar;
        let always_splits = match case.form.collective {
            Collective::Broadcast | Collective::AllGather => true,
            Collective::AllReduce if is_scalar => true,
            Collective::AllReduce | Collective::Reduce | Collective::ReduceScatter
                if !is_scalar =>
            {
                !case.rounds() || self.evaluation_of(case) == Evaluation::AnyOrder
            }
            _ => false,
        };
        match found {
            Some(route) if route == expected => Ok(()),
            Some(Route::Mpi) if expected == Route::ShmMpi && !always_splits => Ok(()),
            Some(route) => Err(format!("expected the {expected} route, found {route}")),
            None => Err(format!("expected the {expected} route, found none")),
        }
    }
}

/// Runs the sequences of every storage, and then those that `only_here` has. The first that fails is
/// the last, because it has been cut short, which leaves the ranks out of step.
fn run_sequences<'a, S: Storage>(
    sequences: &Sequences<'a, S>,
    only_here: Vec<Sequence<'a, S>>,
    findings: &mut Findings,
) -> Result<()> {
    let all = Sequences::basic().into_iter().chain(Sequences::composite()).chain(only_here);
    for Sequence { name, run } in all {
        findings.cases += 1;
        run(sequences).map_err(|what| error::wrong_result(format!("{name}: {what}")))?;
    }
    Ok(())
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chunks = if self.table.tiny_chunk.is_some() { "tiny" } else { "default" };
        let mode = if self.is_reproducible { ", reproducible" } else { "" };
        write!(f, "{}, {chunks} chunks{mode}", self.target)
    }
}
