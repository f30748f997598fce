//! The launcher behind `allcomm run` and `python -m allcomm`. It starts a job's ranks on one node, and on several nodes it
//! meets the launchers of the others.
//!
//! ```text
//! front              the process that the user started; it passes on signals, and waits
//! └─ supervisor      a fork of the front, which does the work and inherits every orphan of the job
//!    ├─ rank 0
//!    └─ rank 1 ...
//! ```
//!
//! There are two processes so that one can clean up when the other is killed, and so that all of the supervisor's children
//! are the job's. They and the ranks stay in one process group, so the terminal treats the job as one program.
//!
//! The supervisor's first thread starts, signals and reaps processes, and otherwise sleeps until the next event. Events come
//! from threads that wait for signals (`signals.rs`), copy output (`labels.rs`) and use the store (`nodes/`).
//!
//! Each function here that runs a job prints its own errors and returns an exit status. It forks and takes over the process's
//! signals, so the process must be doing nothing else.

mod arguments;
mod cores;
mod event;
mod front;
mod job;
mod labels;
mod nodes;
mod ranks;
mod signals;
mod supervisor;

use std::ffi::{OsStr, OsString};

use clap::Parser;

pub use arguments::{Arguments, respell};
use arguments::{Options, PythonArguments};
pub use cores::allowed_cores;
use event::{FAILURE, USAGE, say};
use job::Job;

/// Runs the job that the `arguments` describe.
pub fn run(arguments: &Arguments) -> u8 {
    launch(&arguments.options, arguments.command.clone())
}

/// Runs the job that is described by the `words` after `allcomm run`.
pub fn main(words: Vec<OsString>) -> u8 {
    match Arguments::try_parse_from(respell(words)) {
        Ok(arguments) => run(&arguments),
        Err(message) => print_usage(&message),
    }
}

/// Runs the job that is described by the `words` after `python -m allcomm`. Each rank is the program `python`.
pub fn python_main(python: &OsStr, words: Vec<OsString>) -> u8 {
    let parse = || {
        let arguments = PythonArguments::try_parse_from(respell(words))?;
        Ok((arguments.command(python)?, arguments.options))
    };
    match parse() {
        Ok((command, options)) => launch(&options, command),
        Err(message) => print_usage(&message),
    }
}

fn print_usage(message: &clap::Error) -> u8 {
    // There is nowhere to report a failure to print.
    let _ = message.print();
    if message.use_stderr() { USAGE } else { 0 }
}

fn launch(options: &Options, command: Vec<OsString>) -> u8 {
    let job = match Job::new(options, command) {
        Ok(job) => job,
        Err(error) => {
            say(error);
            return USAGE;
        }
    };
    front::run(|front| supervisor::run(&job, front)).unwrap_or_else(|error| {
        say(format_args!("could not start the job: {error}"));
        FAILURE
    })
}
