//! Correctly rounded sums and dot products over all ranks.

use allcomm_types::Result;

use crate::buffer::{Buffer, Owned};
use crate::communicator::Communicator;
use crate::request::{Request, ValueCell};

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
        // SAFETY: the buffer describes itself here, and is borrowed until this returns.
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
    /// let x = [f64::MAX, 3.0, f64::MAX];
    /// let y = [f64::MAX, 2.0, -f64::MAX];
    /// assert_eq!(world.exact_dot(&x, &y)?, 6.0 * world.size() as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn exact_dot(
        &self,
        x: &(impl Buffer<f64> + ?Sized),
        y: &(impl Buffer<f64> + ?Sized),
    ) -> Result<f64> {
        // SAFETY: the buffers describe themselves here, and are borrowed until this returns.
        unsafe { self.raw.exact(x.raw(), Some(y.raw())) }
    }

    /// The non-blocking form of [`exact_sum`](Self::exact_sum). Its request gives back the `values`, and their sum.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_exact_sum(vec![1e100, 1.0, -1e100]);
    /// let (_values, sum) = request.wait()?;
    /// assert_eq!(sum, world.size() as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_exact_sum<B: Owned<f64>>(&self, values: B) -> Request<B, (B, f64)> {
        let start = |values: &mut B, cell: ValueCell<f64>| {
            // SAFETY: the buffer describes itself here, and the request owns it.
            unsafe { self.raw.start_exact(B::raw(values), None, |sum| cell.put(sum)) }
        };
        Request::with_value(values, start, |values, sum| (values, sum))
    }

    /// The non-blocking form of [`exact_dot`](Self::exact_dot). Its request gives back `x` and `y`, and their dot product.
    /// For a norm, pass two clones of one `Arc`.
    pub fn start_exact_dot<X: Owned<f64>, Y: Owned<f64>>(
        &self,
        x: X,
        y: Y,
    ) -> Request<(X, Y), (X, Y, f64)> {
        let start = |(x, y): &mut (X, Y), cell: ValueCell<f64>| {
            // SAFETY: the buffers describe themselves here, and the request owns them.
            unsafe { self.raw.start_exact(X::raw(x), Some(Y::raw(y)), |dot| cell.put(dot)) }
        };
        Request::with_value((x, y), start, |(x, y), dot| (x, y, dot))
    }

    /// The number of threads that this rank shares an [`exact_sum`](Self::exact_sum) of `len` terms between. Not a
    /// collective call.
    pub fn exact_threads(&self, len: usize) -> usize {
        self.raw.exact_threads(len)
    }
}
