//! The program that `without-mpi` builds. Its ranks are four threads if it has an argument, and otherwise processes.

use allcomm::{Communicator, Op, Result};

fn add_up(world: Communicator) -> Result<()> {
    let sum = world.all_reduce_scalar(world.rank() + 1, Op::Sum)?;
    if world.rank() == 0 {
        println!("{} ranks sum to {sum}", world.size());
    }
    Ok(())
}

fn main() -> Result<()> {
    if std::env::args().len() > 1 {
        return allcomm::run_threads(4, add_up).map(drop);
    }
    add_up(allcomm::init()?)
}
