//! `bench halo`: the six faces of each rank's cube in a periodic grid.

use std::array::from_fn;

use allcomm::{Communicator, Error, ErrorKind, Grid, Halo, Result, Stencil};

use super::barrier::Barrier;
use super::options::{TimingOptions, size};
use super::plain_halo::{Block, PlainHalo, WAYS};
use super::report::{Report, Row};
use super::resources;
use super::steps::{self, Pace, Steps};
use crate::error;
use crate::job::Job;

/// The cells along a cube's edge at most. Faces of more than its square are wider than one cell, because a cube with
/// thin faces of 8 MiB would take 8 GiB.
const MAX_EDGE: usize = 256;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Sizes of a face, each rounded down to a square; past 512 KiB the halo gets wider
    #[arg(long, value_delimiter = ',', value_parser = size)]
    #[arg(default_value = "128,512,2KiB,8KiB,32KiB,256KiB,1MiB,8MiB")]
    sizes: Vec<usize>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

struct Cube {
    block: Block,
    rank: usize,
    neighbours: [Option<usize>; 6],
    field: Vec<f64>,
    ours: Halo<f64>,
    plain: Option<PlainHalo>,
}

fn block_of(face_bytes: usize) -> Result<Block> {
    let cells = face_bytes.div_ceil(size_of::<f64>());
    let edge = cells.isqrt().min(MAX_EDGE);
    let width = if edge == MAX_EDGE { cells / (edge * edge) } else { 1 };
    (width <= edge)
        .then_some(Block { owned: [edge; 3], width })
        .ok_or_else(|| error::invalid("a face has at most 128 MiB"))
}

impl Cube {
    fn new(job: &Job, world: &Communicator, block: Block) -> Result<Self> {
        let ranks = Grid::new(world, [job.ranks; 3], [true; 3])?.ranks();
        let grid = Grid::builder(ranks.map(|ranks| ranks * block.owned[0]))
            .periodic([true; 3])
            .ranks(ranks)
            .build(world)?;
        let neighbours = from_fn(|face| {
            grid.neighbour(from_fn(|axis| if axis == face / 2 { [-1, 1][face % 2] } else { 0 }))
        });
        let ours = grid.halo(block.width, Stencil::Star)?;
        // SAFETY: between processes MPI runs until the exit, and all cubes are alike.
        let plain = job.meeting().is_none().then(|| unsafe { PlainHalo::new(block, neighbours) });
        Ok(Self {
            block,
            rank: job.rank,
            neighbours,
            field: vec![0.0; ours.layout().len()],
            ours,
            plain,
        })
    }
}

impl Steps for Cube {
    fn ways(&self) -> Vec<String> {
        let theirs = WAYS
            .iter()
            .filter(|_| self.plain.is_some())
            .map(|way| format!("{way:?}").to_lowercase());
        ["allcomm".into()].into_iter().chain(theirs).collect()
    }

    /// A cell's bits give the step, its owner, and its place there.
    fn step(
        &mut self,
        way: usize,
        number: u64,
        mut timed: impl FnMut(&mut dyn FnMut() -> Result<()>),
    ) -> Result<()> {
        let Self { block, field, .. } = self;
        let first = |rank: usize| number << 48 | (rank as u64) << 30;
        for face in 0..6 {
            block.runs(&block.region(face, false), |run, _| {
                field[run.clone()]
                    .iter_mut()
                    .zip(first(self.rank) + run.start as u64..)
                    .for_each(|(cell, bits)| *cell = f64::from_bits(bits));
            });
        }
        timed(&mut || match (way.checked_sub(1), &mut self.plain) {
            (Some(way), Some(plain)) => {
                plain.exchange(field, WAYS[way]);
                Ok(())
            }
            _ => self.ours.exchange(field),
        });
        for (face, owner) in self.neighbours.into_iter().flatten().enumerate() {
            let across =
                (block.owned[0] * block.shape()[face / 2 + 1..].iter().product::<usize>()) as u64;
            let first = if face % 2 == 0 {
                first(owner) + across
            } else {
                first(owner).wrapping_sub(across)
            };
            let mut wrong = 0;
            block.runs(&block.region(face, true), |run, _| {
                wrong |= field[run.clone()]
                    .iter()
                    .zip(run.start as u64..)
                    .fold(0, |wrong, (cell, at)| wrong | cell.to_bits() ^ first.wrapping_add(at));
            });
            if wrong != 0 {
                return Err(Error::new(
                    ErrorKind::Mismatch,
                    format!("wrong ghosts from rank {owner}"),
                ));
            }
        }
        Ok(())
    }
}

pub fn benchmark(
    job: &Job,
    barrier: &Barrier,
    world: &Communicator,
    arguments: &Arguments,
) -> Result<Report> {
    let blocks: Vec<_> =
        arguments.sizes.iter().map(|&bytes| block_of(bytes)).collect::<Result<_>>()?;
    let face_bytes = |block: Block| block.owned[0].pow(2) * block.width * size_of::<f64>();
    for &block in &blocks {
        let field = block.shape().iter().product::<usize>() * size_of::<f64>();
        resources::require_memory(job, "halo", face_bytes(block), field + 12 * face_bytes(block))?;
    }
    resources::warn_if_oversubscribed(job);
    let mut tables = [Vec::new(), Vec::new()];
    let route = steps::route(world)?;
    let seconds = arguments.timing.seconds;
    for block in blocks {
        let mut cube = Cube::new(job, world, block)?;
        for (rows, (name, pace)) in tables
            .iter_mut()
            .zip([("halo", Pace::OneByOne), ("halo back to back", Pace::BackToBack)])
        {
            let (timings, way) = steps::measure(job, barrier, &mut cube, pace, seconds)?;
            rows.push(
                Row::new(
                    (name, face_bytes(block), 6.0),
                    route,
                    world.stats().scratch_bytes(),
                    &timings,
                )
                .with_mpi_way(way),
            );
        }
    }
    Ok(steps::report(job, world, seconds, tables.into_iter().flatten().collect()))
}
