//! All-reduces with a closure as the operator, and those that also give a rank.

use allcomm_engine::raw::{Arguments, Collective, Operator, Raw};
use allcomm_types::{Element, Op, Plain, Result};

use crate::buffer::{Buffer, BufferMut};
use crate::communicator::Communicator;

/// Writes the left fold of `sources` by `op` to `dst`, one pass for each source, so that a simple `op` is vectorised.
///
/// # Safety
/// There is a source. Each holds `len` values, and `dst` is disjoint from them and has room for as many.
unsafe fn fold<T: Plain>(op: &impl Fn(T, T) -> T, sources: &[*const u8], dst: *mut T, len: usize) {
    let left = sources[0].cast::<T>();
    // SAFETY: the caller's promise.
    unsafe {
        if sources.len() == 1 {
            sources[0].copy_to_nonoverlapping(dst.cast(), len * size_of::<T>());
        }
        for (pass, right) in sources[1..].iter().enumerate() {
            let right = |index| right.cast::<T>().add(index).read_unaligned();
            // Two loops, so that the compiler sees that the later ones are in place.
            match pass {
                0 => (0..len).for_each(|at| {
                    dst.add(at).write_unaligned(op(left.add(at).read_unaligned(), right(at)));
                }),
                _ => (0..len).for_each(|at| {
                    dst.add(at).write_unaligned(op(dst.add(at).read_unaligned(), right(at)));
                }),
            }
        }
    }
}

/// All-reduces of host arrays with other operators than an [`Op`].
impl Communicator {
    fn with_closure<T: Plain>(
        &self,
        src: Option<Raw>,
        dst: Raw,
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        // SAFETY: the engine passes what a `Closure` is promised, and the buffers describe themselves and are borrowed.
        unsafe {
            let fold =
                |sources: &[*const u8], dst: *mut u8, len| fold(&op, sources, dst.cast(), len);
            self.raw.custom(
                Arguments::new::<T>(Collective::AllReduceWith, src, dst),
                Operator::Closure(&fold),
            )
        }
    }

    /// [`all_reduce`](Self::all_reduce) with a closure, on any [`Plain`] type. Each result is `op(op(x0, x1), x2)` and so on, in rank
    /// order, so `op` need be neither commutative nor associative.
    ///
    /// Any rank may compute any result, so all must pass the same function, which can't be checked. If it panics on any
    /// rank, every rank gets an error, `dst` may be partly written, and the communicator still works. It is `Sync` so that it can't
    /// use the communicator.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (mine, mut range) = ([[world.rank(); 2]], [[0; 2]]);
    /// world.all_reduce_with(&mine, &mut range, |a, b| [a[0].min(b[0]), a[1].max(b[1])])?;
    /// assert_eq!(range, [[0, world.size() - 1]]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_with<T: Plain>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.with_closure(Some(src.raw()), dst.raw_mut(), op)
    }

    /// [`all_reduce_with`](Self::all_reduce_with), with the result replacing this rank's input.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut counts = vec![200u8; 3];
    /// world.all_reduce_in_place_with(&mut counts, u8::saturating_add)?;
    /// assert_eq!(counts[0], if world.size() == 1 { 200 } else { 255 });
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_in_place_with<T: Plain>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.with_closure(None, buffer.raw_mut(), op)
    }

    /// [`all_reduce_with`](Self::all_reduce_with) of one value.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let norm = world.all_reduce_scalar_with(3e200, f64::hypot)?;
    /// assert!(norm.is_finite());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_scalar_with<T: Plain>(
        &self,
        value: T,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<T> {
        let mut value = [value];
        self.all_reduce_in_place_with(&mut value, op).map(|()| value[0])
    }

    fn with_rank<T: Element>(&self, op: Op, src: Raw, dst: Raw, ranks: &mut [usize]) -> Result<()> {
        let collective =
            if op == Op::Max { Collective::MaxWithRank } else { Collective::MinWithRank };
        let arguments = Arguments::new::<T>(collective, Some(src), dst).op(op);
        // SAFETY: the buffers describe themselves, and like the ranks are borrowed.
        unsafe { self.raw.custom(arguments, Operator::WithRank(ranks.as_mut_ptr(), ranks.len())) }
    }

    /// The greatest of the ranks' values, and the lowest rank that has it. As for [`Op::Max`], a NaN wins, and +0 beats -0.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (speed, rank) = world.max_with_rank(world.rank() as f64)?;
    /// assert_eq!((speed as usize, rank), (world.size() - 1, world.size() - 1));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn max_with_rank<T: Element>(&self, value: T) -> Result<(T, usize)> {
        let mut best = [value];
        let mut rank = [0];
        self.max_with_rank_by_element(&[value], &mut best, &mut rank).map(|()| (best[0], rank[0]))
    }

    /// The least of the ranks' values, and the lowest rank that has it. As for [`Op::Min`], a NaN wins, and -0 beats +0.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.min_with_rank(0.01)?, (0.01, 0));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn min_with_rank<T: Element>(&self, value: T) -> Result<(T, usize)> {
        let mut best = [value];
        let mut rank = [0];
        self.min_with_rank_by_element(&[value], &mut best, &mut rank).map(|()| (best[0], rank[0]))
    }

    /// [`max_with_rank`](Self::max_with_rank) of each element of `src`, into `dst` and, in memory order, `ranks`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (mut highest, mut ranks) = ([0; 2], [9; 2]);
    /// world.max_with_rank_by_element(&[7, world.rank()], &mut highest, &mut ranks)?;
    /// assert_eq!(ranks, [0, world.size() - 1]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn max_with_rank_by_element<T: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        ranks: &mut [usize],
    ) -> Result<()> {
        self.with_rank::<T>(Op::Max, src.raw(), dst.raw_mut(), ranks)
    }

    /// [`min_with_rank`](Self::min_with_rank) of each element of `src`, into `dst` and, in memory order, `ranks`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (mut nearest, mut owners) = ([0.0; 2], [9; 2]);
    /// world.min_with_rank_by_element(&[0.5, -(world.rank() as f32)], &mut nearest, &mut owners)?;
    /// assert_eq!(owners, [0, world.size() - 1]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn min_with_rank_by_element<T: Element>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        ranks: &mut [usize],
    ) -> Result<()> {
        self.with_rank::<T>(Op::Min, src.raw(), dst.raw_mut(), ranks)
    }
}
