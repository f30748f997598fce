//! `allcomm bench exact-sum`: times the exact sum and dot product beside plain ones.
//!
//! Every contender ends in an all-reduce. They take turns call by call, a call takes as long as its
//! slowest rank, and the figure is the median. Every exact result is checked.

use std::hint::black_box;
use std::iter::zip;
use std::ops::Range;
use std::process::ExitCode;
use std::time::Instant;

use allcomm::{Communicator, Config, Op, Result};
use clap::builder::RangedU64ValueParser;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::machine::Machine;
use super::resources;
use super::turns::median;
use crate::job::Job;
use crate::output::microseconds;
use crate::ranks::Ranks;
use crate::{error, launcher, node, output};

/// The terms' magnitudes spread over this many binades: for typical data, for wide data, and for
/// nearly the whole range.
const SPREADS: [u64; 3] = [30, 200, 2000];

/// The vector loop keeps this many independent sums, which is enough to hide the latency of the
/// widest vector additions.
const PARTIAL_SUMS: usize = 32;

/// Every call's time is kept, which takes 2.4 GB on each rank at this many calls.
const MAX_CALLS: u64 = 100_000_000;

/// The exponent field of 1.0, and the number of bits below that field.
const EXPONENT_BIAS: u64 = f64::MAX_EXP as u64 - 1;
const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// While [`Inputs::new`] runs, it holds each value and its factor twice over.
const BYTES_PER_VALUE: usize = 4 * size_of::<f64>();

/// How much to time.
#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The numbers of values on each rank
    #[arg(long, value_delimiter = ',', default_value = "1000,10000000", value_parser = parse_length)]
    lengths: Vec<usize>,

    /// The calls behind each figure
    #[arg(long, default_value = "31", value_parser = parse_calls())]
    calls: usize,

    #[command(flatten)]
    ranks: Ranks,
}

impl Arguments {
    /// Refuses lengths that the node can't hold.
    pub fn validate(&self) -> Result<()> {
        self.ranks.validate()?;
        let ranks = self.ranks.threads.unwrap_or_else(launcher::local_ranks);
        for &len in &self.lengths {
            node::require_room(len, BYTES_PER_VALUE, ranks)
                .map_err(|why| error::invalid(format!("--lengths is too large; {why}")))?;
        }
        Ok(())
    }
}

fn parse_length(text: &str) -> Result<usize, &'static str> {
    match text.parse() {
        Ok(len @ 1..) => Ok(len),
        _ => Err("expected a number above zero"),
    }
}

fn parse_calls() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=MAX_CALLS)
}

/// Runs the benchmark. Rank 0 prints the report.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    arguments.ranks.run(Config::new(), |job, world| run_on_rank(job, &world, arguments))
}

fn run_on_rank(job: &Job, world: &Communicator, arguments: &Arguments) -> Result<ExitCode> {
    resources::warn_if_oversubscribed(job);
    let mut report = format!(
        "{}\nTimes are medians of the slowest rank. A cost is the exact time over the plain one.\n\
         The vector loop has as many threads as the exact call; the iterator has one.\n\n\
         call     values  binades  threads    exact us   vector us   cost  iterator us   cost\n",
        Machine::describe(job, world, None)
    );
    for &len in &arguments.lengths {
        let threads = world.exact_threads(len);
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|error| error::io("starting threads", error))?;
        for call in [Call::Sum, Call::Dot] {
            for spread in SPREADS {
                let inputs = Inputs::new(len, spread, world.rank() as u64);
                let Times { exact, vector, iterator } =
                    measure(world, &pool, inputs.terms(call), arguments.calls)?;
                report += &format!(
                    "{:<4} {len:>10} {spread:>8} {threads:>8} {exact:>11.2} {vector:>11.2} \
                     {:>6.2} {iterator:>12.2} {:>6.2}\n",
                    call.name(),
                    exact / vector,
                    exact / iterator,
                );
            }
        }
    }
    if world.rank() == 0 {
        output::print(report.trim_end())?;
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Clone, Copy)]
enum Call {
    Sum,
    Dot,
}

impl Call {
    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Dot => "dot",
        }
    }
}

/// One rank's values, and a factor for each. Their sum and their dot product are both exactly 1.
struct Inputs {
    values: Vec<f64>,
    factors: Vec<f64>,
}

impl Inputs {
    /// Beside a single 1, the values are shuffled triples a, b, -(a + b), each with one factor.
    /// Rounding errors don't cancel in those, as they would in pairs.
    fn new(len: usize, spread: u64, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut pairs = vec![(1.0, 1.0)];
        while pairs.len() + 3 <= len {
            // With one exponent and even significands, a + b is exact.
            let exponent = EXPONENT_BIAS - spread / 2 + random.u64(..spread);
            let mut draw = || {
                let even_fraction = random.u64(..1 << (FRACTION_BITS - 1)) << 1;
                f64::from_bits(exponent << FRACTION_BITS | even_fraction)
            };
            let a = draw();
            let b = draw();
            let factor = 0.5 + random.f64();
            pairs.extend([(a, factor), (b, factor), (-(a + b), factor)]);
        }
        pairs.resize(len, (0.0, 1.0));
        random.shuffle(&mut pairs);
        let (values, factors) = pairs.into_iter().unzip();
        Self { values, factors }
    }

