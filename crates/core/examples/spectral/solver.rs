//! The split-step method. The trap acts on each point alone, and free motion on each mode alone, so a step goes to the spectrum
//! and back.

use std::time::{Duration, Instant};

use allcomm::{Communicator, Grid, Op, Result, SharedArray};
use num_complex::Complex64;

use crate::fft::{FIELD_ORDER, Fft, SPECTRUM_ORDER, cell_count};
use crate::physics::{Pencil, Product};

pub struct Solver {
    /// This rank's part of the wave, and where that lies in the grid.
    pub wave: SharedArray<Complex64>,
    pub pencil: Pencil,
    spectrum: SharedArray<Complex64>,
    fft: Fft,
    half_step_in_trap: Product,
    free_step: Product,
}

/// Seconds for each step, averaged over the steps and the ranks.
pub struct Times {
    step: f64,
    /// The part that goes to the two FFTs.
    ffts: f64,
}

impl Solver {
    /// Makes a solver with the wave at time zero. The `grid` has pencils along z. All ranks call it together.
    pub fn new(world: &Communicator, grid: &Grid<3>) -> Result<Self> {
        let fft = Fft::new(world, grid)?;
        let points = grid.cells();
        let pencil = Pencil { points, cells: grid.owned(), order: FIELD_ORDER };
        let modes = Pencil { points, cells: fft.spectrum_cells().clone(), order: SPECTRUM_ORDER };
        let mut wave: SharedArray<Complex64> = world.shared_array(cell_count(&pencil.cells))?;
        wave.copy_from_slice(&pencil.exact_wave(0));
        Ok(Self {
            wave,
            spectrum: world.shared_array(cell_count(&modes.cells))?,
            half_step_in_trap: pencil.half_step_in_trap(),
            free_step: modes.free_step(),
            pencil,
            fft,
        })
    }

    /// Takes one step, and returns the time of its FFTs.
    fn step(&mut self) -> Result<Duration> {
        let Self { wave, spectrum, fft, .. } = self;
        self.half_step_in_trap.apply(wave);
        let forward = timed(|| fft.forward(wave, spectrum))?;
        self.free_step.apply(spectrum);
        let backward = timed(|| fft.backward(spectrum, wave))?;
        self.half_step_in_trap.apply(wave);
        Ok(forward + backward)
    }

    /// Takes so many `steps`. Until they have taken so many `seconds` in all, it then goes back and takes them again. All ranks
    /// call it together.
    pub fn advance(&mut self, world: &Communicator, steps: usize, seconds: f64) -> Result<Times> {
        let first_wave = self.wave.to_vec();
        let mut steps_taken = 0;
        let mut in_steps = Duration::ZERO;
        let mut in_ffts = Duration::ZERO;
        let mean = |time: Duration| -> Result<f64> {
            Ok(world.all_reduce_scalar(time.as_secs_f64(), Op::Sum)? / world.size() as f64)
        };
        loop {
            let start = Instant::now();
            for _ in 0..steps {
                in_ffts += self.step()?;
            }
            in_steps += start.elapsed();
            steps_taken += steps;
            // The ranks' clocks differ, but a reduction gives all the same bits, so they stop together.
            let elapsed = mean(in_steps)?;
            if elapsed < seconds {
                self.wave.copy_from_slice(&first_wave);
                continue;
            }
            let steps = steps_taken as f64;
            return Ok(Times { step: elapsed / steps, ffts: mean(in_ffts)? / steps });
        }
    }
}

fn timed(call: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    call()?;
    Ok(start.elapsed())
}

impl Times {
    pub fn print(&self) {
        println!("seconds a step: {:.7}", self.step);
        println!("seconds an FFT, forward and back: {:.7}", self.ffts);
    }
}
