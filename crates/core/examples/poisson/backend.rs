//! What the solver needs from the processor that holds its fields.

use allcomm::BufferMut;

use crate::result::Result;

/// Local operations on the fields of one [`Block`](crate::block::Block), each one pass over memory. None communicates.
///
/// They round the same way at each point on every back end and for every split of the grid. Only the sums that they
/// return depend on those. The borders of `ap` and `r` stay zero, and so add nothing to a sum.
pub trait Backend {
    /// An array that allcomm takes as it is.
    type Array: BufferMut<f64>;

    fn zeros(&self, len: usize) -> Result<Self::Array>;

    fn upload(&self, values: &[f64]) -> Result<Self::Array>;

    fn download(&self, array: &Self::Array) -> Result<Vec<f64>>;

    /// ap = Ap, where A is the 7-point stencil of -h²∇². It reads the ghosts of `p`, and returns p · ap.
    fn apply(&mut self, p: &Self::Array, ap: &mut Self::Array) -> Result<f64>;

    /// r -= alpha ap. Returns r · r.
    fn update_residual(&mut self, alpha: f64, ap: &Self::Array, r: &mut Self::Array)
    -> Result<f64>;

    /// x += alpha p, and then p = r + beta p.
    fn advance(
        &self,
        alpha_beta: [f64; 2],
        r: &Self::Array,
        x: &mut Self::Array,
        p: &mut Self::Array,
    ) -> Result;
}
