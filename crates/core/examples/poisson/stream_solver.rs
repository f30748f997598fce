//! The conjugate gradients of `solver.rs`, kept on the GPU: the host only enqueues, and now and then tests for convergence.

use std::time::Instant;

use allcomm::{Communicator, DeviceArray, ErrorKind, Grid, Halo, Op, Stencil};

use crate::gpu::{Array, Gpu, Ratio};
use crate::result::Result;
use crate::solver::{Solution, TOLERANCE, most_iterations};

/// Iterations between two tests, which are also those in a graph.
const BATCH: usize = 10;

struct Solver<'a> {
    world: &'a Communicator,
    gpu: Gpu,
    halo: Halo<f64>,
    x: Array,
    r: Array,
    p: Array,
    ap: Array,
    p_ap: Array,
    /// r · r after each iteration of a batch. The last is also that before the next batch's first.
    rr: Array,
}

impl Solver<'_> {
    fn enqueue_batch(&mut self) -> Result {
        let Self { world, gpu, halo, x, r, p, ap, p_ap, rr } = self;
        for now in 0..BATCH {
            let (mut low, mut high) = rr.as_view_mut().into_split_at(now.max(1))?;
            let (before, mut after) = match now {
                0 => (high.as_view().view(BATCH - 2..)?, low.view_mut(..)?),
                _ => (low.as_view().view(now - 1..)?, high.view_mut(..1)?),
            };
            halo.enqueue_exchange(p)?;
            gpu.enqueue_apply(p, ap, p_ap.as_view_mut())?;
            world.enqueue_all_reduce_in_place(p_ap, Op::Sum)?;
            let alpha = Ratio::of(before, p_ap.as_view());
            gpu.enqueue_update_residual(alpha, ap, r, after.view_mut(..)?)?;
            world.enqueue_all_reduce_in_place(&mut after, Op::Sum)?;
            gpu.enqueue_advance([alpha, Ratio::of(after.as_view(), before)], r, x, p)?;
        }
        Ok(())
    }
}

/// Solves Ax = `rhs`, starting from zero. All ranks call it together.
pub fn solve(world: &Communicator, grid: &Grid<3>, gpu: Gpu, rhs: &[f64]) -> Result<Solution> {
    let stream = gpu.stream.clone();
    let halo = grid.halo(1, Stencil::Star)?;
    let zeros = |len| DeviceArray::zeros(&stream, len);
    let copy = || DeviceArray::from_slice(&stream, rhs);
    let x = zeros(rhs.len())?;
    let ap = zeros(rhs.len())?;
    let p_ap = zeros(1)?;
    let rr = zeros(BATCH)?;
    let mut solver = Solver { world, gpu, halo, x, r: copy()?, p: copy()?, ap, p_ap, rr };

    // The first calls set the route up, so they come before the clock starts.
    let Solver { gpu, halo, r, p, ap, rr, .. } = &mut solver;
    let mut first = rr.view_mut(BATCH - 1..)?;
    halo.enqueue_exchange(p)?;
    gpu.enqueue_update_residual(Ratio::known(0.0), ap, r, first.view_mut(..)?)?;
    world.enqueue_all_reduce_in_place(&mut first, Op::Sum)?;
    let first_rr = first.as_view().to_vec()?[0];
    let graph = match world.capture(&stream, || solver.enqueue_batch()) {
        Err(error) if error.downcast_ref().is_some_and(is_unavailable) => None,
        graph => Some(graph?),
    };

    let mut residuals = Vec::new();
    let limit = most_iterations(grid);
    let start = Instant::now();
    while residuals.len() < limit {
        match &graph {
            Some(graph) => graph.launch()?,
            None => solver.enqueue_batch()?,
        }
        world.synchronize()?;
        // A reduction gives all ranks the same bits, so they all stop after the same batch.
        residuals.extend(solver.rr.to_vec()?.iter().map(|rr| (rr / first_rr).sqrt()));
        if residuals[residuals.len() - 1] <= TOLERANCE {
            let time = start.elapsed();
            return Ok(Solution { field: solver.x.to_vec()?, residuals, time, share: None });
        }
    }
    Err(format!("no convergence in {limit} iterations").into())
}

/// The route can't be captured.
fn is_unavailable(error: &allcomm::Error) -> bool {
    error.kind() == ErrorKind::Unavailable
}
