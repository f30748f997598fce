//! Molecular dynamics of a Lennard-Jones fluid in a periodic box, in reduced units.
//!
//! ```text
//! cargo build --release --example particles
//! mpirun -n 4 target/release/examples/particles [--sites 16] [--steps 200]
//! ```
//!
//! `domain.rs` has the communication of a step, and `physics.rs` has none. Every sum is made in one order or exactly, so any
//! number of ranks prints the same energies.

#![forbid(unsafe_code)]

mod domain;
mod physics;

use allcomm::{Communicator, Error, ErrorKind, Op, Result};
use clap::{Parser, value_parser};

use crate::domain::Domain;
use crate::physics::{Particle, Space, TIME_STEP};

/// Melts a crystal of Lennard-Jones particles, and checks that none is lost.
#[derive(Parser)]
#[command(name = "particles")]
struct Options {
    /// Particles along each edge of the box
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(7..=1000))]
    sites: u16,
    /// Time steps
    #[arg(long, value_name = "N", default_value_t = 200)]
    steps: usize,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let world = allcomm::init()?;
    let space = Space::new(options.sites.into());
    let domain = Domain::new(&world, space)?;
    let mut particles = space.crystal(domain.cells());
    let first_id = world.exclusive_scan_scalar(particles.len(), Op::Sum)?;
    particles.iter_mut().zip(first_id..).for_each(|(particle, id)| particle.id = id);

    let mut forces = space.forces(&particles, &domain.ghosts(&particles)?);
    let mut migrations = 0;
    for step in 0..=options.steps {
        if step > 0 {
            // Velocity Verlet.
            physics::kick(&mut particles, &forces, TIME_STEP / 2.0);
            space.drift(&mut particles, TIME_STEP);
            migrations += domain.migrate(&mut particles)?;
            forces = space.forces(&particles, &domain.ghosts(&particles)?);
            physics::kick(&mut particles, &forces, TIME_STEP / 2.0);
        }
        if step % 50 == 0 || step == options.steps {
            let energies =
                particles.iter().zip(&forces).map(|(it, force)| it.kinetic() + force.potential);
            let energy = world.exact_sum(&Vec::from_iter(energies))? / space.count() as f64;
            if world.rank() == 0 {
                println!("step {step:5}  energy {energy:.16}");
            }
        }
    }
    report(&world, &particles, migrations, space.count())
}

fn report(
    world: &Communicator,
    particles: &[Particle],
    migrations: usize,
    count: usize,
) -> Result<()> {
    let fastest = particles.iter().max_by(|a, b| a.speed().total_cmp(&b.speed()));
    let mut fastest = [fastest.copied().unwrap_or_default()];
    let (speed, owner) = world.max_with_rank(fastest[0].speed())?;
    world.broadcast(&mut fastest, owner)?;
    let migrations = world.all_reduce_scalar(migrations, Op::Sum)?;

    let mut is_whole = true;
    if let Some((mut ids, counts)) =
        world.gather_counted(&Vec::from_iter(particles.iter().map(|it| it.id)), 0)?
    {
        ids.sort_unstable();
        is_whole = ids.iter().copied().eq(0..count);
        println!("particles: {} of {count}, by rank {counts:?}", ids.len());
        println!("migrations: {migrations}");
        println!(
            "fastest: {speed:.6} at {:.3?}, number {} on rank {owner}",
            fastest[0].position, fastest[0].id
        );
    }
    match world.all_reduce_scalar(is_whole, Op::BitAnd)? {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::Mismatch, "particles were lost or doubled")),
    }
}
