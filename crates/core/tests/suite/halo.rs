//! The order of a halo's work, and what becomes of each mistake.

use std::time::Duration;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, OutOfMemory, PeerFailed, PeerLeft, Timeout};
use allcomm::{Communicator, Config, Grid, Halo, HostArray, Layout, Op, Order, Stencil};

use crate::common::{
    fails, host_routes, on_host_routes, on_threads, on_threads_and_processes, still_works,
};

/// A halo this wide has more cells than a ring buffer in shared memory holds.
const WIDE: usize = 100_000;

/// A ring of ranks, and a field whose cells hold their owner's rank.
fn ring(world: &Communicator, width: usize) -> (Halo<usize>, Vec<usize>) {
    let grid = Grid::new(world, [width * world.size()], [true]).unwrap();
    (grid.halo(width, Stencil::Star).unwrap(), vec![world.rank(); 3 * width])
}

#[track_caller]
fn assert_filled(world: &Communicator, field: &[usize]) {
    let owners = [world.size() - 1, 0, 1].map(|step| (world.rank() + step) % world.size());
    for (cells, owner) in field.chunks(field.len() / 3).zip(owners) {
        assert!(cells.iter().all(|&cell| cell == owner));
    }
}

#[test]
fn mpi_a_started_exchange_moves_during_other_calls_and_sends_what_was_there() {
    on_threads_and_processes(3, |world| {
        let (mut halo, mut field) = ring(&world, WIDE);
        if world.rank() == 0 {
            let exchange = halo.start_exchange(&field).unwrap();
            field.fill(9);
            world.barrier().unwrap();
            exchange.finish(&mut field).unwrap();
            assert!(field[WIDE..2 * WIDE] == [9; WIDE]);
            field[WIDE..2 * WIDE].fill(0);
        } else {
            halo.exchange(&mut field).unwrap();
            world.barrier().unwrap();
        }
        assert_filled(&world, &field);
    });
}

#[test]
fn mpi_exchanges_finish_in_any_order_or_never() {
    on_threads_and_processes(3, |world| {
        let (mut wide, mut wide_field) = ring(&world, WIDE);
        let (mut narrow, mut narrow_field) = ring(&world, 2);
        let (mut dropped, dropped_field) = ring(&world, WIDE);
        _ = wide.start_exchange(&vec![7; 3 * WIDE]).unwrap();
        _ = dropped.start_exchange(&dropped_field).unwrap();
        drop(dropped);
        let mut started = [
            (wide.start_exchange(&wide_field).unwrap(), &mut wide_field),
            (narrow.start_exchange(&narrow_field).unwrap(), &mut narrow_field),
        ];
        started.rotate_left(world.rank() % 2);
        for (exchange, field) in started {
            exchange.finish(field).unwrap();
            assert_filled(&world, field);
        }
        // A rank that leaves completes its last exchange first.
        wide_field.fill(world.rank());
        let last = wide.start_exchange(&wide_field).unwrap();
        if world.rank() > 0 {
            last.finish(&mut wide_field).unwrap();
            assert_filled(&world, &wide_field);
        }
    });
}

#[test]
fn ghosts_are_accumulated_in_order_of_rank() {
    on_host_routes(4, |world| {
        let mut halo = Halo::indexed(&world, 1, &[1]).unwrap();
        for late in 0..4 {
            let mut field = [0.5, [1e17, 1.0, -1e17, 0.25][world.rank()]];
            if world.rank() == late {
                std::thread::sleep(Duration::from_millis(2));
            }
            halo.accumulate(&mut field, Op::Sum).unwrap();
            assert_eq!(field[0], if world.rank() == 1 { 0.25 } else { 0.5 });
        }
    });
}

