//! `results.json`, and its figures as series.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Result;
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

#[derive(Default, Serialize, Deserialize)]
pub struct Row {
    pub collective: String,
    pub bytes: usize,
    pub time_us: f64,
    pub peers: Vec<Peer>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub time_us: f64,
}

/// One collective of one run, beside one peer.
pub struct Series<'a> {
    pub label: String,
    pub peer: &'a str,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub bytes: usize,
    pub time_us: f64,
    /// The peer's time over ours.
    pub ratio: f64,
}

impl Results {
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
                    let theirs = row.peers.iter().find(|other| other.name == peer.name)?.time_us;
                    Some(Point {
                        bytes: row.bytes,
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
