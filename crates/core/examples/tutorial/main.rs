//! The solver that `docs/tutorial.md` builds. Each step is a program in a file of its own, and the
//! argument picks one.
//!
//! ```text
//! cargo build --example tutorial
//! mpirun -n 2 target/debug/examples/tutorial halo
//! ```

mod gpu;
mod halo;
mod kernel;
mod mistake;
mod plate;
mod profile;
mod ranks;
mod serial;
#[cfg(test)]
mod unit_test;

use std::process::ExitCode;

fn main() -> allcomm::Result<ExitCode> {
    match std::env::args().nth(1).as_deref() {
        Some("serial") => serial::main(),
        Some("ranks") => ranks::main()?,
        Some("halo") => halo::main()?,
        Some("mistake") => mistake::main()?,
        Some("gpu") => gpu::main()?,
        Some("profile") => profile::main()?,
        _ => {
            eprintln!("usage: tutorial (serial | ranks | halo | mistake | gpu | profile)");
            return Ok(ExitCode::FAILURE);
        }
    }
    Ok(ExitCode::SUCCESS)
}
