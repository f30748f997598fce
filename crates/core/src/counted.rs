//! The collectives whose receivers don't know the counts.

use allcomm_engine::raw::{Arguments, Collective, Parts, Receiver, Sent};
use allcomm_types::{Plain, Result};

use crate::buffer::{Buffer, BufferMut, Owned, Wrapper, Writable};
use crate::communicator::Communicator;
use crate::request::{Request, ValueCell};
use crate::room::Room;

/// What came to a rank, and the number of elements from each sender.
type Arrived<A> = (A, Vec<usize>);

/// What came to a rank, and a pair of a rank and a count for each sender that sent anything.
type ArrivedSparse<A> = (A, Vec<(usize, usize)>);

/// The request of a call on a source `B`, whose blocking form returns a `V`.
type RequestOf<B, V> = Request<B, (B, V)>;

/// The result on a rank that receives, in a call in which all do.
fn on_any_rank<A>(arrived: Option<Arrived<A>>) -> Arrived<A> {
    arrived.expect("all ranks receive")
}

/// Replaces a count for each rank with a pair for each that sent anything.
fn without_zeros<A>(arrived: Arrived<A>) -> ArrivedSparse<A> {
    let (array, counts) = arrived;
    (array, counts.into_iter().enumerate().filter(|&(_, count)| count > 0).collect())
}

/// It allocates the result of a started call, and leaves that for the request.
struct ArrayReceiver<T, A> {
    /// It is `None` for a source on a GPU, which the engine refuses.
    wrapper: Option<Wrapper<T, A>>,
    room: Option<Room<T>>,
    cell: ValueCell<Option<Arrived<A>>>,
}

impl<T: Plain, A: BufferMut<T> + Send + 'static> Receiver for ArrayReceiver<T, A> {
    const CAN_FAIL: bool = false;

    fn allocate(&mut self, len: usize) -> Result<*mut u8> {
        Ok(self.room.insert(Room::new(len)?).as_mut_ptr().cast())
    }

    fn finish(self, counts: Vec<usize>) -> Result<()> {
        let wrap = self.wrapper.expect("the source is on the host");
        // SAFETY: the engine finishes a receiver once the parts, which fill its room, have come.
        self.cell.put(self.room.map(|room| (unsafe { room.filled(wrap) }, counts)));
        Ok(())
    }
}

/// Collectives that return what came, and how much from whom. The parts lie in rank order in a new flat array, where the input
/// lives; see [`Buffer::Array`]. Elements count in memory order.
///
/// Inputs with several axes may differ only in the slowest: rows of 3 and rows of 4 are a
/// [`Mismatch`](crate::ErrorKind::Mismatch). A flat or empty input goes with any.
impl Communicator {
    /// Makes a blocking call of this kind. It gives `None` on a rank that doesn't receive.
    fn counted_to<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        collective: Collective,
        root: Option<usize>,
        src: &B,
        sent: Sent,
    ) -> Result<Option<Arrived<B::Array>>> {
        let raw = src.raw();
        let arguments = Arguments { root, ..Arguments::new::<T>(collective, Some(raw), raw) };
        let Some(wrap) = src.wrapper_like() else {
            let mut array = None;
            let mut allocate =
                |len: usize| Ok(array.insert(src.allocate_like(len.into())?).raw_mut().address);
            // SAFETY: the source has just described itself, and is borrowed. The new array is on the same GPU and stream.
            let counts = unsafe { self.raw.counted(arguments, sent, &mut allocate) }?;
            return Ok(array.map(|array| (array, counts)));
        };
        let mut room = None;
        let mut allocate = |len| Ok(room.insert(Room::<T>::new(len)?).as_mut_ptr().cast());
        // SAFETY: the source has just described itself, and is borrowed. The room is on the host too, and outlives the call.
        let counts = unsafe { self.raw.counted(arguments, sent, &mut allocate) }?;
        // SAFETY: the call has succeeded, and its parts fill the room.
        Ok(room.map(|room| (unsafe { room.filled(wrap) }, counts)))
    }

    /// Gives every rank all the ranks' `part`s, which may have any lengths, and those lengths.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (all, counts) = world.all_gather_counted(&vec![0.5; world.rank() + 1])?;
    /// assert_eq!(all.len(), counts.iter().sum());
    /// assert_eq!(counts[0], 1);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_counted<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        part: &B,
    ) -> Result<(B::Array, Vec<usize>)> {
        self.counted_to(Collective::AllGatherCounted, None, part, Sent::Whole).map(on_any_rank)
    }

    /// [`all_gather_counted`](Self::all_gather_counted), to `root` alone. The other ranks get `None`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// if let Some((hits, counts)) = world.gather_counted(&vec![7u8; world.rank()], 0)? {
    ///     assert!(counts.into_iter().eq(0..world.size()) && hits.iter().all(|&hit| hit == 7));
    /// }
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn gather_counted<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        part: &B,
        root: usize,
    ) -> Result<Option<(B::Array, Vec<usize>)>> {
        self.counted_to(Collective::GatherCounted, Some(root), part, Sent::Whole)
    }

    /// Sends part `r` of `sent` to rank `r`. Returns what came, and the count from each rank.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let counts = Vec::from_iter(1..=world.size());
    /// let src = vec![[1.0, 0.0, 0.0]; counts.iter().sum()];
    /// let (_arrived, counts) = world.all_to_all_counted(&src, allcomm::Parts::packed(&counts))?;
    /// assert_eq!(counts, vec![world.rank() + 1; world.size()]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_to_all_counted<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        src: &B,
        sent: Parts,
    ) -> Result<(B::Array, Vec<usize>)> {
        self.counted_to(Collective::AllToAllCounted, None, src, Sent::Parts(sent)).map(on_any_rank)
    }

    /// [`all_to_all_counted`](Self::all_to_all_counted) for ranks with few partners. `to` has a rank and a count for each part of
    /// `src` in turn, and names no rank twice. It returns what came, and such a pair for each rank that sent anything.
    ///
    /// Between nodes a rank sends one message to each partner, and `4 log2 P` short ones.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let next = (world.rank() + 1) % world.size();
    /// let (arrived, from) = world.all_to_all_sparse(&[world.rank(); 3], &[(next, 3)])?;
    /// assert_eq!(from, [(arrived[0], 3)]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_to_all_sparse<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        src: &B,
        to: &[(usize, usize)],
    ) -> Result<ArrivedSparse<B::Array>> {
        let arrived = self.counted_to(Collective::AllToAllSparse, None, src, Sent::Sparse(to))?;
        Ok(without_zeros(on_any_rank(arrived)))
    }
}

