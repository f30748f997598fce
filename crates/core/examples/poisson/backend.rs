//! What the solver needs from the processor that holds its fields.

use allcomm::{Buffer, BufferMut};

use crate::Result;

/// Local operations on the fields of one [`Slab`](crate::slab::Slab). None communicates.
///
/// `stencil` and `axpby` round the same way at each point on every back end and for every split of
/// the grid. Only `dot` depends on those.
pub trait Backend {
    /// An array that allcomm takes as it is.
    type Array: BufferMut<f64>;

    fn zeros(&self, len: usize) -> Result<Self::Array>;

    fn upload(&self, values: &[f64]) -> Result<Self::Array>;

    fn download(&self, array: &Self::Array) -> Result<Vec<f64>>;

    /// The owned planes of a field, for allcomm to read.
    fn owned_planes(&self, field: &Self::Array) -> impl Buffer<f64>;

    /// Two different planes of `len` points, one for allcomm to read and one for it to write.
    fn two_planes(
        field: &mut Self::Array,
        len: usize,
        read: usize,
        write: usize,
    ) -> (impl Buffer<f64>, impl BufferMut<f64>);

    /// y = Ax, where A is the 7-point stencil of -h²∇². It reads the ghost planes of `x`.
    fn stencil(&self, x: &Self::Array, y: &mut Self::Array) -> Result;

    /// y = ax + by, on the owned planes.
    fn axpby(&self, a: f64, x: &Self::Array, b: f64, y: &mut Self::Array) -> Result;

    /// x · y, on the owned planes.
    fn dot(&mut self, x: &Self::Array, y: &Self::Array) -> Result<f64>;
}
