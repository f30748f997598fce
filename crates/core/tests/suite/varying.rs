//! What is said about parts that can't be right, and parts that just fit the first pass. `allcomm check` has all others.

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Communicator, HostArray, HostRoute, Layout, Op, Order, Parts, Plain};

use crate::common::{fails, on_host_routes, on_threads, still_works};

#[test]
fn bad_parts_are_named_and_nothing_is_written() {
    on_host_routes(3, |world| {
        let me = world.rank();
        let mut dst = [9u8; 6];
        let table = [
            (Parts::packed(&[2, 2]), "2 counts, but there are 3 ranks"),
            (Parts::new(&[2; 3], &[0; 4]), "4 offsets"),
            (Parts::new(&[2; 3], &[0, 2, 5]), "part 2, of 2 elements from 5 on, passes the end"),
            (Parts::new(&[2; 3], &[0, 2, usize::MAX]), "passes the end"),
            (Parts::new(&[2; 3], &[3, 0, 4]), "parts 0 and 2 of the destination overlap"),
        ];
        for (parts, words) in table {
            let kind = if me == 1 { InvalidArgument } else { PeerFailed };
            fails(world.gather_varying(&[1; 2], &mut dst, parts, 1), kind, &[words]);
        }
        // The totals agree, but not the pairs.
        let received = if me == 2 { [1, 3, 2] } else { [2; 3] };
        let sent = Parts::packed(&[2; 3]);
        let received = Parts::packed(&received);
        let outcome = world.all_to_all_varying(&[1; 6], sent, &mut dst, received);
        let words = ["rank 0 sends 2 x u8 to rank 2, which expects 1"];
        assert_eq!(fails(outcome, Mismatch, &words).ranks(), [0, 2]);
        assert_eq!(dst, [9; 6]);
        still_works(&world);
    });
}

fn array<T: Plain>(shape: &[usize], order: Order) -> HostArray<T> {
    HostArray::zeros(Layout::new(shape, order)).unwrap()
}

fn rows_are_compared<T: Plain>(world: &Communicator, order: Order) {
    // The ranks' shapes in C order, and whether they can be joined.
    let table: [([&[usize]; 3], bool); 8] = [
        ([&[2, 3], &[4, 3], &[1, 3]], true),
        ([&[2, 3], &[7], &[0, 5]], true),
        ([&[2, 3], &[2, 2, 3], &[1, 2, 3]], true),
        ([&[1, 1], &[2, 1], &[3, 1]], true),
        ([&[4, 3], &[4, 3], &[3, 4]], false),
        ([&[2, 3], &[2, 3], &[1, 4]], false),
        ([&[1, 3], &[3], &[1, 4]], false),
        ([&[2, 3], &[2, 2, 3], &[2, 4, 3]], false),
    ];
    for (shapes, line_up) in table {
        let mut shape = shapes[world.rank()].to_vec();
        if order == Order::Fortran {
            shape.reverse();
        }
        let part = array::<T>(&shape, order);
        let counts = shapes.map(|shape| shape.iter().product::<usize>());
        let mut flat = array::<T>(&[counts.iter().sum()], order);
        let outcomes = [
            world.all_gather_counted(&part).map(drop),
            world.gather_counted(&part, 1).map(drop),
            world.all_to_all_counted(&part, Parts::packed(&[part.len(), 0, 0])).map(drop),
            world.all_to_all_sparse(&part, &[(0, part.len())]).map(drop),
            world.all_gather_varying(&part, &mut flat, Parts::packed(&counts)),
            world.gather_varying(&part, &mut flat, Parts::packed(&counts), 1),
        ];
        for outcome in outcomes {
            if line_up {
                outcome.unwrap();
            } else {
                assert!(fails(outcome, Mismatch, &["rows don't line up"]).ranks().contains(&2));
            }
        }
        // Flat data can be dealt out to blocks of any shapes.
        world.scatter_varying(&flat, Parts::packed(&counts), &mut part.clone(), 0).unwrap();
    }
}

#[test]
fn rows_of_different_lengths_are_never_joined() {
    on_host_routes(3, |world| {
        rows_are_compared::<f64>(&world, Order::C);
        rows_are_compared::<bool>(&world, Order::Fortran);
        rows_are_compared::<[u8; 3]>(&world, Order::C);
        still_works(&world);
    });
}

