//! `allcomm run` as a program of its own.

use std::process::ExitCode;

fn main() -> ExitCode {
    allcomm_run::main(std::env::args_os().skip(1).collect()).into()
}
