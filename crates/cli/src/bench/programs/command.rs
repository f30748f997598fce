//! The subcommands.

use allcomm::Result;

use super::{calls, checkpoint, composite, halo, ping_pong, transposes};
use crate::bench::options::TimingOptions;
use crate::bench::report::Report;
use crate::bench::turns::Session;

#[derive(clap::Subcommand, Debug)]
pub enum Program {
    /// Time every kind of call, short and long, beside plain MPI, and list the worst last
    Calls(calls::Arguments),
    /// Time the writing of a field to a file, beside gathering it with MPI and writing from one rank
    Checkpoint(checkpoint::Arguments),
    /// Time scans, extremes with their ranks, closures, unknown counts and many arrays, beside MPI's fastest way
    Composite(composite::Arguments),
    /// Time the halo exchange of a periodic 3-D grid, packing included, beside MPI's fastest way
    Halo(halo::Arguments),
    /// Time messages that go back and forth between pairs of ranks
    PingPong(ping_pong::Arguments),
    /// Time the two transposes of a 3-D FFT on pencils, beside MPI's fastest way
    Transposes(transposes::Arguments),
}

impl Program {
    pub fn timing(&self) -> &TimingOptions {
        match self {
            Self::Calls(arguments) => &arguments.timing,
            Self::Checkpoint(arguments) => &arguments.timing,
            Self::Composite(arguments) => &arguments.timing,
            Self::Halo(arguments) => &arguments.timing,
            Self::PingPong(arguments) => &arguments.timing,
            Self::Transposes(arguments) => &arguments.timing,
        }
    }

    pub fn benchmark(&self, session: Session) -> Result<Report> {
        match self {
            Self::Calls(arguments) => calls::benchmark(session, arguments),
            Self::Checkpoint(arguments) => checkpoint::benchmark(session, arguments),
            Self::Composite(arguments) => composite::benchmark(session, arguments),
            Self::Halo(arguments) => halo::benchmark(session, arguments),
            Self::PingPong(arguments) => ping_pong::benchmark(session, arguments),
            Self::Transposes(arguments) => transposes::benchmark(session, arguments),
        }
    }
}
