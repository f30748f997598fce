//! `allcomm run` as a program of its own.

use std::process::ExitCode;

fn main() -> ExitCode {
    let words = std::env::args_os().skip(1).collect();
    // SAFETY: this is the only thread.
    unsafe { allcomm_run::main(words) }.into()
}
