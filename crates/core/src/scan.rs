//! Prefix reductions, as users call them.

use allcomm_engine::raw::{Arguments, Collective};
use allcomm_types::{Op, Reducible, Result};

use crate::buffer::{Buffer, BufferMut};
use crate::communicator::Communicator;

/// Scans. They fold in rank order, so every route gives the same bits, on the host and on a GPU. They take any operator
/// but [`Op::Avg`].
impl Communicator {
    /// Gives rank `r` the `src` of ranks 0 to `r`, combined element by element, in `dst`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut so_far = [0; 2];
    /// world.scan(&[1, 2], &mut so_far, allcomm::Op::Sum)?;
    /// assert_eq!(so_far[1], 2 * (world.rank() + 1));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn scan<T: Reducible>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.collective(
            Arguments::new::<T>(Collective::Scan, Some(src.raw()), dst.raw_mut()).op(op),
        )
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
        self.scan(&[value], &mut result, op).map(|()| result[0])
    }

    /// [`scan`](Self::scan), leaving out the rank's own `src`. Rank 0 gets the operator's identity: 0 for a sum, 1 for a product,
    /// and for a minimum infinity or the greatest integer.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut offsets = [9; 2];
    /// world.exclusive_scan(&[10, 20], &mut offsets, allcomm::Op::Sum)?;
    /// assert_eq!(offsets, [10 * world.rank(), 20 * world.rank()]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn exclusive_scan<T: Reducible>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.collective(
            Arguments::new::<T>(Collective::ExclusiveScan, Some(src.raw()), dst.raw_mut()).op(op),
        )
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
        self.exclusive_scan(&[value], &mut result, op).map(|()| result[0])
    }
}
