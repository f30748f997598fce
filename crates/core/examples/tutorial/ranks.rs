//! Step 2: each rank takes some rows, and trades ghost rows with its neighbours by messages.

use allcomm::{Communicator, Op, Result};

use crate::plate::{Block, CELLS, Solution, TOLERANCE};

/// Fills the top and bottom rows of a field's border from the ranks above and below.
fn exchange_rows(world: &Communicator, field: &mut [f64], row_len: usize) -> Result<()> {
    const TAG: u32 = 0;
    let rank = world.rank();
    let above = if rank > 0 { Some(rank - 1) } else { None };
    let below = if rank + 1 < world.size() { Some(rank + 1) } else { None };

    let (top_ghosts, rest) = field.split_at_mut(row_len);
    let (owned, bottom_ghosts) = rest.split_at_mut(rest.len() - row_len);
    let first_row = &owned[..row_len];
    let last_row = &owned[owned.len() - row_len..];
    world.send_receive(first_row, above, bottom_ghosts, below, TAG)?;
    world.send_receive(last_row, below, top_ghosts, above, TAG)?;
    Ok(())
}

pub fn solve(world: &Communicator) -> Result<Solution> {
    assert!(world.size() <= CELLS, "every rank needs a row");
    let first_row = |rank| CELLS * rank / world.size();
    let rows = first_row(world.rank())..first_row(world.rank() + 1);
    let block = Block { rows, columns: 0..CELLS };

    let mut field = block.initial_field();
    let mut next = block.initial_field();
    let mut sweeps = 0;
    let mut change = f64::INFINITY;
    while change > TOLERANCE {
        exchange_rows(world, &mut field, block.row_len())?;
        let own_change = block.sweep(&field, &mut next);
        change = world.all_reduce_scalar(own_change, Op::Max)?;
        std::mem::swap(&mut field, &mut next);
        sweeps += 1;
    }

    let temperatures = match world.gather_counted(&block.without_border(&field), 0)? {
        Some((cells, _counts)) => cells.into_vec(),
        None => Vec::new(),
    };
    Ok(Solution { sweeps, temperatures })
}

pub fn main() -> Result<()> {
    let world = allcomm::init()?;
    let solution = solve(&world)?;
    if world.rank() == 0 {
        solution.print();
    }
    Ok(())
}
