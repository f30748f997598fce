//! The back end for fields in host memory, with one thread a rank.
//!
//! `with_simd` compiles each loop for several instruction sets, and picks this CPU's.

use std::iter::zip;

use pulp::{Arch, Simd, with_simd};

use crate::backend::Backend;
use crate::block::Block;
use crate::result::Result;

/// A dot product is kept as this many partial sums. The compiler can vectorise those, but it may
/// not reorder the terms of a single sum.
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
        alpha: f64,
        beta: f64,
        r: &Vec<f64>,
        x: &mut Vec<f64>,
        p: &mut Vec<f64>,
    ) -> Result {
        let span = || self.block.span();
        advance(alpha, beta, &r[span()], &mut x[span()], &mut p[span()]);
        Ok(())
    }
}

/// Sets ap = Ap on the plane whose first point has the index `at`, and returns that plane of `p` and of `ap`.
#[inline(always)]
pub fn apply_to_plane<'a>(
    block: Block,
    at: usize,
    p: &'a [f64],
    ap: &'a mut [f64],
) -> (&'a [f64], &'a [f64]) {
    let row_len = block.row_len();
    let plane_len = block.plane_len();
    // A plane's points start after a row and one element of the border, and end as early.
    let len = plane_len - 2 * (row_len + 1);
    // Slices of one length free the loop of bounds checks.
    let p_from = |start: usize| &p[start..][..len];
    let centre = p_from(at);
    let west = p_from(at - 1);
    let east = p_from(at + 1);
    let south = p_from(at - row_len);
    let north = p_from(at + row_len);
    let down = p_from(at - plane_len);
    let up = p_from(at + plane_len);
    let out = &mut ap[at..][..len];
    for i in 0..len {
        let around = (west[i] + east[i]) + (south[i] + north[i]) + (down[i] + up[i]);
        out[i] = 6.0 * centre[i] - around;
    }
    // That loop also wrote the two elements of the border that lie between each two rows.
    for row in out.chunks_exact_mut(row_len) {
        row[row_len - 2..].fill(0.0);
    }
    (centre, out)
}

/// Works on one plane at a time, so that the dot product finds the plane still in the cache.
#[with_simd(apply = Arch::new())]
#[inline(always)]
fn apply_on<S: Simd>(_simd: S, block: Block, p: &[f64], ap: &mut [f64]) -> f64 {
    let mut sums = [0.0; LANES];
    for at in block.span().step_by(block.plane_len()) {
        let (centre, out) = apply_to_plane(block, at, p, ap);
        let (centre_chunks, centre_tail) = centre.as_chunks::<LANES>();
        let (out_chunks, out_tail) = out.as_chunks::<LANES>();
        for (centre_chunk, out_chunk) in zip(centre_chunks, out_chunks) {
            add_products(&mut sums, centre_chunk, out_chunk);
        }
        add_products(&mut sums, centre_tail, out_tail);
    }
    sums.iter().sum()
}

/// Adds up to [`LANES`] products, one to each of the partial `sums`.
#[inline(always)]
fn add_products(sums: &mut [f64; LANES], left: &[f64], right: &[f64]) {
    for (sum, (left, right)) in zip(sums, zip(left, right)) {
        *sum += left * right;
    }
}

#[with_simd(update_residual = Arch::new())]
#[inline(always)]
fn update_residual_on<S: Simd>(_simd: S, alpha: f64, ap: &[f64], r: &mut [f64]) -> f64 {
    let (ap_chunks, ap_tail) = ap.as_chunks::<LANES>();
    let (r_chunks, r_tail) = r.as_chunks_mut::<LANES>();
    let mut sums = [0.0; LANES];
    for (ap, r) in zip(ap_chunks, r_chunks) {
        let updated: [f64; LANES] = std::array::from_fn(|lane| r[lane] - alpha * ap[lane]);
        *r = updated;
        add_products(&mut sums, &updated, &updated);
    }
    let mut total = sums.iter().sum();
    for (ap, r) in zip(ap_tail, r_tail) {
        *r -= alpha * ap;
        total += *r * *r;
    }
    total
}

#[with_simd(advance = Arch::new())]
#[inline(always)]
fn advance_on<S: Simd>(_simd: S, alpha: f64, beta: f64, r: &[f64], x: &mut [f64], p: &mut [f64]) {
    for (r, (x, p)) in zip(r, zip(x, p)) {
        *x += alpha * *p;
        *p = r + beta * *p;
    }
}
