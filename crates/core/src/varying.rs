//! The collectives whose parts differ in length.

use allcomm_engine::raw::{Arguments, Collective, Parts};
use allcomm_types::{Plain, Result};

use crate::buffer::{Buffer, BufferMut};
use crate::communicator::Communicator;

/// Collectives with a count for each rank. Senders' and receivers' counts are compared before anything
/// is written. Counts and offsets are of elements, in memory order.
///
/// If any source has several axes, all arrays that have several may differ only in the slowest, and a rank that passes two
/// such arrays must cut them into whole rows. A flat or empty array goes with any.
impl Communicator {
    fn varying(&self, arguments: Arguments, parts: [Option<Parts>; 2]) -> Result<()> {
        // SAFETY: a buffer describes itself, and is borrowed for as long as its description.
        unsafe { self.raw.varying(arguments, parts) }
    }

    /// [`all_to_all`](Self::all_to_all), with part `r` of `sent` going to rank `r`, and part `r` of
    /// `received` coming from it.
    ///
    /// ```
    /// # use allcomm::Parts;
    /// # let world = allcomm::init()?;
    /// // Rank r gets r + 1 elements from each rank.
    /// let (sent, received) = (Vec::from_iter(1..=world.size()), vec![world.rank() + 1; world.size()]);
    /// let (src, mut dst) = (vec![1.0; sent.iter().sum()], vec![0.0; received.iter().sum()]);
    /// world.all_to_all_varying(&src, Parts::packed(&sent), &mut dst, Parts::packed(&received))?;
    /// assert!(dst.iter().all(|&value| value == 1.0));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_to_all_varying<T: Plain>(
        &self,
        src: &(impl Buffer<T> + ?Sized),
        sent: Parts,
        dst: &mut (impl BufferMut<T> + ?Sized),
        received: Parts,
    ) -> Result<()> {
        let collective = Collective::AllToAllVarying;
        let arguments = Arguments::new::<T>(collective, Some(src.raw()), dst.raw_mut());
        self.varying(arguments, [Some(sent), Some(received)])
    }

    /// [`all_gather`](Self::all_gather), with each rank's `part` going to its place among `parts`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (particles, mut counts) = (vec![0.5; world.rank() + 2], vec![0; world.size()]);
    /// world.all_gather(&[particles.len()], &mut counts)?;
    /// let mut all = vec![0.0; counts.iter().sum()];
    /// world.all_gather_varying(&particles, &mut all, allcomm::Parts::packed(&counts))?;
    /// assert!(all.iter().all(|&value| value == 0.5));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_varying<T: Plain>(
        &self,
        part: &(impl Buffer<T> + ?Sized),
        whole: &mut (impl BufferMut<T> + ?Sized),
        parts: Parts,
    ) -> Result<()> {
        let collective = Collective::AllGatherVarying;
        let arguments = Arguments::new::<T>(collective, Some(part.raw()), whole.raw_mut());
        self.varying(arguments, [None, Some(parts)])
    }

    /// [`gather`](Self::gather), with each rank's `part` going to its place among `parts`. Only the
    /// root's `whole` and `parts` are looked at.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let (counts, offsets) = (vec![1; world.size()], Vec::from_iter((0..world.size()).map(|r| 2 * r)));
    /// let mut whole = vec![-1; 2 * world.size()];
    /// world.gather_varying(&[7], &mut whole, allcomm::Parts::new(&counts, &offsets), 0)?;
    /// assert!(world.rank() != 0 || whole[..2] == [7, -1]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn gather_varying<T: Plain>(
        &self,
        part: &(impl Buffer<T> + ?Sized),
        whole: &mut (impl BufferMut<T> + ?Sized),
        parts: Parts,
        root: usize,
    ) -> Result<()> {
        let collective = Collective::GatherVarying;
        let arguments = Arguments::new::<T>(collective, Some(part.raw()), whole.raw_mut());
        self.varying(arguments.root(root), [None, Some(parts)])
    }

    /// [`scatter`](Self::scatter), with each rank getting its own of `parts`, which must be as long as
    /// its `part`. Only the root's `whole` and `parts` are looked at.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let counts = Vec::from_iter(1..=world.size());
    /// let (whole, mut part) = (vec![3u8; counts.iter().sum()], vec![0; world.rank() + 1]);
    /// world.scatter_varying(&whole, allcomm::Parts::packed(&counts), &mut part, 0)?;
    /// assert_eq!(part[0], 3);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn scatter_varying<T: Plain>(
        &self,
        whole: &(impl Buffer<T> + ?Sized),
        parts: Parts,
        part: &mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let collective = Collective::ScatterVarying;
        let arguments = Arguments::new::<T>(collective, Some(whole.raw()), part.raw_mut());
        self.varying(arguments.root(root), [Some(parts), None])
    }
}
