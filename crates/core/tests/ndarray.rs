//! ndarray's arrays in either order, and its strided views.

mod common;

use allcomm::ErrorKind::{InvalidArgument, Mismatch};
use allcomm::Op;
use common::{fails, on_host_routes};
use ndarray::{Array, Array1, Array2, Axis, ShapeBuilder, Slice, arr1, s};

fn numbered(rank: usize, fortran: bool) -> Array2<usize> {
    Array::from_shape_fn((4, 6).set_f(fortran), |(row, column)| 100 * rank + 10 * row + column)
}

#[test]
fn either_order_works_and_a_mix_is_refused() {
    on_host_routes(2, |world| {
        for (fortran, axis) in [(false, Axis(0)), (true, Axis(1))] {
            let [a, b] = [0, 1].map(|rank| numbered(rank, fortran));
            let whole = world.all_gather_shaped(&numbered(world.rank(), fortran), 0).unwrap();
            assert_eq!(whole, ndarray::concatenate![axis, a, b].into_dyn());
            let outcome = world.all_reduce(&a, &mut numbered(0, !fortran), Op::Sum);
            fails(outcome, InvalidArgument, &["order"]);
        }
        for (shape, fortran, whole) in [
            ((5, 1), true, [5, 2]),
            ((1, 5), true, [1, 10]),
            ((5, 1), false, [10, 1]),
            ((1, 5), false, [2, 5]),
        ] {
            let part = Array2::<u8>::zeros(shape.set_f(fortran));
            assert_eq!(world.all_gather_shaped(&part, 0).unwrap().shape(), whole);
        }
        let (mine, parts) = (numbered(0, world.rank() == 0), allcomm::Parts::packed(&[24; 2]));
        fails(world.all_gather_varying(&mine, &mut [0; 48], parts), Mismatch, &["Fortran order"]);
        let outcome = world.all_reduce_in_place(&mut numbered(0, world.rank() == 0), Op::Sum);
        fails(outcome, Mismatch, &["in Fortran order"]);
    });
}

#[test]
fn any_view_is_packed_and_written_back_and_its_gaps_are_kept() {
    on_host_routes(2, |world| {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..300 {
            let shape = (random.usize(1..6), random.usize(1..6), random.usize(1..6));
            let (me, fortran) = (world.rank() as u16, random.bool());
            let entry = |(i, j, k)| (36 * i + 6 * j + k) as u16;
            let make =
                |rank: u16| Array::from_shape_fn(shape.set_f(fortran), |at| entry(at) + rank);
            let cuts = [(); 3].map(|()| {
                Slice::new(random.isize(0..2), None, random.choice([1, 1, 2, -1, -3]).unwrap())
            });
            let cut = |axis: ndarray::AxisDescription| cuts[axis.axis.0];
            let (mut array, mut expected) = (make(me), make(me));
            world.all_reduce_in_place(&mut array.slice_each_axis_mut(cut), Op::Sum).unwrap();
            expected.slice_each_axis_mut(cut).assign(&(make(0) + make(1)).slice_each_axis(cut));
            assert_eq!(array, expected, "{cuts:?}");
        }
    });
}

#[test]
fn views_serve_in_every_kind_of_call() {
    on_host_routes(2, |world| {
        let (me, peer) = (world.rank(), 1 - world.rank());
        let mut grid = numbered(me, false);
        let (edge, mut ghost) = grid.multi_slice_mut((s![.., 4], s![.., 0]));
        world.send_receive(&edge, peer, &mut ghost, peer, 0).unwrap();
        assert_eq!(grid.column(0), numbered(peer, false).column(4));
        assert_eq!(grid.column(1), numbered(me, false).column(1));

        let backwards = || Array1::from_iter(0..6).slice_move(s![..;-2]);
        let mut receive = world.start_receive(backwards(), peer, 0);
        world.send(&[8, 9], peer, 0).unwrap();
        assert_eq!((receive.finish().unwrap(), receive.recover()), (2, arr1(&[8, 9, 1])));
        let sum = world.start_all_reduce_in_place(backwards(), Op::Sum);
        assert_eq!(sum.wait().unwrap(), arr1(&[10, 6, 2]));

        for (fortran, expected) in [(false, [2, 4, 10]), (true, [10, 20, 30])] {
            let (whole, mut copy) = (numbered(0, fortran), Array1::zeros(7));
            world
                .copy(&whole.slice(s![.., ..;2]), 1..4, &mut copy.slice_mut(s![..;-2]), 1)
                .unwrap();
            assert_eq!(copy, arr1(&[expected[2], 0, expected[1], 0, expected[0], 0, 0]));
        }

        let one = arr1(&[1.5]);
        assert_eq!(world.exact_sum(&one.broadcast(7).unwrap()).unwrap(), 21.0);
        let parts = allcomm::Parts::new(&[1, 1], &[3, 0]);
        world.all_gather_varying(&[me], &mut grid.column_mut(1), parts).unwrap();
        assert_eq!(grid.column(1), arr1(&[1, 100 * me + 11, 100 * me + 21, 0]));
    });
}

#[test]
fn strided_views_take_any_plain_type() {
    on_host_routes(2, |world| {
        let mut grid = numbered(world.rank(), false).mapv(|it| [it as u8; 3]);
        world.broadcast(&mut grid.column_mut(2), 1).unwrap();
        assert_eq!((grid[(3, 2)], grid[(3, 1)]), ([132; 3], [100 * world.rank() as u8 + 31; 3]));
    });
}