/// Every rank has ghosts of the same cells of rank 0's. The sums are rounded, and so show the order of the fold.
#[test]
fn long_lists_of_ghosts_are_accumulated_in_order_of_rank() {
    let value = |rank: usize, ghost: usize| ((rank * WIDE + ghost) as f64 + 0.1).sqrt();
    let ascending = |rank: usize| Vec::from_iter((0..WIDE).map(|at| at * at / WIDE / (rank + 1)));
    let shuffled = |rank: usize| Vec::from_iter((0..WIDE).map(|at| (at * 7919 + rank) % WIDE));
    on_host_routes(3, |world| {
        for ids in [[0, 1, 2].map(ascending), [ascending(0), shuffled(1), ascending(2)]] {
            let mut expected = vec![0.0; WIDE];
            for (rank, ids) in ids.iter().enumerate() {
                for (ghost, &id) in ids.iter().enumerate() {
                    expected[id] += value(rank, ghost);
                }
            }
            let mut halo = Halo::indexed(&world, WIDE, &ids[world.rank()]).unwrap();
            let mut field = vec![0.0; WIDE];
            field.extend((0..WIDE).map(|ghost| value(world.rank(), ghost)));
            for round in 0..4 {
                let mut fields = [field.clone(), field.clone()];
                if round == 0 || round % 3 == world.rank() {
                    halo.accumulate_many(&mut fields, Op::Sum).unwrap();
                } else {
                    let started = halo.start_accumulate_many(&fields, Op::Sum).unwrap();
                    started.finish_many(&mut fields).unwrap();
                }
                assert!(world.rank() > 0 || fields.iter().all(|field| field[..WIDE] == expected));
            }
        }
    });
}

/// Rank 1 has to fold rank 0's values first, but rank 0 doesn't send them until rank 2 has got rid of its own.
#[test]
fn an_accumulation_does_not_wait_for_a_neighbours_neighbour() {
    on_host_routes(3, |world| {
        let ids = Vec::from_iter(if world.rank() == 1 { 0..0 } else { WIDE..2 * WIDE });
        let mut halo = Halo::indexed(&world, WIDE, &ids).unwrap();
        let mut field = vec![world.rank() + 1; WIDE + ids.len()];
        if world.rank() == 0 {
            world.receive(&mut [0u8], 2, 0).unwrap();
        }
        halo.accumulate(&mut field, Op::Sum).unwrap();
        if world.rank() == 2 {
            world.send(&[0u8], 0, 0).unwrap();
        }
        assert!(world.rank() != 1 || field == [6; WIDE]);
    });
}

/// Rank 0 finishes each exchange only once its neighbour has started the next, which may have more or fewer fields.
#[test]
fn mpi_a_long_exchange_is_finished_with_its_own_values_when_the_neighbour_has_gone_on() {
    on_threads_and_processes(2, |world| {
        let other = 1 - world.rank();
        let len = WIDE / 2;
        let ids = Vec::from_iter(other * len..(other + 1) * len);
        let mut halo = Halo::indexed(&world, len, &ids).unwrap();
        for (round, count) in [2, 2, 2, 2, 1, 2, 3, 3, 2, 3].into_iter().enumerate() {
            let value = |rank: usize, field: usize| (round * 3 + field) * 2 + rank;
            let field = |number| vec![value(world.rank(), number); 2 * len];
            let mut fields = Vec::from_iter((0..count).map(field));
            let started = halo.start_exchange_many(&fields).unwrap();
            if world.rank() == 0 || round > 0 {
                world.barrier().unwrap();
            }
            started.finish_many(&mut fields).unwrap();
            for (number, field) in fields.iter().enumerate() {
                assert!(field[len..].iter().all(|&ghost| ghost == value(other, number)));
            }
        }
        if world.rank() == 1 {
            world.barrier().unwrap();
        }
    });
}

#[test]
fn a_bad_plan_is_refused_on_every_rank() {
    on_host_routes(3, |world| {
        let odd = usize::from(world.rank() == 2);
        let error = fails(
            Grid::new(&world, [9, 9 + odd], [true; 2]),
            Mismatch,
            &["rank 2 passed cells=[9, 10]"],
        );
        assert_eq!(error.ranks(), [2]);
        fails(Grid::new(&world, [9], [odd == 1]), Mismatch, &["rank 2 passed periodic=[true]"]);
        fails(
            Grid::builder([9, 9]).ranks([2, 0]).build(&world),
            InvalidArgument,
            &["3 ranks", "[2, 0]"],
        );
        fails(Grid::new(&world, [9, 0], [true; 2]), InvalidArgument, &["[9, 0]"]);
        fails(Grid::new(&world, [usize::MAX, 2], [true; 2]), InvalidArgument, &["2^63"]);

        let grid = Grid::new(&world, [8, 2], [false; 2]).unwrap();
        fails(grid.halo::<f64>(1 + odd, Stencil::Box), Mismatch, &["rank 2 passed width=[2, 2]"]);
        let halo = if odd == 1 {
            grid.halo::<f32>(1, Stencil::Box).map(drop)
        } else {
            grid.halo::<u32>(1, Stencil::Box).map(drop)
        };
        fails(halo, Mismatch, &["rank 2", "f32", "element type"]);
        let error = fails(
            grid.halo::<f64>([3, 0], Stencil::Star),
            InvalidArgument,
            &["rank 2 owns 2 cells along axis 0"],
        );
        assert_eq!(error.ranks(), [2]);
        fails(
            grid.halo::<f64>([0, usize::MAX], Stencil::Star),
            OutOfMemory,
            &["larger than any memory"],
        );

        let kind = if odd == 1 { InvalidArgument } else { PeerFailed };
        let error = fails(
            Halo::<u8>::indexed(&world, 4, &[0, 11 + odd]),
            kind,
            &["ghost 1 of rank 2 has the id 12"],
        );
        assert_eq!(error.ranks(), [2]);

        let (halo, field) = ring(&world, 1);
        fails(
            halo.gather(&field, &mut [0; 4], 2),
            kind,
            &["rank 2 passed a whole of 4 elements, but needs 3"],
        );
        fails(halo.gather(&field, &mut [0; 3], 3), InvalidArgument, &["root 3"]);
        still_works(&world);
    });
}