/// The non-blocking forms of those collectives. Their requests give back the source, and what the blocking form returns.
///
/// They take host arrays: on a GPU the result would have to be allocated on a stream that the program is using meanwhile.
impl Communicator {
    /// Starts a call of this kind, whose request gives the `value` that is made of what has come.
    fn start_counted<T: Plain, B: Owned<T>, V: 'static>(
        &self,
        collective: Collective,
        root: Option<usize>,
        src: B,
        sent: Sent,
        value: fn(Option<Arrived<B::Array>>) -> V,
    ) -> RequestOf<B, V> {
        let start = |src: &mut B, cell| {
            let raw = B::raw(src);
            let arguments = Arguments { root, ..Arguments::new::<T>(collective, Some(raw), raw) };
            let receiver = ArrayReceiver { wrapper: B::wrapper_like(src), room: None, cell };
            // SAFETY: the source has just described itself, and the request owns it. The receiver keeps the array that it
            // allocates, and doesn't read it until it is finished.
            unsafe { self.raw.start_counted(arguments, sent, receiver) }
        };
        Request::with_value(src, start, move |src, arrived| (src, value(arrived)))
    }

    /// The non-blocking form of [`all_gather_counted`](Self::all_gather_counted).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_all_gather_counted(vec![0.5; world.rank() + 1]);
    /// let (_part, (all, counts)) = request.wait()?;
    /// assert_eq!(all.len(), counts.iter().sum());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_all_gather_counted<T: Plain, B: Owned<T>>(
        &self,
        part: B,
    ) -> RequestOf<B, Arrived<B::Array>> {
        self.start_counted(Collective::AllGatherCounted, None, part, Sent::Whole, on_any_rank)
    }

    /// The non-blocking form of [`gather_counted`](Self::gather_counted).
    pub fn start_gather_counted<T: Plain, B: Owned<T>>(
        &self,
        part: B,
        root: usize,
    ) -> RequestOf<B, Option<Arrived<B::Array>>> {
        self.start_counted(Collective::GatherCounted, Some(root), part, Sent::Whole, |arrived| {
            arrived
        })
    }

    /// The non-blocking form of [`all_to_all_counted`](Self::all_to_all_counted).
    pub fn start_all_to_all_counted<T: Plain, B: Owned<T>>(
        &self,
        src: B,
        sent: Parts,
    ) -> RequestOf<B, Arrived<B::Array>> {
        self.start_counted(Collective::AllToAllCounted, None, src, Sent::Parts(sent), on_any_rank)
    }

    /// The non-blocking form of [`all_to_all_sparse`](Self::all_to_all_sparse).
    pub fn start_all_to_all_sparse<T: Plain, B: Owned<T>>(
        &self,
        src: B,
        to: &[(usize, usize)],
    ) -> RequestOf<B, ArrivedSparse<B::Array>> {
        let value = |arrived| without_zeros(on_any_rank(arrived));
        self.start_counted(Collective::AllToAllSparse, None, src, Sent::Sparse(to), value)
    }
}
