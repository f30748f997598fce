//! The results as Markdown.

use allcomm_types::units::Bytes;

use crate::results::{Outcome, Report, Results, Section, Series, geometric_mean};

/// Shows three significant digits, but all digits before the point and at most three after it.
pub fn figure(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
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
            Some(point) => format!("{} ({})", figure(point.time_us), figure(point.ratio)),
            None => String::new(),
        });
    }
    let ratios: Vec<f64> = points.iter().map(|point| point.ratio).collect();
    let mean = figure(geometric_mean(&ratios));
    format!("| {label} | {peer} | {} | {mean} |\n", cells.join(" | "))
}

/// Sums up all cells beside MPI, if the `report` has those for several collectives.
fn overall(report: &Report) -> Option<String> {
    let cells = report.rows.iter().filter_map(|row| Some((row, row.ratio_to("mpi")?)));
    let (worst, lowest) = cells.clone().min_by(|(_, a), (_, b)| a.total_cmp(b))?;
    if report.rows.iter().all(|row| row.collective == worst.collective) {
        return None;
    }
    let mean = geometric_mean(&Vec::from_iter(cells.map(|(_, ratio)| ratio)));
    Some(format!(
        "the mean of all cells beside MPI is {}, and the worst is {}, for {} of {}",
        figure(mean),
        figure(lowest),
        worst.collective,
        Bytes(worst.bytes)
    ))
}

/// A table for each section, and then a line for each run that has no figures.
pub fn markdown(results: &Results) -> String {
    let mut text =
        "Our time in microseconds, and in brackets the peer's over ours. The mean is geometric.\n"
            .to_owned();
    for section in results.sections() {
        text += &format!("\n## {}\n\n{}", section.title, table(&section));
        for run in results.runs.iter().filter(|run| run.section == section.title) {
            if let Outcome::Measured(report) = &run.outcome
                && let Some(summary) = overall(report)
            {
                text += &format!("\n{}: {summary}.\n", run.label);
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
    assert!(Results::parse(&file.replace(":1,\"runs", ":2,\"runs")).is_err());
}