#[test]
fn a_wrong_field_is_named_even_to_ranks_that_are_no_neighbours() {
    on_host_routes(5, |world| {
        let (mut halo, mut field) = ring(&world, 2);
        field.truncate(if world.rank() == 3 { 5 } else { 6 });
        let kind = if world.rank() == 3 { InvalidArgument } else { PeerFailed };
        let error = fails(
            (0..3).try_for_each(|_| halo.exchange(&mut field)),
            kind,
            &["rank 3 passed a field of 5 elements, but needs 6"],
        );
        assert_eq!((error.ranks(), &field[2..4]), (&[3][..], &[world.rank(); 2][..]));
        fails(world.barrier(), kind, &["no longer works"]);
    });
}

#[test]
fn a_field_with_a_shape_needs_the_halos() {
    for (layout, words) in [
        (Layout::new([5, 4], Order::C), "[5, 4]"),
        (Layout::new([4, 5], Order::Fortran), "Fortran"),
    ] {
        on_host_routes(1, |world| {
            let mut halo =
                Grid::new(&world, [2, 3], [true; 2]).unwrap().halo::<u8>(1, Stencil::Box).unwrap();
            halo.exchange(&mut HostArray::zeros(halo.layout().clone()).unwrap()).unwrap();
            fails(
                halo.exchange(&mut HostArray::zeros(layout.clone()).unwrap()),
                InvalidArgument,
                &[words, "needs [4, 5] in C order"],
            );
        });
    }
}

#[test]
#[cfg(feature = "ndarray-017")]
fn a_field_may_be_a_strided_view() {
    on_host_routes(2, |world| {
        let grid = Grid::builder([2, 2])
            .periodic([false, true])
            .ranks([1, 2])
            .order(Order::Fortran)
            .build(&world)
            .unwrap();
        let mut halo = grid.halo([0, 1], Stencil::Star).unwrap();
        let mut both =
            ndarray::Array3::from_elem(ndarray::ShapeBuilder::f((2, 2, 3)), world.rank());
        halo.exchange(&mut both.index_axis_mut(ndarray::Axis(0), 1)).unwrap();
        for ((field, _, column), &value) in both.indexed_iter() {
            assert_eq!(value, world.rank() ^ usize::from(field == 1 && column != 1));
        }
    });
}

#[test]
fn mpi_neighbours_in_different_exchanges_are_told_of_both() {
    type Mistake = fn(&mut [(Halo<usize>, Vec<usize>); 2]) -> allcomm::Result<()>;
    let mistakes: [(Mistake, &str); 3] = [
        (|[_, (halo, field)]| halo.exchange(field), "exchanges 1 field(s) on the halo from call 4"),
        (|[(halo, field), _]| halo.accumulate(field, Op::Max), "accumulates the max of 1 field(s)"),
        (
            |[(halo, field), _]| halo.exchange_many(&mut [field.clone(), field.clone()]),
            "exchanges 2 field(s)",
        ),
    ];
    for (mistake, words) in mistakes {
        on_threads_and_processes(2, |world| {
            let mut both = [ring(&world, 3), ring(&world, WIDE)];
            let outcome = if world.rank() == 1 {
                mistake(&mut both)
            } else {
                let [(halo, field), _] = &mut both;
                halo.exchange(field)
            };
            // The neighbour's report may come before its cells.
            let is_reported = outcome.as_ref().is_err_and(|error| error.kind() == PeerFailed);
            let kind = if is_reported { PeerFailed } else { Mismatch };
            let usual = "rank 0 exchanges 1 field(s) on the halo from call 2";
            fails(outcome, kind, &[&format!("rank 1 {words}"), usual]);
            assert!(both.iter().flat_map(|(_, field)| field).all(|&cell| cell == world.rank()));
        });
    }
}

