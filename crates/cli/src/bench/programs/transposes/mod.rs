//! `bench transposes`: the two transposes of a 3-D FFT on pencils, on complex doubles.
//!
//! `pencils` says which blocks a rank has. `host` times blocking calls beside MPI, and `device` enqueued ones beside a copy.

mod command;
mod device;
mod host;
mod pencils;

pub use command::{Arguments, benchmark};
