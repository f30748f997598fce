//! Conjugate gradients over all ranks, on any back end. The host waits for each sum.

use std::time::{Duration, Instant};

use allcomm::{Communicator, Grid, Op, Stencil};

use crate::backend::Backend;
use crate::result::Result;

/// The residual to reach, relative to the first. It leaves an error far below the discretisation's.
pub const TOLERANCE: f64 = 1e-10;

/// Iterations between two lines of progress.
const REPORT_EVERY: usize = 50;

pub struct Solution {
    pub field: Vec<f64>,
    /// After each iteration.
    pub residuals: Vec<f64>,
    /// The time in the iterations alone.
    pub time: Duration,
    /// The part of that in exchanges and sums over ranks, waiting included, in the mean of all ranks. Only a
    /// host that waits for them knows it.
    pub share: Option<f64>,
}

/// A's condition number is under (n + 1)², so CG's error bound reaches the tolerance by then.
pub fn most_iterations(grid: &Grid<3>) -> usize {
    20 * (grid.cells()[0] + 1)
}

/// Solves Ax = `rhs`, starting from zero, with `exact` dot products or plain ones. All
/// ranks call it together.
pub fn solve<B: Backend>(
    world: &Communicator,
    grid: &Grid<3>,
    backend: &mut B,
    rhs: &[f64],
    exact: bool,
) -> Result<Solution> {
    let mut halo = grid.halo::<f64>(1, Stencil::Star)?;
    let mut x = backend.zeros(rhs.len())?;
    let mut ap = backend.zeros(rhs.len())?;
    let mut r = backend.upload(rhs)?;
    let mut p = backend.upload(rhs)?;
    // u · v over the whole grid: the only arithmetic whose rounding can depend on the number of ranks.
    let dot = |own_part: f64, u: &B::Array, v: &B::Array| match exact {
        true => world.exact_dot(u, v),
        false => world.all_reduce_scalar(own_part, Op::Sum),
    };

    // The first exchange of device arrays sets their route up, so it comes before the clock starts.
    halo.exchange(&mut p)?;
    let first_rr = dot(backend.update_residual(0.0, &ap, &mut r)?, &r, &r)?;
    let mut rr = first_rr;
    let mut residuals = Vec::new();
    let mut communication = Duration::ZERO;

    let limit = most_iterations(grid);
    let start = Instant::now();
    while residuals.len() < limit {
        let own_part = backend.apply(&p, &mut ap)?;
        let alpha = rr / timed(&mut communication, || dot(own_part, &p, &ap))?;
        let own_part = backend.update_residual(alpha, &ap, &mut r)?;
        let next_rr = timed(&mut communication, || dot(own_part, &r, &r))?;
        backend.advance([alpha, next_rr / rr], &r, &mut x, &mut p)?;
        rr = next_rr;

        // A reduction gives all ranks the same bits, so they all stop in the same iteration.
        residuals.push((rr / first_rr).sqrt());
        if residuals[residuals.len() - 1] <= TOLERANCE {
            let time = start.elapsed();
            let share = world.all_reduce_scalar(communication.div_duration_f64(time), Op::Sum)?
                / world.size() as f64;
            return Ok(Solution {
                field: backend.download(&x)?,
                residuals,
                time,
                share: Some(share),
            });
        }
        // On a GPU it comes after the kernel that writes `p`: a device array carries its stream.
        timed(&mut communication, || halo.exchange(&mut p))?;
    }
    Err(format!("no convergence in {limit} iterations").into())
}

fn timed<T>(total: &mut Duration, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = call();
    *total += start.elapsed();
    value
}

impl Solution {
    pub fn print(&self) {
        let iterations = self.residuals.len();
        for (iteration, residual) in (1..).zip(&self.residuals) {
            if iteration % REPORT_EVERY == 0 || iteration == iterations {
                // Seventeen digits tell any two f64 apart.
                println!("iteration {iteration:>5}  residual {residual:.16e}");
            }
        }
        println!("iterations: {iterations}");
        println!("time an iteration: {:.1?}", self.time / iterations as u32);
        self.share.inspect(|share| println!("share of communication: {share:.3}"));
        println!("seconds in all: {:.6}", self.time.as_secs_f64());
    }
}
