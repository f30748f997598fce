//! Many small arrays, reduced as one call.

use allcomm_types::{Datatype, Op, Reducible, Result};

use crate::buffer::{BufferMut, Owned};
use crate::communicator::Communicator;
use crate::request::Request;

impl Communicator {
    /// [`all_reduce_in_place`](Self::all_reduce_in_place) of each of the `arrays`, at the cost of one call and two copies. They may
    /// differ in length and shape, which the ranks compare. All are on the host, or all on one stream of the GPU.
    ///
    /// It needs as much memory again, so an array of more than about 32 KiB is better off in a call of its own.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (mut counts, mut totals) = ([1; 3], vec![2; 100]);
    /// world.all_reduce_many(&mut [&mut counts[..], &mut totals[..]], allcomm::Op::Sum)?;
    /// assert_eq!((counts[2], totals[99]), (world.size(), 2 * world.size()));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_many<T: Reducible>(
        &self,
        arrays: &mut [impl BufferMut<T>],
        op: Op,
    ) -> Result<()> {
        // SAFETY: the buffers describe themselves, and are borrowed.
        unsafe {
            self.raw.many((Datatype::of::<T>(), op), arrays.iter_mut().map(|array| array.raw_mut()))
        }
    }

    /// Starts an [`all_reduce_many`](Self::all_reduce_many). [`Request::finish`] gives the number of all their elements.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_all_reduce_many(vec![vec![1.0; 3], vec![2.0; 5]], allcomm::Op::Avg);
    /// assert_eq!(request.wait()?[1], [2.0; 5]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_all_reduce_many<T: Reducible, B: Owned<T> + BufferMut<T>>(
        &self,
        arrays: Vec<B>,
        op: Op,
    ) -> Request<Vec<B>> {
        // SAFETY: the request owns them.
        Request::new(arrays, |arrays| unsafe {
            self.raw.start_many((Datatype::of::<T>(), op), arrays.iter_mut().map(B::raw_mut))
        })
    }
}
