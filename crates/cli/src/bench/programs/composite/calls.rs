//! The steps of each composite call, by us and by MPI.

use std::ffi::c_int;

use allcomm::{Communicator, Op, Parts};
use mpi::ffi::{
    self, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE, RSMPI_INT32_T as INT, RSMPI_SUM as SUM,
};

use crate::bench::programs::handles::{
    Grouping, Sum, ValueAndRank, allcomm_double_int, allcomm_in_place, allcomm_maxloc,
};
use crate::bench::programs::steps::{self, Library, Steps, Timer};
use crate::bench::turns::Session;
use crate::bench::values::Verdict;
use crate::error;

/// The number of arrays in one call of [`Many`].
pub const ARRAYS: usize = 100;

/// The inputs repeat after this many elements, which keeps them small.
const PERIOD: usize = 1 << 16;

/// Returns the input of `rank` at a `position`, which is an element's index plus the step's number.
fn input(rank: usize, position: usize) -> f64 {
    f64::from((position % PERIOD + rank) as u32)
}

/// Returns the sum of the inputs of the first so many `ranks`.
fn sum(ranks: usize, position: usize) -> f64 {
    let sum_of_ranks = ranks * (ranks - 1) / 2;
    input(0, position) * ranks as f64 + sum_of_ranks as f64
}

/// Gives each element the value at its position, counting from `first`.
fn fill<T>(elements: &mut [T], first: usize, value_at: impl Fn(usize) -> T) {
    for (element, position) in elements.iter_mut().zip(first..) {
        *element = value_at(position);
    }
}

/// Tells whether each element has the value at its position, counting from `first`. The loop has no
/// early exit, so that it vectorises.
fn holds<T: PartialEq>(elements: &[T], first: usize, value_at: impl Fn(usize) -> T) -> bool {
    let mut are_right = true;
    for (element, position) in elements.iter().zip(first..) {
        are_right &= *element == value_at(position);
    }
    are_right
}

fn verdict<S: Steps>(is_right: bool, call: &str, library: Library<S::MpiWay>) -> Verdict {
    if is_right {
        return Ok(());
    }
    let library = steps::name_of::<S>(library);
    Err(error::wrong_result(format!("wrong result of {call} by {library}")))
}

/// An inclusive sum.
pub struct Scan<'a> {
    world: &'a Communicator,
    src: Vec<f64>,
    dst: Vec<f64>,
}

impl<'a> Scan<'a> {
    pub fn new(world: &'a Communicator, len: usize) -> Self {
        Self { world, src: vec![0.0; len], dst: vec![0.0; len] }
    }
}

impl Steps for Scan<'_> {
    type MpiWay = ();
    const MPI_WAYS: &'static [()] = &[()];

    fn step(&mut self, library: Library<()>, number: u64, timer: &mut Timer) -> Verdict {
        let Self { world, src, dst } = self;
        let first = number as usize;
        let rank = world.rank();
        fill(src, first, |position| input(rank, position));
        match library {
            Library::Ours => timer.communicate(|| world.scan(src, dst, Op::Sum)),
            Library::Mpi(()) => timer.communicate(|| {
                let from = src.as_ptr().cast();
                let to = dst.as_mut_ptr().cast();
                // SAFETY: MPI is chosen only while it runs, and both buffers have this length.
                unsafe { ffi::MPI_Scan(from, to, src.len() as c_int, DOUBLE, SUM, WORLD) };
                Ok(())
            }),
        }
        verdict::<Self>(holds(dst, first, |position| sum(rank + 1, position)), "scan", library)
    }
}

/// An all-reduce whose sum is the user's own function.
pub struct Closure<'a> {
    world: &'a Communicator,
    src: Vec<f64>,
    dst: Vec<f64>,
    /// If the job has MPI, this has an operator for each [`Grouping`], in order.
    operators: Vec<Sum>,
}

impl<'a> Closure<'a> {
    pub fn new(session: Session<'a>, len: usize) -> Self {
        let mut operators = Vec::new();
        if session.job.has_mpi() {
            for &grouping in Self::MPI_WAYS {
                operators.push(Sum::new(grouping));
            }
        }
        Self { world: session.world, src: vec![0.0; len], dst: vec![0.0; len], operators }
    }
}

