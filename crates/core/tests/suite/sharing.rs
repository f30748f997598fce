//! Which types threads may share, and what becomes of threads that share a grid.

use std::thread;

use allcomm::ErrorKind::InvalidArgument;
use allcomm::{Communicator, Config, Exchange, Graph, Grid, Halo, Stencil};

use crate::common::{fails, on_threads, still_works};

fn is_send<T: Send>() {}

fn is_sync<T: Sync>() {}

/// A type that is `Sync` has two implementations of this, so a call of `check` that names neither doesn't compile.
trait NotSync<Which> {
    fn check() {}
}

impl<T> NotSync<()> for T {}
impl<T: Sync> NotSync<u8> for T {}

#[test]
fn a_grid_can_be_shared_but_what_keeps_an_order_of_calls_can_only_be_moved() {
    is_sync::<Grid<3>>();
    is_send::<Grid<3>>();
    is_send::<Communicator>();
    is_send::<Halo<f64>>();
    is_send::<Exchange<f64>>();
    <Communicator as NotSync<_>>::check();
    <Halo<f64> as NotSync<_>>::check();
    <Exchange<f64> as NotSync<_>>::check();
    <Graph as NotSync<_>>::check();
}

#[test]
fn threads_that_share_a_grid_can_ask_who_owns_a_cell() {
    on_threads(2, Config::new(), |world| {
        let grid = Grid::new(&world, [8], [true]).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(grid.owner([0]), Some(0)));
            scope.spawn(|| assert_eq!(grid.owner([7]), Some(1)));
        });
    });
}

#[test]
fn a_second_thread_gets_another_halo_of_a_grid_but_not_an_equal_one() {
    on_threads(2, Config::new(), |world| {
        let grid = Grid::new(&world, [8], [true]).unwrap();
        grid.halo::<f64>(1, Stencil::Star).unwrap();
        let second_thread = || {
            fails(grid.halo::<f64>(1, Stencil::Star), InvalidArgument, &["equal halos"]);
            grid.halo::<f64>(2, Stencil::Star).unwrap();
            grid.halo::<f32>(1, Stencil::Star).unwrap();
        };
        thread::scope(|scope| scope.spawn(second_thread).join()).unwrap();
        grid.halo::<f64>(1, Stencil::Star).unwrap();
        still_works(&world);
    });
}

#[test]
fn of_two_threads_that_race_for_equal_halos_one_gets_an_error() {
    on_threads(2, Config::new(), |world| {
        let grid = Grid::new(&world, [8], [true]).unwrap();
        let ask = || grid.halo::<f64>(1, Stencil::Star);
        let halos = thread::scope(|scope| {
            let threads = [scope.spawn(ask), scope.spawn(ask)];
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(halos.iter().filter(|halo| halo.is_err()).count(), 1);
    });
}
