//! A stand-in for the part of the `allcomm` crate's API that the Poisson solver uses, over plain MPI.

use std::array::from_fn;
use std::cell::OnceCell;
use std::io::{Error, Result};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::time::Instant;

use allcomm_device::DeviceArray;
use mpi::ffi;

use crate::plain_gpu::GpuHalo;
use crate::plain_halo::{Block, PlainHalo, WAYS, Way};
use crate::plain_world::{Communicator, Op, share};

/// How often each way of exchanging is timed.
const TRIALS: usize = 5;
/// The exchanges in one timing.
const EXCHANGES: usize = 10;

/// The ways that pack all faces. Only with those can an exchange be finished into another field.
const PACKING_WAYS: [Way; 3] = [Way::Packed, Way::Persistent, Way::Merged];

/// An array whose ghosts a [`Halo`] can fill.
pub trait BufferMut<T> {
    fn exchange(&mut self, halo: &mut Halo) -> Result<()>;
}

impl BufferMut<f64> for Vec<f64> {
    fn exchange(&mut self, halo: &mut Halo) -> Result<()> {
        halo.on_host.exchange(self, halo.ways.any);
        Ok(())
    }
}

impl BufferMut<f64> for DeviceArray<f64> {
    fn exchange(&mut self, halo: &mut Halo) -> Result<()> {
        let on_gpu = match &mut halo.on_gpu {
            Some(on_gpu) => on_gpu,
            empty @ None => empty.insert(GpuHalo::new(self, halo.shape, halo.neighbours)?),
        };
        on_gpu.exchange(self)
    }
}

pub enum Stencil {
    Star,
}

impl Communicator {
    pub fn start_all_reduce_in_place(&self, mut values: Vec<f64>, _: Op) -> Sum {
        let len = values.len();
        values.extend_from_within(..);
        let first = values.as_mut_ptr();
        // SAFETY: MPI runs while `self` lives. The sum keeps the values until it has been waited for, and else leaks them.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Iallreduce(
                first.add(len).cast(),
                first.cast(),
                len as i32,
                ffi::RSMPI_DOUBLE,
                ffi::RSMPI_SUM,
                ffi::RSMPI_COMM_WORLD,
                &mut request,
            );
            Sum { values: ManuallyDrop::new(values), request }
        }
    }

    pub fn exact_dot(&self, _: &impl BufferMut<f64>, _: &impl BufferMut<f64>) -> Result<f64> {
        Err(Error::other("MPI has no exact sum"))
    }
}

/// An all-reduce that has been started.
pub struct Sum {
    /// Its first half takes the result, and the second is a copy of the input.
    values: ManuallyDrop<Vec<f64>>,
    request: ffi::MPI_Request,
}

impl Sum {
    pub fn wait(mut self) -> Result<Vec<f64>> {
        // SAFETY: the request is live.
        unsafe { ffi::MPI_Wait(&mut self.request, ffi::RSMPI_STATUS_IGNORE) };
        let mut values = ManuallyDrop::into_inner(self.values);
        values.truncate(values.len() / 2);
        Ok(values)
    }
}

/// The fastest ways of exchanging on the host.
#[derive(Clone, Copy, Debug)]
struct FastestWays {
    any: Way,
    packing: Way,
}

pub struct Grid<'a, const N: usize> {
    world: &'a Communicator,
    cells: [usize; N],
    /// The number of ranks along each axis.
    ranks: [usize; N],
    /// The first halo finds them.
    ways: OnceCell<FastestWays>,
}

pub struct Halo {
    on_host: PlainHalo,
    ways: FastestWays,
    /// This is made by the first exchange of a device array.
    on_gpu: Option<GpuHalo>,
    shape: [usize; 3],
    /// The ranks below and above this one on the first axis, then on the second and the third.
    neighbours: [Option<usize>; 6],
}

impl<'a> Grid<'a, 3> {
    pub fn new(world: &'a Communicator, cells: [usize; 3]) -> Result<Self> {
        let mut ranks = [0; 3];
        // SAFETY: MPI runs while `world` lives, and `ranks` has room for the three numbers.
        unsafe { mpi::ffi::MPI_Dims_create(world.size() as i32, 3, ranks.as_mut_ptr()) };
        let ranks = ranks.map(|count| count as usize);
        // MPI puts the most ranks on the first axis.
        if ranks[0] > cells[0] {
            return Err(Error::other("too many ranks for this grid"));
        }
        Ok(Self { world, cells, ranks, ways: OnceCell::new() })
    }

