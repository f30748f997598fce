//! The command line, and the loop over kinds of array, orders of axes and grids.

use allcomm::{Result, Stream};
use num_complex::Complex64;

use super::pencils::{Axes, pencils};
use super::{device, host};
use crate::bench::machine::Machine;
use crate::bench::options::TimingOptions;
use crate::bench::peer::ArrayKind;
use crate::bench::place::Place;
use crate::bench::programs::global_array::GlobalArray;
use crate::bench::programs::steps;
use crate::bench::report::{Report, Row, Title};
use crate::bench::turns::Session;
use crate::bench::{cuda, resources};
use crate::error;

/// MPI counts the cells in 32 bits, and so do their values.
const MAX_CELLS: usize = i32::MAX as usize;

/// A rank needs at most this many arrays on the host: two sources, a destination, and the peer's two buffers.
const ARRAYS: usize = 5;

#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The grids, each as the edge of a cube or as three lengths, such as 96x80x50
    #[arg(long, value_delimiter = ',', value_parser = parse_grid, default_value = "32,64,128,256")]
    grids: Vec<GlobalArray>,

    /// Where the arrays are; with shared only our sources are, and with device the calls are enqueued, beside one copy
    #[arg(long, value_enum, value_delimiter = ',', default_value = "host,shared")]
    memory: Vec<ArrayKind>,

    /// How the axes of the pencils lie in memory
    #[arg(long, value_enum, value_delimiter = ',', default_value = "kept,reordered")]
    axes: Vec<Axes>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

fn parse_grid(text: &str) -> Result<GlobalArray, &'static str> {
    let lengths: Option<Vec<usize>> = text.split('x').map(|length| length.parse().ok()).collect();
    let shape = match lengths.as_deref() {
        Some(&[edge]) => [edge; 3],
        Some(&[x, y, z]) => [x, y, z],
        _ => return Err("expected an edge or three lengths, such as 64 or 96x80x50"),
    };
    match shape.into_iter().try_fold(1, usize::checked_mul) {
        Some(1..=MAX_CELLS) => Ok(GlobalArray(shape)),
        _ => Err("expected a grid with at least one cell, and fewer than 2^31"),
    }
}

fn name_of(grid: GlobalArray) -> String {
    grid.0.map(|length| length.to_string()).join("x")
}

fn table_name(memory: ArrayKind, axes: Axes) -> String {
    let shared = if memory == ArrayKind::Shared { "shared " } else { "" };
    let reordering = if axes == Axes::Reordered { "reordering " } else { "" };
    format!("{shared}{reordering}transposes")
}

/// Measures one row, whose size is that of the whole grid. There is a `stream` if the arrays are on the GPU.
fn measure(
    session: Session,
    grid: GlobalArray,
    axes: Axes,
    memory: ArrayKind,
    stream: Option<&Stream>,
) -> Result<Row> {
    let Session { job, world, .. } = session;
    let pencils = pencils(grid, Place::of(job), axes);
    let figures = match stream {
        Some(stream) => device::measure(session, grid, &pencils, stream)?,
        None => host::measure(session, grid, &pencils, memory)?,
    };
    let route = world.stats().last_route().expect("a call has just completed");
    let bytes = grid.whole().array_len() * size_of::<Complex64>();
    // Each of the two transposes moves the whole grid.
    let title = Title { name: &table_name(memory, axes), bytes, bus_factor: 2.0 };
    let mut row = figures.into_row(title, route, world);
    row.grid = Some(name_of(grid));
    Ok(row)
}

pub fn benchmark(session: Session, arguments: &Arguments) -> Result<Report> {
    let Session { job, world, .. } = session;
    let is_on_gpu = arguments.memory.contains(&ArrayKind::Device);
    if is_on_gpu && arguments.memory.len() > 1 {
        return Err(error::invalid("--memory device has another peer, so give it alone"));
    }
    for &grid in &arguments.grids {
        let lens = pencils(grid, Place::of(job), Axes::Kept).map(|pencil| pencil.array_len());
        let needed = ARRAYS * lens.into_iter().fold(0, usize::max) * size_of::<Complex64>();
        let what = format!("a grid of {}", name_of(grid));
        resources::require_memory_for(job, &what, needed, |_| "give smaller --grids".into())?;
    }
    resources::warn_if_oversubscribed(job);
    let stream = if is_on_gpu { Some(job.together(cuda::open_stream(world))?) } else { None };

    let mut rows = Vec::new();
    for &axes in &arguments.axes {
        for &memory in &arguments.memory {
            for &grid in &arguments.grids {
                let context = format!("{} of {}", table_name(memory, axes), name_of(grid));
                let row = measure(session, grid, axes, memory, stream.as_ref());
                rows.push(row.map_err(|error| error.during(&context))?);
            }
        }
    }
    let mut report = if is_on_gpu {
        let machine = Machine::describe(job, world, stream.as_ref());
        Report::new(machine, ArrayKind::Device, session.seconds, rows)
    } else {
        steps::report(session, rows, None)
    };
    report.element = "Complex64";
    Ok(report)
}
