//! Molecular dynamics of a Lennard-Jones fluid in a periodic box, in reduced units.
//!
//! ```text
//! cargo build --release --example particles
//! mpirun -n 4 target/release/examples/particles [--sites 16] [--steps 200]
//! ```
//!
//! `domain.rs` has the communication of a time step, and `physics.rs` has none. Every sum is either
//! exact or made in a fixed order, so any number of ranks prints the same energies.

#![forbid(unsafe_code)]

mod domain;
mod physics;

use allcomm::{Communicator, Error, ErrorKind, Op, Result};
use clap::{Parser, value_parser};

use crate::domain::Domain;
use crate::physics::{Force, Particle, Space, TIME_STEP};

/// The energy is printed once in so many steps.
const REPORT_EVERY: usize = 50;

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
    for (index, particle) in particles.iter_mut().enumerate() {
        particle.id = first_id + index;
    }

    let mut forces = space.forces(&particles, &domain.ghosts(&particles)?);
    let mut migrations = 0;
    for step in 0..=options.steps {
        if step > 0 {
            // This is one step of the velocity Verlet method.
            physics::kick(&mut particles, &forces, TIME_STEP / 2.0);
            space.drift(&mut particles, TIME_STEP);
            migrations += domain.migrate(&mut particles)?;
            forces = space.forces(&particles, &domain.ghosts(&particles)?);
            physics::kick(&mut particles, &forces, TIME_STEP / 2.0);
        }
        if step % REPORT_EVERY == 0 || step == options.steps {
            let energy = total_energy(&world, &particles, &forces)? / space.particle_count() as f64;
            if world.rank() == 0 {
                println!("step {step:5}  energy {energy:.16}");
            }
        }
    }
    report(&world, &particles, migrations, space.particle_count())
}

/// The kinetic and potential energy of all ranks' particles.
fn total_energy(world: &Communicator, particles: &[Particle], forces: &[Force]) -> Result<f64> {
    let mut energies = Vec::new();
    for (particle, force) in particles.iter().zip(forces) {
        energies.push(particle.kinetic_energy() + force.potential);
    }
    world.exact_sum(&energies)
}

/// Prints a summary, and fails on every rank unless each of the `count` particles has one owner.
fn report(
    world: &Communicator,
    particles: &[Particle],
    migrations: usize,
    count: usize,
) -> Result<()> {
    let own_fastest = particles.iter().max_by(|a, b| a.speed().total_cmp(&b.speed()));
    let mut fastest = own_fastest.copied().unwrap_or_default();
    let (speed, owner) = world.max_with_rank(fastest.speed())?;
    world.broadcast(std::slice::from_mut(&mut fastest), owner)?;
    let migrations = world.all_reduce_scalar(migrations, Op::Sum)?;

    let own_ids: Vec<usize> = particles.iter().map(|particle| particle.id).collect();
    let mut is_complete = true;
    if let Some((mut ids, counts)) = world.gather_counted(&own_ids, 0)? {
        ids.sort_unstable();
        is_complete = ids.iter().copied().eq(0..count);
        let Particle { position, id, .. } = fastest;
        println!("particles: {} of {count}, by rank {counts:?}", ids.len());
        println!("migrations: {migrations}");
        println!("fastest: {speed:.6} at {position:.3?}, number {id} on rank {owner}");
    }
    // Only rank 0 has seen all the ids, so the others learn its verdict here.
    if world.all_reduce_scalar(is_complete, Op::BitAnd)? {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Mismatch, "particles were lost or doubled"))
    }
}
