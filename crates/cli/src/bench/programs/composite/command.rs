//! The command line, and the loop over calls and sizes.

use allcomm::Result;
use clap::ValueEnum;

use super::calls::{ARRAYS, Closure, Counted, Many, MaxWithRank, Scan};
use crate::bench::options::{TimingOptions, parse_size};
use crate::bench::programs::steps::{self, Figures, Pace};
use crate::bench::report::{Report, Title};
use crate::bench::resources;
use crate::bench::turns::Session;

/// No call on one array needs more than this many times its size. `MaxWithRank` has three arrays of
/// that size, and two of pairs.
const SIZES_OF_MEMORY: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Call {
    /// An inclusive sum, beside MPI_Scan
    Scan,
    /// By element, beside MPI_MAXLOC
    MaxWithRank,
    /// A sum by a closure, beside MPI_Op_create
    Closure,
    /// All-to-all with unknown counts, beside MPI_Alltoall and MPI_Alltoallv
    Counted,
    /// 100 arrays of the size in one all-reduce, beside 100 calls
    Many,
}

impl Call {
    fn table_name(self, pace: Pace) -> &'static str {
        match (self, pace) {
            (Self::Scan, Pace::OneByOne) => "scan",
            (Self::Scan, Pace::BackToBack) => "scan back to back",
            (Self::MaxWithRank, Pace::OneByOne) => "max-with-rank",
            (Self::MaxWithRank, Pace::BackToBack) => "max-with-rank back to back",
            (Self::Closure, Pace::OneByOne) => "closure",
            (Self::Closure, Pace::BackToBack) => "closure back to back",
            (Self::Counted, Pace::OneByOne) => "counted",
            (Self::Counted, Pace::BackToBack) => "counted back to back",
            (Self::Many, Pace::OneByOne) => "many",
            (Self::Many, Pace::BackToBack) => "many back to back",
        }
    }

    fn default_sizes(self) -> &'static [usize] {
        match self {
            Self::Many => &[8, 1 << 10, 32 << 10],
            _ => &[8, 1 << 10, 32 << 10, 1 << 20, 8 << 20],
        }
    }

    /// Returns the memory that a rank needs, if its source has that many `bytes`.
    fn memory_needed(self, bytes: usize) -> usize {
        match self {
            Self::Many => 2 * ARRAYS * bytes,
            _ => SIZES_OF_MEMORY * bytes,
        }
    }

    /// Times the call on a source of `len` elements.
    fn measure(self, session: Session, len: usize, pace: Pace) -> Result<Figures> {
        let world = session.world;
        match self {
            Self::Scan => steps::measure(session, &mut Scan::new(world, len), pace),
            Self::MaxWithRank => steps::measure(session, &mut MaxWithRank::new(world, len), pace),
            Self::Closure => steps::measure(session, &mut Closure::new(session, len), pace),
            Self::Counted => steps::measure(session, &mut Counted::new(world, len), pace),
            Self::Many => steps::measure(session, &mut Many::new(world, len), pace),
        }
    }
}

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The calls to time [default: all]
    #[arg(value_enum, value_name = "CALL", ignore_case = true)]
    calls: Vec<Call>,

    /// Sizes of a rank's source, each rounded up to whole elements [default: 8,1KiB,32KiB, and but for many 1MiB,8MiB]
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    sizes: Vec<usize>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

impl Arguments {
    fn calls(&self) -> &[Call] {
        if self.calls.is_empty() { Call::value_variants() } else { &self.calls }
    }

    fn sizes_of(&self, call: Call) -> &[usize] {
        if self.sizes.is_empty() { call.default_sizes() } else { &self.sizes }
    }
}

pub fn benchmark(session: Session, arguments: &Arguments) -> Result<Report> {
    let Session { job, world, .. } = session;
    for &call in arguments.calls() {
        let name = call.table_name(Pace::OneByOne);
        for &bytes in arguments.sizes_of(call) {
            resources::require_memory(job, name, bytes, call.memory_needed(bytes))?;
        }
    }
    resources::warn_if_oversubscribed(job);
    let route = session.host_route()?;
    let mut rows = Vec::new();
    for &call in arguments.calls() {
        for pace in [Pace::OneByOne, Pace::BackToBack] {
            let name = call.table_name(pace);
            for bytes in arguments.sizes_of(call) {
                let len = bytes.div_ceil(size_of::<f64>());
                let title = Title { name, bytes: len * size_of::<f64>(), bus_factor: 1.0 };
                rows.push(call.measure(session, len, pace)?.into_row(title, route, world));
            }
        }
    }
    Ok(steps::report(session, rows, None))
}
