//! The project's tasks: `cargo xtask TASK`. It builds before MPI or libclang is installed.

mod api;
mod bench;
mod bundle;
mod cargo;
mod codegen;
mod compat;
mod demo;
mod package;
mod profile;
mod setup;
mod system;
mod test;

use std::process::{Command, ExitCode};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
usage: cargo xtask TASK

  demo                  run the solver on two ranks, then print a short speed table
  test                  run every test that this machine can
    --heavy             also those that take minutes or gigabytes
    --mpi openmpi|mpich only the MPI tests, against that MPI
  profile --shape AxB   time a worker's calls by phase; it takes `allcomm profile`'s options, and
    --ranks N           the ranks to launch (default 2)
    --nodes N           the network namespaces to spread them over, as root
  bench                 repeat the comparison with every peer, into target/results
    --only WORDS        just the runs with one of these in their names; --help lists the rest
  bundle                put binaries and a script in bundle/, for nodes with no Rust
    --peers             also the peers, and bundle/compare, which is what `bench` runs
  api                   build the docs, and compare the public API with api.txt
    --write             rewrite that file
  compat                run the release's examples and a sample of its tests against today's crates
  package               make the packages, and use them and the git URL from outside the checkout
  codegen [WHAT]        regenerate the cuda, nccl or ucx bindings, the ptx, or all
  setup                 install MPI and libclang if missing, as the tasks above do
    --lint              also rustfmt, clippy and ruff";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let result = match args[..] {
        ["demo"] => demo::run(),
        ["test", ref options @ ..] => test::run(options),
        ["profile", ref options @ ..] => profile::run(options),
        ["bench", ref options @ ..] => bench::run(options),
        ["bundle"] => bundle::run(false),
        ["bundle", "--peers"] => bundle::run(true),
        ["api"] => api::run(false),
        ["api", "--write"] => api::run(true),
        ["compat"] => compat::run(),
        ["package"] => package::run(),
        ["codegen", ref what @ ..] => codegen::run(what),
        ["setup"] => setup::prepare(None).map(drop),
        ["setup", "--lint"] => setup::prepare(None).and_then(|_| setup::lint_tools()),
        [] | ["help" | "--help" | "-h"] => {
            println!("{USAGE}");
            Ok(())
        }
        _ => Err(unknown(&args)),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn unknown(words: &[&str]) -> Box<dyn std::error::Error> {
    format!("can't make sense of `{}`\n\n{USAGE}", words.join(" ")).into()
}

/// Shows a command and runs it to success.
fn execute(command: &mut Command) -> Result {
    let line = command_line(command);
    eprintln!("$ {line}");
    let status = command.status().map_err(|error| format!("`{line}` can't start: {error}"))?;
    if status.success() { Ok(()) } else { Err(format!("`{line}` failed ({status})").into()) }
}

/// Runs a command to success, and returns its standard output.
fn capture(command: &mut Command) -> Result<String> {
    let line = command_line(command);
    let output = command.output().map_err(|error| format!("`{line}` can't start: {error}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!("`{line}` failed ({})\n{said}", output.status).trim_end().into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

fn command_line(command: &Command) -> String {
    let program = std::path::Path::new(command.get_program()).file_name();
    let words: Vec<_> = program.into_iter().chain(command.get_args()).collect();
    words.join(" ".as_ref()).to_string_lossy().into_owned()
}
