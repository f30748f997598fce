//! Communicators made from another's ranks.
//!
//! A group takes its settings, GPU and knowledge of the nodes from its parent, and sets up its
//! routes at its first call. Until then it holds little more than an MPI communicator.

use std::sync::Arc;

use allcomm_types::{Error, Result};

use crate::Communicator;
use crate::call::{Call, Collective, digest};
use crate::engine::Facts;
use crate::mpi::Comm;
use crate::topology::Topology;

/// Groups. All ranks call these together. A group is independent of its parent: their calls and
/// messages never meet, and either may be dropped first.
impl Communicator {
    /// The group of the ranks that `members` lists, which must be the same list on all of them.
    fn group(
        &self,
        call: Call,
        (local, note): (Result<()>, &str),
        members: impl FnOnce(&Comm) -> Result<Vec<usize>>,
    ) -> Result<Option<Self>> {
        let parent = &*self.shared.facts;
        self.engine().perform(&call, |engine| {
            engine.agree(&call, local, &note)?;
            let members = members(engine.comm())?;
            let position = members.iter().position(|&member| member == self.rank());
            let comm = engine.comm().split_off(position.map(|rank| (members[0], rank)))?;
            Ok(comm.map(|comm| {
                let nodes = members.iter().map(|&member| parent.topology.node_of(member) as u32);
                let topology = match members.iter().copied().eq(0..self.size()) {
                    true => parent.topology.clone(),
                    false => Arc::new(Topology::new(comm.rank(), nodes)),
                };
                Self::new(Facts::new(
                    comm,
                    parent.settings.clone(),
                    topology,
                    parent.placement.clone(),
                ))
            }))
        })
    }

    fn partition(
        &self,
        collective: Collective,
        members: impl FnOnce(&Comm) -> Result<Vec<usize>>,
    ) -> Result<Self> {
        let group = self.group(Call::bare(collective), (Ok(()), ""), members)?;
        Ok(group.expect("every rank is in a group"))
    }

    /// Another communicator of the same ranks, as a library needs for itself.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.duplicate()?.rank(), world.rank());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn duplicate(&self) -> Result<Self> {
        self.partition(Collective::Duplicate, |comm| Ok((0..comm.size()).collect()))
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
        self.partition(Collective::Split, |comm| {
            let wishes = comm.all_gather(&[[color as isize, key]])?;
            let alike = |&rank: &usize| wishes[rank][0] == color as isize;
            let mut members: Vec<_> = (0..comm.size()).filter(alike).collect();
            members.sort_by_key(|&rank| wishes[rank][1]);
            Ok(members)
        })
    }

    /// The ranks on this rank's node.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.split_by_node()?.rank(), world.local_rank());
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn split_by_node(&self) -> Result<Self> {
        let neighbours = self.shared.facts.topology.neighbours();
        self.partition(Collective::SplitByNode, |_| Ok(neighbours.to_vec()))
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
        let (size, mut listed) = (self.size(), vec![false; self.size()]);
        let local = ranks.iter().try_for_each(|&rank| {
            match listed.get_mut(rank).map(|listed| std::mem::replace(listed, true)) {
                None => Err(Error::invalid(format!("{rank} is not one of the {size} ranks"))),
                Some(true) => Err(Error::invalid(format!("rank {rank} is listed twice"))),
                Some(false) => Ok(()),
            }
        });
        let call = Call { digest: digest(ranks) as u32, ..Call::bare(Collective::Subset) };
        self.group(call, (local, &format!("ranks={ranks:?}")), |_| Ok(ranks.to_vec()))
    }
}
