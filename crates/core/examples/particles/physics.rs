//! The particles, their box, and the forces between them.

use std::array::from_fn;
use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

pub const TIME_STEP: f64 = 0.004;

/// Particles further apart than this exert no force.
const CUTOFF: f64 = 2.5;

/// Between the sites of the crystal, for a density of 0.75.
const SPACING: f64 = 1.1;

/// The greatest speed along an axis at the start.
const TOP_SPEED: f64 = 2.5;

pub type Cell = [usize; 3];

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Particle {
    pub position: [f64; 3],
    pub velocity: [f64; 3],
    pub id: usize,
}

impl Particle {
    pub fn kinetic(&self) -> f64 {
        squared(self.velocity) / 2.0
    }

    pub fn speed(&self) -> f64 {
        squared(self.velocity).sqrt()
    }
}

/// What the others do to one particle.
#[derive(Clone, Copy, Default)]
pub struct Force {
    vector: [f64; 3],
    /// Its half of each pair's energy.
    pub potential: f64,
}

fn squared(vector: [f64; 3]) -> f64 {
    vector.iter().map(|x| x * x).sum()
}

pub fn kick(particles: &mut [Particle], forces: &[Force], time: f64) {
    for (particle, force) in particles.iter_mut().zip(forces) {
        particle.velocity = from_fn(|axis| particle.velocity[axis] + time * force.vector[axis]);
    }
}

/// A periodic cube, cut into cells that are at least as wide as the cutoff.
#[derive(Clone, Copy)]
pub struct Space {
    sites: usize,
    edge: f64,
    /// Along each axis: at least 3, so that a cell's neighbours all differ.
    pub cells: usize,
}

impl Space {
    pub fn new(sites: usize) -> Self {
        let edge = sites as f64 * SPACING;
        Self { sites, edge, cells: (edge / CUTOFF) as usize }
    }

    /// Of all particles.
    pub fn count(self) -> usize {
        self.sites.pow(3)
    }

    fn cell_along(self, x: f64) -> usize {
        ((x / self.edge * self.cells as f64) as usize).min(self.cells - 1)
    }

    pub fn cell_of(self, position: [f64; 3]) -> Cell {
        position.map(|x| self.cell_along(x))
    }

    /// A cell and its 26 neighbours.
    pub fn around(self, cell: Cell) -> impl Iterator<Item = Cell> {
        let steps = (0..27).map(|index| [index / 9, index / 3 % 3, index % 3]);
        steps.map(move |step| {
            from_fn(|axis| (cell[axis] + self.cells - 1 + step[axis]) % self.cells)
        })
    }

    /// The particles of a simple cubic crystal that lie in these `cells`. A particle's velocity depends on its site alone.
    pub fn crystal(self, cells: [Range<usize>; 3]) -> Vec<Particle> {
        let place = |site: usize| (site as f64 + 0.5) * SPACING;
        let [xs, ys, zs] = cells.map(|cells| {
            Vec::from_iter(
                (0..self.sites).filter(|&site| cells.contains(&self.cell_along(place(site)))),
            )
        });
        let mut particles = Vec::new();
        for &x in &xs {
            for (&y, &z) in ys.iter().flat_map(|y| zs.iter().map(move |z| (y, z))) {
                let mut random =
                    fastrand::Rng::with_seed(((x * self.sites + y) * self.sites + z) as u64);
                let velocity = from_fn(|_| TOP_SPEED * (2.0 * random.f64() - 1.0));
                particles.push(Particle { position: [x, y, z].map(place), velocity, id: 0 });
            }
        }
        particles
    }

    pub fn drift(self, particles: &mut [Particle], time: f64) {
        for Particle { position, velocity, .. } in particles {
            *position =
                from_fn(|axis| (position[axis] + time * velocity[axis]).rem_euclid(self.edge));
        }
    }

    /// On each of the `particles`, from those and the `ghosts`. The potential is shifted to end at zero.
    pub fn forces(self, particles: &[Particle], ghosts: &[[f64; 3]]) -> Vec<Force> {
        let mut by_cell = HashMap::<Cell, Vec<[f64; 3]>>::new();
        for &position in particles.iter().map(|particle| &particle.position).chain(ghosts) {
            by_cell.entry(self.cell_of(position)).or_default().push(position);
        }
        // An order that doesn't depend on who sent what.
        by_cell
            .values_mut()
            .for_each(|cell| cell.sort_by_key(|position| position.map(f64::to_bits)));
        let pair_energy = |inverse_6: f64| 4.0 * inverse_6 * (inverse_6 - 1.0);
        let nearest_image =
            |x: f64| if x.abs() > self.edge / 2.0 { x - self.edge.copysign(x) } else { x };
        let force_on = |particle: &Particle| {
            let mut force = Force::default();
            for other in self
                .around(self.cell_of(particle.position))
                .filter_map(|cell| by_cell.get(&cell))
                .flatten()
            {
                let apart: [f64; 3] =
                    from_fn(|axis| nearest_image(particle.position[axis] - other[axis]));
                let distance_2 = squared(apart);
                if distance_2 > 0.0 && distance_2 < CUTOFF * CUTOFF {
                    let inverse_6 = distance_2.powi(3).recip();
                    let repulsion = 24.0 * inverse_6 * (2.0 * inverse_6 - 1.0) / distance_2;
                    force.vector = from_fn(|axis| force.vector[axis] + repulsion * apart[axis]);
                    force.potential +=
                        (pair_energy(inverse_6) - pair_energy(CUTOFF.powi(-6))) / 2.0;
                }
            }
            force
        };
        particles.iter().map(force_on).collect()
    }
}
