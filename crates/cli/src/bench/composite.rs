//! `bench composite`: the calls that are more than one row of a plan, each beside the fastest of MPI's ways to do the same.
//!
//! Inputs are small whole numbers that depend on the step, so every sum is exact. MPI gets its own layout for nothing, and
//! receives into memory that it is given, where our calls with unknown counts allocate.

use std::ffi::{c_int, c_void};
use std::mem::zeroed;

use allcomm::{Communicator, Error, ErrorKind, HostArray, Op, Parts, Result};
use clap::ValueEnum;
use mpi::ffi::{
    self, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE, RSMPI_INT32_T as INT, RSMPI_SUM as SUM,
};

use super::barrier::Barrier;
use super::options::{TimingOptions, size};
use super::report::{Report, Row};
use super::resources;
use super::steps::{self, Pace, Steps};
use crate::job::Job;

unsafe extern "C" {
    safe fn allcomm_maxloc() -> ffi::MPI_Op;
    safe fn allcomm_double_int() -> ffi::MPI_Datatype;
    safe fn allcomm_in_place() -> *mut c_void;
}

/// The arrays of one call of `many`.
const ARRAYS: usize = 100;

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
    /// Of its tables: one by one, and back to back.
    fn names(self) -> [&'static str; 2] {
        match self {
            Self::Scan => ["scan", "scan back to back"],
            Self::MaxWithRank => ["max-with-rank", "max-with-rank back to back"],
            Self::Closure => ["closure", "closure back to back"],
            Self::Counted => ["counted", "counted back to back"],
            Self::Many => ["many", "many back to back"],
        }
    }

    fn sizes(self) -> &'static [usize] {
        let all = &[8, 1 << 10, 32 << 10, 1 << 20, 8 << 20];
        if self == Self::Many { &all[..3] } else { all }
    }
}

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The calls to time [default: all]
    #[arg(value_enum, value_name = "CALL", ignore_case = true)]
    calls: Vec<Call>,

    /// Sizes of a rank's source, each rounded up to whole elements [default: 8,1KiB,32KiB, and but for many 1MiB,8MiB]
    #[arg(long, value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

/// An element of `MPI_DOUBLE_INT`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Located(f64, c_int);

unsafe extern "C" fn add(
    from: *mut c_void,
    into: *mut c_void,
    len: *mut c_int,
    _: *mut ffi::MPI_Datatype,
) {
    // SAFETY: MPI passes two separate arrays of that many elements, of the call's type.
    let (from, into) = unsafe {
        let len = *len as usize;
        (
            std::slice::from_raw_parts(from.cast::<f64>(), len),
            std::slice::from_raw_parts_mut(into.cast::<f64>(), len),
        )
    };
    into.iter_mut().zip(from).for_each(|(into, from)| *into += from);
}

/// One call at one size. Only the buffers that the call needs are ever touched.
struct Case<'a> {
    call: Call,
    world: &'a Communicator,
    /// With MPI: our `add` as an operator that doesn't commute, and as one that does.
    operators: Option<[ffi::MPI_Op; 2]>,
    len: usize,
    src: Vec<f64>,
    dst: Vec<f64>,
    ranks: Vec<usize>,
    pairs: [Vec<Located>; 2],
    arrays: Vec<Vec<f64>>,
    counts: Vec<usize>,
    /// The counts and offsets that MPI sends by, and those that it receives by.
    tables: [Vec<c_int>; 4],
}

type Timed<'a> = &'a mut dyn FnMut(&mut dyn FnMut() -> Result<()>);

/// What `rank` has at `index`, counted on from the step's number.
fn input(rank: usize, index: usize) -> f64 {
    ((index & 0xffff) + rank) as u32 as f64
}

/// The sum of that over the first `ranks`.
fn sum(ranks: usize, index: usize) -> f64 {
    input(0, index) * ranks as f64 + (ranks * (ranks - 1) / 2) as f64
}

fn fill(values: &mut [f64], first: usize, value: impl Fn(usize) -> f64) {
    values.iter_mut().zip(first..).for_each(|(place, index)| *place = value(index));
}

fn holds(values: &[f64], first: usize, value: impl Fn(usize) -> f64) -> bool {
    values
        .iter()
        .zip(first..)
        .fold(true, |is_right, (&found, index)| is_right & (found == value(index)))
}

