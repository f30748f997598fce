//! The figures, as JSON through serde and as tables through `Display`.

use std::collections::BTreeMap;
use std::fmt;

use allcomm::Route;
use allcomm_types::units::Bytes;
use serde::Serialize;

use super::machine::Machine;
use super::peer::{ArrayKind, Peer};
use super::turns::Timing;
use crate::output::microseconds;

/// The version goes up when a field of the JSON is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

const BYTES_IN_A_GB: f64 = 1e9;

/// These columns come first in every table.
const OUR_COLUMNS: [&str; 5] = ["size", "route", "time us", "algbw GB/s", "busbw GB/s"];

const RANKING_COLUMNS: [&str; 6] = ["call", "size", "time us", "peer", "peer us", "ratio"];

#[derive(Serialize)]
pub struct Report {
    format_version: u32,
    #[serde(flatten)]
    machine: Machine,
    memory: ArrayKind,
    pub element: &'static str,
    /// The time allowed for each contender at each size.
    seconds: f64,
    rows: Vec<Row>,
    summaries: Vec<Summary>,
    /// The reason, for each peer or kind of row that could not run.
    not_run: BTreeMap<String, String>,
    /// Whether the text is one list with the worst rows last, and not a table for each collective.
    #[serde(skip)]
    pub is_ranked: bool,
}

/// The figures of one case. Bandwidths are in 10^9 bytes a second, as nccl-tests defines them.
#[derive(Serialize)]
pub struct Row {
    collective: String,
    bytes: usize,
    route: String,
    calls: usize,
    time_us: f64,
    algbw_gb_s: f64,
    busbw_gb_s: f64,
    /// The scratch memory that the communicator held on rank 0 afterwards.
    scratch_bytes: usize,
    peers: Vec<Comparison>,
    /// The shape of the array that all ranks hold together, where the size alone doesn't tell it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grid: Option<String>,
    /// The fastest of MPI's ways, where it has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mpi_way: Option<String>,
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
    collective: String,
    peer: String,
    geometric_mean: f64,
    minimum: f64,
}

/// What a row is about.
pub struct Title<'a> {
    /// The name of the row's table.
    pub name: &'a str,
    pub bytes: usize,
    /// Bus bandwidth over algorithm bandwidth.
    pub bus_factor: f64,
}

impl Row {
    /// `timings` has ours first.
    pub fn new(title: Title, route: Route, scratch_bytes: usize, timings: &[Timing]) -> Self {
        let Title { name, bytes, bus_factor } = title;
        let (ours, peers) = timings.split_first().expect("our call always runs");
        let compare = |peer: &Timing| Comparison {
            name: peer.name.clone(),
            calls: peer.calls,
            time_us: microseconds(peer.seconds),
            ratio: peer.seconds / ours.seconds,
        };
        let algbw_gb_s = bytes as f64 / ours.seconds / BYTES_IN_A_GB;
        Self {
            collective: name.into(),
            bytes,
            route: route.to_string(),
            calls: ours.calls,
            time_us: microseconds(ours.seconds),
            algbw_gb_s,
            busbw_gb_s: algbw_gb_s * bus_factor,
            scratch_bytes,
            peers: peers.iter().map(compare).collect(),
            grid: None,
            mpi_way: None,
            host_us: None,
        }
    }

    pub fn with_host_time(self, seconds: Option<f64>) -> Self {
        Self { host_us: seconds.map(microseconds), ..self }
    }
}

/// Cuts `rows` into tables. The rows of a table are of one collective, and have the same peers.
fn tables(rows: &[Row]) -> impl Iterator<Item = &[Row]> {
    rows.chunk_by(|a, b| a.collective == b.collective)
}

fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

/// Returns a summary for each of the table's peers.
fn summarize(table: &[Row]) -> Vec<Summary> {
    let mut summaries = Vec::new();
    for (column, peer) in table[0].peers.iter().enumerate() {
        let ratios = || table.iter().map(|row| row.peers[column].ratio);
        summaries.push(Summary {
            collective: table[0].collective.clone(),
            peer: peer.name.clone(),
            geometric_mean: geometric_mean(ratios()),
            minimum: ratios().fold(f64::INFINITY, f64::min),
        });
    }
    summaries
}

