//! Step 3: a `Grid` cuts the plate into blocks, and a `Halo` fills their ghost cells.

use allcomm::{Communicator, Grid, Halo, Op, Result, Stencil};

use crate::plate::{Block, CELLS, Solution, TOLERANCE};

/// Cuts the plate among the ranks. Returns this rank's block, and the halo of its fields.
pub fn cut_plate(world: &Communicator) -> Result<(Block, Halo<f64>)> {
    let grid = Grid::builder([CELLS, CELLS]).build(world)?;
    let [rows, columns] = grid.owned();
    let halo = grid.halo(1, Stencil::Star)?;
    Ok((Block { rows, columns }, halo))
}

/// Puts all ranks' cells together on rank 0.
pub fn gather_plate(world: &Communicator, halo: &Halo<f64>, field: &[f64]) -> Result<Vec<f64>> {
    let mut plate = if world.rank() == 0 { vec![0.0; CELLS * CELLS] } else { Vec::new() };
    halo.gather(field, &mut plate, 0)?;
    Ok(plate)
}

pub fn solve(world: &Communicator) -> Result<Solution> {
    let (block, mut halo) = cut_plate(world)?;
    let mut field = block.initial_field();
    let mut next = block.initial_field();
    let mut sweeps = 0;
    let mut change = f64::INFINITY;
    while change > TOLERANCE {
        halo.exchange(&mut field)?;
        let own_change = block.sweep(&field, &mut next);
        change = world.all_reduce_scalar(own_change, Op::Max)?;
        std::mem::swap(&mut field, &mut next);
        sweeps += 1;
    }
    Ok(Solution { sweeps, temperatures: gather_plate(world, &halo, &field)? })
}

pub fn main() -> Result<()> {
    let world = allcomm::init()?;
    let solution = solve(&world)?;
    if world.rank() == 0 {
        solution.print();
    }
    Ok(())
}