// In all of these, way 0 is ours. With any other MPI is running, and the buffers hold what the counts say.
impl Case<'_> {
    fn sums(&mut self, way: usize, first: usize, timed: Timed) -> bool {
        let Self { call, world, src, dst, operators, .. } = self;
        let rank = world.rank();
        let is_scan = *call == Call::Scan;
        fill(src, first, |index| input(rank, index));
        timed(&mut || {
            let from = src.as_ptr().cast();
            let to = dst.as_mut_ptr().cast();
            let count = src.len() as c_int;
            match operators.filter(|_| way > 0) {
                None if is_scan => world.scan(src, dst, Op::Sum)?,
                None => world.all_reduce_with(src, dst, |a: f64, b| a + b)?,
                // SAFETY: as above the methods.
                Some(all) => unsafe {
                    match is_scan {
                        true => ffi::MPI_Scan(from, to, count, DOUBLE, SUM, WORLD),
                        false => ffi::MPI_Allreduce(from, to, count, DOUBLE, all[way - 1], WORLD),
                    };
                },
            }
            Ok(())
        });
        let ranks = if is_scan { rank + 1 } else { world.size() };
        holds(dst, first, |index| sum(ranks, index))
    }

    /// The winner changes from one element to the next, among the first ranks.
    fn with_rank(&mut self, way: usize, first: usize, timed: Timed) -> bool {
        let Self { world, src, dst, ranks, pairs: [ours, best], .. } = self;
        let rank = world.rank();
        let mask = (1 << world.size().ilog2()) - 1;
        let value = |index: usize| input(usize::from(index & mask == rank), index);
        if way == 0 {
            fill(src, first, value);
            timed(&mut || world.max_with_rank_by_element(src, dst, ranks));
            let are_winners = ranks
                .iter()
                .zip(first..)
                .fold(true, |all, (&rank, index)| all & (rank == index & mask));
            return are_winners && holds(dst, first, |index| input(1, index));
        }
        ours.iter_mut()
            .zip(first..)
            .for_each(|(pair, index)| *pair = Located(value(index), rank as c_int));
        timed(&mut || {
            let from = ours.as_ptr().cast();
            let to = best.as_mut_ptr().cast();
            let count = ours.len() as c_int;
            // SAFETY: as above the methods.
            unsafe {
                ffi::MPI_Allreduce(from, to, count, allcomm_double_int(), allcomm_maxloc(), WORLD)
            };
            Ok(())
        });
        let is_right = |(pair, index): (&Located, usize)| {
            (pair.0 == input(1, index)) & (pair.1 as usize == index & mask)
        };
        best.iter().zip(first..).fold(true, |all, pair| all & is_right(pair))
    }

    /// A part has one element more or less than an even share, or just that, and changes with every step.
    fn counted(&mut self, way: usize, first: usize, timed: Timed) -> bool {
        let Self {
            world, src, dst, counts, tables: [sent, sent_at, received, received_at], ..
        } = self;
        let rank = world.rank();
        let share = self.len.div_ceil(world.size());
        let count = |from: usize, to: usize| share - 1 + (from + to + first) % 3;
        counts.iter_mut().enumerate().fold(0, |at, (to, place)| {
            *place = count(rank, to);
            sent[to] = *place as c_int;
            sent_at[to] = at as c_int;
            fill(&mut src[at..][..*place], first + to, |index| input(rank, index));
            at + *place
        });
        let mut ours: Option<(HostArray<f64>, Vec<usize>)> = None;
        timed(&mut || {
            if way == 0 {
                return world
                    .all_to_all_counted(src, Parts::packed(counts))
                    .map(|result| ours = Some(result));
            }
            // SAFETY: as above the methods, and the destination has room for the longest part from every rank.
            unsafe {
                ffi::MPI_Alltoall(
                    sent.as_ptr().cast(),
                    1,
                    INT,
                    received.as_mut_ptr().cast(),
                    1,
                    INT,
                    WORLD,
                );
                received.iter().zip(received_at.iter_mut()).fold(0, |at, (count, place)| {
                    *place = at;
                    at + count
                });
                let from = src.as_ptr().cast();
                let to = dst.as_mut_ptr().cast();
                let [sent, sent_at, received, received_at] =
                    [&sent, &sent_at, &received, &received_at].map(|it| it.as_ptr());
                ffi::MPI_Alltoallv(
                    from,
                    sent,
                    sent_at,
                    DOUBLE,
                    to,
                    received,
                    received_at,
                    DOUBLE,
                    WORLD,
                );
            }
            Ok(())
        });
        let mut rest = ours.as_ref().map_or(&dst[..], |(array, _)| array);
        (0..world.size()).all(|from| {
            let told = ours.as_ref().map_or(received[from] as usize, |(_, counts)| counts[from]);
            told == count(from, rank)
                && rest
                    .split_off(..told)
                    .is_some_and(|part| holds(part, first + rank, |index| input(from, index)))
        })
    }

    fn many(&mut self, way: usize, first: usize, timed: Timed) -> bool {
        let Self { world, arrays, .. } = self;
        let rank = world.rank();
        let size = world.size();
        arrays
            .iter_mut()
            .zip(first..)
            .for_each(|(array, first)| fill(array, first, |index| input(rank, index)));
        timed(&mut || {
            if way == 0 {
                return world.all_reduce_many(arrays, Op::Sum);
            }
            for array in arrays.iter_mut() {
                // SAFETY: as above the methods.
                unsafe {
                    ffi::MPI_Allreduce(
                        allcomm_in_place(),
                        array.as_mut_ptr().cast(),
                        array.len() as c_int,
                        DOUBLE,
                        SUM,
                        WORLD,
                    )
                };
            }
            Ok(())
        });
        arrays
            .iter()
            .zip(first..)
            .all(|(array, first)| holds(array, first, |index| sum(size, index)))
    }
}

