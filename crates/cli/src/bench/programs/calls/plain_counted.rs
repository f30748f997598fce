//! What a program does in MPI where the receivers don't know the counts. It sends the counts, allocates the result, and
//! calls the `v` form. These are called only while MPI is running.

use std::ffi::c_int;

use mpi::datatype::{Partition, PartitionMut};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use crate::bench::place::{Place, ROOT};

/// The counts and offsets of parts that follow each other in an array.
#[derive(Default)]
pub struct Cuts {
    pub counts: Vec<c_int>,
    pub offsets: Vec<c_int>,
    total: usize,
}

impl Cuts {
    fn new(counts: Vec<c_int>) -> Self {
        let mut offsets = Vec::with_capacity(counts.len());
        let mut total = 0;
        for count in &counts {
            offsets.push(total);
            total += count;
        }
        Self { counts, offsets, total: total as usize }
    }

    pub fn of_lens(lens: &[usize]) -> Self {
        Self::new(lens.iter().map(|&len| len as c_int).collect())
    }

    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.counts.iter().map(|&count| count as usize)
    }
}

/// What a rank has received: a part from each rank.
#[derive(Default)]
pub struct Received<T> {
    pub values: Vec<T>,
    pub cuts: Cuts,
}

impl<T: Equivalence + Default + Clone> Received<T> {
    fn allocate(counts: Vec<c_int>) -> Self {
        let cuts = Cuts::new(counts);
        Self { values: vec![T::default(); cuts.total], cuts }
    }

    fn partition(&mut self) -> PartitionMut<'_, [T], &[c_int], &[c_int]> {
        PartitionMut::new(&mut self.values[..], &self.cuts.counts[..], &self.cuts.offsets[..])
    }

    /// Returns each rank's part, in rank order.
    pub fn parts(&self) -> impl Iterator<Item = &[T]> {
        let offsets = self.cuts.offsets.iter();
        offsets.zip(self.cuts.lens()).map(|(&offset, len)| &self.values[offset as usize..][..len])
    }
}

pub fn all_gather<T: Equivalence + Default + Clone>(place: Place, part: &[T]) -> Received<T> {
    let world = SimpleCommunicator::world();
    let mut counts = vec![0; place.ranks];
    world.all_gather_into(&(part.len() as c_int), &mut counts[..]);
    let mut received = Received::allocate(counts);
    world.all_gather_varcount_into(part, &mut received.partition());
    received
}

/// Ranks other than the root receive no parts.
pub fn gather<T: Equivalence + Default + Clone>(place: Place, part: &[T]) -> Received<T> {
    let world = SimpleCommunicator::world();
    let root = world.process_at_rank(ROOT as c_int);
    let count = part.len() as c_int;
    if !place.is_root() {
        root.gather_into(&count);
        root.gather_varcount_into(part);
        return Received::default();
    }
    let mut counts = vec![0; place.ranks];
    root.gather_into_root(&count, &mut counts[..]);
    let mut received = Received::allocate(counts);
    root.gather_varcount_into_root(part, &mut received.partition());
    received
}

pub fn all_to_all<T: Equivalence + Default + Clone>(src: &[T], sent: &Cuts) -> Received<T> {
    let world = SimpleCommunicator::world();
    let mut counts = vec![0; sent.counts.len()];
    world.all_to_all_into(&sent.counts[..], &mut counts[..]);
    let mut received = Received::allocate(counts);
    let parts = Partition::new(src, &sent.counts[..], &sent.offsets[..]);
    world.all_to_all_varcount_into(&parts, &mut received.partition());
    received
}
