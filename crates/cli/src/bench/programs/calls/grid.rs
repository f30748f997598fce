//! A cube of a periodic 3-D grid, with ghosts on its six faces. A size is that of all the ghosts.

use std::array::from_fn;
use std::ffi::c_int;

use allcomm::{Communicator, GridBuilder, Halo, Result, Stencil};
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator as _;

use super::bursts::{names_of, one_way};
use super::halos::{Direction, Domain, Link};
use crate::bench::programs::halo::{grid_of_cubes, neighbours_in};
use crate::bench::programs::plain_halo::{Block, FACES, Face, Layer, PlainHalo, WAYS};
use crate::bench::programs::plain_messages::{Mode, Requests, Transfer};

/// The sizes of the cubes that are timed. With thin faces, a long row's field would take 260 MB.
pub const SIZES: [usize; 2] = [ghost_bytes(7), ghost_bytes(45)];

const fn ghost_bytes(edge: usize) -> usize {
    FACES * edge * edge * size_of::<f64>()
}

/// Returns the layers of a face that are read, and that are written.
fn layers(direction: Direction) -> (Layer, Layer) {
    match direction {
        Direction::Exchange => (Layer::Owned, Layer::Ghosts),
        Direction::Accumulate => (Layer::Ghosts, Layer::Owned),
    }
}

pub struct Cube {
    block: Block,
    grid: GridBuilder<3>,
    /// The number of ranks along each axis.
    ranks: [usize; 3],
    neighbours: [usize; FACES],
    exchanger: Option<PlainHalo>,
    accumulator: Option<PackedFaces>,
}

impl Cube {
    /// All ranks call this together.
    pub fn new(world: &Communicator, bytes: usize) -> Result<Self> {
        let edge = (bytes / ghost_bytes(1)).isqrt();
        let grid = grid_of_cubes(world, edge)?;
        let built = grid.clone().build(world)?;
        Ok(Self {
            block: Block { owned: [edge; 3], width: 1 },
            grid,
            ranks: built.ranks(),
            neighbours: neighbours_in(&built).map(|rank| rank.expect("the grid is periodic")),
            exchanger: None,
            accumulator: None,
        })
    }

    fn indices(&self, face: Face, layer: Layer) -> Vec<usize> {
        let mut indices = Vec::new();
        self.block.for_each_run(&self.block.region(face, layer), |run, _| indices.extend(run));
        indices
    }
}

impl Domain for Cube {
    fn field_len(&self) -> usize {
        self.block.shape().iter().product()
    }

    fn links(&self, direction: Direction) -> Vec<Link> {
        let (read, written) = layers(direction);
        let mut links = Vec::new();
        for face in Face::all() {
            let rank = self.neighbours[face.0];
            let pairs =
                self.indices(face, written).into_iter().zip(self.indices(face.opposite(), read));
            links.extend(pairs.map(|(here, there)| Link { here, rank, there }));
        }
        links
    }

    fn make_halo(&self, world: &Communicator) -> Result<Halo<f64>> {
        self.grid.clone().build(world)?.halo(self.block.width, Stencil::Star)
    }

    fn ways(&self, direction: Direction) -> Vec<String> {
        match direction {
            Direction::Exchange => names_of(&WAYS),
            Direction::Accumulate => one_way(),
        }
    }

    fn transfer_by_mpi(&mut self, direction: Direction, way: usize, field: &mut [f64]) {
        let Self { block, neighbours, .. } = *self;
        match direction {
            Direction::Exchange => {
                // SAFETY: MPI runs until the process exits, and all ranks' cubes are alike.
                let make = || unsafe { PlainHalo::new(block, neighbours.map(Some)) };
                self.exchanger.get_or_insert_with(make).exchange(field, WAYS[way]);
            }
            Direction::Accumulate => {
                let make = || PackedFaces::new(block, neighbours);
                self.accumulator.get_or_insert_with(make).transfer(direction, field);
            }
        }
    }

    fn exchange_once_by_mpi(&self, field: &mut [f64]) {
        let ranks = self.ranks.map(|ranks| ranks as c_int);
        let periodic = [true; 3];
        let may_reorder = false;
        let grid = SimpleCommunicator::world()
            .create_cartesian_communicator(&ranks, &periodic, may_reorder)
            .expect("every rank is in the grid");
        let neighbours = from_fn(|index| {
            let face = Face(index);
            let (below, above) = grid.shift(face.axis() as c_int, 1);
            let rank = if face.is_low() { below } else { above };
            rank.expect("the grid is periodic") as usize
        });
        PackedFaces::new(self.block, neighbours).transfer(Direction::Exchange, field);
    }
}

/// MPI's simplest plan for the faces, which packs them all. It works in both directions, and is quick to make.
struct PackedFaces {
    block: Block,
    neighbours: [usize; FACES],
    outgoing: [Vec<f64>; FACES],
    incoming: [Vec<f64>; FACES],
    requests: Requests,
}

impl PackedFaces {
    fn new(block: Block, neighbours: [usize; FACES]) -> Self {
        let buffer = |index| {
            let region = block.region(Face(index), Layer::Owned);
            vec![0.0; region.iter().map(|cells| cells.len()).product()]
        };
        let requests = Requests::default();
        Self { block, neighbours, outgoing: from_fn(buffer), incoming: from_fn(buffer), requests }
    }

    fn transfer(&mut self, direction: Direction, field: &mut [f64]) {
        let Self { block, neighbours, outgoing, incoming, requests } = self;
        let (read, written) = layers(direction);
        for (face, packed) in Face::all().zip(outgoing.iter_mut()) {
            block.for_each_run(&block.region(face, read), |run, place| {
                packed[place].copy_from_slice(&field[run]);
            });
        }
        // A message's tag is the number of its face, as the sender sees it.
        let receives = Face::all().zip(incoming.iter_mut()).map(|(face, values)| Transfer {
            values: &mut values[..],
            rank: neighbours[face.0],
            tag: face.opposite().0 as c_int,
        });
        let sends = Face::all().zip(outgoing.iter()).map(|(face, values)| Transfer {
            values: &values[..],
            rank: neighbours[face.0],
            tag: face.0 as c_int,
        });
        requests.transfer(receives, sends, Mode::Standard);
        for (face, packed) in Face::all().zip(incoming.iter()) {
            let region = block.region(face, written);
            match direction {
                Direction::Exchange => block.for_each_run(&region, |run, place| {
                    field[run].copy_from_slice(&packed[place]);
                }),
                Direction::Accumulate => block.for_each_run(&region, |run, place| {
                    for (cell, value) in field[run].iter_mut().zip(&packed[place]) {
                        *cell += value;
                    }
                }),
            }
        }
    }
}
