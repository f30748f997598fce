//! What the figures were measured on, as rank 0 sees it.

use std::collections::BTreeMap;
use std::{env, fmt, fs};

use allcomm::{Communicator, Stream};
use mpi::Threading;
use serde::Serialize;

use crate::job::Job;

/// Stands for the library and its thread level between threads. Both fields are always text.
const NO_MPI: &str = "none";

#[derive(Serialize)]
pub struct Machine {
    allcomm: &'static str,
    ranks: usize,
    nodes: usize,
    /// Whether the ranks are threads of one process.
    threads: bool,
    cpu: Option<String>,
    mpi: String,
    /// The level that MPI provides, as `ALLCOMM_THREAD_LEVEL` spells it.
    thread_level: &'static str,
    /// Only where the arrays are on it.
    gpu: Option<String>,
    /// The `ALLCOMM_*` variables that are set.
    settings: BTreeMap<String, String>,
}

impl Machine {
    pub fn describe(job: &Job, world: &Communicator, stream: Option<&Stream>) -> Self {
        let threads = job.meeting().is_some();
        let settings = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
            .filter(|(name, _)| name.starts_with("ALLCOMM_"));
        Self {
            allcomm: env!("CARGO_PKG_VERSION"),
            ranks: world.size(),
            nodes: world.node_count(),
            threads,
            cpu: cpu_model(),
            mpi: if threads { NO_MPI.into() } else { mpi_library() },
            thread_level: if threads { NO_MPI } else { thread_level() },
            gpu: stream.map(|stream| stream.device().name().into()),
            settings: settings.collect(),
        }
    }

    /// Whether MPI takes locks in every call, the peer's too.
    pub fn mpi_takes_locks(&self) -> bool {
        self.thread_level == "multiple"
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rank(s) on {} node(s)", self.ranks, self.nodes)?;
        if self.threads {
            write!(f, ", as threads")?;
        }
        for part in self.cpu.iter().chain(&self.gpu) {
            write!(f, "; {part}")?;
        }
        match self.threads {
            true => write!(f, "; no MPI")?,
            false => write!(f, "; {}; MPI_THREAD_{}", self.mpi, self.thread_level.to_uppercase())?,
        }
        self.settings.iter().try_for_each(|(name, value)| write!(f, "; {name}={value}"))
    }
}

fn cpu_model() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = text.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().into())
}

/// The library's name and version, without the build details that follow them.
fn mpi_library() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn thread_level() -> &'static str {
    match mpi::environment::threading_support() {
        Threading::Single => "single",
        Threading::Funneled => "funneled",
        Threading::Serialized => "serialized",
        Threading::Multiple => "multiple",
    }
}
