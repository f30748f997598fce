//! The results as Markdown.

use std::collections::BTreeSet;
use std::fmt::Write;

use allcomm_types::units::Bytes;

use crate::results::{Outcome, Results, Series, geometric_mean};

/// Three digits, or all before the point.
fn figure(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}

fn table(all: &[Series]) -> String {
    let sizes: BTreeSet<_> =
        all.iter().flat_map(|series| &series.points).map(|it| it.column).collect();
    let title = |&bytes: &usize| if bytes == 0 { "time".into() } else { Bytes(bytes).to_string() };
    let titles: Vec<_> = sizes.iter().map(title).collect();
    let mut text = format!(
        "| | peer | {} | mean |\n|{}\n",
        titles.join(" | "),
        "---|".repeat(sizes.len() + 3)
    );
    for Series { label, peer, points } in all {
        let cell = |&size: &usize| {
            let point = points.iter().find(|point| point.column == size);
            point.map_or(String::new(), |point| {
                format!("{} ({})", figure(point.time_us), figure(point.ratio))
            })
        };
        let cells: Vec<_> = sizes.iter().map(cell).collect();
        let mean = geometric_mean(&Vec::from_iter(points.iter().map(|point| point.ratio)));
        let _ = writeln!(text, "| {label} | {peer} | {} | {} |", cells.join(" | "), figure(mean));
    }
    text
}

pub fn markdown(results: &Results) -> String {
    let mut text =
        "Our time in microseconds, and in brackets the peer's over ours. The mean is geometric.\n"
            .to_owned();
    for (section, series) in results.sections() {
        let _ = write!(text, "\n## {section}\n\n{}", table(&series));
    }
    for run in &results.runs {
        let _ = match &run.outcome {
            Outcome::Measured(_) => Ok(()),
            Outcome::NotRun(why) => {
                writeln!(text, "\nNot run: {}, {}: {why}.", run.section, run.label)
            }
            Outcome::Failed(why) => {
                writeln!(text, "\nFAILED: {}, {}: {why}", run.section, run.label)
            }
        };
    }
    text
}

#[test]
fn a_stored_file_shows_its_losses_and_what_was_not_run() {
    let row = |bytes, ours, theirs| {
        format!(
            r#"{{"collective":"reduce","bytes":{bytes},"time_us":{ours},"peers":[{{"name":"mpi","time_us":{theirs}}}]}}"#
        )
    };
    let run = |outcome: &str| {
        format!(r#"{{"section":"S","label":"2 ranks","command":"","outcome":{outcome}}}"#)
    };
    let measured =
        run(&format!(r#"{{"measured":{{"rows":[{},{}]}}}}"#, row(16, 2, 1), row(64, 1500, 12000)));
    let file =
        format!(r#"{{"format_version":1,"runs":[{measured},{}]}}"#, run(r#"{"not_run":"no GPU"}"#));
    let text = markdown(&Results::parse(&file).unwrap());
    assert!(
        text.contains("| reduce, 2 ranks | mpi | 2.00 (0.500) | 1500 (8.00) | 2.00 |"),
        "{text}"
    );
    assert!(text.contains("Not run: S, 2 ranks: no GPU."), "{text}");
    assert!(Results::parse(&file.replace(":1,\"runs", ":2,\"runs")).is_err());
}
