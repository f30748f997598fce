//! What the solver needs from the processor that holds its fields.
//!
//! The names are the usual ones for conjugate gradients: `x` is the solution so far, `r` its
//! residual, `p` the search direction, and `ap` the product of the matrix A and `p`.

use allcomm::BufferMut;

use crate::result::Result;

/// The operations on the fields of one [`Block`](crate::block::Block). Each is one pass over
/// memory, and none communicates.
///
/// A point's value is rounded in the same way on every back end, however the grid is split. Only
/// the sums that the operations return depend on the back end and the split. The borders of `ap`
/// and `r` stay zero, so they add nothing to a sum.
pub trait Backend {
    /// The array that holds a field. allcomm's calls take it as it is.
    type Array: BufferMut<f64>;

    fn zeros(&self, len: usize) -> Result<Self::Array>;

    fn upload(&self, values: &[f64]) -> Result<Self::Array>;

    fn download(&self, array: &Self::Array) -> Result<Vec<f64>>;

    /// Sets ap = Ap, where A is the 7-point stencil of -h²∇², and returns this rank's part of
    /// p · ap. It reads the ghosts of `p`.
    fn apply(&mut self, p: &Self::Array, ap: &mut Self::Array) -> Result<f64>;

    /// Sets r -= alpha ap, and returns this rank's part of r · r.
    fn update_residual(&mut self, alpha: f64, ap: &Self::Array, r: &mut Self::Array)
    -> Result<f64>;

    /// Sets x += alpha p, and then p = r + beta p.
    fn advance(
        &self,
        alpha: f64,
        beta: f64,
        r: &Self::Array,
        x: &mut Self::Array,
        p: &mut Self::Array,
    ) -> Result;
}