impl Steps for Case<'_> {
    fn ways(&self) -> Vec<String> {
        let theirs: &[&str] = match self.operators {
            None => &[],
            Some(_) if self.call == Call::Closure => &["in rank order", "commutative"],
            Some(_) => &["mpi"],
        };
        ["allcomm"].iter().chain(theirs).map(|&way| way.into()).collect()
    }

    fn step(
        &mut self,
        way: usize,
        number: u64,
        mut timed: impl FnMut(&mut dyn FnMut() -> Result<()>),
    ) -> Result<()> {
        let run = match self.call {
            Call::Scan | Call::Closure => Self::sums,
            Call::MaxWithRank => Self::with_rank,
            Call::Counted => Self::counted,
            Call::Many => Self::many,
        };
        run(self, way, number as usize, &mut timed).then_some(()).ok_or_else(|| {
            Error::new(
                ErrorKind::Mismatch,
                format!("wrong result of {} by {}", self.call.names()[0], self.ways()[way]),
            )
        })
    }
}

pub fn benchmark(
    job: &Job,
    barrier: &Barrier,
    world: &Communicator,
    arguments: &Arguments,
) -> Result<Report> {
    let calls = if arguments.calls.is_empty() { Call::value_variants() } else { &arguments.calls };
    let sizes =
        |call: Call| if arguments.sizes.is_empty() { call.sizes() } else { &arguments.sizes };
    for (call, &bytes) in
        calls.iter().flat_map(|&call| sizes(call).iter().map(move |bytes| (call, bytes)))
    {
        resources::require_memory(
            job,
            call.names()[0],
            bytes,
            bytes * if call == Call::Many { 2 * ARRAYS } else { 7 },
        )?;
    }
    resources::warn_if_oversubscribed(job);
    // SAFETY: MPI is running unless the ranks are threads, and any bits are a handle until it is set.
    let create = |commutes| unsafe {
        let mut operator = zeroed();
        ffi::MPI_Op_create(Some(add), commutes, &mut operator);
        operator
    };
    let operators = job.meeting().is_none().then(|| [0, 1].map(create));
    let mut rows = Vec::new();
    let route = steps::route(world)?;
    let seconds = arguments.timing.seconds;
    let ranks = job.ranks;
    for &call in calls {
        for (name, pace) in call.names().into_iter().zip([Pace::OneByOne, Pace::BackToBack]) {
            for len in sizes(call).iter().map(|bytes| bytes.div_ceil(8)) {
                let room =
                    if call == Call::Counted { (len.div_ceil(ranks) + 1) * ranks } else { len };
                let located = if call == Call::MaxWithRank { len } else { 0 };
                let mut case = Case {
                    call,
                    world,
                    operators,
                    len,
                    src: vec![0.0; room],
                    dst: vec![0.0; room],
                    ranks: vec![0; located],
                    pairs: [(); 2].map(|()| vec![Located::default(); located]),
                    arrays: vec![vec![0.0; len]; if call == Call::Many { ARRAYS } else { 0 }],
                    counts: vec![0; ranks],
                    tables: [(); 4].map(|()| vec![0; ranks]),
                };
                let (timings, way) = steps::measure(job, barrier, &mut case, pace, seconds)?;
                rows.push(
                    Row::new((name, 8 * len, 1.0), route, world.stats().scratch_bytes(), &timings)
                        .with_mpi_way(way),
                );
            }
        }
    }
    Ok(steps::report(job, world, seconds, rows))
}
