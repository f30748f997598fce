//! Printing that never panics. Each text goes out in one write, so that the ranks' lines don't mix.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use allcomm::Result;
use serde::Serialize;

use crate::error;

/// Prints `text` and a newline. A reader that has gone, as `head` does, is not an error.
pub fn print(text: impl Display) -> Result<()> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(error::io("printing the report", error))
        }
        _ => Ok(()),
    }
}

/// Prints `text` and a newline on standard error. If that fails, there is nowhere to say so.
pub fn eprint(text: impl Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Prints `text` on standard error, after the program's name.
pub fn complain(text: impl Display) {
    eprint(format_args!("allcomm: {text}"));
}

/// Formats a report as indented JSON.
pub fn to_json(report: &impl Serialize) -> String {
    serde_json::to_string_pretty(report).expect("every key is a string")
}

/// Converts `seconds` to the unit of the reports.
pub fn microseconds(seconds: f64) -> f64 {
    seconds * 1e6
}
