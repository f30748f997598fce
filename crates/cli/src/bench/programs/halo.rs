//! `bench halo`: each rank exchanges the six faces of its cube in a periodic grid.

use std::array::from_fn;

use allcomm::{Communicator, Grid, GridBuilder, Halo, Result, Stencil};

use super::plain_halo::{Block, FACES, Face, Layer, PlainHalo, WAYS, Way};
use super::steps::{self, Library, Pace, Steps, Timer};
use crate::bench::options::{TimingOptions, parse_size};
use crate::bench::report::{Report, Title};
use crate::bench::resources;
use crate::bench::turns::Session;
use crate::bench::values::Verdict;
use crate::error;
use crate::job::Job;

/// A cube's edge has at most this many cells. A larger face is more than one cell thick, because a
/// cube with thin faces of 8 MiB would take 8 GiB.
const MAX_EDGE: usize = 256;

/// The bits of a cell are its index in its owner's field, with the owner's rank and the step's
/// number shifted this far above that.
const RANK_SHIFT: u32 = 30;
const STEP_SHIFT: u32 = 48;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Sizes of a face, each rounded down to a square; past 512 KiB the halo gets wider
    #[arg(long, value_delimiter = ',', value_parser = parse_size)]
    #[arg(default_value = "128,512,2KiB,8KiB,32KiB,256KiB,1MiB,8MiB")]
    sizes: Vec<usize>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

/// One rank's part of the grid.
struct Cube {
    block: Block,
    rank: usize,
    /// The rank beyond each face.
    neighbours: [Option<usize>; FACES],
    field: Vec<f64>,
    ours: Halo<f64>,
    /// The peer is there if the job has MPI.
    plain: Option<PlainHalo>,
}

fn block_with_faces_of(bytes: usize) -> Result<Block> {
    let cells = bytes.div_ceil(size_of::<f64>());
    let edge = cells.isqrt().min(MAX_EDGE);
    let width = if edge == MAX_EDGE { cells / (edge * edge) } else { 1 };
    if width > edge {
        return Err(error::invalid("a face has at most 128 MiB"));
    }
    Ok(Block { owned: [edge; 3], width })
}

fn edge(block: Block) -> usize {
    block.owned[0]
}

fn face_bytes(block: Block) -> usize {
    edge(block).pow(2) * block.width * size_of::<f64>()
}

/// Returns the bits of the cell at index 0 in the field of `rank`.
fn first_bits(step: u64, rank: usize) -> u64 {
    step << STEP_SHIFT | (rank as u64) << RANK_SHIFT
}

/// Describes a periodic grid in which each rank has a cube with this `edge`. It is collective.
pub fn grid_of_cubes(world: &Communicator, edge: usize) -> Result<GridBuilder<3>> {
    let periodic = [true; 3];
    // This grid only chooses the number of ranks along each axis.
    let ranks = Grid::new(world, [world.size(); 3], periodic)?.ranks();
    let cells = ranks.map(|ranks| ranks * edge);
    Ok(Grid::builder(cells).periodic(periodic).ranks(ranks))
}

/// Returns the rank beyond each face of this rank's block.
pub fn neighbours_in(grid: &Grid<3>) -> [Option<usize>; FACES] {
    from_fn(|index| {
        let face = Face(index);
        let mut steps = [0; 3];
        steps[face.axis()] = if face.is_low() { -1 } else { 1 };
        grid.neighbour(steps)
    })
}

impl Cube {
    fn new(job: &Job, world: &Communicator, block: Block) -> Result<Self> {
        let grid = grid_of_cubes(world, edge(block))?.build(world)?;
        let neighbours = neighbours_in(&grid);
        let ours = grid.halo(block.width, Stencil::Star)?;
        let mut plain = None;
        if job.has_mpi() {
            // SAFETY: MPI runs until the process exits, and all ranks' cubes are alike.
            plain = Some(unsafe { PlainHalo::new(block, neighbours) });
        }
        let field = vec![0.0; ours.layout().len()];
        Ok(Self { block, rank: job.rank, neighbours, field, ours, plain })
    }

    /// Writes the owned cells that the neighbours will get.
    fn write_faces(&mut self, step: u64) {
        let first = first_bits(step, self.rank);
        for face in Face::all() {
            self.block.for_each_run(&self.block.region(face, Layer::Owned), |run, _| {
                let values = first + run.start as u64..;
                for (cell, bits) in self.field[run].iter_mut().zip(values) {
                    *cell = f64::from_bits(bits);
                }
            });
        }
    }

    fn check_ghosts(&self, step: u64, face: Face) -> Verdict {
        let block = self.block;
        let owner = self.neighbours[face.0].expect("the grid is periodic");
        // In its owner's field, a ghost's cell lies one edge further along the face's axis.
        let stride: usize = block.shape()[face.axis() + 1..].iter().product();
        let shift = (edge(block) * stride) as u64;
        let first = first_bits(step, owner);
        let first = if face.is_low() { first + shift } else { first.wrapping_sub(shift) };
        let mut wrong_bits = 0;
        block.for_each_run(&block.region(face, Layer::Ghosts), |run, _| {
            let mut wrong_in_run = 0;
            for (cell, index) in self.field[run.clone()].iter().zip(run.start as u64..) {
                wrong_in_run |= cell.to_bits() ^ first.wrapping_add(index);
            }
            wrong_bits |= wrong_in_run;
        });
        if wrong_bits != 0 {
            return Err(error::wrong_result(format!("wrong ghosts from rank {owner}")));
        }
        Ok(())
    }
}

impl Steps for Cube {
    type MpiWay = Way;
    const MPI_WAYS: &'static [Way] = &WAYS;

    fn name_of(way: Way) -> String {
        format!("{way:?}").to_lowercase()
    }

    fn step(&mut self, library: Library<Way>, number: u64, timer: &mut Timer) -> Verdict {
        self.write_faces(number);
        timer.communicate(|| match library {
            Library::Ours => self.ours.exchange(&mut self.field),
            Library::Mpi(way) => {
                self.plain.as_mut().expect("the job has MPI").exchange(&mut self.field, way);
                Ok(())
            }
        });
        for face in Face::all() {
            self.check_ghosts(number, face)?;
        }
        Ok(())
    }
}

pub fn benchmark(session: Session, arguments: &Arguments) -> Result<Report> {
    let Session { job, world, .. } = session;
    let mut blocks = Vec::new();
    for &bytes in &arguments.sizes {
        blocks.push(block_with_faces_of(bytes)?);
    }
    for &block in &blocks {
        let field_bytes = block.shape().iter().product::<usize>() * size_of::<f64>();
        // The peer packs each face on its way out, and on its way in.
        let packed_bytes = 2 * FACES * face_bytes(block);
        resources::require_memory(job, "halo", face_bytes(block), field_bytes + packed_bytes)?;
    }
    resources::warn_if_oversubscribed(job);
    let route = session.host_route()?;
    let mut one_by_one = Vec::new();
    let mut back_to_back = Vec::new();
    for block in blocks {
        let title = |name| Title { name, bytes: face_bytes(block), bus_factor: FACES as f64 };
        let mut cube = Cube::new(job, world, block)?;
        let figures = steps::measure(session, &mut cube, Pace::OneByOne)?;
        one_by_one.push(figures.into_row(title("halo"), route, world));
        let figures = steps::measure(session, &mut cube, Pace::BackToBack)?;
        back_to_back.push(figures.into_row(title("halo back to back"), route, world));
    }
    let rows = one_by_one.into_iter().chain(back_to_back).collect();
    Ok(steps::report(session, rows, None))
}
