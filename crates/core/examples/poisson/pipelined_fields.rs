//! The fields of the pipelined solver, and its passes over them. None of those communicates.

use std::array::from_fn;

use pulp::{Arch, Simd, with_simd};

use crate::block::{Block, Face};
use crate::cpu::{LANES, add_products, apply_to_plane};

/// `x`, `r` and `p` are as in `backend.rs`, and each `a` in a name is a product with A. All borders are zero, but for a moment
/// that of `aar`.
pub struct Fields {
    block: Block,
    faces: Vec<Face>,
    pub x: Vec<f64>,
    r: Vec<f64>,
    pub ar: Vec<f64>,
    pub aar: Vec<f64>,
    p: Vec<f64>,
    ap: Vec<f64>,
    aap: Vec<f64>,
}

impl Fields {
    /// The fields for x = 0. Until [`begin`](Self::begin), `ar` is a copy of `r`, so that the usual steps make `aar` = Ar.
    pub fn new(block: Block, rhs: &[f64]) -> Self {
        let zeros = || vec![0.0; rhs.len()];
        Self {
            block,
            faces: block.inner_faces(),
            x: zeros(),
            r: rhs.to_vec(),
            ar: rhs.to_vec(),
            aar: zeros(),
            p: zeros(),
            ap: zeros(),
            aap: zeros(),
        }
    }

    /// Moves Ar to its place, and returns this rank's parts of r · r and r · ar.
    pub fn begin(&mut self) -> [f64; 2] {
        self.ar.copy_from_slice(&self.aar);
        self.update(0.0, 0.0)
    }

    /// Sets aar = A ar, as if all ghosts were zero.
    pub fn apply_within_block(&mut self) {
        apply(self.block, &self.ar, &mut self.aar);
    }

    /// Completes the product, once the ghosts of `ar` have been put in the border of `aar`, and clears that border.
    pub fn add_ghosts(&mut self) {
        let aar = &mut self.aar[..];
        for &Face { first_point, first_ghost, rows, points_in_row } in &self.faces {
            for row in 0..rows.len {
                let point = first_point + row * rows.stride;
                let ghost = first_ghost + row * rows.stride;
                let len = points_in_row.len;
                if points_in_row.stride == 1 {
                    let ranges = [point..point + len, ghost..ghost + len];
                    let [points, ghosts] = aar.get_disjoint_mut(ranges).expect("rows lie apart");
                    for (point, ghost) in points.iter_mut().zip(ghosts) {
                        *point -= std::mem::take(ghost);
                    }
                } else {
                    for offset in (0..len).map(|index| index * points_in_row.stride) {
                        aar[point + offset] -= std::mem::take(&mut aar[ghost + offset]);
                    }
                }
            }
        }
    }

    /// Turns the direction by `beta`, and takes a step of `alpha` along it. Returns this rank's parts of r · r and r · ar.
    pub fn update(&mut self, alpha: f64, beta: f64) -> [f64; 2] {
        update(self, alpha, beta)
    }
}

#[with_simd(apply = Arch::new())]
#[inline(always)]
fn apply_on<S: Simd>(_simd: S, block: Block, ar: &[f64], aar: &mut [f64]) {
    for at in block.span().step_by(block.plane_len()) {
        apply_to_plane(block, at, ar, aar);
    }
}

/// Works on [`LANES`] points at a time. The last of those may lie past the span, where all fields are zero.
#[with_simd(update = Arch::new())]
#[inline(always)]
fn update_on<S: Simd>(_simd: S, fields: &mut Fields, alpha: f64, beta: f64) -> [f64; 2] {
    let span = fields.block.span();
    let chunks = span.len().div_ceil(LANES);
    // In the smallest blocks, less than a chunk lies past the span.
    let first = span.start.min(fields.block.field_len() - chunks * LANES);
    let Fields { x, r, ar, aar, p, ap, aap, .. } = fields;
    let [x, r, ar, aar, p, ap, aap] =
        [x, r, ar, aar, p, ap, aap].map(|field| &mut field[first..].as_chunks_mut().0[..chunks]);

    let mut rr = [0.0; LANES];
    let mut r_ar = [0.0; LANES];
    for at in 0..chunks {
        let new_p = scaled_sum(r[at], beta, p[at]);
        let new_ap = scaled_sum(ar[at], beta, ap[at]);
        let new_aap = scaled_sum(aar[at], beta, aap[at]);
        let new_x = scaled_sum(x[at], alpha, new_p);
        let new_r = scaled_sum(r[at], -alpha, new_ap);
        let new_ar = scaled_sum(ar[at], -alpha, new_aap);
        p[at] = new_p;
        ap[at] = new_ap;
        aap[at] = new_aap;
        x[at] = new_x;
        r[at] = new_r;
        ar[at] = new_ar;
        add_products(&mut rr, &new_r, &new_r);
        add_products(&mut r_ar, &new_r, &new_ar);
    }
    [rr.iter().sum(), r_ar.iter().sum()]
}

/// Returns left + factor right.
#[inline(always)]
fn scaled_sum(left: [f64; LANES], factor: f64, right: [f64; LANES]) -> [f64; LANES] {
    from_fn(|lane| left[lane] + factor * right[lane])
}
