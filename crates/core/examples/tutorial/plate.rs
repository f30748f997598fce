//! The problem and its arithmetic, which all the steps share. Nothing here communicates.

use std::ops::Range;

/// The plate has this many cells along each side.
pub const CELLS: usize = 48;

/// The solver stops when a sweep changes no cell by more than this.
pub const TOLERANCE: f64 = 1e-4;

/// The temperature of the top edge. The other three edges are at zero.
const HOT: f64 = 100.0;

/// A rectangle of the plate's cells.
///
/// A *field* holds their temperatures row by row, inside a border that is one cell thick.
pub struct Block {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Block {
    /// The length of a field's rows, with the border.
    pub fn row_len(&self) -> usize {
        self.columns.len() + 2
    }

    /// A cold field, whose border is hot where it is the plate's top edge.
    pub fn initial_field(&self) -> Vec<f64> {
        let mut field = vec![0.0; (self.rows.len() + 2) * self.row_len()];
        if self.rows.start == 0 {
            field[..self.row_len()].fill(HOT);
        }
        field
    }

    /// Sets each cell of `new` to the mean of its neighbours in `old`. Returns the largest change.
    pub fn sweep(&self, old: &[f64], new: &mut [f64]) -> f64 {
        let row_len = self.row_len();
        let mut change = 0.0_f64;
        for row in 1..=self.rows.len() {
            for column in 1..=self.columns.len() {
                let at = row * row_len + column;
                new[at] = (old[at - 1] + old[at + 1] + old[at - row_len] + old[at + row_len]) / 4.0;
                change = change.max((new[at] - old[at]).abs());
            }
        }
        change
    }

    /// The cells of a `field`, row by row.
    pub fn without_border(&self, field: &[f64]) -> Vec<f64> {
        let mut cells = Vec::new();
        for row in field.chunks(self.row_len()).skip(1).take(self.rows.len()) {
            cells.extend_from_slice(&row[1..=self.columns.len()]);
        }
        cells
    }
}

/// The result of a solve.
#[derive(Debug, PartialEq)]
pub struct Solution {
    pub sweeps: usize,
    /// The whole plate, row by row. It is empty on every rank but rank 0.
    pub temperatures: Vec<f64>,
}

impl Solution {
    /// Prints one line about the plate.
    pub fn print(&self) {
        let mean = self.temperatures.iter().sum::<f64>() / self.temperatures.len() as f64;
        println!("{} sweeps, mean temperature {mean:.12}", self.sweeps);
    }
}
