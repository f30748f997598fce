//! The figures, as JSON through serde and as tables through `Display`.

use std::collections::BTreeMap;
use std::fmt;

use allcomm::Route;
use allcomm_types::units::Bytes;
use serde::Serialize;

use super::machine::Machine;
use super::measure::Timing;
use super::peer::ArrayKind;

/// Goes up when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    format_version: u32,
    #[serde(flatten)]
    machine: Machine,
    memory: ArrayKind,
    element: &'static str,
    /// The time allowed for each contender at each size.
    seconds: f64,
    rows: Vec<Row>,
    summaries: Vec<Summary>,
    /// The reason, for each peer that could not run.
    not_run: BTreeMap<String, String>,
}

/// One case. Bandwidths are in 10^9 bytes a second, as nccl-tests defines them.
#[derive(Serialize)]
pub struct Row {
    collective: &'static str,
    bytes: usize,
    route: String,
    calls: usize,
    time_us: f64,
    algbw_gb_s: f64,
    busbw_gb_s: f64,
    /// What the communicator held on rank 0 afterwards.
    scratch_bytes: usize,
    peers: Vec<Comparison>,
    /// The fastest of MPI's ways, where it has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    mpi_way: Option<String>,
    /// For enqueued calls, the part of the time for which the host is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    host_us: Option<f64>,
}

#[derive(Serialize)]
struct Comparison {
    name: String,
    calls: usize,
    time_us: f64,
    /// The peer's time over ours.
    ratio: f64,
}

/// A peer's ratios over all sizes of one collective.
#[derive(Serialize)]
struct Summary {
    collective: &'static str,
    peer: String,
    geometric_mean: f64,
    minimum: f64,
}

impl Row {
    /// `timings` has ours first.
    pub fn new(
        (collective, bytes, bus_factor): (&'static str, usize, f64),
        route: Route,
        scratch_bytes: usize,
        timings: &[Timing],
    ) -> Self {
        let (ours, peers) = timings.split_first().expect("our call always runs");
        let compare = |peer: &Timing| Comparison {
            name: peer.name.clone(),
            calls: peer.calls,
            time_us: peer.seconds * 1e6,
            ratio: peer.seconds / ours.seconds,
        };
        let algbw_gb_s = bytes as f64 / ours.seconds / 1e9;
        Self {
            collective,
            bytes,
            route: route.to_string(),
            calls: ours.calls,
            time_us: ours.seconds * 1e6,
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * bus_factor,
            scratch_bytes,
            peers: peers.iter().map(compare).collect(),
            mpi_way: None,
            host_us: None,
        }
    }

    pub fn with_host_time(self, seconds: Option<f64>) -> Self {
        Self { host_us: seconds.map(|seconds| seconds * 1e6), ..self }
    }

    pub fn with_mpi_way(self, mpi_way: Option<String>) -> Self {
        Self { mpi_way, ..self }
    }
}

/// Runs of rows of one collective, which all have the same peers.
fn tables(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|a, b| a.collective == b.collective)
}

fn summarize(table: &[Row]) -> impl Iterator<Item = Summary> {
    table[0].peers.iter().enumerate().map(move |(column, peer)| {
        let ratios = || table.iter().map(|row| row.peers[column].ratio);
        Summary {
            collective: table[0].collective,
            peer: peer.name.clone(),
            geometric_mean: (ratios().map(f64::ln).sum::<f64>() / table.len() as f64).exp(),
            minimum: ratios().fold(f64::INFINITY, f64::min),
        }
    })
}

impl Report {
    pub fn new(
        machine: Machine,
        (memory, seconds): (ArrayKind, f64),
        rows: Vec<Row>,
        not_run: BTreeMap<String, String>,
    ) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            machine,
            memory,
            element: "f64",
            seconds,
            summaries: tables(&rows).flat_map(summarize).collect(),
            rows,
            not_run,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.machine)?;
        write!(f, "Times are medians of the slowest rank. A ratio is the peer's time over ours.")?;
        if self.machine.mpi_takes_locks() {
            write!(
                f,
                "\nMPI's own short calls are slower at this thread level; \
                 ALLCOMM_THREAD_LEVEL=single shows them at their best."
            )?;
        }
        for (peer, why) in &self.not_run {
            write!(f, "\n{peer} was not run: {why}")?;
        }
        for table in tables(&self.rows) {
            let shared = if self.memory == ArrayKind::Shared { ", in shared arrays" } else { "" };
            let name = table[0].collective;
            let side = self.memory.memory();
            write!(f, "\n\n{name}, {} on the {side}{shared}", self.element)?;
            write_aligned(f, &cells(table))?;
        }
        Ok(())
    }
}

/// A header, a line for each size, and the summaries under their ratios.
fn cells(table: &[Row]) -> Vec<Vec<String>> {
    let figure = |value: f64| format!("{value:.2}");
    let ours = ["size", "route", "time us", "algbw GB/s", "busbw GB/s"];
    let peers =
        table[0].peers.iter().flat_map(|peer| [format!("{} us", peer.name), "ratio".into()]);
    let way = table[0].mpi_way.iter().map(|_| "mpi's way".into());
    let way = way.chain(table[0].host_us.map(|_| "our host us".into()));
    let mut lines = vec![ours.map(String::from).into_iter().chain(peers).chain(way).collect()];
    for row in table {
        let mut line = vec![Bytes(row.bytes).to_string(), row.route.clone()];
        line.extend([row.time_us, row.algbw_gb_s, row.busbw_gb_s].map(figure));
        line.extend(row.peers.iter().flat_map(|peer| [peer.time_us, peer.ratio].map(figure)));
        line.extend(row.mpi_way.clone().into_iter().chain(row.host_us.map(figure)));
        lines.push(line);
    }
    let footer = |label: &str, pick: fn(Summary) -> f64| {
        let mut line = vec![label.to_string()];
        line.resize(ours.len(), String::new());
        line.extend(summarize(table).flat_map(|summary| [String::new(), figure(pick(summary))]));
        line
    };
    if !table[0].peers.is_empty() {
        lines.push(footer("geomean", |summary| summary.geometric_mean));
        lines.push(footer("minimum", |summary| summary.minimum));
    }
    lines
}

fn write_aligned(f: &mut fmt::Formatter<'_>, lines: &[Vec<String>]) -> fmt::Result {
    let width = |column: usize| {
        lines.iter().filter_map(|line| line.get(column)).map(String::len).fold(0, usize::max)
    };
    for line in lines {
        writeln!(f)?;
        for (column, cell) in line.iter().enumerate() {
            write!(f, "  {cell:>0$}", width(column))?;
        }
    }
    Ok(())
}
