//! Conjugate gradients over all ranks, on any back end.

use std::time::{Duration, Instant};

use allcomm::{Communicator, Op};

use crate::Result;
use crate::backend::Backend;
use crate::halo;
use crate::slab::Slab;

/// The residual to reach, relative to the first. It leaves an error far below the discretisation's.
const TOLERANCE: f64 = 1e-10;

/// Iterations between two lines of progress.
const REPORT_EVERY: u32 = 50;

pub struct Solution {
    pub field: Vec<f64>,
    pub iterations: u32,
    /// The time in the iterations alone.
    pub time: Duration,
}

/// Solves Ax = `rhs`, starting from zero, with `exact` dot products or plain ones. All
/// ranks call it together.
pub fn solve<B: Backend>(
    world: &Communicator,
    slab: Slab,
    backend: &mut B,
    rhs: &[f64],
    exact: bool,
) -> Result<Solution> {
    let mut x = backend.zeros(slab.field_len())?;
    let mut r = backend.upload(rhs)?;
    let mut p = backend.upload(rhs)?;
    let mut ap = backend.zeros(slab.field_len())?;
    let dot = if exact { exact_dot::<B> } else { dot::<B> };

    // The first exchange of device arrays pins memory, so it comes before the clock starts.
    halo::exchange::<B>(world, slab, &mut p)?;
    let first_rr = dot(world, backend, &r, &r)?;
    let mut rr = first_rr;

    // A's condition number is under (n + 1)², so CG's error bound reaches the tolerance by then.
    let limit = 20 * (slab.n as u32 + 1);
    let start = Instant::now();
    for iteration in 1..=limit {
        backend.stencil(&p, &mut ap)?;
        let alpha = rr / dot(world, backend, &p, &ap)?;
        backend.axpby(alpha, &p, 1.0, &mut x)?;
        backend.axpby(-alpha, &ap, 1.0, &mut r)?;
        let next_rr = dot(world, backend, &r, &r)?;

        // A reduction gives all ranks the same bits, so they all stop in the same iteration.
        let residual = (next_rr / first_rr).sqrt();
        let converged = residual <= TOLERANCE;
        if world.rank() == 0 && (converged || iteration % REPORT_EVERY == 0) {
            // Seventeen digits tell any two f64 apart.
            println!("iteration {iteration:>5}  residual {residual:.16e}");
        }
        if converged {
            let time = start.elapsed();
            return Ok(Solution { field: backend.download(&x)?, iterations: iteration, time });
        }

        backend.axpby(1.0, &r, next_rr / rr, &mut p)?;
        halo::exchange::<B>(world, slab, &mut p)?;
        rr = next_rr;
    }
    Err(format!("no convergence in {limit} iterations").into())
}

/// x · y over the whole grid: the only arithmetic whose rounding depends on the number of ranks.
fn dot<B: Backend>(
    world: &Communicator,
    backend: &mut B,
    x: &B::Array,
    y: &B::Array,
) -> Result<f64> {
    Ok(world.all_reduce_scalar(backend.dot(x, y)?, Op::Sum)?)
}

/// [`dot`], with the same bits on any number of ranks.
fn exact_dot<B: Backend>(
    world: &Communicator,
    backend: &mut B,
    x: &B::Array,
    y: &B::Array,
) -> Result<f64> {
    Ok(world.exact_dot(&backend.owned_planes(x), &backend.owned_planes(y))?)
}
