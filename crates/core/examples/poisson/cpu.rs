//! The back end for fields in host memory, with one thread a rank.

use std::iter::zip;

use allcomm::{Buffer, BufferMut};

use crate::Result;
use crate::backend::Backend;
use crate::slab::Slab;

/// Independent sums in a dot product. The compiler may not reorder one sum to vectorise it.
const LANES: usize = 8;

pub struct Cpu {
    slab: Slab,
}

impl Cpu {
    pub fn new(slab: Slab) -> Self {
        Self { slab }
    }
}

impl Backend for Cpu {
    type Array = Vec<f64>;

    fn zeros(&self, len: usize) -> Result<Vec<f64>> {
        Ok(vec![0.0; len])
    }

    fn upload(&self, values: &[f64]) -> Result<Vec<f64>> {
        Ok(values.to_vec())
    }

    fn download(&self, array: &Vec<f64>) -> Result<Vec<f64>> {
        Ok(array.clone())
    }

    fn owned_planes(&self, field: &Vec<f64>) -> impl Buffer<f64> {
        &field[self.slab.owned()]
    }

    fn two_planes(
        field: &mut Vec<f64>,
        len: usize,
        read: usize,
        write: usize,
    ) -> (impl Buffer<f64>, impl BufferMut<f64>) {
        let planes = [read, write].map(|plane| plane * len..(plane + 1) * len);
        let [read, write] = field.get_disjoint_mut(planes).expect("they are planes of the field");
        (read, write)
    }

    fn stencil(&self, x: &Vec<f64>, y: &mut Vec<f64>) -> Result {
        let (n, dy, dz) = (self.slab.n, self.slab.row_len(), self.slab.plane_len());
        for (j, k) in self.slab.rows() {
            // Slices of one length free the inner loop of bounds checks.
            let at = self.slab.index(1, j, k);
            let row = |start: usize| &x[start..][..n];
            let (centre, out) = (row(at), &mut y[at..][..n]);
            let (west, east) = (row(at - 1), row(at + 1));
            let (south, north) = (row(at - dy), row(at + dy));
            let (down, up) = (row(at - dz), row(at + dz));
            for i in 0..n {
                let around = (west[i] + east[i]) + (south[i] + north[i]) + (down[i] + up[i]);
                out[i] = 6.0 * centre[i] - around;
            }
        }
        Ok(())
    }

    fn axpby(&self, a: f64, x: &Vec<f64>, b: f64, y: &mut Vec<f64>) -> Result {
        for (x, y) in zip(&x[self.slab.owned()], &mut y[self.slab.owned()]) {
            *y = a * x + b * *y;
        }
        Ok(())
    }

    fn dot(&mut self, x: &Vec<f64>, y: &Vec<f64>) -> Result<f64> {
        let (x, x_tail) = x[self.slab.owned()].as_chunks::<LANES>();
        let (y, y_tail) = y[self.slab.owned()].as_chunks::<LANES>();
        let mut sums = [0.0; LANES];
        for (x, y) in zip(x, y) {
            for lane in 0..LANES {
                sums[lane] += x[lane] * y[lane];
            }
        }
        Ok(sums.into_iter().chain(zip(x_tail, y_tail).map(|(x, y)| x * y)).sum())
    }
}
