//! The shortest job: it starts, makes one all-reduce, and prints the time at which that has ended.
//!
//! Its one argument says which library to use, `allcomm` or `mpi`. Each rank prints the nanoseconds since 1970.

use std::env;
use std::error::Error;
use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives};

type Result = std::result::Result<(), Box<dyn Error>>;

/// Prints the time, if the `sum` of a one from each of the `ranks` is right.
fn report(sum: usize, ranks: usize) -> Result {
    let now = UNIX_EPOCH.elapsed()?;
    if sum != ranks {
        return Err(format!("the sum is {sum}, not {ranks}").into());
    }
    // One write keeps the ranks' lines apart.
    Ok(io::stdout().write_all(format!("{}\n", now.as_nanos()).as_bytes())?)
}

fn with_allcomm() -> Result {
    let world = allcomm::init()?;
    report(world.all_reduce_scalar(1, allcomm::Op::Sum)?, world.size())
}

fn with_mpi() -> Result {
    let universe = mpi::initialize().ok_or("MPI can't be started")?;
    let world = universe.world();
    let mut sum = 0usize;
    world.all_reduce_into(&1usize, &mut sum, SystemOperation::sum());
    report(sum, world.size() as usize)
}

fn main() -> Result {
    match env::args().nth(1).as_deref() {
        Some("allcomm") => with_allcomm(),
        Some("mpi") => with_mpi(),
        _ => Err("usage: first-call allcomm|mpi".into()),
    }
}
