//! The figures, as JSON through serde and as a table through `Display`.

use std::fmt;

use allcomm::Phase;
use allcomm_worker::Worker;
use serde::{Serialize, Serializer};

use super::arguments::{Arguments, Axes, Dtype};
use crate::memory::Memory;

/// The version goes up when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// The time of a call, as a row of the table.
#[derive(Clone)]
pub struct PhaseTimes {
    /// The microseconds of the whole call, and then those of each phase.
    pub columns: Vec<f64>,
}

impl PhaseTimes {
    fn total(&self) -> f64 {
        self.columns[0]
    }

    fn mean(rows: &[Self]) -> Self {
        let mean_of = |column: usize| {
            let sum: f64 = rows.iter().map(|row| row.columns[column]).sum();
            sum / rows.len() as f64
        };
        Self { columns: (0..column_names().count()).map(mean_of).collect() }
    }
}

fn column_names() -> impl Iterator<Item = &'static str> {
    ["total"].into_iter().chain(Phase::ALL.iter().map(|phase| phase.name()))
}

impl Serialize for PhaseTimes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let keys = column_names().map(|name| format!("{}_us", name.replace('-', "_")));
        serializer.collect_map(keys.zip(&self.columns))
    }
}

/// The times of a series of equal calls.
#[derive(Serialize)]
pub struct Calls {
    first: PhaseTimes,
    second: PhaseTimes,
    mean_of_the_rest: PhaseTimes,
}

impl Calls {
    pub fn new(times: &[PhaseTimes]) -> Self {
        let [first, second, rest @ ..] = times else {
            unreachable!("there are three calls or more")
        };
        Self {
            first: first.clone(),
            second: second.clone(),
            mean_of_the_rest: PhaseTimes::mean(rest),
        }
    }

    fn write_rows(&self, f: &mut fmt::Formatter<'_>, name: &str) -> fmt::Result {
        let rows = [
            ("first", &self.first),
            ("second", &self.second),
            ("the rest", &self.mean_of_the_rest),
        ];
        for (label, times) in rows {
            write!(f, "\n{name:12}{label:10}")?;
            for time in &times.columns {
                write!(f, "{time:12.1}")?;
            }
        }
        let ratio = self.first.total() / self.second.total();
        writeln!(f, "\n{name:12}the first call took {ratio:.1} times as long as the second")
    }
}

#[derive(Serialize)]
pub struct Report {
    format_version: u32,
    ranks: usize,
    nodes: usize,
    shape: Axes,
    dtype: Dtype,
    memory: Memory,
    iterations: u64,
    shared: Calls,
    all_reduce: Calls,
}

impl Report {
    pub fn new(worker: &Worker, arguments: &Arguments, shared: Calls, all_reduce: Calls) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            ranks: worker.size(),
            nodes: worker.world().node_count(),
            shape: arguments.shape.clone(),
            dtype: arguments.dtype,
            memory: arguments.memory,
            iterations: arguments.iterations,
            shared,
            all_reduce,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ranks, nodes, shape, dtype, memory, .. } = self;
        let array = format!("{:?} x {dtype:?} on the {memory:?}", shape.0).to_lowercase();
        writeln!(f, "{array}, {ranks} rank(s) on {nodes} node(s). Every result was checked.")?;
        write!(f, "Times are in microseconds, and means over the ranks.\n\n{:22}", "")?;
        for name in column_names() {
            write!(f, "{name:>12}")?;
        }
        self.shared.write_rows(f, "shared")?;
        self.all_reduce.write_rows(f, "all_reduce")
    }
}
