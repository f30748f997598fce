//! The collectives whose receivers don't know the counts.

use allcomm_engine::raw::{Arguments, Collective, Parts, Place, Sent};
use allcomm_types::{Datatype, Plain, Result};

use crate::buffer::{Buffer, Writable};
use crate::communicator::Communicator;

/// Collectives that return what came, and how much from whom. The parts lie in rank order in a new flat array, where the input
/// lives; see [`Buffer::Array`]. Elements count in memory order.
///
/// Inputs with several axes may differ only in the slowest: rows of 3 and rows of 4 are a
/// [`Mismatch`](crate::ErrorKind::Mismatch). A flat or empty input goes with any.
impl Communicator {
    /// `None` on a rank that doesn't receive.
    pub(crate) fn counted<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        (collective, root): (Collective, Option<usize>),
        src: &B,
        sent: Sent,
    ) -> Result<Option<(B::Array, Vec<usize>)>> {
        let raw = src.raw();
        let mut received = None;
        let arguments = Arguments { root, ..Arguments::new::<T>(collective, Some(raw), raw) };
        let mut allocate =
            |len: usize| Ok(received.insert(src.allocate_like(len.into())?).raw_mut().address);
        // SAFETY: the source describes itself and is borrowed. The new array is like it, and nothing reads that until it is repaired.
        let counts = unsafe { self.raw.counted(arguments, sent, &mut allocate) }?;
        if let Some(raw) =
            received.as_mut().map(B::Array::raw_mut).filter(|raw| raw.place == Place::Host)
        {
            // SAFETY: it describes itself.
            unsafe { Datatype::of::<T>().repair(raw.address, raw.len) };
        }
        Ok(received.map(|array| (array, counts)))
    }

    /// Gives every rank all the ranks' `part`s, which may have any lengths, and those lengths.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (all, counts) = world.all_gather_counted(&vec![0.5; world.rank() + 1])?;
    /// assert_eq!((all.len(), counts[0]), (counts.iter().sum(), 1));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_counted<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        part: &B,
    ) -> Result<(B::Array, Vec<usize>)> {
        Ok(self
            .counted((Collective::AllGatherCounted, None), part, Sent::Whole)?
            .expect("all ranks receive"))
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
        self.counted((Collective::GatherCounted, Some(root)), part, Sent::Whole)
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
        Ok(self
            .counted((Collective::AllToAllCounted, None), src, Sent::Parts(sent))?
            .expect("all ranks receive"))
    }

    /// [`all_to_all_counted`](Self::all_to_all_counted) for ranks with few partners. `to` has a rank and a count for each part of
    /// `src` in turn, and names no rank twice. It returns what came, and such a pair for each rank that sent anything.
    ///
    /// Between nodes a rank sends one message to each partner, and `4 log2 P` short ones.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (rank, size) = (world.rank(), world.size());
    /// let (arrived, from) = world.all_to_all_sparse(&[rank; 3], &[((rank + 1) % size, 3)])?;
    /// assert_eq!(from, [(arrived[0], 3)]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    #[expect(clippy::type_complexity, reason = "a name for the pairs would hide what they are")]
    pub fn all_to_all_sparse<T: Plain, B: Buffer<T> + ?Sized>(
        &self,
        src: &B,
        to: &[(usize, usize)],
    ) -> Result<(B::Array, Vec<(usize, usize)>)> {
        let (received, counts) = self
            .counted((Collective::AllToAllSparse, None), src, Sent::Sparse(to))?
            .expect("all ranks receive");
        Ok((received, counts.into_iter().enumerate().filter(|part| part.1 > 0).collect()))
    }
}
