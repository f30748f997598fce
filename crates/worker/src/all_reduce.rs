//! The all-reduce through a cached buffer.

use std::ops::Range;

use allcomm::{Buffer, BufferMut, Element, Error, ErrorKind, Layout, Op, Result, layout_of};

use crate::agreement::Group;
use crate::worker::Worker;

/// The bytes of each piece of an array that is over the limit, unless the limit is lower.
const PIECE: usize = 32 << 20;

/// Whether C and Fortran order would put the elements in different places.
fn order_matters(layout: &Layout) -> bool {
    !layout.is_empty() && layout.shape().iter().filter(|&&axis| axis > 1).count() > 1
}

impl Worker {
    /// Combines all ranks' `src` into every `dst`, on the host or on GPUs.
    ///
    /// On one node this is the communicator's own call. On several, the array goes into a cached buffer, is
    /// reduced inside the node, crosses the network once a node, and is copied back. One that is more than
    /// the cache has room for goes through in pieces.
    pub fn all_reduce<T: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        op: Op,
        dst: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        if !self.spans_nodes() {
            return self.world.all_reduce(src, dst, op);
        }
        self.make_writable(dst);
        let from = layout_of(src);
        let to = layout_of(dst);
        let orders_differ = order_matters(&from) && order_matters(&to) && from != to;
        let mut checked = Ok(());
        if from.len() != to.len() || orders_differ {
            let message = format!("the source is {from}, the destination {to}");
            checked = Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let layout = if checked.is_err() || order_matters(&from) { from } else { to };
        self.through_cache(&layout, checked, op, dst, |_, range, piece| {
            self.world.copy(src, range, piece, 0)
        })
    }

    /// [`all_reduce`](Self::all_reduce), with the result replacing this rank's input.
    pub fn all_reduce_in_place<T: Element>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        if !self.spans_nodes() {
            return self.world.all_reduce_in_place(buffer, op);
        }
        self.make_writable(buffer);
        let layout = layout_of(buffer);
        self.through_cache(&layout, Ok(()), op, buffer, |buffer, range, piece| {
            self.world.copy(buffer, range, piece, 0)
        })
    }

    /// Writes no elements to `dst`. A copy-on-write array may change its layout when it is first written, so that happens now.
    fn make_writable<T: Element>(&self, dst: &mut (impl BufferMut<T> + ?Sized)) {
        // If this fails, so does a later copy, which tells the other ranks.
        let _ = self.world.copy::<T>(&[], 0..0, dst, 0);
    }

    /// Reduces an array of that `layout` into `dst`, a piece at a time. `checked` is what this rank has found of its
    /// arguments, and `fetch` copies a range of its input to a piece.
    fn through_cache<T: Element, D: BufferMut<T> + ?Sized>(
        &self,
        layout: &Layout,
        checked: Result<()>,
        op: Op,
        dst: &mut D,
        fetch: impl Fn(&D, Range<usize>, &mut [T]) -> Result<()>,
    ) -> Result<()> {
        let world = &self.world;
        let len = layout.len();
        let limit =
            world.all_reduce_scalar(self.cache.borrow().unleased_bytes(&self.node)?, Op::Min)?;
        let room = if len <= limit / size_of::<T>() {
            len
        } else {
            (limit.min(PIECE) / size_of::<T>()).max(1)
        };
        let telling_layout = if order_matters(layout) { Some(layout) } else { None };
        let shape_hash = allcomm_types::digest(telling_layout) as usize;
        let all = Group::world(world);
        let run = || {
            all.all_ok("length", len, checked)?;
            let mut lease =
                all.all_ok("hash of shape and order", shape_hash, self.lease(room.into()))?;
            // A failure to store one piece is told to the others with the fetch of the next.
            let mut stored = Ok(());
            // An empty array still has its element type and operator compared.
            for start in (0..len.max(1)).step_by(room.max(1)) {
                let range = start..len.min(start + room);
                let piece = &mut lease[..range.len()];
                all.all_ok("length", len, stored.and_then(|()| fetch(dst, range, piece)))?;
                world.all_reduce_in_place(piece, op)?;
                stored = world.copy(piece, 0..piece.len(), dst, start);
            }
            stored
        };
        run().map_err(|error| error.during("Worker::all_reduce"))
    }
}
