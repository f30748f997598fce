//! The figures, as JSON through serde and as a table through `Display`.

use std::fmt;

use allcomm::Phase;
use allcomm_worker::Worker;
use serde::{Serialize, Serializer};

use super::arguments::{Arguments, Dtype, Shape};
use crate::memory::Memory;

/// Goes up when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// Microseconds in all, and then in each phase.
#[derive(Clone)]
pub struct PhaseTimes(pub Vec<f64>);

fn columns() -> impl Iterator<Item = &'static str> {
    ["total"].into_iter().chain(Phase::ALL.iter().map(|phase| phase.name()))
}

impl Serialize for PhaseTimes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(
            columns().map(|name| format!("{}_us", name.replace('-', "_"))).zip(&self.0),
        )
    }
}

#[derive(Serialize)]
pub struct Calls {
    first: PhaseTimes,
    second: PhaseTimes,
    mean_of_the_rest: PhaseTimes,
}

impl Calls {
    pub fn new(timings: &[PhaseTimes]) -> Self {
        let [first, second, rest @ ..] = timings else {
            unreachable!("there are three calls or more")
        };
        let mean = |column: usize| {
            rest.iter().map(|timing| timing.0[column]).sum::<f64>() / rest.len() as f64
        };
        let mean_of_the_rest = PhaseTimes((0..first.0.len()).map(mean).collect());
        Self { first: first.clone(), second: second.clone(), mean_of_the_rest }
    }
}

#[derive(Serialize)]
pub struct Report {
    format_version: u32,
    ranks: usize,
    nodes: usize,
    shape: Shape,
    dtype: Dtype,
    memory: Memory,
    iterations: u64,
    shared: Calls,
    all_reduce: Calls,
}

impl Report {
    pub fn new(worker: &Worker, arguments: &Arguments, shared: Calls, all_reduce: Calls) -> Self {
        let &Arguments { dtype, memory, iterations, .. } = arguments;
        let ranks = worker.size();
        let nodes = worker.world().node_count();
        let shape = arguments.shape.clone();
        Self {
            format_version: FORMAT_VERSION,
            ranks,
            nodes,
            shape,
            dtype,
            memory,
            iterations,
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
        columns().try_for_each(|name| write!(f, "{name:>12}"))?;
        for (name, calls) in [("shared", &self.shared), ("all_reduce", &self.all_reduce)] {
            let rows = [
                ("first", &calls.first),
                ("second", &calls.second),
                ("the rest", &calls.mean_of_the_rest),
            ];
            for (which, timing) in rows {
                write!(f, "\n{name:12}{which:10}")?;
                timing.0.iter().try_for_each(|micros| write!(f, "{micros:12.1}"))?;
            }
            let ratio = calls.first.0[0] / calls.second.0[0];
            writeln!(f, "\n{name:12}the first call took {ratio:.1} times as long as the second")?;
        }
        Ok(())
    }
}
