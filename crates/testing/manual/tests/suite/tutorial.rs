//! Holds `docs/tutorial.md` to the example `tutorial`: the page's code is the example's, and its
//! commands print what it shows.

use std::path::PathBuf;
use std::process::Command;

use allcomm_launch::Job;

use crate::pages::{code_blocks, docs, link_targets, read};

/// The page is compiled in, so that the test of the GPU step also runs outside the checkout.
const PAGE: &str = include_str!("../../../../../docs/tutorial.md");

/// The example, as the page's commands name it.
const PROGRAM: &str = "target/debug/examples/tutorial";

/// Cargo builds the example along with the workspace's tests, but not with this crate's alone.
fn example() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join("examples/tutorial");
    assert!(path.exists(), "run `cargo build -p allcomm --example tutorial` first");
    path
}

/// The lines that the page shows under a `command`.
fn shown_output(command: &str) -> Vec<&'static str> {
    let prompt = format!("$ {command}");
    let mut lines = PAGE.lines().skip_while(|&line| line != prompt);
    assert!(lines.next().is_some(), "the page doesn't show `{command}`");
    let shown: Vec<_> = lines.take_while(|&line| line != "```" && !line.starts_with('$')).collect();
    assert!(!shown.is_empty(), "the page shows no output of `{command}`");
    shown
}

/// Runs a `step` with no launcher, and returns what it printed.
fn run_alone(step: &str) -> String {
    let output = Command::new(example()).arg(step).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts that a `command`, which has `printed` this, found the serial solution as the page says.
#[track_caller]
fn assert_serial_solution(command: &str, printed: &str) {
    let printed: Vec<_> = printed.lines().collect();
    assert_eq!(printed, shown_output(command));
    assert_eq!(printed, shown_output(&format!("{PROGRAM} serial")));
}

/// The words of a line, with `*` for each that differs from run to run: a time, or the rank that
/// the others waited for.
fn without_timings(line: &str) -> Vec<&str> {
    let is_timing = |word: &str| {
        let has_fraction_or_unit = word.contains('.') || word.ends_with(':');
        word.starts_with(|c: char| c.is_ascii_digit()) && has_fraction_or_unit
    };
    line.split_whitespace().map(|word| if is_timing(word) { "*" } else { word }).collect()
}

/// Asserts that a `command` has `printed` each line that the page shows, apart from its timings.
#[track_caller]
fn assert_same_but_for_timings(command: &str, printed: &str) {
    for shown in shown_output(command) {
        let found = printed.lines().any(|line| without_timings(line) == without_timings(shown));
        assert!(found, "the page shows {shown:?}, but `{command}` printed:\n{printed}");
    }
}

#[test]
fn each_block_of_code_is_part_of_the_file_that_was_last_linked() {
    let mut source = String::new();
    for block in code_blocks(PAGE) {
        for target in link_targets(block.prose_before) {
            if target.contains("examples/tutorial/") {
                source = read(&docs().join(target));
            }
        }
        if block.language != "console" {
            // An excerpt from inside a function is shown without its indentation.
            let shown: Vec<_> = block.code.lines().map(str::trim_start).collect();
            let lines: Vec<_> = source.lines().map(str::trim_start).collect();
            let found = lines.windows(shown.len()).any(|window| window == shown);
            assert!(found, "this is not the example's code:\n{}", block.code);
        }
    }
}

#[test]
fn the_serial_step_prints_what_the_page_shows() {
    assert_serial_solution(&format!("{PROGRAM} serial"), &run_alone("serial"));
}

#[test]
fn mpi_the_parallel_steps_print_the_serial_solution() {
    for step in ["ranks", "halo"] {
        let outcome = Job::new(2).run(example(), &[step]);
        outcome.assert_success();
        assert_serial_solution(&format!("mpirun -n 2 {PROGRAM} {step}"), &outcome.stdout);
    }
}

#[test]
fn mpi_the_mistake_gets_the_error_that_the_page_shows() {
    let outcome = Job::new(2).run(example(), &["mistake"]);
    outcome.assert_failure();
    for line in shown_output(&format!("mpirun -n 2 {PROGRAM} mistake")) {
        // The ranks print at the same time, so a line of one may start inside a line of the other.
        outcome.assert_mentions(line.trim_start_matches("Error: "));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_step_prints_the_serial_solution() {
    assert_serial_solution(&format!("{PROGRAM} gpu"), &run_alone("gpu"));
}

#[test]
fn mpi_the_profiles_have_the_rows_and_counts_that_the_page_shows() {
    let outcome = Job::new(2).env("ALLCOMM_STATS", "1").run(example(), &["halo"]);
    outcome.assert_success();
    let command = format!("ALLCOMM_STATS=1 mpirun -n 2 {PROGRAM} halo");
    assert_same_but_for_timings(&command, &outcome.output());

    let outcome = Job::new(2).run(example(), &["profile"]);
    outcome.assert_success();
    assert_same_but_for_timings(&format!("mpirun -n 2 {PROGRAM} profile"), &outcome.stdout);
}
