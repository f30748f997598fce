//! The back end for fields in host memory, with one thread a rank.
//!
//! `with_simd` compiles each loop for several instruction sets, and picks this CPU's.

use std::iter::zip;

use pulp::{Arch, Simd, with_simd};

use crate::backend::Backend;
use crate::block::Block;
use crate::result::Result;

/// Independent sums in a dot product. The compiler may not reorder one sum to vectorise it.
const LANES: usize = 16;

pub struct Cpu {
    block: Block,
}

impl Cpu {
    pub fn new(block: Block) -> Self {
        Self { block }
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
        Ok(apply(self.block, p, ap))
    }

    fn update_residual(&mut self, alpha: f64, ap: &Vec<f64>, r: &mut Vec<f64>) -> Result<f64> {
        Ok(update_residual(alpha, &ap[self.block.span()], &mut r[self.block.span()]))
    }

    fn advance(
        &self,
        [alpha, beta]: [f64; 2],
        r: &Vec<f64>,
        x: &mut Vec<f64>,
        p: &mut Vec<f64>,
    ) -> Result {
        let span = || self.block.span();
        advance(alpha, beta, &r[span()], &mut x[span()], &mut p[span()]);
        Ok(())
    }
}

/// A plane at a time, so that the sum finds it in the cache. One long loop runs on through the border, which is then
/// zeroed again.
#[with_simd(apply = Arch::new())]
#[inline(always)]
fn apply_on<S: Simd>(_simd: S, block: Block, p: &[f64], ap: &mut [f64]) -> f64 {
    let dy = block.shape[2];
    let dz = block.plane_len();
    let mut sums = [0.0; LANES];
    let len = dz - 2 * (dy + 1);
    for at in block.span().step_by(dz) {
        // Slices of one length free the loop of bounds checks.
        let row = |start: usize| &p[start..][..len];
        let centre = row(at);
        let out = &mut ap[at..][..len];
        let west = row(at - 1);
        let east = row(at + 1);
        let south = row(at - dy);
        let north = row(at + dy);
        let down = row(at - dz);
        let up = row(at + dz);
        for i in 0..len {
            let around = (west[i] + east[i]) + (south[i] + north[i]) + (down[i] + up[i]);
            out[i] = 6.0 * centre[i] - around;
        }
        out.chunks_exact_mut(dy).for_each(|row| row[dy - 2..].fill(0.0));
        let (centre, centre_tail) = centre.as_chunks::<LANES>();
        let (out, out_tail) = out.as_chunks::<LANES>();
        let mut add = |p: &[f64], ap: &[f64]| {
            zip(&mut sums, zip(p, ap)).for_each(|(sum, (p, ap))| *sum += p * ap)
        };
        zip(centre, out).for_each(|(p, ap)| add(p, ap));
        add(centre_tail, out_tail);
    }
    sums.iter().sum()
}

#[with_simd(update_residual = Arch::new())]
#[inline(always)]
fn update_residual_on<S: Simd>(_simd: S, alpha: f64, ap: &[f64], r: &mut [f64]) -> f64 {
    let (ap, ap_tail) = ap.as_chunks::<LANES>();
    let (r, r_tail) = r.as_chunks_mut::<LANES>();
    let mut sums = [0.0; LANES];
    for (ap, r) in zip(ap, r) {
        *r = std::array::from_fn(|lane| r[lane] - alpha * ap[lane]);
        zip(&mut sums, *r).for_each(|(sum, r)| *sum += r * r);
    }
    zip(ap_tail, &mut *r_tail).for_each(|(ap, r)| *r -= alpha * ap);
    sums.into_iter().chain(r_tail.iter().map(|r| r * r)).sum()
}

#[with_simd(advance = Arch::new())]
#[inline(always)]
fn advance_on<S: Simd>(_simd: S, alpha: f64, beta: f64, r: &[f64], x: &mut [f64], p: &mut [f64]) {
    for (r, (x, p)) in zip(r, zip(x, p)) {
        *x = *x + alpha * *p;
        *p = r + beta * *p;
    }
}
