//! Many small arrays, reduced as one call.

use allcomm_engine::raw::Ownership;
use allcomm_types::{Datatype, Op, Reducible, Result};

use crate::buffer::{BufferMut, OnDevice, Owned, ownership_of};
use crate::communicator::Communicator;
use crate::request::Request;

impl Communicator {
    /// [`all_reduce_in_place`](Self::all_reduce_in_place) of each of the `arrays`, at the cost of one call and two copies. They may
    /// differ in length and shape, which the ranks compare. All are on the host, or all on one stream of the GPU.
    ///
    /// It needs as much memory again, but for host arrays of 128 KiB or more, which are reduced where they are.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut counts = [1; 3];
    /// let mut totals = vec![2; 100];
    /// world.all_reduce_many(&mut [&mut counts[..], &mut totals[..]], allcomm::Op::Sum)?;
    /// assert_eq!(counts[2], world.size());
    /// assert_eq!(totals[99], 2 * world.size());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_many<T: Reducible>(
        &self,
        arrays: &mut [impl BufferMut<T>],
        op: Op,
    ) -> Result<()> {
        let arrays = arrays.iter_mut().map(|array| array.raw_mut());
        // SAFETY: each buffer describes itself, and all are borrowed until this returns.
        unsafe { self.raw.all_reduce_many(Datatype::of::<T>(), op, arrays) }
    }

    /// The non-blocking form of [`all_reduce_many`](Self::all_reduce_many). [`Request::finish`] gives the number of all their elements.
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
        Request::new(arrays, |arrays| {
            let arrays = arrays.iter_mut().map(B::raw_mut);
            // SAFETY: each buffer describes itself, and the request owns them all.
            unsafe { self.raw.start_all_reduce_many(Datatype::of::<T>(), op, arrays) }
        })
    }

    /// The stream-ordered form of [`all_reduce_many`](Self::all_reduce_many). All the `arrays` are on one stream.
    pub fn enqueue_all_reduce_many<T: Reducible>(
        &self,
        arrays: &mut [impl OnDevice<T> + BufferMut<T>],
        op: Op,
    ) -> Result<()> {
        let ownership = arrays.iter().map(ownership_of::<T>).fold(Ownership::Ours, Ownership::and);
        let raws = arrays.iter_mut().map(|array| array.raw_mut());
        // SAFETY: each buffer describes itself. Their later uses, and their release, follow the work on their stream and in
        // any graph.
        unsafe { self.raw.enqueue_all_reduce_many(Datatype::of::<T>(), op, raws, ownership) }?;
        for array in arrays {
            array.note_write();
        }
        Ok(())
    }
}
