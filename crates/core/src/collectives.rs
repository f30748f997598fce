//! The blocking collectives, as users call them.

use allcomm_engine::raw::{Arguments, Collective};
use allcomm_types::{Op, Plain, Reducible, Result};

use crate::buffer::{Buffer, BufferMut};
use crate::communicator::Communicator;

impl Communicator {
    /// The arguments' source came from `raw`, and their destination from `raw_mut`.
    pub(crate) fn collective(&self, arguments: Arguments) -> Result<()> {
        // SAFETY: a buffer describes itself, and is borrowed for as long as its description.
        unsafe { self.raw.collective(arguments) }
    }

    /// Combines the ranks' `src` element by element, and gives every rank the result in `dst`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (mine, mut total) = ([1.0, 2.0], [0.0; 2]);
    /// world.all_reduce(&mine, &mut total, allcomm::Op::Sum)?;
    /// assert_eq!(total[1], 2.0 * world.size() as f64);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce<T: Reducible>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.collective(
            Arguments::new::<T>(Collective::AllReduce, Some(src.raw()), dst.raw_mut()).op(op),
        )
    }

    /// [`all_reduce`](Self::all_reduce), with the result replacing this rank's input.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut highest = vec![world.rank(); 3];
    /// world.all_reduce_in_place(&mut highest, allcomm::Op::Max)?;
    /// assert_eq!(highest, [world.size() - 1; 3]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_in_place<T: Reducible>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.collective(Arguments::new::<T>(Collective::AllReduce, None, buffer.raw_mut()).op(op))
    }

    /// [`all_reduce`](Self::all_reduce) of one value.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.all_reduce_scalar(1, allcomm::Op::Sum)?, world.size());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_reduce_scalar<T: Reducible>(&self, value: T, op: Op) -> Result<T> {
        let mut value = [value];
        self.all_reduce_in_place(&mut value, op).map(|()| value[0])
    }

    /// Gives every rank all the ranks' `part`s, in rank order. `whole` is `size` times as long.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut ranks = vec![0; world.size()];
    /// world.all_gather(&[world.rank()], &mut ranks)?;
    /// assert!(ranks.into_iter().eq(0..world.size()));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather<T: Plain>(
        &self,
        part: &(impl Buffer<T> + ?Sized),
        whole: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.collective(Arguments::new::<T>(
            Collective::AllGather,
            Some(part.raw()),
            whole.raw_mut(),
        ))
    }

    /// [`all_gather`](Self::all_gather), with this rank's part already at its place in `whole`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut ones = vec![0u8; world.size()];
    /// ones[world.rank()] = 1;
    /// world.all_gather_in_place(&mut ones)?;
    /// assert!(ones.iter().all(|&one| one == 1));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_in_place<T: Plain>(
        &self,
        whole: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.collective(Arguments::new::<T>(Collective::AllGather, None, whole.raw_mut()))
    }

    /// Combines the ranks' `whole` element by element, and gives rank `r` the `r`th of `size` equal
    /// parts of the result.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (whole, mut part) = (vec![1; 2 * world.size()], [0; 2]);
    /// world.reduce_scatter(&whole, &mut part, allcomm::Op::Sum)?;
    /// assert_eq!(part, [world.size(); 2]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn reduce_scatter<T: Reducible>(
        &self,
        whole: &(impl Buffer<T> + ?Sized),
        part: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        self.collective(
            Arguments::new::<T>(Collective::ReduceScatter, Some(whole.raw()), part.raw_mut())
                .op(op),
        )
    }

    /// Copies `root`'s `buffer` to every other rank's.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut grid = if world.rank() == 0 { [64, 64, 32] } else { [0; 3] };
    /// world.broadcast(&mut grid, 0)?;
    /// assert_eq!(grid, [64, 64, 32]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn broadcast<T: Plain>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.collective(
            Arguments::new::<T>(Collective::Broadcast, None, buffer.raw_mut()).root(root),
        )
    }

    /// [`all_reduce`](Self::all_reduce), with the result going to `root` alone. The other ranks' `dst`
    /// is not looked at, and may be empty.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut total = vec![0; if world.rank() == 0 { 2 } else { 0 }];
    /// world.reduce(&[1, 2], &mut total, allcomm::Op::Sum, 0)?;
    /// assert!(world.rank() != 0 || total[1] == 2 * world.size());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn reduce<T: Reducible>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
        root: usize,
    ) -> Result<()> {
        let arguments = Arguments::new::<T>(Collective::Reduce, Some(src.raw()), dst.raw_mut());
        self.collective(arguments.op(op).root(root))
    }

    /// [`reduce`](Self::reduce), with the result replacing the root's input. The others keep theirs.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut hits = [1];
    /// world.reduce_in_place(&mut hits, allcomm::Op::Sum, 0)?;
    /// assert_eq!(hits[0], if world.rank() == 0 { world.size() } else { 1 });
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn reduce_in_place<T: Reducible>(
        &self,
        buffer: &mut (impl BufferMut<T> + ?Sized),
        op: Op,
        root: usize,
    ) -> Result<()> {
        let arguments = Arguments::new::<T>(Collective::Reduce, None, buffer.raw_mut());
        self.collective(arguments.op(op).root(root))
    }

    /// [`reduce`](Self::reduce) of one value. Ranks other than `root` get `None`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// if let Some(lowest) = world.reduce_scalar(world.rank(), allcomm::Op::Min, 0)? {
    ///     assert_eq!((world.rank(), lowest), (0, 0));
    /// }
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn reduce_scalar<T: Reducible>(&self, value: T, op: Op, root: usize) -> Result<Option<T>> {
        let mut value = [value];
        self.reduce_in_place(&mut value, op, root)
            .map(|()| (self.rank() == root).then_some(value[0]))
    }

    /// [`all_gather`](Self::all_gather), to `root` alone. The other ranks' `whole` is not looked at, and
    /// may be empty.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut ranks = vec![0; if world.rank() == 0 { world.size() } else { 0 }];
    /// world.gather(&[world.rank()], &mut ranks, 0)?;
    /// assert!(ranks.is_sorted());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn gather<T: Plain>(
        &self,
        part: &(impl Buffer<T> + ?Sized),
        whole: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let arguments = Arguments::new::<T>(Collective::Gather, Some(part.raw()), whole.raw_mut());
        self.collective(arguments.root(root))
    }

    /// Gives rank `r` the `r`th of `size` equal parts of `root`'s `whole`. The other ranks' `whole` is not
    /// looked at, and may be empty.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (tasks, mut mine) = (Vec::from_iter(0..world.size()), [0]);
    /// world.scatter(&tasks, &mut mine, 0)?;
    /// assert_eq!(mine, [world.rank()]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn scatter<T: Plain>(
        &self,
        whole: &(impl Buffer<T> + ?Sized),
        part: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let arguments = Arguments::new::<T>(Collective::Scatter, Some(whole.raw()), part.raw_mut());
        self.collective(arguments.root(root))
    }

    /// Cuts both buffers into `size` equal parts. Part `r` of `src` goes to rank `r`, and part `r` of `dst`
    /// comes from it.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (src, mut dst) = (vec![world.rank(); world.size()], vec![0; world.size()]);
    /// world.all_to_all(&src, &mut dst)?;
    /// assert!(dst.into_iter().eq(0..world.size()));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_to_all<T: Plain>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        dst: &mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        self.collective(Arguments::new::<T>(Collective::AllToAll, Some(src.raw()), dst.raw_mut()))
    }

    /// Returns once every rank has called it. It doesn't wait for any stream.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// world.barrier()?;
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn barrier(&self) -> Result<()> {
        self.raw.barrier()
    }
}
