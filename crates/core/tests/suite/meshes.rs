//! Halos by ids over seeded random meshes, against a serial reference, and the ids that they refuse.

use std::collections::{BTreeSet, HashMap};

use allcomm::ErrorKind::InvalidArgument;
use allcomm::{Communicator, Config, Halo, Migration, Op};
use fastrand::Rng;

use crate::common::{fails, on_host_routes, on_processes, on_threads, still_works};

/// So many distinct ids in a random order. They are dense, strided or anywhere, and the extremes may be among them.
fn random_ids(random: &mut Rng, count: usize) -> Vec<u64> {
    let mut ids = Vec::from_iter(0..count as u64);
    match random.usize(..4) {
        0 => {}
        1 => ids = ids.iter().map(|id| id << 40).collect(),
        2 => ids = ids.iter().map(|id| u64::MAX - id).collect(),
        _ => ids.fill_with(|| random.u64(..)),
    }
    random.shuffle(&mut ids);
    ids
}

fn value_of(id: u64) -> u64 {
    id % 1_000_003 + 1
}

/// Checks an exchange and an accumulation on a mesh of so many `cells`, of which some ranks may own none.
fn check_random_mesh(world: &Communicator, seed: u64, cells: usize) {
    let mut random = Rng::with_seed(seed);
    let ids = random_ids(&mut random, cells);
    let owning_ranks = random.usize(1..=world.size());
    let mut owned_ids = ids.clone();
    owned_ids.retain(|_| random.usize(..owning_ranks) == world.rank());
    let mut ghost_ids = Vec::new();
    let mut ghost_counts = HashMap::<u64, u64>::new();
    for rank in 0..world.size() {
        for _ in 0..random.usize(..=cells) {
            let id = ids[random.usize(..cells)];
            *ghost_counts.entry(id).or_default() += 1;
            if rank == world.rank() {
                ghost_ids.push(id);
            }
        }
    }

    let mut halo = Halo::<u64>::by_ids(world, &owned_ids, &ghost_ids).unwrap();
    let mut field = Vec::from_iter(owned_ids.iter().copied().map(value_of));
    field.resize(halo.layout().len(), 0);
    halo.exchange(&mut field).unwrap();
    assert_eq!(field, Vec::from_iter(owned_ids.iter().chain(&ghost_ids).copied().map(value_of)));

    halo.accumulate(&mut field, Op::Sum).unwrap();
    let sum_of = |id: &u64| value_of(*id) * (1 + ghost_counts.get(id).unwrap_or(&0));
    assert_eq!(field[..owned_ids.len()], Vec::from_iter(owned_ids.iter().map(sum_of)));
}

fn check_random_meshes(world: &Communicator) {
    for (seed, cells) in [0, 1, 2, 7, 30, 30, 200, 200, 12_000].into_iter().enumerate() {
        check_random_mesh(world, (100 * world.size() + seed) as u64, cells);
    }
}

#[test]
fn ghosts_find_their_owners_whatever_the_ids() {
    on_threads(1, Config::new(), |world| check_random_meshes(&world));
    on_host_routes(5, |world| check_random_meshes(&world));
}

#[test]
fn mpi_ghosts_find_their_owners_between_processes() {
    on_processes(2, |world| check_random_meshes(&world));
}

#[test]
fn a_repartitioned_mesh_gives_the_serial_result() {
    const CELLS: usize = 300;
    on_host_routes(4, |world| {
        let mut random = Rng::with_seed(5);
        let all_ids = Vec::from_iter((0..CELLS).map(|_| random.u64(..)));
        let all_neighbours = Vec::from_iter((0..CELLS).map(|_| {
            Vec::from_iter((0..random.usize(..6)).map(|_| all_ids[random.usize(..CELLS)]))
        }));
        let partition = Vec::from_iter((0..CELLS).map(|_| random.usize(..world.size())));

        // Each rank has read a slice of the mesh.
        let read = CELLS * world.rank() / world.size()..CELLS * (world.rank() + 1) / world.size();
        let read_rows = &all_neighbours[read.clone()];
        let mut offsets = vec![0];
        for row in read_rows {
            offsets.push(offsets[offsets.len() - 1] + row.len());
        }
        let plan = Migration::new(&world, &partition[read.clone()]).unwrap();
        let ids = plan.migrate(&all_ids[read]).unwrap();
        let (offsets, neighbours) = plan.migrate_rows(&offsets, &read_rows.concat()).unwrap();

        let needed = BTreeSet::from_iter(neighbours.iter().copied());
        let ghost_ids = Vec::from_iter(needed.into_iter().filter(|id| !ids.contains(id)));
        let mut halo = Halo::<u64>::by_ids(&world, &ids, &ghost_ids).unwrap();
        let mut field = Vec::from_iter(ids.iter().copied().map(value_of));
        field.resize(halo.layout().len(), 0);
        halo.exchange(&mut field).unwrap();
        let values = HashMap::<&u64, u64>::from_iter(ids.iter().chain(&ghost_ids).zip(field));
        let rows = offsets.windows(2).map(|ends| &neighbours[ends[0]..ends[1]]);
        let sums = Vec::from_iter(rows.map(|row| row.iter().map(|id| values[id]).sum::<u64>()));

        let serial = read_rows.iter().map(|row| row.iter().copied().map(value_of).sum::<u64>());
        assert_eq!(*plan.reply(&sums).unwrap(), Vec::from_iter(serial));
    });
}

#[test]
fn the_least_id_with_no_owner_or_two_is_named_on_all_ranks() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let check = |owned: [&[u64]; 3], ghosts: [&[u64]; 3], words: &str, blamed: &[usize]| {
            let halo = Halo::<u64>::by_ids(&world, owned[rank], ghosts[rank]);
            assert_eq!(fails(halo, InvalidArgument, &[words]).ranks(), blamed);
        };
        let words = "rank 1 has a ghost with the id 40, which no rank owns";
        check([&[5], &[], &[6]], [&[6, 90, 70], &[5, 80, 40], &[40, 60, 50]], words, &[1]);
        let words = "ranks 0 and 2 both own a cell with the id 7";
        check([&[9, 8, 7], &[9, 8], &[7, 9]], [&[], &[], &[10]], words, &[0, 2]);
        let words = "rank 2 owns two cells with the id 18446744073709551615";
        check([&[0], &[1], &[u64::MAX, 2, u64::MAX]], [&[]; 3], words, &[2]);
        check([&[]; 3], [&[], &[], &[0]], "the id 0, which no rank owns", &[2]);
        still_works(&world);
    });
}

#[test]
fn a_halo_by_ids_refuses_to_gather_in_rank_order() {
    on_host_routes(2, |world| {
        let rank = world.rank() as u64;
        let mut halo = Halo::<u64>::by_ids(&world, &[1 - rank], &[rank]).unwrap();
        let mut field = [1 - rank, 9];
        let mut whole = [7; 2];
        let words = ["no global order", "Migration"];
        fails(halo.gather(&field, &mut whole, 0), InvalidArgument, &words);
        fails(halo.scatter(&whole, &mut field, 0), InvalidArgument, &words);
        halo.exchange(&mut field).unwrap();
        assert_eq!((field, whole), ([1 - rank, rank], [7; 2]));
    });
}
