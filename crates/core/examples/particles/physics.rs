//! The particles, their box, and the forces between them.

use std::array::from_fn;
use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub const TIME_STEP: f64 = 0.004;

/// Particles further apart than this exert no force.
const CUTOFF: f64 = 2.5;

/// The distance between two sites of the crystal. It gives a density of 0.75.
const SPACING: f64 = 1.1;

/// The greatest speed along an axis at the start.
const TOP_SPEED: f64 = 2.5;

/// The coordinates of a cell of the [`Space`].
pub type Cell = [usize; 3];

type PositionsByCell = HashMap<Cell, Vec<[f64; 3]>>;

/// A particle of unit mass. It derives `Pod`, so allcomm can send it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Particle {
    pub position: [f64; 3],
    pub velocity: [f64; 3],
    pub id: usize,
}

impl Particle {
    pub fn kinetic_energy(&self) -> f64 {
        length_squared(self.velocity) / 2.0
    }

    pub fn speed(&self) -> f64 {
        length_squared(self.velocity).sqrt()
    }
}

/// The force on one particle from all the others.
#[derive(Clone, Copy, Default)]
pub struct Force {
    vector: [f64; 3],
    /// The particle's potential energy: half of that of each pair that it is in.
    pub potential: f64,
}

fn length_squared(vector: [f64; 3]) -> f64 {
    vector.iter().map(|x| x * x).sum()
}

/// The Lennard-Jones potential of two particles at a distance r, given r⁻⁶.
fn pair_energy(inverse_sixth: f64) -> f64 {
    4.0 * inverse_sixth * (inverse_sixth - 1.0)
}

/// Lets the `forces` accelerate the `particles` for some `time`.
pub fn kick(particles: &mut [Particle], forces: &[Force], time: f64) {
    for (particle, force) in particles.iter_mut().zip(forces) {
        particle.velocity = from_fn(|axis| particle.velocity[axis] + time * force.vector[axis]);
    }
}

/// A periodic cube, cut into cells that are at least as wide as the cutoff.
#[derive(Clone, Copy)]
pub struct Space {
    /// The number of the crystal's sites along each axis.
    sites: usize,
    /// The length of the cube's edge.
    edge: f64,
    /// The number of cells along each axis. It is at least 3, so a cell's neighbours all differ.
    pub cells: usize,
}

impl Space {
    pub fn new(sites: usize) -> Self {
        let edge = sites as f64 * SPACING;
        Self { sites, edge, cells: (edge / CUTOFF) as usize }
    }

    /// The number of particles in the whole cube.
    pub fn particle_count(self) -> usize {
        self.sites.pow(3)
    }

    fn cell_along(self, x: f64) -> usize {
        ((x / self.edge * self.cells as f64) as usize).min(self.cells - 1)
    }

    pub fn cell_of(self, position: [f64; 3]) -> Cell {
        position.map(|x| self.cell_along(x))
    }

    /// Lists a cell and its 26 neighbours.
    pub fn cells_around(self, cell: Cell) -> impl Iterator<Item = Cell> {
        (0..27).map(move |number| {
            // Each digit of the number in base 3 picks the previous, the same or the next cell.
            let digits = [number / 9, number / 3 % 3, number % 3];
            from_fn(|axis| (cell[axis] + self.cells - 1 + digits[axis]) % self.cells)
        })
    }

    /// Makes the particles of a simple cubic crystal that lie in these `cells`. A particle's
    /// velocity is random, but depends on its site alone.
    pub fn crystal(self, cells: [Range<usize>; 3]) -> Vec<Particle> {
        let coordinate = |site: usize| (site as f64 + 0.5) * SPACING;
        let sites_in = |cells: Range<usize>| -> Vec<usize> {
            let is_inside = |&site: &usize| cells.contains(&self.cell_along(coordinate(site)));
            (0..self.sites).filter(is_inside).collect()
        };
        let [x_sites, y_sites, z_sites] = cells.map(sites_in);
        let mut particles = Vec::new();
        for &x in &x_sites {
            for &y in &y_sites {
                for &z in &z_sites {
                    let site_number = (x * self.sites + y) * self.sites + z;
                    let mut random = fastrand::Rng::with_seed(site_number as u64);
                    let position = [x, y, z].map(coordinate);
                    let velocity = from_fn(|_| TOP_SPEED * (2.0 * random.f64() - 1.0));
                    particles.push(Particle { position, velocity, id: 0 });
                }
            }
        }
        particles
    }

    /// Moves the `particles` at their velocities for some `time`.
    pub fn drift(self, particles: &mut [Particle], time: f64) {
        for Particle { position, velocity, .. } in particles {
            *position =
                from_fn(|axis| (position[axis] + time * velocity[axis]).rem_euclid(self.edge));
        }
    }

    /// Computes the force on each of the `particles`, from the other particles and the `ghosts`.
    pub fn forces(self, particles: &[Particle], ghosts: &[[f64; 3]]) -> Vec<Force> {
        let mut by_cell = PositionsByCell::new();
        for &position in particles.iter().map(|particle| &particle.position).chain(ghosts) {
            by_cell.entry(self.cell_of(position)).or_default().push(position);
        }
        // Sorting gives the sums an order that doesn't depend on which rank sent what.
        for positions in by_cell.values_mut() {
            positions.sort_by_key(|position| position.map(f64::to_bits));
        }
        particles.iter().map(|particle| self.force_at(particle.position, &by_cell)).collect()
    }

    /// Computes the force on the particle at a `position`.
    fn force_at(self, position: [f64; 3], by_cell: &PositionsByCell) -> Force {
        // The potential is shifted by this, so that it is zero at the cutoff.
        let energy_at_cutoff = pair_energy(CUTOFF.powi(-6));
        let mut force = Force::default();
        for cell in self.cells_around(self.cell_of(position)) {
            let Some(others) = by_cell.get(&cell) else { continue };
            for other in others {
                let apart = from_fn(|axis| self.nearest_image(position[axis] - other[axis]));
                let distance_squared = length_squared(apart);
                // At a distance of zero, the other particle is this one.
                if distance_squared > 0.0 && distance_squared < CUTOFF * CUTOFF {
                    let inverse_sixth = distance_squared.powi(3).recip();
                    // This is the potential's slope, negated and divided by the distance.
                    let repulsion =
                        24.0 * inverse_sixth * (2.0 * inverse_sixth - 1.0) / distance_squared;
                    force.vector = from_fn(|axis| force.vector[axis] + repulsion * apart[axis]);
                    force.potential += (pair_energy(inverse_sixth) - energy_at_cutoff) / 2.0;
                }
            }
        }
        force
    }

    /// Turns an `offset` along an axis into the shortest one that the periodic cube allows.
    fn nearest_image(self, offset: f64) -> f64 {
        if offset.abs() > self.edge / 2.0 { offset - self.edge.copysign(offset) } else { offset }
    }
}
