//! Correctly rounded sums and dot products over all ranks.

use allcomm_types::Result;

use crate::buffer::Buffer;
use crate::communicator::Communicator;

impl Communicator {
    /// The sum of all ranks' `values`, computed exactly and rounded once, to the nearest `f64` and
    /// to the even one in a tie. So it has the same bits on any number of ranks, and for any split
    /// and order of the values. Ranks may pass different lengths, zero included.
    ///
    /// Nothing overflows unless the result does. A NaN, or infinities of both signs, give NaN. A
    /// sum that is exactly zero is +0, unless there are values and all are -0.
    ///
    /// A long array is shared between the cores that the launcher gave this rank. A device array is
    /// copied to the host piece by piece, and added there.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let values = [1e100, 1.0, -1e100];
    /// assert_eq!(values.iter().sum::<f64>(), 0.0);
    /// assert_eq!(world.exact_sum(&values)?, world.size() as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn exact_sum(&self, values: &(impl Buffer<f64> + ?Sized)) -> Result<f64> {
        // SAFETY: the buffer describes itself, and is borrowed.
        unsafe { self.raw.exact(values.raw(), None) }
    }

    /// The [`exact_sum`](Self::exact_sum) of the products `x[i] * y[i]` of all ranks. No product is
    /// rounded, overflows or underflows. An infinity times zero is NaN.
    ///
    /// On each rank `x` and `y` must be equally long and in one place, and if both have several
    /// axes, of one shape and order.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (x, y) = ([f64::MAX, 3.0, f64::MAX], [f64::MAX, 2.0, -f64::MAX]);
    /// assert_eq!(world.exact_dot(&x, &y)?, 6.0 * world.size() as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn exact_dot(
        &self,
        x: &(impl Buffer<f64> + ?Sized),
        y: &(impl Buffer<f64> + ?Sized),
    ) -> Result<f64> {
        // SAFETY: the buffers describe themselves, and are borrowed.
        unsafe { self.raw.exact(x.raw(), Some(y.raw())) }
    }

    /// The threads that this rank shares an [`exact_sum`](Self::exact_sum) of `len` terms between. Not a
    /// collective call.
    pub fn exact_threads(&self, len: usize) -> usize {
        self.raw.exact_threads(len)
    }
}
