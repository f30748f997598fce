//! Pipelined conjugate gradients (Ghysels and Vanroose, 2014), for fields in host memory.
//!
//! `solver.rs` waits for the other ranks three times in an iteration: for two sums and a halo. This form needs one sum, of
//! two numbers, and nothing needs that sum or the halo before the stencil is done. So both are started, and travel while
//! the stencil runs. The price is three more fields, since products with A are updated and not computed afresh.

use std::time::{Duration, Instant};

use allcomm::{Communicator, Grid, Op, Stencil};

use crate::block::Block;
use crate::pipelined_fields::Fields;
use crate::result::Result;
use crate::solver::{Solution, TOLERANCE, max_iterations, mean_share, timed};

/// What an iteration keeps for the next.
struct LastStep {
    rr: f64,
    alpha: f64,
}

/// Solves Ax = `rhs`, starting from zero. All ranks call it together.
pub fn solve(world: &Communicator, grid: &Grid<3>, block: Block, rhs: &[f64]) -> Result<Solution> {
    let mut halo = grid.halo(1, Stencil::Star)?;
    let mut fields = Fields::new(block, rhs);
    let exchange = halo.start_exchange(&fields.ar[..])?;
    fields.apply_within_block();
    exchange.finish(&mut fields.aar[..])?;
    fields.add_ghosts();
    let mut sums = fields.begin().to_vec();

    let mut first_rr = None;
    let mut last_step: Option<LastStep> = None;
    let mut residuals = Vec::new();
    let mut communication = Duration::ZERO;

    let limit = max_iterations(grid);
    let start = Instant::now();
    while residuals.len() < limit {
        let sum = timed(&mut communication, || world.start_all_reduce_in_place(sums, Op::Sum));
        let exchange = timed(&mut communication, || halo.start_exchange(&fields.ar[..]))?;
        fields.apply_within_block();
        timed(&mut communication, || exchange.finish(&mut fields.aar[..]))?;
        fields.add_ghosts();
        sums = timed(&mut communication, || sum.wait())?;

        let rr = sums[0];
        let r_ar = sums[1];
        let residual = (rr / *first_rr.get_or_insert(rr)).sqrt();
        let mut beta = 0.0;
        let mut p_ap = r_ar;
        if let Some(last) = last_step {
            residuals.push(residual);
            beta = rr / last.rr;
            p_ap -= beta * rr / last.alpha;
        }
        // A reduction gives all ranks the same bits, so they all stop in the same iteration.
        if residual <= TOLERANCE {
            let time = start.elapsed();
            let communication_share = Some(mean_share(world, communication, time)?);
            return Ok(Solution { field: fields.solution(), residuals, time, communication_share });
        }
        let alpha = rr / p_ap;
        sums.copy_from_slice(&fields.update(alpha, beta));
        last_step = Some(LastStep { rr, alpha });
    }
    Err(format!("no convergence in {limit} iterations").into())
}
