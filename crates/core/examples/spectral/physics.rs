//! A quantum particle in a harmonic trap: i ∂ψ/∂t = (-∇² + r²) ψ / 2. There is no communication here.
//!
//! A Gaussian packet that is let go off the centre swings to and fro and keeps its shape, so the exact wave is known at any
//! time. The grid is periodic, and long enough for the packet not to notice.

use std::f64::consts::TAU;
use std::ops::Range;

use num_complex::Complex64;

pub const TIME_STEP: f64 = 0.01;

/// Where the packet is let go.
const START: [f64; 3] = [1.0, 0.5, -0.75];

/// The length of an axis of so many `points`. With it the packet fills the same part of the axis as of its spectrum.
fn length(points: usize) -> f64 {
    (TAU * points as f64).sqrt()
}

fn position(index: usize, points: usize) -> f64 {
    (index as f64 / points as f64 - 0.5) * length(points)
}

/// The upper half of a spectrum holds the negative wave numbers.
fn wave_number(index: usize, points: usize) -> f64 {
    let mode = if 2 * index < points { index as f64 } else { index as f64 - points as f64 };
    mode * TAU / length(points)
}

/// One rank's block of a field or of a spectrum.
pub struct Pencil {
    /// The points of the whole grid along each axis.
    pub points: [usize; 3],
    pub cells: [Range<usize>; 3],
    /// The axes as they lie in memory, from the slowest.
    pub order: [usize; 3],
}

/// A function on a pencil that is a product of one factor for each axis. The factors are in the order of memory.
pub struct Product([Vec<Complex64>; 3]);

impl Product {
    /// Multiplies each of a pencil's `values` by the function.
    pub fn apply(&self, values: &mut [Complex64]) {
        let [planes, rows, cells] = &self.0;
        let mut values = values.chunks_exact_mut(cells.len());
        for plane in planes {
            for (row, line) in rows.iter().zip(&mut values) {
                let of_line = plane * row;
                for (value, cell) in line.iter_mut().zip(cells) {
                    *value *= of_line * cell;
                }
            }
        }
    }
}

impl Pencil {
    /// `factor` gets an axis, and a global index along it.
    fn product(&self, factor: impl Fn(usize, usize) -> Complex64) -> Product {
        let along = |axis: usize| self.cells[axis].clone().map(|at| factor(axis, at)).collect();
        Product(self.order.map(along))
    }

    /// What the trap alone does to a field in half a step.
    pub fn half_step_in_trap(&self) -> Product {
        self.product(|axis, index| {
            let energy = position(index, self.points[axis]).powi(2) / 2.0;
            Complex64::cis(-energy * TIME_STEP / 2.0)
        })
    }

    /// What free motion does to a spectrum in one step. It also divides by the number of cells, which the FFT leaves to us.
    pub fn free_step(&self) -> Product {
        self.product(|axis, index| {
            let energy = wave_number(index, self.points[axis]).powi(2) / 2.0;
            Complex64::cis(-energy * TIME_STEP) / self.points[axis] as f64
        })
    }

    /// The exact wave after so many `steps`. Its peak is 1.
    pub fn exact_wave(&self, steps: usize) -> Vec<Complex64> {
        let time = steps as f64 * TIME_STEP;
        let packet = self.product(|axis, index| {
            let centre = START[axis] * time.cos();
            let momentum = -START[axis] * time.sin();
            let x = position(index, self.points[axis]);
            let phase = momentum * (x - centre / 2.0) - time / 2.0;
            Complex64::from_polar((-(x - centre).powi(2) / 2.0).exp(), phase)
        });
        let mut wave = vec![Complex64::ONE; self.cells.iter().map(Range::len).product()];
        packet.apply(&mut wave);
        wave
    }

    /// The furthest that a `wave` is from the exact one after so many `steps`. A NaN counts as infinitely far.
    pub fn max_error(&self, wave: &[Complex64], steps: usize) -> f64 {
        let errors =
            wave.iter().zip(self.exact_wave(steps)).map(|(found, exact)| (found - exact).norm());
        errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max)
    }

    /// The error that the method allows after so many `steps`. It is of second order in the step, and the grid cuts off the
    /// packet's tails.
    pub fn error_bound(&self, steps: usize) -> f64 {
        let mut tails = 0.0;
        for (points, start) in self.points.into_iter().zip(START) {
            let room = (length(points) / 2.0 - start.abs()).max(0.0);
            tails += (-room * room / 2.0).exp();
        }
        (TIME_STEP * TIME_STEP + tails) * (1.0 + steps as f64 * TIME_STEP)
    }
}
