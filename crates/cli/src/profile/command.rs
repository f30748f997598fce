//! Makes and times the worker's calls.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use allcomm::{BufferMut, Config, DeviceArray, HostArray, Op, Phase, Profile, Result, layout_of};
use allcomm_worker::Worker;
use half::{bf16, f16};

use super::arguments::{Arguments, Dtype};
use super::report::{Calls, PhaseTimes, Report};
use super::values::{Inputs, Number};
use crate::memory::Memory;
use crate::output::microseconds;
use crate::{error, output};

/// Runs the subcommand on this rank. Rank 0 prints the report, and writes it as JSON.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let world = allcomm::init_with(Config::new().trace(&arguments.trace))?;
    let worker = Worker::new(world)?;
    let report = match arguments.dtype {
        Dtype::F16 => measure_type::<f16>(&worker, arguments),
        Dtype::Bf16 => measure_type::<bf16>(&worker, arguments),
        Dtype::F32 => measure_type::<f32>(&worker, arguments),
        Dtype::F64 => measure_type::<f64>(&worker, arguments),
        Dtype::I32 => measure_type::<i32>(&worker, arguments),
        Dtype::I64 => measure_type::<i64>(&worker, arguments),
    }?;
    if worker.rank() == 0 {
        let json = arguments.json.display();
        let trace = arguments.trace.display();
        output::print(&report)?;
        std::fs::write(&arguments.json, output::to_json(&report))
            .map_err(|error| error::io(&format!("writing {json}"), error))?;
        output::print(format_args!(
            "The figures are in {json}, and a timeline for ui.perfetto.dev in {trace}."
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn measure_type<T: Number>(worker: &Worker, arguments: &Arguments) -> Result<Report> {
    let shape = &arguments.shape.0[..];
    match arguments.memory {
        Memory::Host => measure(worker, arguments, || HostArray::<T>::zeros(shape)),
        Memory::Device => {
            let stream = worker.world().device()?.new_stream()?;
            measure(worker, arguments, || DeviceArray::<T>::zeros(&stream, shape))
        }
    }
}

/// Times the all-reduces, and then the leases of shared buffers, on arrays that `zeros` makes.
fn measure<T: Number, B: BufferMut<T>>(
    worker: &Worker,
    arguments: &Arguments,
    zeros: impl Fn() -> Result<B>,
) -> Result<Report> {
    let world = worker.world();
    let mut src = zeros()?;
    let mut dst = zeros()?;
    let len = layout_of(&src).len();
    // Inputs are made and results checked in this host array, wherever the others are.
    let mut mirror = HostArray::<T>::zeros(len)?;
    let mut reductions = Vec::new();
    for iteration in 0..arguments.iterations {
        let inputs = Inputs::new(arguments.range.clone(), iteration, world.size());
        inputs.fill(world.rank(), &mut mirror);
        world.copy(&mirror, 0..len, &mut src, 0)?;
        reductions.push(time(worker, || worker.all_reduce(&src, Op::Sum, &mut dst))?);
        world.copy(&dst, 0..len, &mut mirror, 0)?;
        inputs.check(&mirror)?;
    }
    // This worker has a cache that the all-reduces have not warmed, with room for any array.
    let fresh = Worker::with_limit(world.duplicate()?, usize::MAX)?;
    let mut leases = Vec::new();
    for _ in 0..arguments.iterations {
        leases.push(time(worker, || fresh.shared(&src).map(drop))?);
    }
    Ok(Report::new(worker, arguments, Calls::new(&leases), Calls::new(&reductions)))
}

/// Has all ranks start `call` together, and returns the mean of their times.
fn time(worker: &Worker, call: impl FnOnce() -> Result<()>) -> Result<PhaseTimes> {
    worker.world().barrier()?;
    let (total, profile) = Profile::of(|| -> Result<Duration> {
        let start = Instant::now();
        call()?;
        Ok(start.elapsed())
    });
    let mut columns = vec![microseconds(total?.as_secs_f64())];
    for &phase in Phase::ALL {
        columns.push(microseconds(profile.time(phase).as_secs_f64()));
    }
    worker.world().all_reduce_in_place(&mut columns, Op::Avg)?;
    Ok(PhaseTimes { columns })
}
