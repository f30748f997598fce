//! Communicators made from another's ranks.
//!
//! A group takes its settings, GPU and knowledge of the nodes from its parent, and sets up its
//! routes at its first call. Until then it holds little more than its transport's context.

use std::sync::Arc;

use allcomm_types::{Error, Result};

use crate::engine::communicator::Communicator;
use crate::model::call::{Call, Collective, digest};
use crate::progress::team::Team;

impl Communicator {
    /// The group of the ranks that `members` lists, which must be the same list on all of them.
    fn group(
        &self,
        call: Call,
        (local, note): (Result<()>, &str),
        members: impl FnOnce(Team) -> Result<Vec<usize>>,
    ) -> Result<Option<Arc<Self>>> {
        self.perform(&call, |engine| {
            engine.agree(&call, local, &note)?;
            let team = engine.team();
            let members = members(team)?;
            let comm = team.comm().split(&members, team.history.number())?;
            Ok(comm.map(|comm| Self::new(team.member.of_group(comm, &members))))
        })
    }

    fn partition(
        &self,
        collective: Collective,
        members: impl FnOnce(Team) -> Result<Vec<usize>>,
    ) -> Result<Arc<Self>> {
        let group = self.group(Call::bare(collective), (Ok(()), ""), members)?;
        Ok(group.expect("every rank is in a group"))
    }

    /// Another communicator of the same ranks.
    pub fn duplicate(&self) -> Result<Arc<Self>> {
        self.partition(Collective::Duplicate, |_| Ok((0..self.size()).collect()))
    }

    /// The ranks that pass the same `color`, in order of `key` and then of rank.
    pub fn split(&self, color: usize, key: isize) -> Result<Arc<Self>> {
        self.partition(Collective::Split, |team| {
            let wishes = team.all_gather([color as isize, key])?;
            let mut members: Vec<_> =
                (0..self.size()).filter(|&rank| wishes[rank][0] == color as isize).collect();
            members.sort_by_key(|&rank| wishes[rank][1]);
            Ok(members)
        })
    }

    /// The ranks on this rank's node.
    pub fn split_by_node(&self) -> Result<Arc<Self>> {
        self.partition(Collective::SplitByNode, |_| Ok(self.node_ranks().to_vec()))
    }

    /// The listed `ranks`, for those among them.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Arc<Self>>> {
        let size = self.size();
        let mut listed = vec![false; self.size()];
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
