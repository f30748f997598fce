//! The problem, -∇²u = f on the unit cube with u = 0 on its faces, and its analytic solution.
//!
//! We choose u = g(x) g(y) g(z) with g(t) = t - t⁴. The usual product of sines is an eigenvector of
//! the stencil, which conjugate gradients would solve in one step.

use crate::block::Block;

/// The largest value of g, which it has where 4t³ = 1, rounded up.
const G_MAX: f64 = 0.4725;

fn g(t: f64) -> f64 {
    t - t * t * t * t
}

fn solution([x, y, z]: [f64; 3]) -> f64 {
    g(x) * g(y) * g(z)
}

/// The right-hand side f = -∇²u, where g''(t) = -12t².
fn source([x, y, z]: [f64; 3]) -> f64 {
    12.0 * (x * x * g(y) * g(z) + g(x) * y * y * g(z) + g(x) * g(y) * z * z)
}

/// The field h²f, where h is the spacing. That scaling leaves the stencil with whole-number weights.
pub fn right_hand_side(block: Block) -> Vec<f64> {
    let mut field = vec![0.0; block.field_len()];
    let h = block.spacing();
    for point in block.points() {
        field[point.index] = h * h * source(point.position);
    }
    field
}

/// The largest distance of `field` from the analytic solution on this rank.
pub fn max_error(block: Block, field: &[f64]) -> f64 {
    let errors = block.points().map(|point| (field[point.index] - solution(point.position)).abs());
    // `f64::max` would hide a NaN.
    errors.max_by(f64::total_cmp).unwrap_or(0.0)
}

/// How far the solution of the discrete equations can be from the analytic one.
pub fn error_bound(block: Block) -> f64 {
    // Each axis adds h²/12 times u's fourth derivative along it, and g's is -24.
    let truncation = 3.0 * block.spacing().powi(2) / 12.0 * 24.0 * G_MAX * G_MAX;
    // By the discrete maximum principle, the inverse operator's maximum norm is at most 1/8.
    truncation / 8.0
}
