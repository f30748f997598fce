//! The conjugate gradients of `solver.rs`, kept on the GPU. The host only enqueues work, a batch of
//! iterations at a time, and tests for convergence after each batch.

use std::time::Instant;

use allcomm::{Communicator, DeviceArray, ErrorKind, Graph, Grid, Halo, Op, Stencil};

use crate::gpu::{Array, Gpu, Ratio};
use crate::result::Result;
use crate::solver::{Solution, TOLERANCE, max_iterations};

/// The iterations in a batch. A CUDA graph holds one batch.
const BATCH: usize = 10;

/// The state of the iteration. All its numbers are on the GPU, the dot products too.
struct Solver<'a> {
    world: &'a Communicator,
    gpu: Gpu,
    halo: Halo<f64>,
    x: Array,
    r: Array,
    p: Array,
    ap: Array,
    /// One number: p · ap.
    p_ap: Array,
    /// r · r after each iteration of a batch. The next batch starts from the last entry.
    rr: Array,
}

impl<'a> Solver<'a> {
    fn new(world: &'a Communicator, grid: &Grid<3>, gpu: Gpu, rhs: &[f64]) -> Result<Self> {
        Ok(Self {
            world,
            halo: grid.halo(1, Stencil::Star)?,
            x: DeviceArray::zeros(&gpu.stream, rhs.len())?,
            r: DeviceArray::from_slice(&gpu.stream, rhs)?,
            p: DeviceArray::from_slice(&gpu.stream, rhs)?,
            ap: DeviceArray::zeros(&gpu.stream, rhs.len())?,
            p_ap: DeviceArray::zeros(&gpu.stream, 1)?,
            rr: DeviceArray::zeros(&gpu.stream, BATCH)?,
            gpu,
        })
    }

    /// Makes the first exchange and the first all-reduce, which set the route up. Returns the first
    /// r · r, and leaves it where the first batch will look for it.
    fn prepare(&mut self) -> Result<f64> {
        let Self { world, gpu, halo, r, p, ap, rr, .. } = self;
        let mut first_rr = rr.view_mut(BATCH - 1..)?;
        halo.enqueue_exchange(p)?;
        // An update by zero leaves r as it is, and gives r · r.
        gpu.enqueue_update_residual(Ratio::known(0.0), ap, r, first_rr.view_mut(..)?)?;
        world.enqueue_all_reduce_in_place(&mut first_rr, Op::Sum)?;
        Ok(first_rr.as_view().to_vec()?[0])
    }

    /// Enqueues the iteration with this `index` in its batch.
    fn enqueue_iteration(&mut self, index: usize) -> Result {
        let Self { world, gpu, halo, x, r, p, ap, p_ap, rr } = self;
        // The iteration reads one entry of `rr` and writes another, so `rr` is split between them.
        let (mut head, mut tail) = rr.as_view_mut().into_split_at(index.max(1))?;
        let old_rr;
        let mut new_rr;
        if index == 0 {
            old_rr = tail.as_view().view(tail.len() - 1..)?;
            new_rr = head.view_mut(..)?;
        } else {
            old_rr = head.as_view().view(head.len() - 1..)?;
            new_rr = tail.view_mut(..1)?;
        }

        halo.enqueue_exchange(p)?;
        gpu.enqueue_apply(p, ap, p_ap.as_view_mut())?;
        world.enqueue_all_reduce_in_place(p_ap, Op::Sum)?;
        let alpha = Ratio::of(old_rr, p_ap.as_view());
        gpu.enqueue_update_residual(alpha, ap, r, new_rr.view_mut(..)?)?;
        world.enqueue_all_reduce_in_place(&mut new_rr, Op::Sum)?;
        let beta = Ratio::of(new_rr.as_view(), old_rr);
        gpu.enqueue_advance(alpha, beta, r, x, p)
    }

    fn enqueue_batch(&mut self) -> Result {
        for index in 0..BATCH {
            self.enqueue_iteration(index)?;
        }
        Ok(())
    }

    /// Records a batch as a graph. Returns `None` if the communicator's route can't be captured.
    fn capture_batch(&mut self) -> Result<Option<Graph>> {
        let stream = self.gpu.stream.clone();
        match self.world.capture(&stream, || self.enqueue_batch()) {
            Ok(graph) => Ok(Some(graph)),
            Err(error) => match error.downcast_ref::<allcomm::Error>() {
                Some(cause) if cause.kind() == ErrorKind::Unavailable => Ok(None),
                _ => Err(error),
            },
        }
    }
}

/// Solves Ax = `rhs`, starting from zero. All ranks call it together.
pub fn solve(world: &Communicator, grid: &Grid<3>, gpu: Gpu, rhs: &[f64]) -> Result<Solution> {
    let mut solver = Solver::new(world, grid, gpu, rhs)?;
    let first_rr = solver.prepare()?;
    let graph = solver.capture_batch()?;

    let mut residuals = Vec::new();
    let limit = max_iterations(grid);
    let start = Instant::now();
    while residuals.len() < limit {
        match &graph {
            Some(graph) => graph.launch()?,
            None => solver.enqueue_batch()?,
        }
        world.synchronize()?;
        for rr in solver.rr.to_vec()? {
            residuals.push((rr / first_rr).sqrt());
        }
        // A reduction gives all ranks the same bits, so they all stop after the same batch.
        if residuals[residuals.len() - 1] <= TOLERANCE {
            let time = start.elapsed();
            let field = solver.x.to_vec()?;
            return Ok(Solution { field, residuals, time, communication_share: None });
        }
    }
    Err(format!("no convergence in {limit} iterations").into())
}
