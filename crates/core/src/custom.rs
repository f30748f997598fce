//! All-reduces with a closure as the operator, and those that also give a rank.

use allcomm_engine::raw::{Arguments, Collective, Operation, Operator, OwnedOperator, Raw};
use allcomm_types::{Element, Op, Plain, Result};

use crate::buffer::{Buffer, BufferMut, Owned};
use crate::communicator::Communicator;
use crate::request::Request;

/// Writes the left fold of `sources` by `op` to `dst`, one pass for each source, so that a simple `op` is vectorised.
///
/// # Safety
/// There is a source. Each holds `len` values, and `dst` is disjoint from them and has room for as many.
unsafe fn fold<T: Plain>(op: &impl Fn(T, T) -> T, sources: &[*const u8], dst: *mut T, len: usize) {
    // SAFETY: the caller has promised `len` values at each source and at `dst`, and each index below is less than that.
    let read = |array: *const T, index: usize| unsafe { array.add(index).read_unaligned() };
    // SAFETY: the caller has promised room for `len` values at `dst`, and each index below is less than that.
    let write = |index: usize, value: T| unsafe { dst.add(index).write_unaligned(value) };
    let [first, second, later @ ..] = sources else {
        // SAFETY: the caller has promised one source of `len` values, and as much room at `dst`, apart from it.
        unsafe { sources[0].copy_to_nonoverlapping(dst.cast(), len * size_of::<T>()) };
        return;
    };
    for index in 0..len {
        write(index, op(read(first.cast(), index), read(second.cast(), index)));
    }
    // These passes have a loop of their own, so that the compiler sees that they are in place.
    for source in later {
        for index in 0..len {
            write(index, op(read(dst, index), read(source.cast(), index)));
        }
    }
}

/// The engine's form of `op`. Only the engine calls it, with what a [`Closure`](allcomm_engine::raw::Closure) is promised.
fn untyped<T: Plain>(op: impl Fn(T, T) -> T) -> impl Fn(&[*const u8], *mut u8, usize) {
    // SAFETY: the engine passes a source for each rank, each with `len` values, and room for as many apart from them.
    move |sources, dst, len| unsafe { fold(&op, sources, dst.cast(), len) }
}

/// The arguments of an all-reduce with [`Op::Max`] or [`Op::Min`] that also gives ranks.
fn with_rank_arguments<'a, T: Element>(op: Op, src: Raw<'a>, dst: Raw<'a>) -> Arguments<'a> {
    let collective = if op == Op::Max { Collective::MaxWithRank } else { Collective::MinWithRank };
    Arguments::new::<T>(collective, Some(src), dst).op(op)
}

/// All-reduces of host arrays with other operators than an [`Op`].
impl Communicator {
    /// # Safety
    /// `src` came from the `raw` of a buffer of `T` and `dst` from a `raw_mut`, and both are still borrowed.
    unsafe fn with_closure<T: Plain>(
        &self,
        src: Option<Raw>,
        dst: Raw,
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let arguments = Arguments::new::<T>(Collective::AllReduceWith, src, dst);
        // SAFETY: the caller's borrows lend the buffers, and the closure needs only what the engine promises it.
        unsafe { self.raw.custom(arguments, Operator::Closure(&untyped(op))) }
    }

    /// [`all_reduce`](Self::all_reduce) with a closure, on any [`Plain`] type. Each result is `op(op(x0, x1), x2)` and so on, in rank
    /// order, so `op` need be neither commutative nor associative.
    ///
    /// Any rank may compute any result, so all must pass the same function, which can't be checked. If it panics on any
    /// rank, every rank gets an error, `dst` may be partly written, and the communicator still works. It can't make a
    /// collective on the same communicator: being `Sync` rules that out, but for a [`Grid`](crate::Grid)'s halo, which is refused.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mine = [[world.rank(); 2]];
    /// let mut range = [[0; 2]];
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
        // SAFETY: the buffers describe themselves here, and are borrowed until this returns.
        unsafe { self.with_closure(Some(src.raw()), dst.raw_mut(), op) }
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
        // SAFETY: the buffer describes itself here, and is borrowed until this returns.
        unsafe { self.with_closure(None, buffer.raw_mut(), op) }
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
        self.all_reduce_in_place_with(&mut value, op)?;
        Ok(value[0])
    }

    fn with_rank<T: Element>(
        &self,
        op: Op,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        ranks: &mut [usize],
    ) -> Result<()> {
        let arguments = with_rank_arguments::<T>(op, src.raw(), dst.raw_mut());
        let operator = Operator::WithRanks { address: ranks.as_mut_ptr(), len: ranks.len() };
        // SAFETY: the buffers have just described themselves, and like the ranks are borrowed until this returns.
        unsafe { self.raw.custom(arguments, operator) }
    }

    /// The greatest of the ranks' values, and the lowest rank that has it. As for [`Op::Max`], a NaN wins, and +0 beats -0.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (speed, rank) = world.max_with_rank(world.rank() as f64)?;
    /// assert_eq!(rank, world.size() - 1);
    /// assert_eq!(speed, rank as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn max_with_rank<T: Element>(&self, value: T) -> Result<(T, usize)> {
        let mut best = [value];
        let mut rank = [0];
        self.max_with_rank_by_element(&[value], &mut best, &mut rank)?;
        Ok((best[0], rank[0]))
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
        self.min_with_rank_by_element(&[value], &mut best, &mut rank)?;
        Ok((best[0], rank[0]))
    }

    /// [`max_with_rank`](Self::max_with_rank) of each element of `src`, into `dst` and, in memory order, `ranks`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut highest = [0; 2];
    /// let mut ranks = [9; 2];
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
        self.with_rank(Op::Max, src, dst, ranks)
    }

    /// [`min_with_rank`](Self::min_with_rank) of each element of `src`, into `dst` and, in memory order, `ranks`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut nearest = [0.0; 2];
    /// let mut owners = [9; 2];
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
        self.with_rank(Op::Min, src, dst, ranks)
    }
}

