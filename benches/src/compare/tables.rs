//! The results as Markdown.

use allcomm_types::units::Bytes;

use crate::results::{Outcome, Record, Report, Results, Section, Series, geometric_mean};
use crate::runs::RANKED;

/// Shows three significant digits, but all digits before the point and at most three after it.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

fn cell(time_us: f64, ratio: f64) -> String {
    format!("{} ({})", figure(time_us), figure(ratio))
}

fn table(section: &Section) -> String {
    let columns = section.columns();
    let mut titles = Vec::new();
    for &bytes in &columns {
        // A whole program has no size.
        titles.push(if bytes == 0 { "time".into() } else { Bytes(bytes).to_string() });
    }
    let header = format!("| | peer | {} | mean |\n", titles.join(" | "));
    // The label, the peer and the mean have a column each.
    let mut text = format!("{header}|{}\n", "---|".repeat(columns.len() + 3));
    for series in &section.series {
        text += &table_row(series, &columns);
    }
    text
}

fn table_row(series: &Series, columns: &[usize]) -> String {
    let Series { label, peer, points } = series;
    let mut cells = Vec::new();
    for &column in columns {
        cells.push(match points.iter().find(|point| point.column == column) {
            Some(point) => cell(point.time_us, point.ratio),
            None => String::new(),
        });
    }
    let ratios: Vec<f64> = points.iter().map(|point| point.ratio).collect();
    let mean = figure(geometric_mean(&ratios));
    format!("| {label} | {peer} | {} | {mean} |\n", cells.join(" | "))
}

/// A table with a column for each of the `runs`, which time the same calls, and a line for each call and size. The line with
/// the lowest ratio comes last.
fn ranking(runs: &[(&Record, &Report)]) -> String {
    let labels = Vec::from_iter(runs.iter().map(|(record, report)| record.shown_label(report)));
    let mut lines = Vec::new();
    for first in &runs[0].1.rows {
        let Some(peer) = first.peers.first() else { continue };
        let mut line = format!("| {} | {} | {} |", first.collective, Bytes(first.bytes), peer.name);
        let mut lowest = f64::INFINITY;
        for (_, report) in runs {
            if let Some(row) = report.row(&first.collective, first.bytes)
                && let Some(ratio) = row.ratio_to(&peer.name)
            {
                line += &format!(" {}", cell(row.time_us, ratio));
                lowest = lowest.min(ratio);
            }
            line += " |";
        }
        lines.push((lowest, line + "\n"));
    }
    lines.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    let header = format!("| | size | peer | {} |\n", labels.join(" | "));
    let rule = format!("|{}\n", "---|".repeat(labels.len() + 3));
    header + &rule + &String::from_iter(lines.into_iter().map(|(_, line)| line))
}

/// Sums up all cells beside MPI, if the `report` has those for several collectives.
fn overall(report: &Report) -> Option<String> {
    let cells = report.rows.iter().filter_map(|row| Some((row, row.ratio_to("mpi")?)));
    let (worst, lowest) = cells.clone().min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    if report.rows.iter().all(|row| row.collective == worst.collective) {
        return None;
    }
    let mean = geometric_mean(&Vec::from_iter(cells.clone().map(|(_, ratio)| ratio)));
    let mut summary = format!(
        "the mean of all cells beside MPI is {}, and the worst is {}, for {} of {}",
        figure(mean),
        figure(lowest),
        worst.collective,
        Bytes(worst.bytes)
    );
    let all_reduces = cells.filter(|(row, _)| row.collective == "all-reduce");
    let ratios = Vec::from_iter(all_reduces.map(|(_, ratio)| ratio));
    if !ratios.is_empty() {
        summary += &format!("; the all-reduce's mean is {}", figure(geometric_mean(&ratios)));
    }
    Some(summary)
}

/// A table for each section, and then a line for each run that has no figures.
pub fn markdown(results: &Results) -> String {
    let mut text =
        "Our time in microseconds, and in brackets the peer's over ours. The mean is geometric.\n"
            .to_owned();
    for section in results.sections() {
        let runs = results.measured(section.title);
        let table = if RANKED.contains(&section.title) { ranking(&runs) } else { table(&section) };
        text += &format!("\n## {}\n\n{table}", section.title);
        for (record, report) in runs {
            if let Some(summary) = overall(report) {
                text += &format!("\n{}: {summary}.\n", record.shown_label(report));
            }
        }
    }
    for run in &results.runs {
        let name = format!("{}, {}", run.section, run.label);
        match &run.outcome {
            Outcome::Measured(_) => {}
            Outcome::NotRun(why) => text += &format!("\nNot run: {name}: {why}.\n"),
            Outcome::Failed(why) => text += &format!("\nFAILED: {name}: {why}\n"),
        }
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
    let two_collectives = markdown(&Results::parse(&file.replacen("reduce", "gather", 1)).unwrap());
    let summary = "all cells beside MPI is 2.00, and the worst is 0.500, for gather of 16 B.";
    assert!(two_collectives.contains(summary), "{two_collectives}");
    let all_reduce = markdown(&Results::parse(&file.replacen("reduce", "all-reduce", 1)).unwrap());
    assert!(all_reduce.contains("; the all-reduce's mean is 0.500."), "{all_reduce}");
    assert!(Results::parse(&file.replace(":1,\"runs", ":2,\"runs")).is_err());
}

#[test]
fn the_call_with_the_lowest_ratio_in_any_run_comes_last() {
    use serde_json::json;

    let run = |label: &str, mpi_times: [f64; 3]| {
        let rows =
            ["scan", "gather", "barrier"].into_iter().zip(mpi_times).map(|(name, time_us)| {
                let peers = [json!({"name": "mpi", "time_us": time_us})];
                json!({"collective": name, "bytes": 24, "time_us": 2.0, "peers": peers})
            });
        let outcome = json!({"measured": {"rows": Vec::from_iter(rows)}});
        json!({"section": RANKED[0], "label": label, "command": "", "outcome": outcome})
    };
    let runs = [run("2 ranks", [8.0, 2.0, 6.0]), run("8 ranks", [1.0, 2.0, 4.0])];
    let file = json!({"format_version": 1, "runs": runs}).to_string();
    let text = markdown(&Results::parse(&file).unwrap());
    let expected = "| | size | peer | 2 ranks | 8 ranks |\n\
                    |---|---|---|---|---|\n\
                    | barrier | 24 B | mpi | 2.00 (3.00) | 2.00 (2.00) |\n\
                    | gather | 24 B | mpi | 2.00 (1.00) | 2.00 (1.00) |\n\
                    | scan | 24 B | mpi | 2.00 (4.00) | 2.00 (0.500) |\n";
    assert!(text.contains(expected), "{text}");
}