#[test]
fn a_destinations_rows_are_its_sources() {
    on_host_routes(2, |world| {
        let array = |shape: &[usize]| array::<u8>(shape, Order::C);
        let part = array(&[2, 3]);
        for whole in [&[4, 3][..], &[2, 2, 3], &[2, 6], &[12]] {
            world.all_gather(&part, &mut array(whole)).unwrap();
            world.reduce_scatter(&array(whole), &mut part.clone(), Op::Sum).unwrap();
        }
        let words = ["rows don't line up"];
        for whole in [&[6, 2][..], &[3, 4], &[2, 3, 2]] {
            fails(world.all_gather(&part, &mut array(whole)), InvalidArgument, &words);
            let outcome = world.reduce_scatter(&array(whole), &mut part.clone(), Op::Sum);
            fails(outcome, InvalidArgument, &words);
            fails(world.all_to_all(&array(&[4, 3]), &mut array(whole)), InvalidArgument, &words);
            let halves = Parts::packed(&[6; 2]);
            let outcome = world.all_gather_varying(&part, &mut array(whole), halves);
            assert!(outcome.unwrap_err().to_string().contains("rows"));
        }
        fails(world.all_gather(&array(&[5, 1]), &mut array(&[5, 2])), InvalidArgument, &words);
        let odd = array(&[3, 4]);
        fails(world.all_to_all(&odd, &mut odd.clone()), InvalidArgument, &["cut the rows of 4"]);
        let in_rows = Parts::packed(&[1; 2]);
        let outcome = world.all_to_all_varying(&part, in_rows, &mut part.clone(), in_rows);
        fails(outcome, InvalidArgument, &["count elements and not rows"]);
        let mut theirs = array([&[2, 3], &[3, 2]][world.rank()]);
        let outcome =
            world.scatter_varying(&array(&[4, 3]), Parts::packed(&[6; 2]), &mut theirs, 0);
        fails(outcome, Mismatch, &["rank 0 passed C (4, 3), rank 1 passed C (3, 2)"]);
        let outcome = world.all_reduce_many(&mut [&mut theirs], Op::Sum);
        fails(outcome, Mismatch, &["C (3, 2)"]);
        fails(world.all_reduce_in_place_with(&mut theirs, u8::max), Mismatch, &["[3, 2]"]);
        still_works(&world);
    });
}

/// So many ranks combine their summaries in another way, unless they share memory.
#[test]
fn rows_are_compared_among_many_ranks() {
    on_threads(33, allcomm::Config::new().host_route(HostRoute::Mpi), |world| {
        let parts = Parts::packed(&[6; 33]);
        let mut whole = [0u8; 6 * 33];
        world.all_gather_varying(&array(&[2, 3], Order::C), &mut whole, parts).unwrap();
        let part = array(if world.rank() == 32 { &[3, 2] } else { &[2, 3] }, Order::C);
        fails(world.all_gather_varying(&part, &mut whole, parts), Mismatch, &["rank 32 passed"]);
    });
}

/// The part that one rank has for another. The last rank's part for rank 0 has the `longest` length.
fn part(world: &Communicator, from: usize, to: usize, longest: usize) -> Vec<u64> {
    let len = if from == world.size() - 1 && to == 0 { longest } else { (from + to) % 3 };
    Vec::from_iter(
        (0..len).map(|index| (((longest * 100 + from) * 100 + to) * 1000 + index) as u64),
    )
}

fn all_parts_arrive(world: &Communicator, longest: usize) {
    let rank = world.rank();
    let ranks = 0..world.size();
    let last = world.size() - 1;
    let lens = |parts: &[Vec<u64>]| Vec::from_iter(parts.iter().map(Vec::len));
    let sent = Vec::from_iter(ranks.clone().map(|to| part(world, rank, to, longest)));
    let received = Vec::from_iter(ranks.clone().map(|from| part(world, from, rank, longest)));
    let src = sent.concat();
    let counts = lens(&sent);
    let cuts = Parts::packed(&counts);

    let mut dst = vec![0; received.concat().len()];
    world.all_to_all_varying(&src, cuts, &mut dst, Parts::packed(&lens(&received))).unwrap();
    assert_eq!(dst, received.concat());
    let (arrived, arrived_counts) = world.all_to_all_counted(&src, cuts).unwrap();
    assert_eq!((arrived.into_vec(), arrived_counts), (dst, lens(&received)));
    let mut dst = vec![0; received[last].len()];
    world.scatter_varying(&src, cuts, &mut dst, last).unwrap();
    assert_eq!(dst, received[last]);

    let firsts = Vec::from_iter(ranks.clone().map(|from| part(world, from, 0, longest)));
    let mut dst = vec![0; firsts.concat().len()];
    world.gather_varying(&sent[0], &mut dst, Parts::packed(&lens(&firsts)), 0).unwrap();
    assert!(rank != 0 || dst == firsts.concat());
    let (_, (all, _)) = world.start_all_gather_counted(sent[0].clone()).wait().unwrap();
    assert_eq!(all.into_vec(), firsts.concat());

    // Every rank adds the last rank's parts.
    let terms = Vec::from_iter(ranks.map(|to| part(world, last, to, longest)));
    let mut dst = vec![0; terms[rank].len()];
    let counts = lens(&terms);
    world
        .reduce_scatter_varying(&terms.concat(), Parts::packed(&counts), &mut dst, Op::Sum)
        .unwrap();
    assert!(dst.into_iter().eq(terms[rank].iter().map(|term| term * world.size() as u64)));
}

/// Only one rank's part passes the limit, so the others have enclosed theirs in vain.
#[test]
fn parts_arrive_on_both_sides_of_what_the_first_pass_holds() {
    // With each number of ranks is the most elements that it holds for each receiver. It holds 510 that are for all.
    for (ranks, most) in [(1, 510), (2, 254), (3, 166), (65, 6)] {
        on_threads(ranks, allcomm::Config::new(), |world| {
            for longest in [0, most, most + 1, 510, 511] {
                all_parts_arrive(&world, longest);
            }
        });
    }
}