#[test]
fn mpi_a_neighbour_that_has_left_is_named() {
    on_threads_and_processes(4, |world| {
        let (mut halo, mut field) = ring(&world, WIDE);
        halo.exchange(&mut field).unwrap();
        if world.rank() != 2 {
            let error = fails(
                (0..3).try_for_each(|_| halo.exchange(&mut field)),
                PeerLeft,
                &["halo exchange", "rank 2 dropped"],
            );
            assert_eq!(error.ranks(), [2]);
        }
    });
}

#[test]
fn a_rank_that_is_stuck_is_named_by_all() {
    for config in host_routes() {
        let done = std::sync::Barrier::new(6);
        let config = config.timeout(Duration::from_millis(700));
        let outcome = allcomm::run_threads_with(6, config, |world| {
            let (mut halo, mut field) = ring(&world, 1);
            if world.rank() == 2 {
                done.wait();
                return Ok(());
            }
            let outcome = (0..4).try_for_each(|_| halo.exchange(&mut field));
            done.wait();
            assert_eq!(fails(outcome, Timeout, &["halo exchange", "rank 2"]).ranks(), [2]);
            Ok(())
        });
        fails(outcome, Timeout, &["rank 2"]);
    }
}

#[test]
fn an_error_in_a_started_exchange_is_passed_on_before_its_finish() {
    on_host_routes(3, |world| {
        let grid = Grid::new(&world, [3 * WIDE], [false]).unwrap();
        let mut halo = grid.halo(WIDE, Stencil::Star).unwrap();
        let mut field = vec![0; 3 * WIDE];
        let outcome = match world.rank() {
            0 => (0..2).try_for_each(|_| halo.exchange(&mut field)),
            1 => halo.start_exchange(&field).and_then(|_| world.receive(&mut [0], 0, 0)).map(drop),
            _ => return,
        };
        fails(outcome, PeerLeft, &["rank 2"]);
    });
}

/// Past 256 ranks a close notice goes to few, and the neighbours must be among them.
#[test]
fn a_neighbour_that_has_left_is_named_in_a_large_job() {
    on_threads(260, Config::new().host_route(allcomm::HostRoute::Mpi), |world| {
        let ghosts: &[usize] = if world.rank() == 0 { &[100] } else { &[] };
        let mut halo = Halo::indexed(&world, 1, ghosts).unwrap();
        if world.rank() == 0 {
            fails(halo.exchange(&mut [0, 0]), PeerLeft, &["rank 100"]);
        }
    });
}

#[test]
fn a_grid_knows_its_ranks() {
    allcomm::run_threads(6, |world| {
        let grid = Grid::new(&world, [10, 7], [true, false])?;
        let row = world.rank() / 2;
        let column = world.rank() % 2;
        assert_eq!((grid.ranks(), grid.coordinates()), ([3, 2], [row, column]));
        assert_eq!(grid.owned(), [[0..4, 4..7, 7..10][row].clone(), [0..4, 4..7][column].clone()]);
        assert_eq!(
            [[3, 3], [4, 4], [9, 6], [9, 7]].map(|cell| grid.owner(cell)),
            [Some(0), Some(3), Some(5), None]
        );
        assert_eq!(grid.neighbour([-1, 1]), (column == 0).then_some((row + 2) % 3 * 2 + 1));
        Ok(())
    })
    .unwrap();
}

/// The tests that can also run on [lent ranks](crate::common::lend_ranks).
pub const PORTABLE: &[fn()] = &[
    mpi_a_started_exchange_moves_during_other_calls_and_sends_what_was_there,
    mpi_exchanges_finish_in_any_order_or_never,
    ghosts_are_accumulated_in_order_of_rank,
    a_bad_plan_is_refused_on_every_rank,
    a_wrong_field_is_named_even_to_ranks_that_are_no_neighbours,
    mpi_neighbours_in_different_exchanges_are_told_of_both,
    mpi_a_neighbour_that_has_left_is_named,
    an_error_in_a_started_exchange_is_passed_on_before_its_finish,
];
