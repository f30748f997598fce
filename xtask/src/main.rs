//! The project's tasks: `cargo xtask TASK`. It builds before MPI or libclang is installed.

mod api;
mod bench;
mod bundle;
mod cargo;
mod codegen;
mod demo;
mod package;
mod peers;
mod process;
mod profile;
mod python;
mod setup;
mod system;
mod test;
mod usage;

use std::process::ExitCode;

use crate::usage::{USAGE, unknown};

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
