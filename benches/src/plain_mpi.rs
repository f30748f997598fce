//! The part of the `allcomm` crate's API that the solver uses, over plain MPI.

use std::array::from_fn;
use std::io::{Error, Result};
use std::ops::Range;
use std::time::Instant;

use allcomm_device::DeviceArray;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::traits::{Communicator as _, CommunicatorCollectives};

use crate::plain_gpu::GpuHalo;
use crate::plain_halo::{Block, PlainHalo, WAYS, Way};

/// How often each way of exchanging is timed, and the exchanges in one timing.
const TRIALS: usize = 5;
const EXCHANGES: usize = 10;

pub trait BufferMut<T> {
    fn exchange(&mut self, halo: &mut Halo) -> Result<()>;
}

impl BufferMut<f64> for Vec<f64> {
    fn exchange(&mut self, halo: &mut Halo) -> Result<()> {
        halo.on_host.exchange(self, halo.way);
        Ok(())
    }
}

impl BufferMut<f64> for DeviceArray<f64> {
    fn exchange(&mut self, halo: &mut Halo) -> Result<()> {
        match &mut halo.on_gpu {
            Some(halo) => halo,
            none => none.insert(GpuHalo::new(self, halo.shape, halo.neighbours)?),
        }
        .exchange(self)
    }
}

pub enum Op {
    Sum,
}

pub enum Stencil {
    Star,
}

pub struct Communicator(pub Universe);

impl Communicator {
    pub fn rank(&self) -> usize {
        self.0.world().rank() as usize
    }

    pub fn size(&self) -> usize {
        self.0.world().size() as usize
    }

    pub fn all_reduce_scalar(&self, value: f64, _: Op) -> Result<f64> {
        let mut total = 0.0;
        self.0.world().all_reduce_into(&value, &mut total, SystemOperation::sum());
        Ok(total)
    }

    pub fn exact_dot(&self, _: &impl BufferMut<f64>, _: &impl BufferMut<f64>) -> Result<f64> {
        Err(Error::other("MPI has no exact sum"))
    }
}

pub struct Grid<'a, const N: usize> {
    world: &'a Communicator,
    cells: [usize; N],
    ranks: [usize; N],
}

pub struct Halo {
    on_host: PlainHalo,
    way: Way,
    on_gpu: Option<GpuHalo>,
    shape: [usize; 3],
    neighbours: [Option<usize>; 6],
}

impl<'a> Grid<'a, 3> {
    pub fn new(world: &'a Communicator, cells: [usize; 3]) -> Result<Self> {
        let mut ranks = [0; 3];
        // SAFETY: MPI is running, and there are three numbers.
        unsafe { mpi::ffi::MPI_Dims_create(world.size() as i32, 3, ranks.as_mut_ptr()) };
        let grid = Self { world, cells, ranks: ranks.map(|ranks| ranks as usize) };
        (grid.ranks[0] <= cells[0])
            .then_some(grid)
            .ok_or_else(|| Error::other("too many ranks for this grid"))
    }

    pub fn cells(&self) -> [usize; 3] {
        self.cells
    }

    /// This rank's place along an axis, and how far apart in rank two neighbours along it are.
    fn along(&self, axis: usize) -> (usize, usize) {
        let apart = self.ranks[axis + 1..].iter().product();
        (self.world.rank() / apart % self.ranks[axis], apart)
    }

    pub fn owned(&self) -> [Range<usize>; 3] {
        from_fn(|axis| {
            let cells = self.cells[axis];
            let ranks = self.ranks[axis];
            let (at, _) = self.along(axis);
            let start = |at: usize| at * (cells / ranks) + at.min(cells % ranks);
            start(at)..start(at + 1)
        })
    }

    /// Times each way of exchanging, and keeps the fastest.
    pub fn halo<T>(&self, width: usize, _: Stencil) -> Result<Halo> {
        let block = Block { owned: self.owned().map(|cells| cells.len()), width };
        let rank = self.world.rank();
        let neighbours = from_fn(|face| match (self.along(face / 2), face % 2) {
            ((at, apart), 0) => (at > 0).then(|| rank - apart),
            ((at, apart), _) => (at + 1 < self.ranks[face / 2]).then_some(rank + apart),
        });
        // SAFETY: the solver drops it before the communicator, and neighbours' faces are alike.
        let mut halo = unsafe { PlainHalo::new(block, neighbours) };
        let mut field = vec![0.0; block.shape().iter().product()];
        let mut fastest = (f64::INFINITY, WAYS[0]);
        for way in WAYS.repeat(TRIALS) {
            let mut time = 0.0;
            for _ in 0..EXCHANGES {
                // As in the solver, the field is written after a sum has lined the ranks up.
                field.fill(self.world.all_reduce_scalar(time, Op::Sum)?);
                let start = Instant::now();
                halo.exchange(&mut field, way);
                time += start.elapsed().as_secs_f64();
            }
            let time = self.world.all_reduce_scalar(time, Op::Sum)?;
            fastest = if time < fastest.0 { (time, way) } else { fastest };
        }
        if rank == 0 {
            println!("MPI's fastest exchange: {:?}", fastest.1);
        }
        Ok(Halo { on_host: halo, way: fastest.1, on_gpu: None, shape: block.shape(), neighbours })
    }
}

impl Halo {
    pub fn exchange(&mut self, field: &mut impl BufferMut<f64>) -> Result<()> {
        field.exchange(self)
    }
}
