//! The back end for fields in host memory, with one thread a rank.

use std::iter::zip;

use pulp::Arch;

use crate::backend::Backend;
use crate::block::Block;
use crate::result::Result;

/// Independent sums in a dot product. The compiler may not reorder one sum to vectorise it.
const LANES: usize = 8;

pub struct Cpu {
    block: Block,
    /// Has each loop compiled for this CPU's vectors.
    arch: Arch,
}

impl Cpu {
    pub fn new(block: Block) -> Self {
        Self { block, arch: Arch::new() }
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

    fn apply(&mut self, p: &Vec<f64>, ap: &mut Vec<f64>) -> Result<f64> {
        Ok(self.arch.dispatch(
            #[inline(always)]
            || apply(self.block, p, ap),
        ))
    }

    fn update_residual(&mut self, alpha: f64, ap: &Vec<f64>, r: &mut Vec<f64>) -> Result<f64> {
        let span = self.block.span();
        Ok(self.arch.dispatch(
            #[inline(always)]
            || update_residual(alpha, &ap[span.clone()], &mut r[span]),
        ))
    }

    fn advance(
        &self,
        [alpha, beta]: [f64; 2],
        r: &Vec<f64>,
        x: &mut Vec<f64>,
        p: &mut Vec<f64>,
    ) -> Result {
        let span = self.block.span();
        let points = zip(&r[span.clone()], zip(&mut x[span.clone()], &mut p[span]));
        self.arch.dispatch(
            #[inline(always)]
            || {
                for (r, (x, p)) in points {
                    (*x, *p) = (*x + alpha * *p, r + beta * *p);
                }
            },
        );
        Ok(())
    }
}

#[inline(always)]
fn apply(block: Block, p: &[f64], ap: &mut [f64]) -> f64 {
    let ([planes, rows, dy], dz, mut sums) = (block.shape, block.plane_len(), [0.0; LANES]);
    let stencil = |[centre, west, east, south, north, down, up]: [f64; 7]| {
        6.0 * centre - ((west + east) + (south + north) + (down + up))
    };
    let (len, mut rest) = (dy - 2, 0.0);
    for plane in 1..planes - 1 {
        for at in (1..rows - 1).map(|row| plane * dz + row * dy + 1) {
            // Slices of one length free the inner loops of bounds checks.
            let row = |start: usize| &p[start..][..len];
            let near = [
                row(at),
                row(at - 1),
                row(at + 1),
                row(at - dy),
                row(at + dy),
                row(at - dz),
                row(at + dz),
            ];
            let (vectors, tail) = ap[at..][..len].as_chunks_mut::<LANES>();
            for (index, out) in vectors.iter_mut().enumerate() {
                let near: [[f64; LANES]; 7] =
                    std::array::from_fn(|way| near[way].as_chunks().0[index]);
                for lane in 0..LANES {
                    out[lane] = stencil(std::array::from_fn(|way| near[way][lane]));
                    sums[lane] += near[0][lane] * out[lane];
                }
            }
            for (index, out) in zip(len - tail.len().., tail) {
                *out = stencil(std::array::from_fn(|way| near[way][index]));
                rest += near[0][index] * *out;
            }
        }
    }
    sums.iter().sum::<f64>() + rest
}

#[inline(always)]
fn update_residual(alpha: f64, ap: &[f64], r: &mut [f64]) -> f64 {
    let ((ap, ap_tail), (r, r_tail), mut sums) =
        (ap.as_chunks::<LANES>(), r.as_chunks_mut::<LANES>(), [0.0; LANES]);
    let mut update = |ap: &[f64], r: &mut [f64]| {
        for (sum, (ap, r)) in zip(&mut sums, zip(ap, r)) {
            *r -= alpha * ap;
            *sum += *r * *r;
        }
    };
    zip(ap, r).for_each(|(ap, r)| update(ap, r));
    update(ap_tail, r_tail);
    sums.iter().sum()
}
