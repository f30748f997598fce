//! Inputs that are too deep for the stack, or too large for the address space: errors, where they could abort.

use std::collections::BTreeMap;

use allcomm::ErrorKind::{self, InvalidArgument, OutOfMemory, PeerFailed};
use allcomm::{Communicator, Halo};
use allcomm_launch::Job;
use serde::{Deserialize, Serialize};

use crate::common::limits::Limit;
use crate::common::{fails, on_threads, still_works};

const MIB: usize = 1 << 20;

#[derive(PartialEq, Serialize, Deserialize)]
struct List {
    next: Option<Box<List>>,
}

/// A type that nests with no container.
#[derive(Serialize, Deserialize)]
struct Onion(Option<Box<Onion>>);

fn list(len: usize) -> List {
    (1..len).fold(List { next: None }, |next, _| List { next: Some(next.into()) })
}

/// The kind of error on this rank, if rank 1 has one of that `kind`.
fn on_rank_1(world: &Communicator, kind: ErrorKind) -> ErrorKind {
    if world.rank() == 1 { kind } else { PeerFailed }
}

#[test]
fn a_value_that_is_too_deep_is_an_error_on_all() {
    on_threads(2, allcomm::Config::new(), |world| {
        assert!(world.broadcast_value(Some(&list(256)), 0).unwrap() == list(256));
        let kind = on_rank_1(&world, InvalidArgument);
        let words = ["nested more than 256 deep"];
        for len in [257, 200_000] {
            // Dropping these would overflow the stack too.
            let list = &*Box::leak(list(len).into());
            fails(world.broadcast_value(Some(list), 1), kind, &words);
        }
        let onion = (0..200_000).fold(Onion(None), |inner, _| Onion(Some(inner.into())));
        fails(world.broadcast_value(Some(&*Box::leak(onion.into())), 1), kind, &words);
        still_works(&world);
    });
}

/// Runs `body` as under `ulimit -v` on rank 1, with room for so many more bytes.
fn with_room<T>(world: &Communicator, bytes: usize, body: impl FnOnce() -> T) -> T {
    let _limit = if world.rank() == 1 { Some(Limit::more_memory(bytes as u64)) } else { None };
    body()
}

/// With one arena and a fixed threshold, glibc keeps no address space in reserve, so the limit is what a rank has.
fn job() -> Job {
    Job::new(2).env("MALLOC_ARENA_MAX", "1").env("MALLOC_MMAP_THRESHOLD_", "65536")
}

fn is_too_large<T: Serialize + serde::de::DeserializeOwned>(
    world: &Communicator,
    value: &T,
    root: usize,
    room: usize,
    words: &str,
) {
    let outcome = with_room(world, room, || world.broadcast_value(Some(value), root));
    fails(outcome, on_rank_1(world, OutOfMemory), &[words]);
    still_works(world);
}

#[test]
fn mpi_a_value_that_is_too_large_is_an_error_on_all() {
    job().test(|| {
        let world = allcomm::init().unwrap();
        still_works(&world);
        let numbers = vec![0u64; 32 * MIB / 8];
        is_too_large(&world, &numbers, 1, 16 * MIB, "can't be encoded");
        is_too_large(&world, &numbers, 0, 16 * MIB, "allocating");
        is_too_large(&world, &numbers, 0, 48 * MIB, "can't be decoded");
        is_too_large(&world, &"x".repeat(32 * MIB), 0, 48 * MIB, "can't be decoded");
        // These are many times larger than their encodings, and are made of small blocks.
        is_too_large(&world, &vec![vec![vec![1u8]]; MIB / 2], 0, 60 * MIB, "can't be decoded");
        let maps = vec![BTreeMap::from([(1u8, [None::<u64>; 4])]); MIB / 4];
        is_too_large(&world, &maps, 0, 60 * MIB, "can't be decoded");

        let outcome = with_room(&world, 200 * MIB, || world.broadcast_value(Some(&numbers), 0));
        assert!(outcome.unwrap() == numbers);
    });
}

/// The limit rises until the halo fits, so memory runs out at each step of making it in turn.
#[test]
fn mpi_too_many_ghosts_are_an_error_on_all() {
    const GHOSTS: usize = 200_000;
    job().test(|| {
        let world = allcomm::init().unwrap();
        let mut refusals = 0;
        for room in (1..).map(|mebibytes| mebibytes * MIB) {
            let group = world.duplicate().unwrap();
            still_works(&group);
            // The owners alternate, so the ghosts have to be regrouped.
            let ids = Vec::from_iter((0..GHOSTS).map(|ghost| ghost % 2 * GHOSTS + ghost));
            let outcome = with_room(&world, room, || Halo::<usize>::indexed(&group, GHOSTS, &ids));
            if let Ok(mut halo) = outcome {
                let owned = world.rank() * GHOSTS..(world.rank() + 1) * GHOSTS;
                let mut field = Vec::from_iter(owned.chain(std::iter::repeat_n(0, GHOSTS)));
                halo.exchange(&mut field).unwrap();
                assert!(field[GHOSTS..] == ids);
                break;
            }
            fails(outcome, on_rank_1(&world, OutOfMemory), &["allocating"]);
            still_works(&group);
            refusals += 1;
        }
        assert!(refusals > 2, "memory ran out only {refusals} times");
    });
}
