//! Conjugate gradients over all ranks, on any back end. The host waits for each sum.
//!
//! `backend.rs` explains the names `x`, `r`, `p` and `ap`. `rr` is r · r, and `p_ap` is p · ap.

use std::time::{Duration, Instant};

use allcomm::{Communicator, Grid, Op, Stencil};

use crate::backend::Backend;
use crate::result::Result;

/// The residual to reach, relative to the first. It leaves an error far below the discretisation's.
pub const TOLERANCE: f64 = 1e-10;

/// The report shows the residual once in so many iterations.
const REPORT_EVERY: usize = 50;

/// How a dot product is summed over the ranks. That is the only arithmetic whose rounding can
/// depend on the number of ranks.
#[derive(Clone, Copy)]
pub enum DotProducts {
    /// Each rank adds up its own part, and an all-reduce adds the parts.
    Plain,
    /// The whole sum is rounded once, so any number of ranks gives the same bits.
    Exact,
}

pub struct Solution {
    pub field: Vec<f64>,
    /// The relative residual after each iteration.
    pub residuals: Vec<f64>,
    /// The time that the iterations took, without the set-up.
    pub time: Duration,
    /// The fraction of that time that went to exchanges and to sums over the ranks, waiting
    /// included, averaged over the ranks. It is known only if the host waits for those calls.
    pub communication_share: Option<f64>,
}

/// The iterations after which a solver gives up. On a grid of n³ points, A's condition number is
/// under (n + 1)², so the error bound of conjugate gradients has reached the tolerance by then.
pub fn max_iterations(grid: &Grid<3>) -> usize {
    20 * (grid.cells()[0] + 1)
}

/// Solves Ax = `rhs`, starting from zero. All ranks call it together.
pub fn solve<B: Backend>(
    world: &Communicator,
    grid: &Grid<3>,
    backend: &mut B,
    rhs: &[f64],
    dot_products: DotProducts,
) -> Result<Solution> {
    let mut halo = grid.halo(1, Stencil::Star)?;
    let mut x = backend.zeros(rhs.len())?;
    let mut ap = backend.zeros(rhs.len())?;
    let mut r = backend.upload(rhs)?;
    let mut p = backend.upload(rhs)?;
    // This gives left · right over the whole grid. `own_part` is its sum over this rank's block.
    let dot = |own_part: f64, left: &B::Array, right: &B::Array| match dot_products {
        DotProducts::Plain => world.all_reduce_scalar(own_part, Op::Sum),
        DotProducts::Exact => world.exact_dot(left, right),
    };

    // The first exchange of device arrays sets their route up, so it comes before the clock starts.
    halo.exchange(&mut p)?;
    // An update by zero leaves r as it is, and gives r · r.
    let own_rr = backend.update_residual(0.0, &ap, &mut r)?;
    let first_rr = dot(own_rr, &r, &r)?;
    let mut rr = first_rr;
    let mut residuals = Vec::new();
    let mut communication = Duration::ZERO;

    let limit = max_iterations(grid);
    let start = Instant::now();
    while residuals.len() < limit {
        let own_p_ap = backend.apply(&p, &mut ap)?;
        let p_ap = timed(&mut communication, || dot(own_p_ap, &p, &ap))?;
        let alpha = rr / p_ap;
        let own_rr = backend.update_residual(alpha, &ap, &mut r)?;
        let next_rr = timed(&mut communication, || dot(own_rr, &r, &r))?;
        let beta = next_rr / rr;
        backend.advance(alpha, beta, &r, &mut x, &mut p)?;
        rr = next_rr;

        let residual = (rr / first_rr).sqrt();
        residuals.push(residual);
        // A reduction gives all ranks the same bits, so they all stop in the same iteration.
        if residual <= TOLERANCE {
            let time = start.elapsed();
            let communication_share = Some(mean_share(world, communication, time)?);
            let field = backend.download(&x)?;
            return Ok(Solution { field, residuals, time, communication_share });
        }
        // A device array carries its stream, so this comes after the kernel that writes `p`.
        timed(&mut communication, || halo.exchange(&mut p))?;
    }
    Err(format!("no convergence in {limit} iterations").into())
}

/// The fraction of the `time` that has gone to `communication`, averaged over the ranks.
pub fn mean_share(world: &Communicator, communication: Duration, time: Duration) -> Result<f64> {
    let own_share = communication.div_duration_f64(time);
    Ok(world.all_reduce_scalar(own_share, Op::Sum)? / world.size() as f64)
}

/// Runs `solve` again and again, until its iterations have taken so many `seconds` in all, and at least once. Returns the
/// last solution, with the mean time and share of all.
pub fn repeat(
    world: &Communicator,
    seconds: f64,
    mut solve: impl FnMut() -> Result<Solution>,
) -> Result<Solution> {
    let mut solves = 0;
    let mut time = Duration::ZERO;
    let mut communication = Duration::ZERO;
    loop {
        let solution = solve()?;
        solves += 1;
        time += solution.time;
        communication += solution.time.mul_f64(solution.communication_share.unwrap_or(0.0));
        // The ranks' clocks differ, so they decide together.
        let ranks_with_time_left = f64::from(u8::from(time.as_secs_f64() < seconds));
        if world.all_reduce_scalar(ranks_with_time_left, Op::Sum)? == 0.0 {
            let share = solution.communication_share.map(|_| communication.div_duration_f64(time));
            return Ok(Solution { time: time / solves, communication_share: share, ..solution });
        }
    }
}

/// Makes a `call`, and adds its time to `total`.
pub fn timed<T>(total: &mut Duration, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let value = call();
    *total += start.elapsed();
    value
}

impl Solution {
    pub fn print(&self) {
        let iterations = self.residuals.len();
        for (index, residual) in self.residuals.iter().enumerate() {
            let iteration = index + 1;
            if iteration % REPORT_EVERY == 0 || iteration == iterations {
                // Seventeen digits tell any two f64 apart.
                println!("iteration {iteration:>5}  residual {residual:.16e}");
            }
        }
        println!("iterations: {iterations}");
        println!("time an iteration: {:.1?}", self.time / iterations as u32);
        if let Some(share) = self.communication_share {
            println!("share of communication: {share:.3}");
        }
        println!("seconds a solve: {:.6}", self.time.as_secs_f64());
    }
}
