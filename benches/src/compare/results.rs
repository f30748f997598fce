//! `results.json`, and its figures as series.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::Result;
use crate::runs::Run;

/// Goes up when a field is removed or changes its meaning.
const FORMAT_VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Results {
    format_version: u64,
    pub runs: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub section: String,
    pub label: String,
    command: String,
    pub outcome: Outcome,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Measured(Report),
    NotRun(String),
    Failed(String),
}

/// What `allcomm bench --json` prints.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub rows: Vec<Row>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub collective: String,
    pub bytes: usize,
    pub time_us: f64,
    pub peers: Vec<PeerTime>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct PeerTime {
    pub name: String,
    pub time_us: f64,
    /// MPI's thread level, if the time is from another job than ours.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub thread_level: Option<Value>,
}

impl Report {
    /// Takes from `again` each time of MPI's that is lower there. Our own times stay.
    pub fn keep_faster_mpi(&mut self, again: &Self) {
        for row in &mut self.rows {
            let is_same = |it: &&Row| it.collective == row.collective && it.bytes == row.bytes;
            let Some(other) = again.rows.iter().find(is_same) else { continue };
            for peer in row.peers.iter_mut().filter(|peer| peer.name == "mpi") {
                if let Some(time) = other.time_of(&peer.name).filter(|&time| time < peer.time_us) {
                    peer.time_us = time;
                    peer.thread_level = again.rest.get("thread_level").cloned();
                }
            }
        }
        let summaries = self.rest.get_mut("summaries").and_then(Value::as_array_mut);
        for summary in summaries.into_iter().flatten().filter(|summary| summary["peer"] == "mpi") {
            let rows = self.rows.iter().filter(|row| summary["collective"] == row.collective);
            let ratios =
                Vec::from_iter(rows.flat_map(|row| Some(row.time_of("mpi")? / row.time_us)));
            summary["geometric_mean"] = geometric_mean(&ratios).into();
            summary["minimum"] = ratios.into_iter().fold(f64::INFINITY, f64::min).into();
        }
    }
}

impl Row {
    /// Rounding to whole elements for each rank makes a collective's first size, 8 bytes, up to 128.
    fn column(&self, first: &Self) -> usize {
        let is_short = (1..=128).contains(&self.bytes) && !self.collective.starts_with("halo");
        let is_rounded = is_short && self.bytes == first.bytes;
        if is_rounded { 8 } else { self.bytes }
    }

    fn time_of(&self, peer: &str) -> Option<f64> {
        self.peers.iter().find(|other| other.name == peer).map(|peer| peer.time_us)
    }
}

pub fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

/// One collective of one run, beside one peer.
pub struct Series<'a> {
    pub label: String,
    pub peer: &'a str,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy)]
pub struct Point {
    /// The size that it is shown under, in bytes.
    pub column: usize,
    pub time_us: f64,
    /// The peer's time over ours.
    pub ratio: f64,
}

impl Results {
    /// The ranks of each solve in a `section`, with our time and the peer's.
    pub fn solves(&self, section: &str) -> Vec<(u32, [f64; 2])> {
        let solve = |record: &Record| {
            let Outcome::Measured(Report { rows, .. }) = &record.outcome else { return None };
            let row = rows.first()?;
            Some((row.rest.get("ranks")?.as_u64()? as u32, [row.time_us, row.time_of("mpi")?]))
        };
        self.runs.iter().filter(|record| record.section == section).filter_map(solve).collect()
    }

    pub fn new() -> Self {
        Self { format_version: FORMAT_VERSION, runs: Vec::new() }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let value: Value = serde_json::from_str(text)?;
        match value["format_version"].as_u64() {
            Some(FORMAT_VERSION) => Ok(serde_json::from_value(value)?),
            _ => Err(format!(
                "the file's format_version is {}, and this reads {FORMAT_VERSION}",
                value["format_version"]
            )
            .into()),
        }
    }

    pub fn add(&mut self, Run { section, label, command, .. }: Run, outcome: Outcome) {
        self.runs.push(Record { section: section.into(), label, command, outcome });
    }

    /// The sections that have figures.
    pub fn sections(&self) -> impl Iterator<Item = (&str, Vec<Series<'_>>)> {
        let mut names: Vec<&str> = Vec::new();
        for run in &self.runs {
            if !names.contains(&&*run.section) {
                names.push(&run.section);
            }
        }
        let series = |name| {
            self.runs.iter().filter(|run| run.section == name).flat_map(Record::series).collect()
        };
        names
            .into_iter()
            .map(move |name| (name, series(name)))
            .filter(|(_, series): &(_, Vec<_>)| !series.is_empty())
    }
}

impl Record {
    fn series(&self) -> Vec<Series<'_>> {
        let Outcome::Measured(report) = &self.outcome else { return Vec::new() };
        let library = report.rest.get("mpi").and_then(Value::as_str).unwrap_or("MPI");
        let mut all = Vec::new();
        for rows in report.rows.chunk_by(|a, b| a.collective == b.collective) {
            let label = self.label.replace("the node's MPI", &library.replace(" v", " "));
            let label = match &*rows[0].collective {
                "all-reduce" => label,
                other => format!("{other}, {}", label.trim_start_matches("host, ")),
            };
            for peer in &rows[0].peers {
                let point = |row: &Row| {
                    let theirs = row.time_of(&peer.name)?;
                    Some(Point {
                        column: row.column(&rows[0]),
                        time_us: row.time_us,
                        ratio: theirs / row.time_us,
                    })
                };
                all.push(Series {
                    label: label.clone(),
                    peer: &peer.name,
                    points: rows.iter().filter_map(point).collect(),
                });
            }
        }
        all
    }
}

#[test]
fn mpi_gets_its_lower_time_and_we_keep_our_first() {
    use serde_json::json;

    let report = |level: &str, rows: &[(usize, f64, f64)]| -> Report {
        let row = |&(bytes, ours, theirs): &(usize, f64, f64)| {
            let peers = ["mpi", "copy"].map(|name| json!({"name": name, "time_us": theirs}));
            json!({"collective": "reduce", "bytes": bytes, "time_us": ours, "peers": peers})
        };
        let rows = Vec::from_iter(rows.iter().map(row));
        let summaries = [json!({"collective": "reduce", "peer": "mpi"})];
        let report = json!({"thread_level": level, "rows": rows, "summaries": summaries});
        serde_json::from_value(report).unwrap()
    };
    let mut first = report("multiple", &[(8, 2.0, 3.0), (1024, 2.0, 4.0), (1 << 20, 2.0, 16.0)]);
    first.keep_faster_mpi(&report("single", &[(8, 0.5, 1.0), (1024, 0.5, 5.0)]));
    let times = |row: &Row| [row.time_us, row.peers[0].time_us, row.peers[1].time_us];
    let expected = [[2.0, 1.0, 3.0], [2.0, 4.0, 4.0], [2.0, 16.0, 16.0]];
    assert_eq!(Vec::from_iter(first.rows.iter().map(times)), expected);
    let levels = first.rows.iter().map(|row| row.peers[0].thread_level.clone());
    assert_eq!(Vec::from_iter(levels), [Some(json!("single")), None, None]);
    let summary = &first.rest["summaries"][0];
    assert_eq!(summary["minimum"], 0.5);
    approx::assert_relative_eq!(summary["geometric_mean"].as_f64().unwrap(), 2.0, epsilon = 1e-12);
}
