//! Repeats the whole comparison with allcomm's peers, from a bundle, and writes JSON, tables and plots.

mod error;
mod launch;
mod plot;
mod results;
mod runs;
mod tables;

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use error::Result;
use launch::{DEADLINE, Node};
use results::{Outcome, Results};

/// Times allcomm beside its peers. A run that this node lacks the cores, GPU or peer for is listed as not run.
#[derive(Parser)]
struct Options {
    /// The folder for results.json, tables.md and the plots
    #[arg(long, default_value = "results")]
    out: PathBuf,
    /// Only the runs whose section or label contains one of these
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Time to spend on each contender at each size
    #[arg(long, default_value_t = 0.15, value_parser = seconds)]
    seconds: f64,
    /// Measure nothing, and make the tables and plots of this results.json
    #[arg(long, value_name = "FILE")]
    render: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<f64> {
    let limit = DEADLINE.as_secs_f64();
    (text.parse().ok()).filter(|seconds| (0.0..limit).contains(seconds)).ok_or_else(|| {
        format!("expected a number of seconds under {limit}, a whole run's deadline").into()
    })
}

fn measure(options: &Options) -> Result<Results> {
    let node = Node::survey()?;
    let mut runs = runs::all();
    let mut results = Results::new();
    let is_wanted = |text: &str| options.only.iter().any(|word| text.contains(word));
    runs.retain(|run| options.only.is_empty() || is_wanted(run.section) || is_wanted(&run.label));
    if runs.is_empty() {
        return Err("--only matches no run".into());
    }
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {msg}")?;
    let bar = ProgressBar::new(runs.len() as u64).with_style(style);
    for run in bar.wrap_iter(runs.into_iter()) {
        bar.set_message(format!("{}: {}", run.section, run.label));
        let outcome = match node.lacks(&run) {
            Some(why) => Outcome::NotRun(why),
            None => node
                .measure(&run, options.seconds)
                .map_or_else(|error| Outcome::Failed(error.to_string()), Outcome::Measured),
        };
        results.add(run, outcome);
        // After every run, so that an allocation that ends early loses little.
        fs::write(options.out.join("results.json"), serde_json::to_string_pretty(&results)?)?;
    }
    bar.finish_and_clear();
    Ok(results)
}

fn render(results: &Results, out: &Path) -> Result {
    let text = tables::markdown(results);
    fs::write(out.join("tables.md"), &text)?;
    for (section, series) in results.sections() {
        let name = section.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "-");
        plot::draw(&out.join(format!("{name}.svg")), section, &series)?;
    }
    plot::draw_scaling(&out.join("solver-scaling.svg"), &results.solves(runs::SCALING))?;
    match io::stdout().write_all(text.as_bytes()) {
        // The reader has gone, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => Ok(printed?),
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    let run = || -> Result<bool> {
        fs::create_dir_all(&options.out)?;
        let results = match &options.render {
            Some(file) => Results::parse(&fs::read_to_string(file)?)?,
            None => measure(&options)?,
        };
        render(&results, &options.out)?;
        Ok(!results.runs.iter().any(|run| matches!(run.outcome, Outcome::Failed(_))))
    };
    match run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}