impl Steps for Closure<'_> {
    type MpiWay = Grouping;
    const MPI_WAYS: &'static [Grouping] = &[Grouping::InRankOrder, Grouping::Commutative];

    fn name_of(way: Grouping) -> String {
        match way {
            Grouping::InRankOrder => "in rank order".into(),
            Grouping::Commutative => "commutative".into(),
        }
    }

    fn step(&mut self, library: Library<Grouping>, number: u64, timer: &mut Timer) -> Verdict {
        let Self { world, src, dst, operators } = self;
        let first = number as usize;
        let rank = world.rank();
        let ranks = world.size();
        fill(src, first, |position| input(rank, position));
        match library {
            Library::Ours => {
                timer.communicate(|| world.all_reduce_with(src, dst, |a: f64, b| a + b));
            }
            Library::Mpi(grouping) => timer.communicate(|| {
                let from = src.as_ptr().cast();
                let to = dst.as_mut_ptr().cast();
                let operator = operators[grouping as usize].handle();
                // SAFETY: MPI is chosen only while it runs, and both buffers have this length.
                unsafe {
                    ffi::MPI_Allreduce(from, to, src.len() as c_int, DOUBLE, operator, WORLD)
                };
                Ok(())
            }),
        }
        verdict::<Self>(holds(dst, first, |position| sum(ranks, position)), "closure", library)
    }
}

/// The largest value of each element, and the rank that has it.
pub struct MaxWithRank<'a> {
    world: &'a Communicator,
    src: Vec<f64>,
    dst: Vec<f64>,
    ranks: Vec<usize>,
    mpi_src: Vec<ValueAndRank>,
    mpi_dst: Vec<ValueAndRank>,
}

impl<'a> MaxWithRank<'a> {
    pub fn new(world: &'a Communicator, len: usize) -> Self {
        Self {
            world,
            src: vec![0.0; len],
            dst: vec![0.0; len],
            ranks: vec![0; len],
            mpi_src: vec![ValueAndRank::default(); len],
            mpi_dst: vec![ValueAndRank::default(); len],
        }
    }
}

impl Steps for MaxWithRank<'_> {
    type MpiWay = ();
    const MPI_WAYS: &'static [()] = &[()];

    fn step(&mut self, library: Library<()>, number: u64, timer: &mut Timer) -> Verdict {
        let Self { world, src, dst, ranks, mpi_src, mpi_dst } = self;
        let first = number as usize;
        let rank = world.rank();
        // The first ranks take turns to win, by 1. They are a power of two, to spare a division.
        let mask = (1 << world.size().ilog2()) - 1;
        let winner = |position: usize| position & mask;
        let own = |position: usize| input(usize::from(winner(position) == rank), position);
        let largest = |position: usize| input(1, position);
        let is_right = match library {
            Library::Ours => {
                fill(src, first, own);
                timer.communicate(|| world.max_with_rank_by_element(src, dst, ranks));
                holds(ranks, first, winner) && holds(dst, first, largest)
            }
            Library::Mpi(()) => {
                let pair = |value, rank: usize| ValueAndRank { value, rank: rank as c_int };
                fill(mpi_src, first, |position| pair(own(position), rank));
                timer.communicate(|| {
                    let from = mpi_src.as_ptr().cast();
                    let to = mpi_dst.as_mut_ptr().cast();
                    let count = mpi_src.len() as c_int;
                    let datatype = allcomm_double_int();
                    // SAFETY: MPI is chosen only while it runs, and both buffers hold that many
                    // elements of the type.
                    unsafe {
                        ffi::MPI_Allreduce(from, to, count, datatype, allcomm_maxloc(), WORLD)
                    };
                    Ok(())
                });
                holds(mpi_dst, first, |position| pair(largest(position), winner(position)))
            }
        };
        verdict::<Self>(is_right, "max-with-rank", library)
    }
}

/// The counts and offsets of one side of `MPI_Alltoallv`.
struct MpiParts {
    counts: Vec<c_int>,
    offsets: Vec<c_int>,
}

impl MpiParts {
    fn new(ranks: usize) -> Self {
        Self { counts: vec![0; ranks], offsets: vec![0; ranks] }
    }
}

/// An all-to-all in which the receivers don't know the counts.
pub struct Counted<'a> {
    world: &'a Communicator,
    /// An even share of the source. A part has that many elements, one fewer or one more.
    share: usize,
    src: Vec<f64>,
    counts: Vec<usize>,
    mpi_dst: Vec<f64>,
    mpi_sent: MpiParts,
    mpi_received: MpiParts,
}

impl<'a> Counted<'a> {
    pub fn new(world: &'a Communicator, len: usize) -> Self {
        let ranks = world.size();
        let share = len.div_ceil(ranks);
        let room = (share + 1) * ranks;
        Self {
            world,
            share,
            src: vec![0.0; room],
            counts: vec![0; ranks],
            mpi_dst: vec![0.0; room],
            mpi_sent: MpiParts::new(ranks),
            mpi_received: MpiParts::new(ranks),
        }
    }

    /// Returns the length of a part, which changes with every step.
    fn count(&self, from: usize, to: usize, step: usize) -> usize {
        self.share - 1 + (from + to + step) % 3
    }

