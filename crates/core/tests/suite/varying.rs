//! What is said about parts that can't be right. `allcomm check` has those that are.

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{HostArray, Layout, Op, Order, Parts, Plain};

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

fn rows_are_compared<T: Plain>(world: &allcomm::Communicator, order: Order) {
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

/// So many ranks combine their summaries in another way.
#[test]
fn rows_are_compared_among_many_ranks() {
    on_threads(33, allcomm::Config::new(), |world| {
        let parts = Parts::packed(&[6; 33]);
        let mut whole = [0u8; 6 * 33];
        world.all_gather_varying(&array(&[2, 3], Order::C), &mut whole, parts).unwrap();
        let part = array(if world.rank() == 32 { &[3, 2] } else { &[2, 3] }, Order::C);
        fails(world.all_gather_varying(&part, &mut whole, parts), Mismatch, &["rank 32 passed"]);
    });
}
