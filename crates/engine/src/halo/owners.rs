//! Finding the edges of a mesh, in which a rank knows its ghosts only by their ids.
//!
//! Ids count the owned cells of all ranks, in rank order. Each rank sends a request for each of its ghosts towards the owner
//! of the id. An owner learns from those which of its cells each neighbour needs, and answers each with the first id that it
//! owns. From the answers a rank learns who owns each ghost. Both trips take `log2 P` rounds, and no table of all ranks.

use std::collections::BTreeMap;

use allcomm_types::{Error, Result};
use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;

use super::cells::Cells;
use super::edge::{ByKind, SharedCells};
use crate::model::fallible::{self, out_of_memory};
use crate::model::outcome::Outcome;
use crate::progress::sparse::KeyRanges;
use crate::progress::team::Team;

/// What a rank asks of the owner of one ghost.
///
/// Both ends sort the requests, and that is the order in which the cells travel. Repeats of an id sort last, so that a list
/// falls into few runs with no cell twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub(super) struct GhostRequest {
    asker: usize,
    /// How many of the asker's earlier ghosts have the same id.
    repeats: usize,
    /// The ghost's index among the asker's ghosts.
    ghost: usize,
    id: usize,
}

/// What an owner tells each rank that has asked for some of its cells.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
struct Answer {
    first_id: usize,
    owner: usize,
    asker: usize,
}

/// The requests for the ghosts of `rank`, sorted.
pub(super) fn requests(rank: usize, ghost_ids: &[usize]) -> Result<Vec<GhostRequest>> {
    let mut requests = fallible::with_capacity(ghost_ids.len())?;
    let mut seen = FxHashMap::<usize, usize>::default();
    for (ghost, &id) in ghost_ids.iter().enumerate() {
        seen.try_reserve(1).map_err(out_of_memory)?;
        let repeats = seen.entry(id).or_default();
        requests.push(GhostRequest { asker: rank, repeats: *repeats, ghost, id });
        *repeats += 1;
    }
    requests.sort_unstable();
    Ok(requests)
}

/// The cells that this rank shares with each neighbour. All ranks call it together.
///
/// A field has `owned_count` cells, and then a ghost for each of `ghost_ids`, from which the [`requests`] were made.
pub(super) fn shared_cells(
    team: Team,
    cell_size: usize,
    owned_count: usize,
    ghost_ids: &[usize],
    own_requests: Vec<GhostRequest>,
) -> Outcome<SharedCells> {
    let rank = team.comm().rank;
    let ids = KeyRanges::new(team, owned_count)?;
    team.all_ok(expect_owners(rank, ghost_ids, ids.total))?;
    let first_id = ids.own.start as usize;
    let mut indices = BTreeMap::<usize, ByKind<Vec<usize>>>::new();

    let outgoing = fallible::collect(own_requests.iter().copied())?;
    let mut asked = ids.route(team, outgoing, |request| request.id)?;
    asked.sort_unstable();
    for request in asked {
        let owned = &mut indices.entry(request.asker).or_default().owned;
        fallible::push(owned, request.id - first_id)?;
    }

    let outgoing = indices.keys().map(|&asker| Answer { first_id, owner: rank, asker }).collect();
    let mut answers = KeyRanges::of_ranks(team).route(team, outgoing, |answer| answer.asker)?;
    answers.sort_unstable();
    for request in own_requests {
        let after_owner = answers.partition_point(|answer| answer.first_id <= request.id);
        let ghosts = &mut indices.entry(answers[after_owner - 1].owner).or_default().ghosts;
        fallible::push(ghosts, owned_count + request.ghost)?;
    }

    let mut shared = SharedCells::new();
    for (peer, indices) in indices {
        let owned = Cells::listed(cell_size, indices.owned)?;
        let ghosts = Cells::listed(cell_size, indices.ghosts)?;
        shared.insert(peer, ByKind { owned, ghosts });
    }
    Ok(shared)
}

/// Fails if a ghost of `rank` has an id beyond the `total` cells that the ranks own.
fn expect_owners(rank: usize, ghost_ids: &[usize], total: u128) -> Result<()> {
    let Some(ghost) = ghost_ids.iter().position(|&id| id as u128 >= total) else { return Ok(()) };
    let id = ghost_ids[ghost];
    let message = format!(
        "ghost {ghost} of rank {rank} has the id {id}, but the ranks own {total} cells in all"
    );
    Err(Error::invalid(message).blaming([rank]))
}
