//! A 3-D FFT over all ranks.
//!
//! A *pencil* is a block that has the whole of one axis. A rank transforms its pencil along z, trades it for one along y,
//! transforms that, and does the same for x. Each trade also makes the whole axis the fastest, so a pencil is a row of
//! contiguous lines, which rustfft takes in one call.

use std::ops::Range;
use std::sync::Arc;

use allcomm::{Block, Communicator, Grid, Redistribution, Result, SharedArray};
use num_complex::Complex64;
use rustfft::{FftDirection, FftPlanner};

/// The axes of each kind of pencil as they lie in memory, from the slowest. A field is a pencil along z, and a spectrum one
/// along x.
pub const FIELD_ORDER: [usize; 3] = [0, 1, 2];
const MIDDLE_ORDER: [usize; 3] = [0, 2, 1];
pub const SPECTRUM_ORDER: [usize; 3] = [2, 1, 0];

pub struct Fft {
    /// The transforms along x, y and z.
    forward: [Lines; 3],
    backward: [Lines; 3],
    z_to_y: Redistribution<Complex64>,
    y_to_x: Redistribution<Complex64>,
    /// The pencil along y. The node's other ranks read a shared array in place, which saves a copy.
    middle: SharedArray<Complex64>,
    spectrum_cells: [Range<usize>; 3],
}

impl Fft {
    /// Plans the transforms of fields on `along_z`, which is a grid of pencils along z. All ranks call it together.
    pub fn new(world: &Communicator, along_z: &Grid<3>) -> Result<Self> {
        let along_y = along_z.pencils(1)?;
        let along_x = along_y.pencils(0)?;
        let field = Block::new(along_z.owned()).order(FIELD_ORDER);
        let middle = Block::new(along_y.owned()).order(MIDDLE_ORDER);
        let spectrum = Block::new(along_x.owned()).order(SPECTRUM_ORDER);

        let mut planner = FftPlanner::new();
        let mut plan =
            |direction| along_z.cells().map(|len| Lines::new(&mut planner, len, direction));
        Ok(Self {
            forward: plan(FftDirection::Forward),
            backward: plan(FftDirection::Inverse),
            z_to_y: Redistribution::new(world, field, middle.clone())?,
            y_to_x: Redistribution::new(world, middle, spectrum)?,
            middle: world.shared_array(cell_count(&along_y.owned()))?,
            spectrum_cells: along_x.owned(),
        })
    }

    /// The modes that this rank has of a spectrum, along each axis.
    pub fn spectrum_cells(&self) -> &[Range<usize>; 3] {
        &self.spectrum_cells
    }

    /// Transforms a `field`, and overwrites it on the way. All ranks call it together.
    pub fn forward(&mut self, field: &mut [Complex64], spectrum: &mut [Complex64]) -> Result<()> {
        let [along_x, along_y, along_z] = &mut self.forward;
        along_z.transform(field);
        self.z_to_y.forward(field, &mut self.middle)?;
        along_y.transform(&mut self.middle);
        self.y_to_x.forward(&self.middle, spectrum)?;
        along_x.transform(spectrum);
        Ok(())
    }

    /// The reverse of [`forward`](Self::forward). As in FFTW, the two together multiply a field by the grid's number of cells.
    pub fn backward(&mut self, spectrum: &mut [Complex64], field: &mut [Complex64]) -> Result<()> {
        let [along_x, along_y, along_z] = &mut self.backward;
        along_x.transform(spectrum);
        self.y_to_x.backward(spectrum, &mut self.middle)?;
        along_y.transform(&mut self.middle);
        self.z_to_y.backward(&self.middle, field)?;
        along_z.transform(field);
        Ok(())
    }
}

pub fn cell_count(cells: &[Range<usize>; 3]) -> usize {
    cells.iter().map(Range::len).product()
}

/// The 1-D transform of all lines of a pencil.
struct Lines {
    plan: Arc<dyn rustfft::Fft<f64>>,
    scratch: Vec<Complex64>,
}

impl Lines {
    fn new(planner: &mut FftPlanner<f64>, len: usize, direction: FftDirection) -> Self {
        let plan = planner.plan_fft(len, direction);
        let scratch = vec![Complex64::ZERO; plan.get_inplace_scratch_len()];
        Self { plan, scratch }
    }

    fn transform(&mut self, pencil: &mut [Complex64]) {
        // A short axis may leave some ranks with no lines.
        if !pencil.is_empty() {
            self.plan.process_with_scratch(pencil, &mut self.scratch);
        }
    }
}
