//! Step 7: where the solver of step 3 spends its time.

use std::time::Instant;

use allcomm::{Phase, Profile, Result};

use crate::halo::solve;

pub fn main() -> Result<()> {
    let world = allcomm::init()?;
    let start = Instant::now();
    let (solution, profile) = Profile::of(|| solve(&world));
    let elapsed = start.elapsed();
    let solution = solution?;
    if world.rank() == 0 {
        solution.print();
        println!("{:>9}: {elapsed:.1?}", "in all");
        for &phase in Phase::ALL {
            println!("{:>9}: {:.1?}", phase.name(), profile.time(phase));
        }
    }
    Ok(())
}
