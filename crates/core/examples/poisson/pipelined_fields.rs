//! The fields of the pipelined solver, and its passes over them. None of those communicates.

use std::iter::zip;
use std::ops::{Deref, DerefMut, Range};

use pulp::{Arch, Simd, with_simd};

use crate::block::{Block, Face};
use crate::cpu::apply_to_plane;

const CACHE_LINE: usize = 64;

/// A chunk is so many neighbouring values of a field: a cache line, which is a whole number of any CPU's vectors.
const LANES: usize = CACHE_LINE / size_of::<f64>();

type Chunk = [f64; LANES];

/// `x`, `r` and `p` are as in `backend.rs`, and each `a` in a name is a product with A. All borders are zero, but for a moment
/// that of `aar`.
pub struct Fields {
    block: Block,
    faces: Vec<Face>,
    /// The chunks that cover the block's span.
    chunks: Range<usize>,
    pub ar: Field,
    pub aar: Field,
    /// The other fields in each of those chunks.
    others: Vec<Others>,
}

/// One chunk of the fields that no stencil reads. Side by side, they are one stream for the memory to serve, and not five.
#[derive(Clone, Default)]
#[repr(align(64))]
struct Others {
    x: Chunk,
    r: Chunk,
    p: Chunk,
    ap: Chunk,
    aap: Chunk,
}

/// A field whose chunks start on cache lines, so that no load or store straddles two.
pub struct Field {
    memory: Vec<f64>,
    values: Range<usize>,
}

impl Field {
    fn new(values: &[f64]) -> Self {
        let mut memory = vec![0.0; LANES + values.len().next_multiple_of(LANES)];
        let start = memory.as_ptr().align_offset(CACHE_LINE);
        memory[start..][..values.len()].copy_from_slice(values);
        Self { memory, values: start..start + values.len() }
    }

    /// The last is filled up with zeros.
    fn chunks(&mut self) -> &mut [Chunk] {
        self.memory[self.values.start..].as_chunks_mut().0
    }
}

impl Deref for Field {
    type Target = [f64];

    fn deref(&self) -> &[f64] {
        &self.memory[self.values.clone()]
    }
}

impl DerefMut for Field {
    fn deref_mut(&mut self) -> &mut [f64] {
        &mut self.memory[self.values.clone()]
    }
}

impl Fields {
    /// The fields for x = 0. Until [`begin`](Self::begin), `ar` is a copy of `r`, so that the usual steps make `aar` = Ar.
    pub fn new(block: Block, rhs: &[f64]) -> Self {
        let chunks = block.span().start / LANES..block.span().end.div_ceil(LANES);
        let mut ar = Field::new(rhs);
        let with_residual = |&r: &Chunk| Others { r, ..Others::default() };
        let others = ar.chunks()[chunks.clone()].iter().map(with_residual).collect();
        let aar = Field::new(&vec![0.0; rhs.len()]);
        Self { block, faces: block.inner_faces(), chunks, ar, aar, others }
    }

    /// Moves Ar to its place, and returns this rank's parts of r · r and r · ar.
    pub fn begin(&mut self) -> [f64; 2] {
        self.ar.copy_from_slice(&self.aar);
        self.update(0.0, 0.0)
    }

    /// The field x.
    pub fn solution(&self) -> Vec<f64> {
        let mut x = vec![0.0; self.chunks.start * LANES];
        x.extend(self.others.iter().flat_map(|others| others.x));
        x.resize(self.block.field_len(), 0.0);
        x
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

/// The vectors are spelled out, since the compiler makes a tangle of so many fields in one loop.
#[with_simd(update = Arch::new())]
#[inline(always)]
fn update_on<S: Simd>(simd: S, fields: &mut Fields, alpha: f64, beta: f64) -> [f64; 2] {
    let ar = &mut fields.ar.chunks()[fields.chunks.clone()];
    let aar = &mut fields.aar.chunks()[fields.chunks.clone()];
    let [alpha, minus_alpha, beta] = [alpha, -alpha, beta].map(|factor| simd.splat_f64s(factor));
    let mut rr = simd.splat_f64s(0.0);
    let mut r_ar = simd.splat_f64s(0.0);
    for (Others { x, r, p, ap, aap }, (ar, aar)) in zip(&mut fields.others, zip(ar, aar)) {
        let [x, r, p, ap, aap, ar, aar] =
            [x, r, p, ap, aap, ar, aar].map(|chunk| S::as_mut_simd_f64s(chunk).0);
        for at in 0..x.len() {
            p[at] = simd.mul_add_e_f64s(beta, p[at], r[at]);
            ap[at] = simd.mul_add_e_f64s(beta, ap[at], ar[at]);
            aap[at] = simd.mul_add_e_f64s(beta, aap[at], aar[at]);
            x[at] = simd.mul_add_e_f64s(alpha, p[at], x[at]);
            r[at] = simd.mul_add_e_f64s(minus_alpha, ap[at], r[at]);
            ar[at] = simd.mul_add_e_f64s(minus_alpha, aap[at], ar[at]);
            rr = simd.mul_add_e_f64s(r[at], r[at], rr);
            r_ar = simd.mul_add_e_f64s(r[at], ar[at], r_ar);
        }
    }
    [simd.reduce_sum_f64s(rr), simd.reduce_sum_f64s(r_ar)]
}
