//! Makes and times the worker's calls.

use std::process::ExitCode;
use std::time::Instant;

use allcomm::{BufferMut, Config, DeviceArray, HostArray, Op, Phase, Profile, Result, layout_of};
use allcomm_worker::Worker;
use half::{bf16, f16};

use super::arguments::Arguments;
use super::arguments::Dtype;
use super::report::{Calls, PhaseTimes, Report};
use super::values::{Inputs, Number};

use crate::memory::Memory;
use crate::{error, output};

/// Runs the subcommand on this rank. Rank 0 prints the report, and writes it as JSON.
pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let worker = Worker::new(allcomm::init_with(Config::new().trace(&arguments.trace))?)?;
    let report = match arguments.dtype {
        Dtype::F16 => typed::<f16>(&worker, arguments),
        Dtype::Bf16 => typed::<bf16>(&worker, arguments),
        Dtype::F32 => typed::<f32>(&worker, arguments),
        Dtype::F64 => typed::<f64>(&worker, arguments),
        Dtype::I32 => typed::<i32>(&worker, arguments),
        Dtype::I64 => typed::<i64>(&worker, arguments),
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

fn typed<T: Number>(worker: &Worker, arguments: &Arguments) -> Result<Report> {
    let shape = &arguments.shape.0[..];
    match arguments.memory {
        Memory::Host => measure(worker, arguments, || HostArray::<T>::zeros(shape)),
        Memory::Device => {
            let stream = worker.world().device()?.new_stream()?;
            measure(worker, arguments, || DeviceArray::<T>::zeros(&stream, shape))
        }
    }
}

fn measure<T: Number, B: BufferMut<T>>(
    worker: &Worker,
    arguments: &Arguments,
    zeros: impl Fn() -> Result<B>,
) -> Result<Report> {
    let world = worker.world();
    let mut src = zeros()?;
    let mut dst = zeros()?;
    let len = layout_of(&src).len();
    let mut mirror = HostArray::<T>::zeros(len)?;
    let mut reductions = Vec::new();
    for iteration in 0..arguments.iterations {
        let inputs = Inputs::new(arguments.range, iteration, world.size());
        inputs.fill(world.rank(), &mut mirror);
        world.copy(&mirror, 0..len, &mut src, 0)?;
        reductions.push(time(worker, || worker.all_reduce(&src, Op::Sum, &mut dst))?);
        world.copy(&dst, 0..len, &mut mirror, 0)?;
        inputs.check(&mirror)?;
    }
    // With a cache of its own, which the all-reduce has not warmed, and with room for any array.
    let fresh = Worker::with_limit(world.duplicate()?, usize::MAX)?;
    let leases = (0..arguments.iterations).map(|_| time(worker, || fresh.shared(&src).map(drop)));
    let shared = Calls::new(&leases.collect::<Result<Vec<_>>>()?);
    Ok(Report::new(worker, arguments, shared, Calls::new(&reductions)))
}

/// The mean over the ranks, which start together.
fn time(worker: &Worker, call: impl FnOnce() -> Result<()>) -> Result<PhaseTimes> {
    worker.world().barrier()?;
    let ((outcome, total), profile) = Profile::of(|| {
        let start = Instant::now();
        (call(), start.elapsed())
    });
    outcome?;
    let phases = Phase::ALL.iter().map(|&phase| profile.time(phase));
    let mut micros: Vec<_> =
        [total].into_iter().chain(phases).map(|time| time.as_secs_f64() * 1e6).collect();
    worker.world().all_reduce_in_place(&mut micros, Op::Avg)?;
    Ok(PhaseTimes(micros))
}
