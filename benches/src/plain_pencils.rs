//! A stand-in for the part of the `allcomm` crate's API that the `spectral` example uses, over plain MPI.

use std::array::from_fn;
use std::io::{Error, Result};
use std::time::Instant;

use crate::plain_redistribution::{self as plain, Cells, PlainRedistribution, WAYS, Way};
use crate::plain_world::{Communicator, Op, share};

/// How often each way of redistributing is timed. Its best time counts.
const TRIALS: usize = 3;
/// The calls in one timing.
const CALLS: usize = 5;

/// MPI's arrays are ordinary ones.
pub type SharedArray<T> = Vec<T>;

impl Communicator {
    pub fn shared_array<T: Copy + Default>(&self, len: usize) -> Result<SharedArray<T>> {
        Ok(vec![T::default(); len])
    }
}

/// A grid of pencils.
#[derive(Clone)]
pub struct Grid<const N: usize> {
    cells: [usize; N],
    /// The number of ranks along each axis, and this rank's place among them.
    ranks: [usize; N],
    coordinates: [usize; N],
    whole_axis: usize,
}

impl Grid<3> {
    pub fn along_z(world: &Communicator, cells: [usize; 3]) -> Result<Self> {
        let mut ranks = [0; 2];
        // SAFETY: MPI runs while `world` lives, and `ranks` has room for the two numbers.
        unsafe { mpi::ffi::MPI_Dims_create(world.size() as i32, 2, ranks.as_mut_ptr()) };
        let [rows, columns] = ranks.map(|count| count as usize);
        if rows > cells[0] || columns > cells[1] {
            return Err(Error::other("too many ranks for this grid"));
        }
        let coordinates = [world.rank() / columns, world.rank() % columns, 0];
        Ok(Self { cells, ranks: [rows, columns, 1], coordinates, whole_axis: 2 })
    }

    /// The ranks along the `axis` move to the one that was whole.
    pub fn pencils(&self, axis: usize) -> Result<Self> {
        let mut pencils = Self { whole_axis: axis, ..self.clone() };
        pencils.ranks.swap(axis, self.whole_axis);
        pencils.coordinates.swap(axis, self.whole_axis);
        Ok(pencils)
    }

    pub fn cells(&self) -> [usize; 3] {
        self.cells
    }

    pub fn owned(&self) -> Cells {
        from_fn(|axis| share(self.cells[axis], self.coordinates[axis], self.ranks[axis]))
    }
}

#[derive(Clone)]
pub struct Block(plain::Block);

impl Block {
    pub fn new(cells: Cells) -> Self {
        Self(plain::Block::new(cells, [0, 1, 2]))
    }

    pub fn order(self, order: [usize; 3]) -> Self {
        Self(plain::Block { order, ..self.0 })
    }
}

/// One direction of a redistribution, and the fastest way to make it.
struct Tuned<T> {
    plan: PlainRedistribution<T>,
    way: Way,
}

impl<T: Copy + Default> Tuned<T> {
    fn new(world: &Communicator, have: &plain::Block, want: &plain::Block) -> Result<Self> {
        // SAFETY: the solver is dropped before the communicator, and so while MPI runs. Its pencils don't overlap, and each kind
        // has one order.
        let mut plan = unsafe { PlainRedistribution::new(have, want) };
        let mut src = vec![T::default(); have.array_len()];
        let mut dst = vec![T::default(); want.array_len()];
        let mut fastest = WAYS[0];
        let mut best_time = f64::INFINITY;
        for way in WAYS.repeat(TRIALS) {
            let mut own_time = 0.0;
            for _ in 0..CALLS {
                // As in the solver, the source has just been written.
                src.fill(T::default());
                let start = Instant::now();
                plan.run(&src, &mut dst, way);
                own_time += start.elapsed().as_secs_f64();
            }
            let time = world.all_reduce_scalar(own_time, Op::Sum)?;
            if time < best_time {
                best_time = time;
                fastest = way;
            }
        }
        Ok(Self { plan, way: fastest })
    }

    fn run(&mut self, src: &[T], dst: &mut [T]) -> Result<()> {
        self.plan.run(src, dst, self.way);
        Ok(())
    }
}

pub struct Redistribution<T> {
    forward: Tuned<T>,
    backward: Tuned<T>,
}

impl<T: Copy + Default> Redistribution<T> {
    /// Times each of MPI's ways in each direction, and keeps the fastest.
    pub fn new(world: &Communicator, Block(have): Block, Block(want): Block) -> Result<Self> {
        let forward = Tuned::new(world, &have, &want)?;
        let backward = Tuned::new(world, &want, &have)?;
        if world.rank() == 0 {
            println!("MPI's fastest transpose: {:?}; and back: {:?}", forward.way, backward.way);
        }
        Ok(Self { forward, backward })
    }

    pub fn forward(&mut self, src: &[T], dst: &mut [T]) -> Result<()> {
        self.forward.run(src, dst)
    }

    pub fn backward(&mut self, src: &[T], dst: &mut [T]) -> Result<()> {
        self.backward.run(src, dst)
    }
}
