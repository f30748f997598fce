//! Finding the edges of a mesh, in which a rank knows its ghosts only by their ids.
//!
//! Ids count the owned cells of all ranks, in rank order. The ranks gather those counts, from which each works out who owns
//! its ghosts. It then sends each owner the indices of the cells that it needs, in one sparse all-to-all. If some rank owns more
//! than 2^32 cells, the indices' upper halves follow in a second one. Cells travel in the order of the asker's ghosts, so
//! nothing is sorted, and an id may repeat.

use std::ops::Range;
use std::sync::Arc;

use allcomm_types::{Error, Result};

use super::cells::Cells;
use super::edge::{ByKind, SharedCells};
use super::index_list::IndexList;
use crate::engine::calls::Engine;
use crate::model::outcome::Outcome;

/// Which ids each rank owns.
struct Owners {
    /// Each rank's first id, and then the number of all ids.
    firsts: Vec<usize>,
    /// The number of ranks over that of ids, as a fraction of 2^64.
    ranks_per_id: u64,
    /// The most cells that a rank owns.
    most_owned: usize,
}

impl Owners {
    fn new(owned_counts: &[usize]) -> Self {
        let mut firsts = Vec::with_capacity(owned_counts.len() + 1);
        let mut total = 0usize;
        for &count in owned_counts {
            firsts.push(total);
            total = total.saturating_add(count);
        }
        firsts.push(total);
        let ranks_per_id = ((owned_counts.len() as u128) << u64::BITS) / total.max(1) as u128;
        let most_owned = owned_counts.iter().copied().max().unwrap_or(0);
        Self { firsts, ranks_per_id: ranks_per_id.try_into().unwrap_or(u64::MAX), most_owned }
    }

    fn ranks(&self) -> usize {
        self.firsts.len() - 1
    }

    fn total(&self) -> usize {
        self.firsts[self.ranks()]
    }

    #[inline]
    fn ids_of(&self, rank: usize) -> Range<usize> {
        self.firsts[rank]..self.firsts[rank + 1]
    }

    /// The owner of an `id` that is below the total. Meshes are cut about evenly, so a guess mostly saves the search.
    #[inline]
    fn of(&self, id: usize) -> usize {
        let guess = ((id as u128 * u128::from(self.ranks_per_id)) >> u64::BITS) as usize;
        if self.ids_of(guess).contains(&id) {
            return guess;
        }
        self.firsts.partition_point(|&first| first <= id) - 1
    }

    /// Fails if a ghost of `rank` has an id that nobody owns.
    fn expect_all(&self, rank: usize, ghost_ids: &[usize]) -> Result<()> {
        let total = self.total();
        let Some(ghost) = ghost_ids.iter().position(|&id| id >= total) else { return Ok(()) };
        let id = ghost_ids[ghost];
        let message = format!(
            "ghost {ghost} of rank {rank} has the id {id}, but the ranks own {total} cells in all"
        );
        Err(Error::invalid(message).blaming([rank]))
    }
}

/// A rank's ghosts, grouped by their owners.
struct Requests {
    /// The rank of each owner and the number of its ghosts, in the order of the groups.
    groups: Vec<(usize, usize)>,
    /// Where each ghost's cell lies in its owner's fields.
    wanted: IndexList,
    /// Where each ghost lies in this rank's fields. It is `None` if the program's own list is grouped, as a sorted one is.
    regrouped: Option<Arc<IndexList>>,
}

