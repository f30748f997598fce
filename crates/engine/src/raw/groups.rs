//! Communicators made from another's ranks.
//!
//! A group takes its settings, GPU and knowledge of the nodes from its parent, and sets up its
//! routes at its first call. Until then it holds little more than its transport's context, unless a closed group has left it more.

use std::sync::Arc;

use allcomm_types::{Error, Result};
use bytemuck::{Pod, Zeroable};

use crate::engine::calls::Engine;
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, digest};
use crate::model::collective::Collective;
use crate::model::outcome::Outcome;

/// One rank's arguments of a split.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SplitArguments {
    color: usize,
    key: isize,
}

impl Communicator {
    /// Makes a call that puts every rank in a group. `members` lists this rank's.
    fn partition(
        &self,
        collective: Collective,
        members: impl FnOnce(&mut Engine) -> Outcome<Vec<usize>>,
    ) -> Result<Arc<Self>> {
        let call = Call::bare(collective);
        self.perform(&call, |engine| {
            engine.agree(&call, Ok(()), &"")?;
            let members = members(engine)?;
            Ok(Self::group_of(engine, &members)?.expect("every rank is in a group"))
        })
    }

    /// Another communicator of the same ranks.
    pub fn duplicate(&self) -> Result<Arc<Self>> {
        self.partition(Collective::Duplicate, |_| Ok((0..self.size()).collect()))
    }

    /// The ranks that pass the same `color`, in order of `key` and then of rank.
    pub fn split(&self, color: usize, key: isize) -> Result<Arc<Self>> {
        self.partition(Collective::Split, |engine| {
            let all = engine.gather_from_all(SplitArguments { color, key })?;
            let mut members =
                Vec::from_iter((0..self.size()).filter(|&rank| all[rank].color == color));
            members.sort_by_key(|&rank| all[rank].key);
            Ok(members)
        })
    }

    /// The ranks on this rank's node.
    pub fn split_by_node(&self) -> Result<Arc<Self>> {
        self.partition(Collective::SplitByNode, |_| Ok(self.node_ranks().to_vec()))
    }

    /// The listed `ranks`, for those among them.
    pub fn subset(&self, ranks: &[usize]) -> Result<Option<Arc<Self>>> {
        let call = Call { digest: digest(ranks) as u32, ..Call::bare(Collective::Subset) };
        let checked = expect_distinct_ranks(ranks, self.size());
        self.perform(&call, |engine| {
            engine.agree(&call, checked, &format_args!("ranks={ranks:?}"))?;
            Self::group_of(engine, ranks)
        })
    }
}

/// Fails unless each of the `ranks` is one of a communicator of `size`, and is listed once.
fn expect_distinct_ranks(ranks: &[usize], size: usize) -> Result<()> {
    let mut is_listed = vec![false; size];
    for &rank in ranks {
        if rank >= size {
            return Err(Error::invalid(format!("{rank} is not one of the {size} ranks")));
        }
        if is_listed[rank] {
            return Err(Error::invalid(format!("rank {rank} is listed twice")));
        }
        is_listed[rank] = true;
    }
    Ok(())
}
