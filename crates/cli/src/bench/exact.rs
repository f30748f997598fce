//! `allcomm bench exact-sum`: times the exact sum and dot product beside plain ones.
//!
//! Every contender ends in an all-reduce. They take turns call by call, a call takes as long as its
//! slowest rank, and the figure is the median. Every exact result is checked.

use std::fmt::Write as _;
use std::hint::black_box;
use std::iter::zip;
use std::process::ExitCode;
use std::time::Instant;

use allcomm::{Communicator, Config, Error, ErrorKind, Op, Result};
use clap::builder::RangedU64ValueParser;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::machine::Machine;
use super::measure::median;
use super::resources;
use crate::job::Job;
use crate::ranks::Ranks;
use crate::{error, launcher, node, output};

/// How many binades the terms' magnitudes spread over: typical data, wide data, and nearly all.
const SPREADS: [u64; 3] = [30, 200, 2000];

/// Independent sums in a plain loop, enough to hide the latency of the widest vector additions.
const LANES: usize = 32;

/// Every call's time is kept: 2.4 GB a rank, at this many.
const MAX_CALLS: u64 = 100_000_000;

/// `inputs` holds each value and its factor twice over.
const BYTES_PER_VALUE: usize = 4 * size_of::<f64>();

/// How much to time.
#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The numbers of values on each rank
    #[arg(long, value_delimiter = ',', default_value = "1000,10000000", value_parser = length)]
    lengths: Vec<usize>,

    /// The calls behind each figure
    #[arg(long, default_value = "31", value_parser = calls())]
    calls: usize,

    #[command(flatten)]
    ranks: Ranks,
}

impl Arguments {
    /// Refuses lengths that the node can't hold.
    pub fn validate(&self) -> Result<()> {
        self.ranks.validate()?;
        let ranks = self.ranks.threads.unwrap_or_else(launcher::local_ranks);
        (self.lengths.iter())
            .try_for_each(|&len| node::require_room(len, BYTES_PER_VALUE, ranks))
            .map_err(|why| error::invalid(format!("--lengths is too large; {why}")))
    }
}

fn length(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&len| len > 0).ok_or("expected a number above zero")
}

fn calls() -> RangedU64ValueParser<usize> {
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
        for (name, spread) in ["sum", "dot"].into_iter().flat_map(|name| SPREADS.map(|s| (name, s)))
        {
            let (x, y) = inputs(len, spread, world.rank() as u64);
            let y = (name == "dot").then_some(&y[..]);
            let [exact, vector, iterator] = measure(world, &pool, &x, y, arguments.calls)?;
            let _ = writeln!(
                report,
                "{name:<4} {len:>10} {spread:>8} {threads:>8} {exact:>11.2} {vector:>11.2} \
                 {:>6.2} {iterator:>12.2} {:>6.2}",
                exact / vector,
                exact / iterator,
            );
        }
    }
    if world.rank() == 0 {
        output::print(report.trim_end())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// `x` and `y` whose sum and dot product are exactly 1: shuffled triples a, b, -(a + b), each with
/// one factor. Errors don't cancel in those, as they would in pairs.
fn inputs(len: usize, spread: u64, seed: u64) -> (Vec<f64>, Vec<f64>) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut pairs = vec![(1.0, 1.0)];
    while pairs.len() + 3 <= len {
        // With one exponent and even significands, a + b is exact.
        let field = 1023 - spread / 2 + random.u64(..spread);
        let [a, b] = [(); 2].map(|()| f64::from_bits(field << 52 | random.u64(..1 << 51) << 1));
        let factor = 0.5 + random.f64();
        pairs.extend([a, b, -(a + b)].map(|value| (value, factor)));
    }
    pairs.resize(len, (0.0, 1.0));
    random.shuffle(&mut pairs);
    pairs.into_iter().unzip()
}

/// The microseconds of the exact call, the vector loop and the iterator.
fn measure(
    world: &Communicator,
    pool: &ThreadPool,
    x: &[f64],
    y: Option<&[f64]>,
    calls: usize,
) -> Result<[f64; 3]> {
    let exact = || {
        let total = y.map_or_else(|| world.exact_sum(x), |y| world.exact_dot(x, y))?;
        let wrong = || format!("wrong result: {total:e}, not {}", world.size());
        let right = (total == world.size() as f64).then_some(total);
        right.ok_or_else(|| Error::new(ErrorKind::Mismatch, wrong()))
    };
    let vector = || match pool.current_num_threads() {
        1 => world.all_reduce_scalar(vectorised(x, y), Op::Sum),
        threads => world.all_reduce_scalar(pool.install(|| on_threads(x, y, threads)), Op::Sum),
    };
    let iterator = || world.all_reduce_scalar(in_order(x, y), Op::Sum);
    let contenders: [&dyn Fn() -> Result<f64>; 3] = [&exact, &vector, &iterator];
    let mut times = [(); 3].map(|()| Vec::with_capacity(calls));
    for _ in 0..calls {
        for (contender, times) in zip(contenders, &mut times) {
            world.barrier()?;
            let start = Instant::now();
            black_box(black_box(contender)()?);
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
    }
    for times in &mut times {
        world.all_reduce_in_place(times, Op::Max)?;
    }
    Ok(times.map(|mut times| median(&mut times)))
}

fn in_order(x: &[f64], y: Option<&[f64]>) -> f64 {
    y.map_or_else(|| x.iter().sum(), |y| zip(x, y).map(|(x, y)| x * y).sum())
}

fn on_threads(x: &[f64], y: Option<&[f64]>, threads: usize) -> f64 {
    if threads == 1 {
        return vectorised(x, y);
    }
    let half = threads / 2;
    let middle = x.len() / threads * (threads / 2);
    let (left, right) = rayon_core::join(
        || on_threads(&x[..middle], y.map(|y| &y[..middle]), half),
        || on_threads(&x[middle..], y.map(|y| &y[middle..]), threads - half),
    );
    left + right
}

fn vectorised(x: &[f64], y: Option<&[f64]>) -> f64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn avx2(x: &[f64], y: Option<&[f64]>) -> f64 {
            in_lanes(x, y)
        }
        // SAFETY: this CPU has AVX2.
        return unsafe { avx2(x, y) };
    }
    in_lanes(x, y)
}

#[inline(always)]
fn in_lanes(x: &[f64], y: Option<&[f64]>) -> f64 {
    let (rows, tail) = x.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    if let Some(y) = y {
        for (x, y) in zip(rows, y.as_chunks::<LANES>().0) {
            for lane in 0..LANES {
                sums[lane] += x[lane] * y[lane];
            }
        }
    } else {
        for x in rows {
            for lane in 0..LANES {
                sums[lane] += x[lane];
            }
        }
    }
    sums.iter().sum::<f64>() + in_order(tail, y.map(|y| &y[x.len() - tail.len()..]))
}
