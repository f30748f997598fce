//! What the figures were measured on, as rank 0 sees it.

use std::collections::BTreeMap;
use std::{env, fmt, fs};

use allcomm::{Communicator, Stream};
use mpi::Threading;
use serde::Serialize;

use crate::job::Job;

#[derive(Serialize)]
pub struct Machine {
    allcomm: &'static str,
    ranks: usize,
    nodes: usize,
    /// Whether the ranks are threads of one process.
    threads: bool,
    cpu: Option<String>,
    /// MPI's name and version. Between threads it is "none", so that it is always text.
    mpi: String,
    thread_level: ThreadLevel,
    /// The GPU is named only if the arrays are on it.
    gpu: Option<String>,
    /// The `ALLCOMM_*` variables that are set.
    settings: BTreeMap<String, String>,
}

/// The level that MPI provides, which the JSON spells as `ALLCOMM_THREAD_LEVEL` does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum ThreadLevel {
    /// The ranks are threads, so there is no MPI.
    None,
    Single,
    Funneled,
    Serialized,
    Multiple,
}

impl Machine {
    /// `stream` is that of the arrays, if they are on a GPU.
    pub fn describe(job: &Job, world: &Communicator, stream: Option<&Stream>) -> Self {
        Self {
            allcomm: env!("CARGO_PKG_VERSION"),
            ranks: world.size(),
            nodes: world.node_count(),
            threads: !job.has_mpi(),
            cpu: cpu_model(),
            mpi: if job.has_mpi() { mpi_library() } else { "none".into() },
            thread_level: if job.has_mpi() { thread_level() } else { ThreadLevel::None },
            gpu: stream.map(|stream| stream.device().name().into()),
            settings: settings(),
        }
    }

    /// Tells whether MPI takes locks in every call, the peer's too.
    pub fn mpi_takes_locks(&self) -> bool {
        self.thread_level == ThreadLevel::Multiple
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rank(s) on {} node(s)", self.ranks, self.nodes)?;
        if self.threads {
            write!(f, ", as threads")?;
        }
        for processor in self.cpu.iter().chain(&self.gpu) {
            write!(f, "; {processor}")?;
        }
        if self.threads {
            write!(f, "; no MPI")?;
        } else {
            let level = format!("{:?}", self.thread_level).to_uppercase();
            write!(f, "; {}; MPI_THREAD_{level}", self.mpi)?;
        }
        for (name, value) in &self.settings {
            write!(f, "; {name}={value}")?;
        }
        Ok(())
    }
}

fn settings() -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    for (name, value) in env::vars_os() {
        if let Ok(name) = name.into_string()
            && let Ok(value) = value.into_string()
            && name.starts_with("ALLCOMM_")
        {
            settings.insert(name, value);
        }
    }
    settings
}

fn cpu_model() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = text.lines().find(|line| line.starts_with("model name"))?;
    let (_, model) = line.split_once(':')?;
    Some(model.trim().into())
}

/// Returns the library's name and version, without the build details that follow them.
fn mpi_library() -> String {
    let text = mpi::environment::library_version().unwrap_or_default();
    let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn thread_level() -> ThreadLevel {
    match mpi::environment::threading_support() {
        Threading::Single => ThreadLevel::Single,
        Threading::Funneled => ThreadLevel::Funneled,
        Threading::Serialized => ThreadLevel::Serialized,
        Threading::Multiple => ThreadLevel::Multiple,
    }
}
