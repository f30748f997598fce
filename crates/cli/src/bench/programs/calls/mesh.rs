//! A part of a mesh, whose ghosts are scattered cells of up to four neighbours. A size is that of all the ghosts.
//!
//! The ghosts are sorted by id. MPI's side relies on that, and so sends and receives them where they lie.

use allcomm::{Communicator, Halo, Result};
use mpi::topology::SimpleCommunicator;
use mpi::traits::CommunicatorCollectives;

use super::halos::{Direction, Domain, Link};
use super::plain_counted::{self, Cuts, Received};
use super::sizes::block_len;
use crate::bench::place::Place;
use crate::bench::programs::plain_messages::{Mode, Requests, Transfer};

/// A rank's neighbours are up to this far from it, in a ring of all ranks.
const REACH: usize = 2;

/// A rank owns this many cells for each of its ghosts.
const OWNED_PER_GHOST: usize = 2;

/// Returns the neighbours of the rank at `place`, in order.
fn neighbours(place: Place) -> Vec<usize> {
    let is_near = |other: &usize| {
        let distance = other.abs_diff(place.rank);
        (1..=REACH).contains(&distance.min(place.ranks - distance))
    };
    (0..place.ranks).filter(is_near).collect()
}

/// Returns the link by which each ghost of the rank at `place` is filled.
fn ghost_links(place: Place, ghosts: usize) -> impl Iterator<Item = Link> {
    let owners = neighbours(place);
    (0..ghosts).map(move |ghost| Link {
        here: OWNED_PER_GHOST * ghosts + ghost,
        rank: owners[ghost * owners.len() / ghosts],
        // The cells are unevenly spaced, so that no stride describes them.
        there: OWNED_PER_GHOST * ghost + ghost.count_ones() as usize % OWNED_PER_GHOST,
    })
}

pub struct Mesh {
    place: Place,
    owned_count: usize,
    ghost_ids: Vec<usize>,
    plain: Option<PlainMesh>,
}

impl Mesh {
    pub fn new(place: Place, bytes: usize) -> Self {
        let ghosts = block_len(bytes, 1);
        let owned_count = OWNED_PER_GHOST * ghosts;
        let ids = ghost_links(place, ghosts).map(|link| link.rank * owned_count + link.there);
        Self { place, owned_count, ghost_ids: ids.collect(), plain: None }
    }
}

impl Domain for Mesh {
    fn field_len(&self) -> usize {
        self.owned_count + self.ghost_ids.len()
    }

    fn links(&self, direction: Direction) -> Vec<Link> {
        let ghosts = self.ghost_ids.len();
        if direction == Direction::Exchange {
            return ghost_links(self.place, ghosts).collect();
        }
        let mut links = Vec::new();
        for rank in neighbours(self.place) {
            for theirs in ghost_links(Place { rank, ..self.place }, ghosts) {
                if theirs.rank == self.place.rank {
                    links.push(Link { here: theirs.there, rank, there: theirs.here });
                }
            }
        }
        links
    }

    fn make_halo(&self, world: &Communicator) -> Result<Halo<f64>> {
        Halo::indexed(world, self.owned_count, &self.ghost_ids)
    }

    fn transfer_by_mpi(&mut self, direction: Direction, _: usize, field: &mut [f64]) {
        let make = || PlainMesh::new(self.place, self.owned_count, &self.ghost_ids);
        let plain = self.plain.get_or_insert_with(make);
        match direction {
            Direction::Exchange => plain.exchange(field),
            Direction::Accumulate => plain.accumulate(field),
        }
    }

    fn exchange_once_by_mpi(&self, field: &mut [f64]) {
        PlainMesh::new(self.place, self.owned_count, &self.ghost_ids).exchange(field);
    }
}

/// The plan of a mesh's halo, as a program makes it with MPI.
struct PlainMesh {
    owned_count: usize,
    /// The number of ghosts that each rank owns.
    ghosts_by_owner: Cuts,
    /// The owned cells that each rank has ghosts of.
    wanted: Received<u32>,
    /// The values of the `wanted` cells pass through this buffer.
    packed: Vec<f64>,
    requests: Requests,
}

impl PlainMesh {
    /// All ranks call this together, with sorted `ghost_ids`.
    fn new(place: Place, owned_count: usize, ghost_ids: &[usize]) -> Self {
        let mut owned_counts = vec![0usize; place.ranks];
        SimpleCommunicator::world().all_gather_into(&owned_count, &mut owned_counts[..]);

        let mut counts = Vec::with_capacity(place.ranks);
        let mut cells = Vec::with_capacity(ghost_ids.len());
        let mut first_id = 0;
        for owned_there in owned_counts {
            let rest = &ghost_ids[cells.len()..];
            let count = rest.partition_point(|&id| id < first_id + owned_there);
            cells.extend(rest[..count].iter().map(|id| (id - first_id) as u32));
            counts.push(count);
            first_id += owned_there;
        }
        let ghosts_by_owner = Cuts::of_lens(&counts);
        let wanted = plain_counted::all_to_all(&cells, &ghosts_by_owner);
        let packed = vec![0.0; wanted.values.len()];
        Self { owned_count, ghosts_by_owner, wanted, packed, requests: Requests::default() }
    }

    fn exchange(&mut self, field: &mut [f64]) {
        let (owned, ghosts) = field.split_at_mut(self.owned_count);
        for (value, &cell) in self.packed.iter_mut().zip(&self.wanted.values) {
            *value = owned[cell as usize];
        }
        let receives = by_rank(ghosts, &self.ghosts_by_owner);
        let sends = by_rank(&mut self.packed, &self.wanted.cuts).map(read_only);
        self.requests.transfer(receives, sends, Mode::Standard);
    }

    fn accumulate(&mut self, field: &mut [f64]) {
        let (owned, ghosts) = field.split_at_mut(self.owned_count);
        let receives = by_rank(&mut self.packed, &self.wanted.cuts);
        let sends = by_rank(ghosts, &self.ghosts_by_owner).map(read_only);
        self.requests.transfer(receives, sends, Mode::Standard);
        for (value, &cell) in self.packed.iter().zip(&self.wanted.values) {
            owned[cell as usize] += value;
        }
    }
}

/// Cuts `values` into a message for each rank that has any.
fn by_rank<'a>(
    mut values: &'a mut [f64],
    cuts: &Cuts,
) -> impl Iterator<Item = Transfer<&'a mut [f64]>> {
    cuts.lens().enumerate().filter(|&(_, len)| len > 0).map(move |(rank, len)| {
        Transfer::untagged(values.split_off_mut(..len).expect("the cuts lie in the array"), rank)
    })
}

fn read_only(transfer: Transfer<&mut [f64]>) -> Transfer<&[f64]> {
    Transfer { values: transfer.values, rank: transfer.rank, tag: transfer.tag }
}
