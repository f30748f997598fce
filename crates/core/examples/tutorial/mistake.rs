//! Step 5: the solver of step 3, with a progress report that is wrong on purpose.

use allcomm::{Op, Result};

use crate::halo::cut_plate;
use crate::plate::{CELLS, TOLERANCE};

pub fn main() -> Result<()> {
    let world = allcomm::init()?;
    let (block, mut halo) = cut_plate(&world)?;
    let mut field = block.initial_field();
    let mut next = block.initial_field();
    let mut sweeps = 0;
    let mut change = f64::INFINITY;
    while change > TOLERANCE {
        halo.exchange(&mut field)?;
        let own_change = block.sweep(&field, &mut next);
        sweeps += 1;
        if sweeps % 500 == 0 && world.rank() == 0 {
            let own_total: f64 = block.without_border(&next).iter().sum();
            let total = world.all_reduce_scalar(own_total, Op::Sum)?; // Only rank 0 gets here.
            println!("sweep {sweeps}: mean temperature {}", total / (CELLS * CELLS) as f64);
        }
        change = world.all_reduce_scalar(own_change, Op::Max)?;
        std::mem::swap(&mut field, &mut next);
    }
    Ok(())
}