impl Report {
    pub fn new(machine: Machine, memory: ArrayKind, seconds: f64, rows: Vec<Row>) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            machine,
            memory,
            element: "f64",
            seconds,
            summaries: tables(&rows).flat_map(summarize).collect(),
            rows,
            not_run: BTreeMap::new(),
            is_ranked: false,
        }
    }

    pub fn note_not_run(&mut self, what: impl ToString, why: impl ToString) {
        self.not_run.insert(what.to_string(), why.to_string());
    }

    pub fn note_lack_of_mpi(&mut self, peer: Peer) {
        self.note_not_run(peer, self.machine.why_no_mpi());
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
        if self.is_ranked {
            return write_ranking(f, &self.rows);
        }
        for table in tables(&self.rows) {
            let shared = if self.memory == ArrayKind::Shared { ", in shared arrays" } else { "" };
            let name = &table[0].collective;
            let memory = self.memory.memory();
            write!(f, "\n\n{name}, {} on the {memory}{shared}", self.element)?;
            write_aligned(f, &cells(table))?;
        }
        Ok(())
    }
}

/// Writes `rows` that have at most one peer each, from the highest ratio down to the lowest.
fn write_ranking(f: &mut fmt::Formatter<'_>, rows: &[Row]) -> fmt::Result {
    let ratio = |row: &Row| row.peers.first().map_or(f64::INFINITY, |peer| peer.ratio);
    let mut ranked = Vec::from_iter(rows);
    ranked.sort_by(|a, b| ratio(b).total_cmp(&ratio(a)));
    let mut lines = vec![Vec::from(RANKING_COLUMNS.map(String::from))];
    for row in ranked {
        let size = Bytes(row.bytes).to_string();
        let mut cells = vec![row.collective.clone(), size, figure(row.time_us)];
        if let Some(peer) = row.peers.first() {
            cells.push(match &row.mpi_way {
                Some(way) => format!("{}, {way}", peer.name),
                None => peer.name.clone(),
            });
            cells.push(figure(peer.time_us));
            cells.push(figure(peer.ratio));
        }
        lines.push(cells);
    }
    writeln!(f)?;
    write_aligned(f, &lines)?;

    let ratios = Vec::from_iter(rows.iter().flat_map(|row| &row.peers).map(|peer| peer.ratio));
    if ratios.is_empty() {
        return Ok(());
    }
    let losses = ratios.iter().filter(|&&ratio| ratio < 1.0).count();
    let mean = figure(geometric_mean(ratios.iter().copied()));
    write!(f, "\n\n{losses} of {} ratios are under 1. The geometric mean is {mean}.", ratios.len())
}

/// Returns the lines of a table, as cells: a header, a line for each size, and the summaries.
fn cells(table: &[Row]) -> Vec<Vec<String>> {
    let mut lines = vec![header(&table[0])];
    lines.extend(table.iter().map(cells_of_row));
    let summaries = summarize(table);
    if !summaries.is_empty() {
        lines.push(footer("geomean", summaries.iter().map(|summary| summary.geometric_mean)));
        lines.push(footer("minimum", summaries.iter().map(|summary| summary.minimum)));
    }
    lines
}

fn header(row: &Row) -> Vec<String> {
    let mut cells = Vec::from(OUR_COLUMNS.map(String::from));
    for peer in &row.peers {
        cells.push(format!("{} us", peer.name));
        cells.push("ratio".into());
    }
    if row.grid.is_some() {
        cells.push("grid".into());
    }
    if row.mpi_way.is_some() {
        cells.push("mpi's way".into());
    }
    if row.host_us.is_some() {
        cells.push("our host us".into());
    }
    cells
}

fn cells_of_row(row: &Row) -> Vec<String> {
    let mut cells = vec![
        Bytes(row.bytes).to_string(),
        row.route.clone(),
        figure(row.time_us),
        figure(row.algbw_gb_s),
        figure(row.busbw_gb_s),
    ];
    for peer in &row.peers {
        cells.push(figure(peer.time_us));
        cells.push(figure(peer.ratio));
    }
    if let Some(grid) = &row.grid {
        cells.push(grid.clone());
    }
    if let Some(way) = &row.mpi_way {
        cells.push(way.clone());
    }
    if let Some(host_us) = row.host_us {
        cells.push(figure(host_us));
    }
    cells
}

/// Returns a line that has one of the `values` under each peer's ratios.
fn footer(label: &str, values: impl Iterator<Item = f64>) -> Vec<String> {
    let mut cells = vec![label.to_string()];
    cells.resize(OUR_COLUMNS.len(), String::new());
    for value in values {
        cells.push(String::new());
        cells.push(figure(value));
    }
    cells
}

fn figure(value: f64) -> String {
    format!("{value:.2}")
}

fn write_aligned(f: &mut fmt::Formatter<'_>, lines: &[Vec<String>]) -> fmt::Result {
    for line in lines {
        writeln!(f)?;
        for (column, cell) in line.iter().enumerate() {
            let cells_in_column = lines.iter().filter_map(|line| line.get(column));
            let width = cells_in_column.map(String::len).max().unwrap_or(0);
            write!(f, "  {cell:>width$}")?;
        }
    }
    Ok(())
}