    fn write_parts(&mut self, step: usize) {
        let rank = self.world.rank();
        let mut offset = 0;
        for to in 0..self.world.size() {
            let count = self.count(rank, to, step);
            self.counts[to] = count;
            self.mpi_sent.counts[to] = count as c_int;
            self.mpi_sent.offsets[to] = offset as c_int;
            fill(&mut self.src[offset..][..count], step + to, |position| input(rank, position));
            offset += count;
        }
    }

    /// Exchanges the counts, and then the parts.
    ///
    /// # Safety
    /// MPI must be running, and all ranks must have written their parts.
    unsafe fn exchange_by_mpi(&mut self) {
        let Self { src, mpi_dst: dst, mpi_sent: sent, mpi_received: received, .. } = self;
        let from = sent.counts.as_ptr().cast();
        let to = received.counts.as_mut_ptr().cast();
        // SAFETY: the caller vouches that MPI runs, and both lists have an entry for each rank.
        unsafe { ffi::MPI_Alltoall(from, 1, INT, to, 1, INT, WORLD) };
        let mut next = 0;
        for (offset, count) in received.offsets.iter_mut().zip(&received.counts) {
            *offset = next;
            next += count;
        }
        // SAFETY: the parts that were written lie in `src`, and `dst` has room for the longest part
        // from every rank.
        unsafe {
            ffi::MPI_Alltoallv(
                src.as_ptr().cast(),
                sent.counts.as_ptr(),
                sent.offsets.as_ptr(),
                DOUBLE,
                dst.as_mut_ptr().cast(),
                received.counts.as_ptr(),
                received.offsets.as_ptr(),
                DOUBLE,
                WORLD,
            );
        }
    }

    /// Tells whether the parts that have been `received` are right, given each sender's count.
    fn are_right(
        &self,
        mut received: &[f64],
        count_from: impl Fn(usize) -> usize,
        step: usize,
    ) -> bool {
        let rank = self.world.rank();
        for from in 0..self.world.size() {
            let count = count_from(from);
            let Some(part) = received.split_off(..count) else { return false };
            if count != self.count(from, rank, step)
                || !holds(part, step + rank, |position| input(from, position))
            {
                return false;
            }
        }
        true
    }
}

impl Steps for Counted<'_> {
    type MpiWay = ();
    const MPI_WAYS: &'static [()] = &[()];

    fn step(&mut self, library: Library<()>, number: u64, timer: &mut Timer) -> Verdict {
        let step = number as usize;
        self.write_parts(step);
        let is_right = match library {
            Library::Ours => {
                let mut result = None;
                timer.communicate(|| {
                    let parts = Parts::packed(&self.counts);
                    result = Some(self.world.all_to_all_counted(&self.src, parts)?);
                    Ok(())
                });
                let (received, counts) = result.expect("a call that fails ends the job");
                self.are_right(&received, |from| counts[from], step)
            }
            Library::Mpi(()) => {
                timer.communicate(|| {
                    // SAFETY: MPI is chosen only while it runs, and all ranks have written their parts.
                    unsafe { self.exchange_by_mpi() };
                    Ok(())
                });
                self.are_right(&self.mpi_dst, |from| self.mpi_received.counts[from] as usize, step)
            }
        };
        verdict::<Self>(is_right, "counted", library)
    }
}

/// An all-reduce of each of several arrays, in place.
pub struct Many<'a> {
    world: &'a Communicator,
    arrays: Vec<Vec<f64>>,
}

impl<'a> Many<'a> {
    pub fn new(world: &'a Communicator, len: usize) -> Self {
        Self { world, arrays: vec![vec![0.0; len]; ARRAYS] }
    }
}

impl Steps for Many<'_> {
    type MpiWay = ();
    const MPI_WAYS: &'static [()] = &[()];

    fn step(&mut self, library: Library<()>, number: u64, timer: &mut Timer) -> Verdict {
        let Self { world, arrays } = self;
        let first = number as usize;
        let rank = world.rank();
        let ranks = world.size();
        for (index, array) in arrays.iter_mut().enumerate() {
            fill(array, first + index, |position| input(rank, position));
        }
        match library {
            Library::Ours => timer.communicate(|| world.all_reduce_many(arrays, Op::Sum)),
            Library::Mpi(()) => timer.communicate(|| {
                for array in arrays.iter_mut() {
                    let address = array.as_mut_ptr().cast();
                    let count = array.len() as c_int;
                    // SAFETY: MPI is chosen only while it runs, and the array has that length.
                    unsafe {
                        ffi::MPI_Allreduce(allcomm_in_place(), address, count, DOUBLE, SUM, WORLD)
                    };
                }
                Ok(())
            }),
        }
        let mut is_right = true;
        for (index, array) in arrays.iter().enumerate() {
            is_right &= holds(array, first + index, |position| sum(ranks, position));
        }
        verdict::<Self>(is_right, "many", library)
    }
}
