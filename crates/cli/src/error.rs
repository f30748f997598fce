//! The program's own errors.

use std::fmt::Display;

use allcomm::{Error, ErrorKind};

/// A command line that asks for what can't be done.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// A refusal by the system, while `doing` something.
pub fn io(doing: &str, error: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("{doing}: {error}"))
}
