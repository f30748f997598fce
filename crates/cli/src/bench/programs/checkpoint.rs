//! `bench checkpoint`: the ranks store a cubic grid of doubles as one `.npy` file, and flush it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process;

use allcomm::{Communicator, Grid, Halo, Result, Stencil};

use super::plain_gather::{PlainGather, Subarray, WAYS, Way};
use super::steps::{self, Library, Pace, Steps, Timer};
use crate::bench::options::{TimingOptions, parse_size};
use crate::bench::report::{Report, Title};
use crate::bench::resources;
use crate::bench::turns::Session;
use crate::bench::values::Verdict;
use crate::error;
use crate::job::Job;

/// The bits of a cell are its place in the file, with the step's number shifted this far above that.
const STEP_SHIFT: u32 = 40;

/// The bytes before the data, in both contenders' files.
const HEADER_BYTES: usize = 128;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// Sizes of the whole field, each rounded to a cube
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "16MiB,1GiB")]
    sizes: Vec<usize>,

    /// Where the file goes, which all ranks must see; it needs room for two of the largest size
    #[arg(long, default_value = ".")]
    folder: PathBuf,

    #[command(flatten)]
    pub timing: TimingOptions,
}

/// One rank's part of the grid.
struct Part {
    path: PathBuf,
    rank: usize,
    ranks: usize,
    edge: usize,
    /// The rank's cells in its field, which has one ghost on every side.
    in_field: Subarray,
    /// The same cells in the whole grid.
    in_whole: Subarray,
    field: Vec<f64>,
    ours: Halo<f64>,
    /// The peer is there if the job has MPI.
    plain: Option<PlainGather>,
}

impl Part {
    fn new(job: &Job, world: &Communicator, edge: usize, path: PathBuf) -> Result<Self> {
        let grid = Grid::new(world, [edge; 3], [false; 3])?;
        let ours = grid.halo(1, Stencil::Star)?;
        let block_of = |rank| Subarray { shape: [edge; 3], cells: grid.owned_by(rank) };
        let lens = grid.owned().map(|cells| cells.len());
        let in_field =
            Subarray { shape: lens.map(|len| len + 2), cells: lens.map(|len| 1..len + 1) };
        let mut plain = None;
        if job.has_mpi() {
            let blocks = (0..job.ranks).map(block_of).collect();
            // SAFETY: MPI runs until the process exits, and the grid has given all ranks the same blocks.
            plain = Some(unsafe { PlainGather::new(job.rank, in_field.clone(), blocks) });
        }
        Ok(Self {
            path,
            rank: job.rank,
            ranks: job.ranks,
            edge,
            in_field,
            in_whole: block_of(job.rank),
            field: vec![0.0; ours.layout().len()],
            ours,
            plain,
        })
    }

    fn fill(&mut self, step: u64) {
        for (in_field, in_whole) in self.in_field.rows().zip(self.in_whole.rows()) {
            for (cell, place) in self.field[in_field].iter_mut().zip(in_whole) {
                *cell = f64::from_bits(step << STEP_SHIFT | place as u64);
            }
        }
    }

    /// Gathers the field, which rank 0 then writes over the old file and flushes.
    fn write_from_one_rank(&mut self, way: Way) -> io::Result<()> {
        let plain = self.plain.as_mut().expect("the job has MPI");
        let Some(whole) = plain.gather(&self.field, way) else { return Ok(()) };
        let edge = self.edge;
        let text = format!(
            "{{'descr': '<f8', 'fortran_order': False, 'shape': ({edge}, {edge}, {edge})}}"
        );
        // The magic string and the version are followed by the length of the rest, which is 118.
        let header = [b"\x93NUMPY\x01\x00\x76\x00", format!("{text:117}\n").as_bytes()].concat();
        let mut file = File::create(&self.path)?;
        file.write_all(&header)?;
        file.write_all(bytemuck::cast_slice(whole))?;
        file.sync_all()
    }

    /// Checks this rank's share of the file's planes.
    fn check_file(&self, step: u64) -> Verdict {
        let file = File::open(&self.path)?;
        let offset_of = |place: usize| (HEADER_BYTES + place * size_of::<f64>()) as u64;
        if file.metadata()?.len() != offset_of(self.edge.pow(3)) {
            return Err(error::wrong_result("the file has the wrong length"));
        }
        let mut plane = vec![0u64; self.edge.pow(2)];
        for index in (self.rank..self.edge).step_by(self.ranks) {
            let first = index * plane.len();
            file.read_exact_at(bytemuck::cast_slice_mut(&mut plane), offset_of(first))?;
            if !plane
                .iter()
                .zip(first as u64..)
                .all(|(&bits, place)| bits == step << STEP_SHIFT | place)
            {
                return Err(error::wrong_result(format!("plane {index} of the file is wrong")));
            }
        }
        Ok(())
    }
}

impl Steps for Part {
    type MpiWay = Way;
    const MPI_WAYS: &'static [Way] = &WAYS;

    fn name_of(way: Way) -> String {
        format!("{way:?}").to_lowercase()
    }

    fn step(&mut self, library: Library<Way>, number: u64, timer: &mut Timer) -> Verdict {
        self.fill(number);
        // A failure, as on a full disk, must not end the job before the file is removed.
        let mut written = Ok(());
        timer.communicate(|| {
            written = match library {
                Library::Ours => self.ours.write(&self.path, &self.field),
                Library::Mpi(way) => self.write_from_one_rank(way).map_err(Into::into),
            };
            Ok(())
        });
        written?;
        self.check_file(number)
    }
}

pub fn benchmark(session: Session, arguments: &Arguments) -> Result<Report> {
    let Session { job, world, .. } = session;
    for &bytes in &arguments.sizes {
        // A rank has its field and a packed copy, and the peer's rank 0 has the whole grid in both forms too.
        let whole = if job.rank == 0 { 2 * bytes } else { 0 };
        resources::require_memory(job, "checkpoint", bytes, 2 * bytes / job.ranks + whole)?;
    }
    resources::warn_if_oversubscribed(job);
    let route = session.host_route()?;
    let path =
        arguments.folder.join(format!("allcomm-bench-{}.npy", job.all_gather(process::id())[0]));
    let mut rows = Vec::new();
    for &bytes in &arguments.sizes {
        let edge = (bytes.div_ceil(size_of::<f64>()) as f64).cbrt().round() as usize;
        let mut part = Part::new(job, world, edge, path.clone())?;
        let figures = steps::measure(session, &mut part, Pace::OneByOne);
        let removed = if job.rank == 0 { fs::remove_file(&path) } else { Ok(()) };
        let title =
            Title { name: "checkpoint", bytes: edge.pow(3) * size_of::<f64>(), bus_factor: 1.0 };
        rows.push(figures?.into_row(title, route, world));
        job.together(removed.map_err(|error| error::io("removing the file", error)))?;
    }
    Ok(steps::report(session, rows, None))
}
