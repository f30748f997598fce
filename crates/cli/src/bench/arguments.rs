//! The command line.

use allcomm::Result;
use clap::ValueEnum;

use super::case::Timed;
use super::in_stream::Submission;
use super::options::{TimingOptions, parse_size};
use super::peer::{ArrayKind, Peer};
use crate::error;

/// What to time, and against what.
#[derive(clap::Args, Debug)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Arguments {
    #[command(subcommand)]
    pub(super) other: Option<OtherBenchmark>,

    /// The collectives to time, on f64; reductions are sums
    #[arg(required = true, value_name = "COLLECTIVE", value_enum)]
    pub(super) collectives: Vec<Timed>,

    /// Sizes of a rank's larger buffer, each rounded up to whole elements
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "8,1KiB,32KiB,1MiB,8MiB,64MiB")]
    pub(super) sizes: Vec<usize>,

    /// Where the arrays are; the ALLCOMM_* variables choose the route, as in any program
    #[arg(long, value_enum, default_value_t = ArrayKind::Host)]
    pub(super) memory: ArrayKind,

    /// What to compare with [default: all that take this memory, except the two copies]
    #[arg(long, value_enum, value_delimiter = ',')]
    peers: Vec<Peer>,

    /// Time each call together with a tiny kernel that every rank launches just before it
    #[arg(long)]
    pub(super) after_kernel: bool,

    /// Time enqueued calls back to back, each after a short kernel that changes its input
    #[arg(long, conflicts_with_all = ["after_kernel", "graph"])]
    enqueue: bool,

    /// The same, captured once and replayed as a CUDA graph
    #[arg(long, conflicts_with = "after_kernel")]
    graph: bool,

    #[command(flatten)]
    pub(super) timing: TimingOptions,
}

/// These benchmarks have arguments of their own.
#[derive(clap::Subcommand, Debug)]
pub(super) enum OtherBenchmark {
    #[cfg(feature = "mpi")]
    #[command(flatten)]
    Program(super::programs::Program),
    /// Time exact_sum and exact_dot beside plain sums
    ExactSum(super::exact::Arguments),
    /// Time the device pool beside cuMemAlloc and cuMemFree; it needs no launcher
    Pool,
}

impl Arguments {
    /// Refuses flags that contradict each other.
    pub fn validate(&self) -> Result<()> {
        match &self.other {
            Some(OtherBenchmark::ExactSum(arguments)) => arguments.validate(),
            #[cfg(feature = "mpi")]
            Some(OtherBenchmark::Program(program)) => program.timing().ranks.validate(),
            Some(OtherBenchmark::Pool) | None => self.validate_for_collectives(),
        }
    }

    fn validate_for_collectives(&self) -> Result<()> {
        if let Some(peer) = self.peers.iter().find(|peer| peer.memory() != self.memory.memory()) {
            let memory = peer.memory();
            return Err(error::invalid(format!("the peer {peer} needs --memory {memory}")));
        }
        let device_flags =
            [("after-kernel", self.after_kernel), ("enqueue", self.enqueue), ("graph", self.graph)];
        for (flag, is_given) in device_flags {
            if is_given && self.memory != ArrayKind::Device {
                return Err(error::invalid(format!("--{flag} needs --memory device")));
            }
        }
        if self.submission().is_some()
            && let Some(call) = self.collectives.iter().find(|call| !call.can_be_enqueued())
        {
            return Err(error::invalid(format!("{call} can't be enqueued")));
        }
        if self.timing.ranks.are_threads()
            && let Some(peer) = self.peers.iter().find(|peer| peer.needs_mpi())
        {
            return Err(error::invalid(format!(
                "the peer {peer} needs MPI, which --threads never starts; drop one of them"
            )));
        }
        self.timing.ranks.validate()
    }

    /// Returns how enqueued calls reach their stream, or `None` if blocking calls are timed.
    pub(super) fn submission(&self) -> Option<Submission> {
        if self.graph {
            Some(Submission::Graph)
        } else if self.enqueue {
            Some(Submission::CallByCall)
        } else {
            None
        }
    }

    /// Returns the peers that were named, or else the defaults for this memory.
    pub(super) fn peers(&self) -> Vec<Peer> {
        let all = Peer::value_variants().iter().copied();
        if self.peers.is_empty() {
            all.filter(|peer| peer.memory() == self.memory.memory() && peer.is_default()).collect()
        } else {
            all.filter(|peer| self.peers.contains(peer)).collect()
        }
    }
}