/// The non-blocking forms of those all-reduces. A closure may run on another thread.
impl Communicator {
    /// # Safety
    /// `src` came from the `raw` of an [`Owned`] buffer of `T` and `dst` from a `raw_mut`, and the operation's request will
    /// own both.
    unsafe fn start_with_closure<T: Plain>(
        &self,
        src: Option<Raw>,
        dst: Raw,
        op: impl Fn(T, T) -> T + Send + 'static,
    ) -> Operation {
        let arguments = Arguments::new::<T>(Collective::AllReduceWith, src, dst);
        // SAFETY: the request lends the buffers to its operation. The closure is `Send`, and needs only what the engine
        // promises it.
        unsafe { self.raw.start_custom(arguments, OwnedOperator::Closure(Box::new(untyped(op)))) }
    }

    /// The non-blocking form of [`all_reduce_with`](Self::all_reduce_with).
    pub fn start_all_reduce_with<T: Plain, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
        &self,
        src: S,
        dst: D,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Request<(S, D)> {
        Request::new((src, dst), |(src, dst)| {
            // SAFETY: the buffers describe themselves here, and the request owns them.
            unsafe { self.start_with_closure(Some(S::raw(src)), D::raw_mut(dst), op) }
        })
    }

    /// The non-blocking form of [`all_reduce_in_place_with`](Self::all_reduce_in_place_with).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_all_reduce_in_place_with(vec![3e200], f64::hypot);
    /// assert!(request.wait()?[0].is_finite());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_all_reduce_in_place_with<T: Plain, B: Owned<T> + BufferMut<T>>(
        &self,
        buffer: B,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Request<B> {
        // SAFETY: the buffer describes itself here, and the request owns it.
        Request::new(buffer, |buffer| unsafe {
            self.start_with_closure(None, B::raw_mut(buffer), op)
        })
    }

    fn start_with_rank<T: Element, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
        &self,
        op: Op,
        src: S,
        dst: D,
        ranks: Vec<usize>,
    ) -> Request<(S, D, Vec<usize>)> {
        Request::new((src, dst, ranks), |(src, dst, ranks)| {
            let arguments = with_rank_arguments::<T>(op, S::raw(src), D::raw_mut(dst));
            let operator =
                OwnedOperator::WithRanks { address: ranks.as_mut_ptr(), len: ranks.len() };
            // SAFETY: the buffers have just described themselves, and the request owns them and the ranks.
            unsafe { self.raw.start_custom(arguments, operator) }
        })
    }

    /// The non-blocking form of [`max_with_rank_by_element`](Self::max_with_rank_by_element).
    pub fn start_max_with_rank_by_element<T: Element, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
        &self,
        src: S,
        dst: D,
        ranks: Vec<usize>,
    ) -> Request<(S, D, Vec<usize>)> {
        self.start_with_rank(Op::Max, src, dst, ranks)
    }

    /// The non-blocking form of [`min_with_rank_by_element`](Self::min_with_rank_by_element).
    pub fn start_min_with_rank_by_element<T: Element, S: Owned<T>, D: Owned<T> + BufferMut<T>>(
        &self,
        src: S,
        dst: D,
        ranks: Vec<usize>,
    ) -> Request<(S, D, Vec<usize>)> {
        self.start_with_rank(Op::Min, src, dst, ranks)
    }
}
