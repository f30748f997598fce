//! Host arrays of more than 2^31 elements or bytes, which no count of MPI's can hold. Every element
//! is checked. A job takes up to 9 GB.

use std::time::Duration;

use allcomm::{Communicator, Element, Op, Route};
use allcomm_launch::Job;

/// This size is past the limit by a little, which is no multiple of any chunk.
const BYTES: usize = (1 << 31) + 100_004;

/// Arrays repeat a tile of this many elements, so that filling and checking are quick. It is a
/// prime, so an offset that wraps at a power of two lands on other values.
const TILE: usize = 65_521;

/// An element type and an operator, with the serial arithmetic.
struct Kind<T> {
    op: Op,
    draw: fn(u32) -> T,
    combine: fn(T, T) -> T,
}

/// The `mpi` route folds the first itself, and hands the others to MPI.
const BYTE_SUM: Kind<u8> = Kind { op: Op::Sum, draw: |x| x as u8, combine: u8::wrapping_add };
const BYTE_XOR: Kind<u8> = Kind { op: Op::BitXor, draw: |x| x as u8, combine: |a, b| a ^ b };
const WORD_SUM: Kind<u32> = Kind { op: Op::Sum, draw: |x| x, combine: u32::wrapping_add };

impl<T: Element + PartialEq> Kind<T> {
    const LEN: usize = BYTES / size_of::<T>();

    fn tile(&self, rank: usize) -> Vec<T> {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        (0..TILE).map(|_| (self.draw)(random.u32(..))).collect()
    }

    fn folded_tile(&self, ranks: usize) -> Vec<T> {
        let tiles: Vec<_> = (0..ranks).map(|rank| self.tile(rank)).collect();
        (0..TILE)
            .map(|at| tiles.iter().map(|tile| tile[at]).reduce(self.combine).unwrap())
            .collect()
    }

    fn reductions(&self, world: &Communicator) {
        let rank = world.rank();
        let size = world.size();
        let len = Self::LEN.div_ceil(size);
        let mut folded = self.folded_tile(size);
        let mut whole = tiled(&self.tile(rank), size * len);
        let mut part = tiled(&folded[..1], len);

        world.reduce_scatter(&whole, &mut part, self.op).unwrap();
        world.all_reduce_in_place(&mut whole, self.op).unwrap();
        assert_tiled(&whole, &folded, "all_reduce");
        folded.rotate_left(rank * len % TILE);
        assert_tiled(&part, &folded, "reduce_scatter");
    }

    fn broadcast(&self, world: &Communicator) {
        let mut array = tiled(&self.tile(world.rank()), Self::LEN);
        let root = world.size() - 1;
        world.broadcast(&mut array, root).unwrap();
        assert_tiled(&array, &self.tile(root), "broadcast");
    }

    fn all_gather(&self, world: &Communicator) {
        // Two ranks can afford parts that are past the limit themselves.
        let len = if world.size() == 2 { Self::LEN } else { Self::LEN.div_ceil(world.size()) };
        let mut whole = tiled(&self.tile(world.rank()), world.size() * len);
        world.all_gather_in_place(&mut whole).unwrap();
        for (rank, part) in whole.chunks(len).enumerate() {
            let mut tile = self.tile(rank);
            tile.rotate_left(rank * len % TILE);
            assert_tiled(part, &tile, "all_gather");
        }
    }
}

fn tiled<T: Copy>(tile: &[T], len: usize) -> Vec<T> {
    let mut array = tile.repeat(len.div_ceil(tile.len()));
    array.truncate(len);
    array
}

fn assert_tiled<T: PartialEq>(array: &[T], tile: &[T], call: &str) {
    let wrong = array.chunks(TILE).position(|piece| piece != &tile[..piece.len()]);
    assert_eq!(wrong.map(|index| index * TILE), None, "{call} is wrong from about this element");
}

fn every_collective(job: Job, route: Route) {
    job.deadline(Duration::from_secs(900)).test(|| {
        let world = allcomm::init().unwrap();
        BYTE_SUM.reductions(&world);
        BYTE_XOR.reductions(&world);
        WORD_SUM.reductions(&world);
        BYTE_SUM.all_gather(&world);
        BYTE_SUM.broadcast(&world);
        assert_eq!(world.stats().last_route(), Some(route));
    });
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn mpi_heavy_arrays_in_shared_memory() {
    every_collective(Job::new(2).env("ALLCOMM_HOST_ROUTE", "shm"), Route::Shm);
}

#[test]
#[ignore = "needs 9 GB of memory"]
fn mpi_heavy_arrays_over_mpi() {
    every_collective(Job::new(2).env("ALLCOMM_HOST_ROUTE", "mpi"), Route::Mpi);
}

#[test]
#[ignore = "needs network namespaces and 9 GB of memory"]
fn mpi_heavy_arrays_on_hosts_in_two_levels() {
    every_collective(Job::new(3).hosts(&[0, 1, 0]), Route::ShmMpi);
}