impl Requests {
    /// Groups the ghosts of `rank`, which follow `owned_count` cells in its fields.
    fn new(owners: &Owners, rank: usize, owned_count: usize, ghost_ids: &[usize]) -> Result<Self> {
        let mut wanted = IndexList::zeros(ghost_ids.len(), owners.most_owned)?;
        if let Some(groups) = Self::groups_as_listed(owners, ghost_ids, &mut wanted) {
            return Ok(Self { groups, wanted, regrouped: None });
        }
        owners.expect_all(rank, ghost_ids)?;
        let mut counts = vec![0; owners.ranks()];
        for &id in ghost_ids {
            counts[owners.of(id)] += 1;
        }
        let mut groups = Vec::new();
        let mut next_places = Vec::with_capacity(counts.len());
        let mut start = 0;
        for (owner, &count) in counts.iter().enumerate() {
            if count > 0 {
                groups.push((owner, count));
            }
            next_places.push(start);
            start += count;
        }

        let mut regrouped = IndexList::zeros(ghost_ids.len(), owned_count + ghost_ids.len())?;
        for (ghost, &id) in ghost_ids.iter().enumerate() {
            let owner = owners.of(id);
            let place = next_places[owner];
            next_places[owner] = place + 1;
            wanted.set(place, id - owners.firsts[owner]);
            regrouped.set(place, owned_count + ghost);
        }
        Ok(Self { groups, wanted, regrouped: Some(Arc::new(regrouped)) })
    }

    /// The groups, if every id has an owner, and each owner's ghosts follow each other. It has then filled `wanted`.
    fn groups_as_listed(
        owners: &Owners,
        ghost_ids: &[usize],
        wanted: &mut IndexList,
    ) -> Option<Vec<(usize, usize)>> {
        let mut groups = Vec::new();
        let mut has_group = vec![false; owners.ranks()];
        let mut start = 0;
        while let Some(&first) = ghost_ids.get(start) {
            if first >= owners.total() {
                return None;
            }
            let owner = owners.of(first);
            if has_group[owner] {
                return None;
            }
            has_group[owner] = true;
            let owned = owners.ids_of(owner);
            let indices = ghost_ids[start..].iter().map(|id| id.wrapping_sub(owned.start));
            let count = wanted.set_from(start, indices.take_while(|&index| index < owned.len()));
            groups.push((owner, count));
            start += count;
        }
        Some(groups)
    }
}

/// The cells that this rank shares with each neighbour. All ranks call it together, inside a call on which they have agreed.
///
/// A field has `owned_count` cells, and then a ghost for each of `ghost_ids`.
pub(super) fn shared_cells(
    engine: &mut Engine,
    cell_size: usize,
    owned_count: usize,
    ghost_ids: &[usize],
) -> Outcome<SharedCells> {
    let rank = engine.comm().rank;
    engine.set_up_host()?;
    let owners = Owners::new(&engine.gather_from_all(owned_count)?);
    let requests = Requests::new(&owners, rank, owned_count, ghost_ids);
    let Requests { groups, wanted, regrouped } = engine.refuse_if_any_failed(requests)?;
    let (low, counts) = engine.send_to_some(&wanted.low, &groups)?;
    let mut high = Vec::new();
    if IndexList::needs_high(owners.most_owned) {
        (high, _) = engine.send_to_some(&wanted.high, &groups)?;
    }

    let asked = Arc::new(IndexList { low, high });
    let no_cells = || ByKind { owned: Cells::none(cell_size), ghosts: Cells::none(cell_size) };
    let mut shared = SharedCells::new();
    let mut start = 0;
    for (asker, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
        let cells = Cells::listed(cell_size, &asked, start..start + count);
        shared.entry(asker).or_insert_with(no_cells).owned = cells;
        start += count;
    }

    let mut start = 0;
    for (owner, count) in groups {
        let end = start + count;
        shared.entry(owner).or_insert_with(no_cells).ghosts = match &regrouped {
            Some(regrouped) => Cells::listed(cell_size, regrouped, start..end),
            None => Cells::consecutive(cell_size, owned_count + start..owned_count + end),
        };
        start = end;
    }
    Ok(shared)
}

#[test]
fn every_id_finds_its_owner_however_the_mesh_is_cut() {
    let cuts: [&[usize]; 5] =
        [&[5, 5, 5], &[0, 0, 1, 0], &[1, 1, 1], &[100, 0, 1, 2, 0], &[3, 1 << 62, 0, 1 << 62, 7]];
    for counts in cuts {
        let owners = Owners::new(counts);
        let mut first = 0;
        for (rank, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
            for id in [first, first + count / 2, first + count - 1] {
                assert_eq!(owners.of(id), rank, "id {id} of {counts:?}");
            }
            first += count;
        }
    }
}
