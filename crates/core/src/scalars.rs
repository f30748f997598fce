//! Shorthands for the reductions of one value.

use allcomm_engine::raw::{Arguments, Collective};
use allcomm_types::{Op, Reducible, Result};

use crate::buffer::Writable;
use crate::communicator::Communicator;
use crate::request::Request;

impl Communicator {
    /// [`all_reduce`](Self::all_reduce) of one value.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.all_reduce_scalar(1, allcomm::Op::Sum)?, world.size());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_scalar<T: Reducible>(&self, value: T, op: Op) -> Result<T> {
        let mut value = [value];
        self.all_reduce_in_place(&mut value, op)?;
        Ok(value[0])
    }

    /// Starts an [`all_reduce_scalar`](Self::all_reduce_scalar). The request's buffer is a vector of the one value.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let sum = world.start_all_reduce_scalar(0.5, allcomm::Op::Sum);
    /// // Work that doesn't need the sum goes here.
    /// assert_eq!(sum.wait()?, 0.5 * world.size() as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_all_reduce_scalar<T: Reducible>(&self, value: T, op: Op) -> Request<Vec<T>, T> {
        let start = |values: &mut Vec<T>| {
            let arguments = Arguments::new::<T>(Collective::AllReduce, None, values.raw_mut());
            // SAFETY: the vector has just described itself, and the request owns it.
            unsafe { self.raw.start(arguments.op(op)) }
        };
        Request::with_result(vec![value], start, |values| values[0])
    }

    /// [`reduce`](Self::reduce) of one value. Ranks other than `root` get `None`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// if let Some(lowest) = world.reduce_scalar(world.rank(), allcomm::Op::Min, 0)? {
    ///     assert_eq!(world.rank(), 0);
    ///     assert_eq!(lowest, 0);
    /// }
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn reduce_scalar<T: Reducible>(&self, value: T, op: Op, root: usize) -> Result<Option<T>> {
        let mut value = [value];
        self.reduce_in_place(&mut value, op, root)?;
        Ok((self.rank() == root).then_some(value[0]))
    }

    /// [`scan`](Self::scan) of one value.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.scan_scalar(1, allcomm::Op::Sum)?, world.rank() + 1);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn scan_scalar<T: Reducible>(&self, value: T, op: Op) -> Result<T> {
        let mut result = [value];
        self.scan(&[value], &mut result, op)?;
        Ok(result[0])
    }

    /// [`exclusive_scan`](Self::exclusive_scan) of one value.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let particles = vec![0.5; 100];
    /// let first_id = world.exclusive_scan_scalar(particles.len(), allcomm::Op::Sum)?;
    /// assert_eq!(first_id, 100 * world.rank());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn exclusive_scan_scalar<T: Reducible>(&self, value: T, op: Op) -> Result<T> {
        let mut result = [value];
        self.exclusive_scan(&[value], &mut result, op)?;
        Ok(result[0])
    }
}
