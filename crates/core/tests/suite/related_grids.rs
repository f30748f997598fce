//! Where the cells of related grids lie, and what becomes of each mistake with those and with mixed fields.

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Config, Grid, Halo, Redistribution, Stencil};

use crate::common::{fails, on_host_routes, on_threads, still_works};

#[test]
fn staggered_and_coarser_grids_keep_their_parents_owners() {
    on_threads(4, Config::new(), |world| {
        let fine = Grid::builder([9, 6]).periodic([false, true]).cuts(0, &[0, 5, 4, 0]);
        let fine = fine.build(&world).unwrap();
        let rows = |grid: &Grid<2>| [0, 1, 2, 3].map(|rank| grid.owned_by(rank)[0].clone());
        assert_eq!((fine.ranks(), rows(&fine)), ([4, 1], [0..0, 0..5, 5..9, 9..9]));
        let corners = fine.staggered([true; 2]).unwrap();
        assert_eq!((corners.cells(), rows(&corners)), ([10, 6], [0..0, 0..5, 5..10, 10..10]));
        let coarse = fine.coarsened([2, 4]).unwrap();
        assert_eq!((coarse.cells(), rows(&coarse)), ([5, 2], [0..0, 0..3, 3..5, 5..5]));
        let point = fine.coarsened(usize::MAX).unwrap();
        assert_eq!((point.cells(), point.owner([0, 0])), ([1, 1], Some(1)));
    });
}

#[test]
fn pencils_are_transposed_within_rows_and_columns() {
    on_host_routes(6, |world| {
        let along_z = Grid::builder([4, 5, 2]).ranks([2, 3, 1]).build(&world).unwrap();
        let along_y = along_z.pencils(1).unwrap();
        let along_x = along_y.pencils(0).unwrap();
        let [row, column, _] = along_z.coordinates();
        assert_eq!(
            [along_y.coordinates(), along_x.coordinates()],
            [[row, 0, column], [0, row, column]]
        );
        assert_eq!(along_x.pencils(1).unwrap().pencils(2).unwrap().owned(), along_z.owned());

        let numbers = |grid: &Grid<3>| {
            let [xs, ys, zs] = grid.owned();
            let is_owned = |&at: &usize| {
                xs.contains(&(at / 10)) && ys.contains(&(at / 2 % 5)) && zs.contains(&(at % 2))
            };
            Vec::from_iter((0..40).filter(is_owned))
        };
        for (from, to, axis) in [(&along_z, &along_y, 1), (&along_y, &along_x, 0)] {
            let line = from.split_along(axis).unwrap();
            assert_eq!((line.rank(), line.size()), (from.coordinates()[axis], from.ranks()[axis]));
            let mut moved = vec![0; numbers(to).len()];
            let mut plan = Redistribution::new(&line, from.block(), to.block()).unwrap();
            plan.forward(&numbers(from), &mut moved).unwrap();
            assert_eq!(moved, numbers(to));
        }
    });
}

#[test]
fn a_bad_grid_is_refused_on_every_rank() {
    on_host_routes(4, |world| {
        let odd = usize::from(world.rank() == 2);
        let with_cuts =
            |axis: usize, counts: &[usize]| Grid::builder([8, 8]).cuts(axis, counts).build(&world);
        fails(with_cuts(0, &[4, 5]), InvalidArgument, &["add up to 9 cells, but it has 8"]);
        fails(with_cuts(0, &[usize::MAX, 9]), InvalidArgument, &["add up to"]);
        fails(with_cuts(2, &[8]), InvalidArgument, &["2 is not one of the grid's 2 axes"]);
        fails(with_cuts(1, &[3, 3, 2]), InvalidArgument, &["4 ranks", "[0, 3]"]);
        fails(with_cuts(0, &[4 + odd, 4 - odd]), Mismatch, &["rank 2", "[5, 3]"]);
        let both = Grid::builder([8]).ranks([4]).cuts(0, &[4, 4]).build(&world);
        fails(both, InvalidArgument, &["4 ranks, but cuts for 2"]);

        let grid = with_cuts(0, &[1, 7]).unwrap();
        fails(
            grid.halo::<u8>(2, Stencil::Star),
            InvalidArgument,
            &["rank 0 owns 1 cells along axis 0"],
        );
        fails(grid.pencils(0), InvalidArgument, &["an axis with one rank", "[2, 2]"]);
        fails(grid.coarsened(2 + odd), Mismatch, &["rank 2", "[3, 3]"]);
        fails(grid.split_along(odd), Mismatch, &["rank 2 passed axis=1"]);
        let kind = if odd == 1 { InvalidArgument } else { PeerFailed };
        fails(grid.coarsened(1 - odd), kind, &["factors of at least 1"]);
        fails(grid.split_along(2 * odd), kind, &["2 is not one of the grid's 2 axes"]);
        let others = [grid, with_cuts(0, &[2, 6]).unwrap()];
        fails(others[odd].halo::<u8>(1, Stencil::Star), Mismatch, &["rank 2 passed cuts=[[2, 6]"]);

        let thin = Grid::new(&world, [8, 1], [true; 2]).unwrap();
        thin.halo::<u8>([1, 16], Stencil::Box).unwrap();
        fails(thin.halo::<u8>([1, 17], Stencil::Box), InvalidArgument, &["at most 16 times"]);
        still_works(&world);
    });
}

#[test]
fn neighbours_that_mix_other_types_are_told() {
    on_host_routes(2, |world| {
        let mut halo = Halo::<u8>::indexed(&world, 1, &[1 - world.rank()]).unwrap();
        let mut whole = [7u32, 8];
        let mut real = [0.5f32, 1.5];
        let outcome = if world.rank() == 0 {
            halo.exchange_mixed((&mut whole, &mut real))
        } else {
            halo.exchange_mixed((&mut real, &mut whole))
        };
        // The neighbour's report may come before its cells.
        let is_reported = outcome.as_ref().is_err_and(|error| error.kind() == PeerFailed);
        let kind = if is_reported { PeerFailed } else { Mismatch };
        fails(outcome, kind, &["mixed fields with 8 bytes to a cell"]);
        assert_eq!((whole, real), ([7, 8], [0.5, 1.5]));
    });
}

#[test]
fn mixed_fields_are_checked() {
    type Mistake = fn(&mut Halo<u8>) -> allcomm::Result<()>;
    let mistakes: [(Mistake, &str); 2] = [
        (|halo| halo.exchange_mixed((&mut [0u8; 2], &mut [0.0; 3])), "3 elements, but needs 2"),
        (|halo| halo.exchange_mixed((&mut [0u8; 2], &mut [[0.0; 2048]; 2])), "at most 16384"),
    ];
    for (mistake, words) in mistakes {
        on_host_routes(1, |world| {
            let mut halo = Halo::indexed(&world, 1, &[0]).unwrap();
            fails(mistake(&mut halo), InvalidArgument, &[words]);
        });
    }
}

#[test]
fn mixed_fields_are_one_message_to_each_neighbour() {
    on_threads(3, Config::new(), |world| {
        let mut halo =
            Grid::new(&world, [3], [true]).unwrap().halo::<f64>(1, Stencil::Star).unwrap();
        let mut flags = [world.rank() == 0; 3];
        halo.exchange_mixed((&mut flags, &mut [[0.0f64; 3]; 3])).unwrap();
        assert_eq!(flags, [1, 0, 2].map(|rank| rank == world.rank()));
        let sent = world.stats().sent();
        assert_eq!((sent.calls(), sent.bytes()), (2, 2 * 25));
    });
}
