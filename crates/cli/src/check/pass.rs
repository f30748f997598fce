//! A pass: one route, chunk size and mode, run on a fresh communicator through to a verdict.

use std::fmt;
use std::time::Instant;

use allcomm::{Communicator, Config, Error, ErrorKind, Op, Result, Route};

use super::barrier;
use super::buffers::Buffers;
use super::case::{Case, Collective};
use super::digest::digest;
use super::report::Verdict;
use super::runner::Runner;
use super::sequences::{Sequence, Sequences};
use super::storage::{Host, Storage};
use super::survey::Survey;
use super::table::Table;
use super::target::Target;
use crate::job::Job;
use crate::output;
use crate::ranks::Ranks;

/// A rank's share of a tiny chunk, in bytes: two cache lines, so that it can be cut.
const TINY_SHARE: usize = 128;

/// A rank describes this many failures in a pass, and only counts the rest.
const DESCRIBED: u64 = 5;

#[derive(Debug)]
pub struct Pass {
    pub target: Target,
    pub reproducible: bool,
    pub table: Table,
}

/// What one rank has found in a pass.
struct Findings<'a> {
    pass: &'a Pass,
    rank: usize,
    cases: usize,
    failures: u64,
    /// For each case, a hash of a result that may round in its own way, but alike on all ranks.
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
    /// The passes on `target`, with as many cases as its route can afford.
    pub fn all(survey: &Survey, target: Target, quick: bool) -> Vec<Self> {
        // Cases with tiny and with default chunks. On a GPU that ranks share, any operation waits
        // about 0.6 ms for its turn, and a call of NCCL's takes 12 ms or more.
        let (tiny, default) = match target.device {
            // The whole table: 702 rows at 32 lengths.
            None => (702 * 32, 150),
            Some(Route::Nccl) if survey.shares_gpus => (550, 40),
            Some(Route::IpcNccl) if survey.has_one_gpu => (200, 30),
            Some(Route::Peer) => (2400, 150),
            Some(_) if survey.shares_gpus => (550, 60),
            Some(_) => (1200, 100),
        };
        // These fold in rank order in either mode, but for `ipc+nccl`, which has no such mode.
        let modes: &[bool] =
            if matches!(target.reducer(), Route::Shm | Route::Ipc | Route::Peer | Route::IpcNccl) {
                &[false]
            } else {
                &[false, true]
            };
        let mut passes = Vec::new();
        for &reproducible in modes {
            for (chunk, cases) in [(Some(TINY_SHARE * survey.ranks), tiny), (None, default)] {
                // The second mode changes only which code folds, so a third of the cases will do.
                let divisor = if reproducible { 3 } else { 1 } * if quick { 10 } else { 1 };
                let table = Table {
                    ranks: survey.ranks,
                    chunk,
                    on_host: target.device.is_none(),
                    only_folds: reproducible,
                    budget: usize::div_ceil(cases, divisor),
                    seed: digest((target.host, target.device, chunk, reproducible)),
                };
                passes.push(Self { target, reproducible, table });
            }
        }
        passes
    }

    /// All processes call it together.
    pub fn run(&self, base: &Config, ranks: Ranks) -> Verdict {
        let start = Instant::now();
        let config = self.target.config(base).reproducible(self.reproducible);
        let config = match self.table.chunk {
            Some(chunk) => config.chunk_size(chunk),
            None => config,
        };
        match ranks.run(config, |job, world| Ok(self.run_on_rank(job, world))) {
            Ok((cases, 0)) => Verdict::Passed { cases, time: start.elapsed() },
            Ok((_, failures)) => Verdict::Failed(format!("the ranks found {failures} fault(s)")),
            Err(why) if why.kind() == ErrorKind::Unavailable => Verdict::Skipped(why.to_string()),
            Err(error) => Verdict::Failed(error.to_string()),
        }
    }

    /// Gives the number of cases, and of all ranks' failures. A wrong result stops no rank, so they stay
    /// in step.
    fn run_on_rank(&self, job: &Job, world: Communicator) -> (usize, u64) {
        let cases = self.table.cases();
        let digests = vec![0; cases.len()];
        let mut findings = Findings { pass: self, rank: job.rank, cases: 0, failures: 0, digests };
        if let Err(error) = self.run_cases(job, &world, &cases, &mut findings) {
            findings.fail(&"giving up", &error);
        }
        // This ends the others' calls, if this rank has given up.
        drop(world);
        let mut firsts = findings.digests.clone();
        job.broadcast(&mut firsts, 0);
        for (index, first) in firsts.into_iter().enumerate() {
            if findings.digests[index] != first {
                findings.fail(&cases[index], &"the result's bits are not those of rank 0");
            }
        }
        (findings.cases, job.all_gather(findings.failures).into_iter().sum())
    }

    /// An error is a sequence's, or one of the check's own use of the GPU.
    fn run_cases(
        &self,
        job: &Job,
        world: &Communicator,
        cases: &[Case],
        findings: &mut Findings,
    ) -> Result<()> {
        if self.target.device.is_none() && !self.reproducible {
            let late = if self.table.chunk.is_some() { 0 } else { world.size() - 1 };
            findings.record(&"barrier", barrier::holds_for(job, world, late));
        }
        let stream = self.target.device.map(|_| world.device()?.new_stream()).transpose()?;
        let mut runner = Runner::new(world, stream.as_ref())?;
        let mut buffers = Buffers::default();
        for (index, case) in cases.iter().enumerate() {
            let any_order = self.may_reorder(case);
            buffers.set(case, world.rank(), any_order);
            let (outcome, memory) = runner.run(world, case, &buffers)?;
            if any_order && case.replicates() {
                findings.digests[index] = digest(&memory[buffers.dst.clone()]);
            }
            let ending = match (outcome, case.fault.map(|fault| fault.error_on(world.rank()))) {
                (Ok(()), None) => self.judge_route(case, world.stats().last_route()),
                (Err(error), Some(kind)) if error.kind() == kind => Ok(()),
                (Ok(()), Some(kind)) => Err(format!("expected {kind:?}, found success")),
                (Err(error), Some(kind)) => Err(format!("expected {kind:?}, found {error:?}")),
                (Err(error), None) => Err(format!("expected success, found {error:?}")),
            };
            findings.record(case, ending.and_then(|()| buffers.judge(case, memory)));
        }
        let long = 5 * self.table.chunk.unwrap_or(1 << 20).max(1024) / size_of::<u64>() + 3;
        match &stream {
            _ if self.reproducible => Ok(()),
            None => Self::run_sequences(
                &Sequences { world, storage: &Host, long },
                &Sequences::on_host(),
                findings,
            ),
            Some(storage) => {
                let enqueued = [("enqueued calls", Sequences::enqueued as fn(&_) -> _)];
                Self::run_sequences(&Sequences { world, storage, long }, &enqueued, findings)
            }
        }
    }

    /// A sequence that fails is cut short, which leaves the ranks out of step.
    fn run_sequences<'a, S: Storage>(
        sequences: &Sequences<'a, S>,
        more: &[Sequence<'a, S>],
        findings: &mut Findings,
    ) -> Result<()> {
        for (name, sequence) in Sequences::all().iter().chain(&Sequences::composite()).chain(more) {
            findings.cases += 1;
            sequence(sequences)
                .map_err(|what| Error::new(ErrorKind::Mismatch, format!("{name}: {what}")))?;
        }
        Ok(())
    }

    /// Whether MPI or NCCL may do the case's rounding. All else must match bit for bit.
    fn may_reorder(&self, case: &Case) -> bool {
        let complex_product = case.element.is_complex() && case.op == Some(Op::Prod);
        let delegated = match self.target.reducer() {
            Route::Mpi | Route::ShmMpi | Route::Nccl => !complex_product,
            Route::IpcNccl => true,
            _ => false,
        };
        delegated && case.rounds() && !self.reproducible && !case.collective.is_scan()
    }

    fn judge_route(&self, case: &Case, found: Option<Route>) -> Result<(), String> {
        let expected = self.target.device.unwrap_or(self.target.host);
        // Across nodes, the other calls may go to MPI alone.
        let always_splits = match case.collective {
            Collective::AllReduceScalar | Collective::Broadcast | Collective::AllGather => true,
            Collective::AllReduce | Collective::Reduce | Collective::ReduceScatter => {
                !case.rounds() || self.may_reorder(case)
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

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chunks = if self.table.chunk.is_some() { "tiny" } else { "default" };
        let mode = if self.reproducible { ", reproducible" } else { "" };
        write!(f, "{}, {chunks} chunks{mode}", self.target)
    }
}
