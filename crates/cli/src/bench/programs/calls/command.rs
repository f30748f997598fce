//! The command line, and the loop over the rows that it picks.

use allcomm::{DeviceArray, Op, Result, Route, Stream};

use super::sizes::SizeClass;
use super::table::{self, Path, Row};
use crate::bench::options::TimingOptions;
use crate::bench::programs::steps;
use crate::bench::report::{Report, Title};
use crate::bench::turns::Session;
use crate::bench::{cuda, resources};
use crate::error;

#[derive(clap::Args, Debug)]
// There are hundreds of rows, so each gets less time than in the other benchmarks.
#[command(mut_arg("seconds", |seconds| seconds.default_value("0.01")))]
pub struct Arguments {
    /// Time only the rows whose names contain one of these, such as scan, halo, start_, shared or gpu
    #[arg(value_name = "WORD")]
    words: Vec<String>,

    /// Leave out the rows whose names contain one of these
    #[arg(long, value_name = "WORD", value_delimiter = ',')]
    skip: Vec<String>,

    /// The sizes to time
    #[arg(long, value_enum, value_delimiter = ',', default_value = "short,medium,long")]
    sizes: Vec<SizeClass>,

    #[command(flatten)]
    pub timing: TimingOptions,
}

impl Arguments {
    /// Returns those of the `rows` that were asked for, each with the sizes that were.
    fn pick<'a>(&self, mut rows: Vec<Row<'a>>) -> Result<Vec<Row<'a>>> {
        for word in self.words.iter().chain(&self.skip) {
            if !rows.iter().any(|row| row.name.contains(word)) {
                return Err(error::invalid(format!(
                    "no row's name contains `{word}`; rows are named after methods, such as all_reduce"
                )));
            }
        }
        let has_any =
            |row: &Row, words: &[String]| words.iter().any(|word| row.name.contains(word));
        rows.retain(|row| self.words.is_empty() || has_any(row, &self.words));
        rows.retain(|row| !has_any(row, &self.skip));
        for row in &mut rows {
            row.sizes.retain(|&bytes| self.sizes.contains(&SizeClass::of(bytes)));
        }
        rows.retain(|row| !row.sizes.is_empty());
        if rows.is_empty() {
            return Err(error::invalid("--skip and --sizes leave none of the rows"));
        }
        Ok(rows)
    }
}

/// This rank's GPU, and the route of device arrays.
struct Gpu {
    stream: Stream,
    route: Route,
}

impl Gpu {
    /// It is collective, and fails on all ranks or on none.
    fn open(session: Session) -> Result<Self> {
        let Session { job, world, .. } = session;
        let stream = job.together(cuda::open_stream(world))?;
        let mut value = job.together(DeviceArray::<f64>::zeros(&stream, 1))?;
        job.together(world.all_reduce_in_place(&mut value, Op::Sum))?;
        Ok(Self { stream, route: world.stats().last_route().expect("a call has just completed") })
    }
}

pub fn benchmark(session: Session, arguments: &Arguments) -> Result<Report> {
    let Session { job, world, .. } = session;
    if job.ranks < 2 {
        return Err(error::invalid("calls needs at least two ranks"));
    }
    let rows = arguments.pick(table::rows(session))?;
    resources::warn_if_oversubscribed(job);
    let host_route = session.host_route()?;

    let mut gpu = None;
    let mut measured = Vec::new();
    for row in &rows {
        let route = if row.path == Path::HostRoute {
            host_route
        } else {
            match gpu.get_or_insert_with(|| Gpu::open(session)) {
                Ok(_) if row.path == Path::DeviceMessages => Route::Staged,
                Ok(gpu) => gpu.route,
                Err(error) if measured.is_empty() => return Err(error.clone()),
                Err(_) => continue,
            }
        };
        for &bytes in &row.sizes {
            let title = Title { name: &row.name, bytes, bus_factor: 1.0 };
            measured.push((row.measure)(bytes)?.into_row(title, route, world));
        }
    }

    let stream = if let Some(Ok(gpu)) = &gpu { Some(&gpu.stream) } else { None };
    let mut report = steps::report(session, measured, stream);
    report.is_ranked = true;
    if let Some(Err(error)) = &gpu {
        report.note_not_run("gpu", error);
    }
    Ok(report)
}
