//! The program's own errors.

use std::fmt::Display;

use allcomm::{Error, ErrorKind};

/// The error for a command line that asks for what can't be done.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// The error for a result that is not the expected one.
pub fn wrong_result(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Mismatch, message)
}

/// The error for a failure of the operating system while `doing` something.
pub fn io(doing: &str, error: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("{doing}: {error}"))
}
