//! The one error type.

use std::{fmt, io};

/// `Result` with [`Error`] as its default error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This rank passed something that can't be right: a wrong length, root, operator or setting.
    InvalidArgument,
    /// The ranks' calls or settings differ. No buffer was touched.
    Mismatch,
    /// Another rank failed; the message gives its cause.
    PeerFailed,
    /// A rank that this one was waiting for dropped its communicator or ended.
    PeerLeft,
    /// The deadline passed while waiting for other ranks.
    Timeout,
    /// A driver, library, GPU or route that was asked for is not there.
    Unavailable,
    /// Host or device memory ran out.
    OutOfMemory,
    /// MPI reported an error.
    Mpi,
    /// The CUDA driver or NCCL reported an error.
    Device,
    /// The operating system reported an error.
    Io,
}

/// A failure: its [kind](Error::kind), and a message that says what happened, where, and what to do.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
}

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks that the message blames, in order: those that failed, left, were absent or
    /// differed from the majority. Empty when the fault is this rank's own.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// An error of your own, for a library that builds on this one.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), ranks: Vec::new() }))
    }

    /// An error of the kind [`InvalidArgument`](ErrorKind::InvalidArgument).
    #[doc(hidden)]
    #[cold]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// An error of the operating system's, which came while `doing` something.
    #[doc(hidden)]
    #[cold]
    pub fn io(doing: &str, error: impl Into<io::Error>) -> Self {
        Self::from(error.into()).during(doing)
    }

    /// Sets the [`ranks`](Self::ranks).
    #[cold]
    pub fn blaming(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.0.ranks = ranks.into_iter().collect();
        self
    }

    /// Puts `place` in front of the message.
    #[cold]
    pub fn during(mut self, place: impl fmt::Display) -> Self {
        self.0.message = format!("{place}: {}", self.0.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `fn main() -> Result<()>` and `unwrap` print this form, so it has to read well too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

/// Lets `?` pass on a failed read or write of the program's own. The kind is [`Io`](ErrorKind::Io), or
/// [`OutOfMemory`](ErrorKind::OutOfMemory) if that is the cause, and the message is the error's.
impl From<io::Error> for Error {
    #[cold]
    fn from(error: io::Error) -> Self {
        Self::new(kind_of(&error), error.to_string())
    }
}

fn kind_of(error: &io::Error) -> ErrorKind {
    if error.kind() == io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Io }
}

#[test]
fn the_question_mark_converts_an_io_error() {
    fn pass_on(error: io::Error) -> Result<()> {
        Err(error)?
    }
    let error = pass_on(io::Error::new(io::ErrorKind::NotFound, "no mesh.dat")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
    assert_eq!(error.to_string(), "no mesh.dat");
    let error = pass_on(io::ErrorKind::OutOfMemory.into()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}