    pub fn cells(&self) -> [usize; 3] {
        self.cells
    }

    /// The difference in rank between two neighbours along an `axis`.
    fn rank_stride(&self, axis: usize) -> usize {
        self.ranks[axis + 1..].iter().product()
    }

    /// This rank's place among the ranks along an `axis`.
    fn coordinate(&self, axis: usize) -> usize {
        self.world.rank() / self.rank_stride(axis) % self.ranks[axis]
    }

    pub fn owned(&self) -> [Range<usize>; 3] {
        from_fn(|axis| share(self.cells[axis], self.coordinate(axis), self.ranks[axis]))
    }

    fn neighbours(&self) -> [Option<usize>; 6] {
        let mut neighbours = [None; 6];
        for axis in 0..3 {
            if self.coordinate(axis) > 0 {
                neighbours[2 * axis] = Some(self.world.rank() - self.rank_stride(axis));
            }
            if self.coordinate(axis) + 1 < self.ranks[axis] {
                neighbours[2 * axis + 1] = Some(self.world.rank() + self.rank_stride(axis));
            }
        }
        neighbours
    }

    /// Makes a halo. The first times each way of exchanging, and keeps the fastest.
    pub fn halo(&self, width: usize, _: Stencil) -> Result<Halo> {
        let block = Block { owned: self.owned().map(|cells| cells.len()), width };
        let neighbours = self.neighbours();
        // SAFETY: MPI outlives the halo, since the solver drops it before the communicator. The
        // blocks of a grid meet in faces of equal size.
        let mut on_host = unsafe { PlainHalo::new(block, neighbours) };
        let ways = match self.ways.get() {
            Some(&ways) => ways,
            None => {
                let any = self.fastest_way(&WAYS, &mut on_host, block)?;
                let packing = self.fastest_way(&PACKING_WAYS, &mut on_host, block)?;
                if self.world.rank() == 0 {
                    println!("MPI's fastest exchange: {any:?}; of those that pack: {packing:?}");
                }
                *self.ways.get_or_init(|| FastestWays { any, packing })
            }
        };
        Ok(Halo { on_host, ways, on_gpu: None, shape: block.shape(), neighbours })
    }

    fn fastest_way(&self, ways: &[Way], halo: &mut PlainHalo, block: Block) -> Result<Way> {
        let mut field = vec![0.0; block.shape().iter().product()];
        let mut fastest = ways[0];
        let mut best_time = f64::INFINITY;
        for way in ways.repeat(TRIALS) {
            let mut own_time = 0.0;
            for _ in 0..EXCHANGES {
                // As in the solver, the field is written after a sum has lined the ranks up.
                field.fill(self.world.all_reduce_scalar(own_time, Op::Sum)?);
                let start = Instant::now();
                halo.exchange(&mut field, way);
                own_time += start.elapsed().as_secs_f64();
            }
            let time = self.world.all_reduce_scalar(own_time, Op::Sum)?;
            if time < best_time {
                best_time = time;
                fastest = way;
            }
        }
        Ok(fastest)
    }
}

impl Halo {
    pub fn exchange(&mut self, field: &mut impl BufferMut<f64>) -> Result<()> {
        field.exchange(self)
    }

    pub fn start_exchange(&mut self, field: &[f64]) -> Result<Exchange<'_>> {
        assert_eq!(field.len(), self.shape.iter().product::<usize>());
        // SAFETY: the field has the block's shape, and a way that packs only reads it. The solver finishes every exchange.
        unsafe { self.on_host.start(field.as_ptr().cast_mut(), self.ways.packing) };
        Ok(Exchange(self))
    }
}

/// An exchange that has been started.
pub struct Exchange<'a>(&'a mut Halo);

impl Exchange<'_> {
    pub fn finish(self, field: &mut [f64]) -> Result<()> {
        let Self(halo) = self;
        assert_eq!(field.len(), halo.shape.iter().product::<usize>());
        // SAFETY: the field has the block's shape, and the exchange was started in this way.
        unsafe { halo.on_host.finish(field.as_mut_ptr(), halo.ways.packing) };
        Ok(())
    }
}