    fn terms(&self, call: Call) -> Terms<'_> {
        match call {
            Call::Sum => Terms::Values(&self.values),
            Call::Dot => Terms::Products { x: &self.values, y: &self.factors },
        }
    }
}

/// The median time of each contender, in microseconds.
struct Times {
    exact: f64,
    vector: f64,
    iterator: f64,
}

fn measure(world: &Communicator, pool: &ThreadPool, terms: Terms, calls: usize) -> Result<Times> {
    let exact = || {
        let total = match terms {
            Terms::Values(values) => world.exact_sum(values)?,
            Terms::Products { x, y } => world.exact_dot(x, y)?,
        };
        let expected = world.size();
        if total != expected as f64 {
            return Err(error::wrong_result(format!("wrong result: {total:e}, not {expected}")));
        }
        Ok(total)
    };
    let vector = || {
        let own = match pool.current_num_threads() {
            1 => terms.sum_vectorised(),
            threads => pool.install(|| terms.sum_on_threads(threads)),
        };
        world.all_reduce_scalar(own, Op::Sum)
    };
    let iterator = || world.all_reduce_scalar(terms.sum_in_order(), Op::Sum);

    let mut exact_times = Vec::with_capacity(calls);
    let mut vector_times = Vec::with_capacity(calls);
    let mut iterator_times = Vec::with_capacity(calls);
    for _ in 0..calls {
        exact_times.push(time(world, &exact)?);
        vector_times.push(time(world, &vector)?);
        iterator_times.push(time(world, &iterator)?);
    }
    Ok(Times {
        exact: median_of_slowest(world, exact_times)?,
        vector: median_of_slowest(world, vector_times)?,
        iterator: median_of_slowest(world, iterator_times)?,
    })
}

/// Returns this rank's microseconds for one call of a `contender`.
fn time(world: &Communicator, contender: &dyn Fn() -> Result<f64>) -> Result<f64> {
    world.barrier()?;
    let start = Instant::now();
    black_box(black_box(contender)()?);
    Ok(microseconds(start.elapsed().as_secs_f64()))
}

fn median_of_slowest(world: &Communicator, mut times: Vec<f64>) -> Result<f64> {
    world.all_reduce_in_place(&mut times, Op::Max)?;
    Ok(median(&mut times))
}

/// The terms that one rank adds up.
#[derive(Clone, Copy)]
enum Terms<'a> {
    Values(&'a [f64]),
    Products { x: &'a [f64], y: &'a [f64] },
}

impl Terms<'_> {
    fn len(self) -> usize {
        match self {
            Self::Values(values) | Self::Products { x: values, .. } => values.len(),
        }
    }

    fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::Values(values) => Self::Values(&values[range]),
            Self::Products { x, y } => Self::Products { x: &x[range.clone()], y: &y[range] },
        }
    }

    fn sum_in_order(self) -> f64 {
        match self {
            Self::Values(values) => values.iter().sum(),
            Self::Products { x, y } => zip(x, y).map(|(x, y)| x * y).sum(),
        }
    }

    fn sum_on_threads(self, threads: usize) -> f64 {
        if threads == 1 {
            return self.sum_vectorised();
        }
        let left_threads = threads / 2;
        let middle = self.len() / threads * left_threads;
        let (left, right) = rayon_core::join(
            || self.slice(0..middle).sum_on_threads(left_threads),
            || self.slice(middle..self.len()).sum_on_threads(threads - left_threads),
        );
        left + right
    }

    fn sum_vectorised(self) -> f64 {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            /// # Safety
            /// The CPU must have AVX2.
            #[target_feature(enable = "avx2")]
            fn with_avx2(terms: Terms) -> f64 {
                terms.sum_of_partial_sums()
            }
            // SAFETY: this CPU has AVX2.
            return unsafe { with_avx2(self) };
        }
        self.sum_of_partial_sums()
    }

    #[inline(always)]
    fn sum_of_partial_sums(self) -> f64 {
        let mut sums = [0.0; PARTIAL_SUMS];
        match self {
            Self::Values(values) => {
                let (rows, _) = values.as_chunks::<PARTIAL_SUMS>();
                for row in rows {
                    for column in 0..PARTIAL_SUMS {
                        sums[column] += row[column];
                    }
                }
            }
            Self::Products { x, y } => {
                let (x_rows, _) = x.as_chunks::<PARTIAL_SUMS>();
                let (y_rows, _) = y.as_chunks::<PARTIAL_SUMS>();
                for (x, y) in zip(x_rows, y_rows) {
                    for column in 0..PARTIAL_SUMS {
                        sums[column] += x[column] * y[column];
                    }
                }
            }
        }
        let in_whole_rows = self.len() / PARTIAL_SUMS * PARTIAL_SUMS;
        sums.iter().sum::<f64>() + self.slice(in_whole_rows..self.len()).sum_in_order()
    }
}
