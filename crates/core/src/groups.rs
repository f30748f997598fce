//! Communicators made from another's ranks.

use allcomm_types::Result;

use crate::communicator::Communicator;

/// Groups. All ranks call these together. A group is independent of its parent: their calls and
/// messages never meet, and either may be dropped first.
impl Communicator {
    /// Another communicator of the same ranks, as a library needs for itself.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.duplicate()?.rank(), world.rank());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn duplicate(&self) -> Result<Self> {
        self.raw.duplicate().map(Self::new)
    }

    /// The ranks that pass the same `color`, numbered in order of `key` and then of rank.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let row = world.split(world.rank() / 4, 0)?;
    /// assert_eq!(row.rank(), world.rank() % 4);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn split(&self, color: usize, key: isize) -> Result<Self> {
        self.raw.split(color, key).map(Self::new)
    }

    /// The ranks on this rank's node.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.split_by_node()?.rank(), world.local_rank());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn split_by_node(&self) -> Result<Self> {
        self.raw.split_by_node().map(Self::new)
    }

    /// The listed `ranks`, numbered by their position in the list; the others get `None`. All ranks
    /// pass the same list.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let last = world.subset(&[world.size() - 1])?;
    /// assert_eq!(last.is_some(), world.rank() == world.size() - 1);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Self>> {
        Ok(self.raw.subset(ranks)?.map(Self::new))
    }
}
