//! ndarray's arrays in either order, and its strided views.

use allcomm::ErrorKind::{InvalidArgument, Mismatch};
use allcomm::{Communicator, Config, DeviceArray, Halo, Op, Order, Parts};
use allcomm_launch::Job;
use fastrand::Rng;
use ndarray::{Array, Array1, Array2, ArrayD, Axis, IxDyn, ShapeBuilder, Slice, arr1, s};

use crate::common::limits::forbid_ptrace;
use crate::common::{StagedRank, fails, on_host_routes, on_threads};

fn numbered(rank: usize, order: Order) -> Array2<usize> {
    let shape = (4, 6).set_f(order == Order::Fortran);
    Array::from_shape_fn(shape, |(row, column)| 100 * rank + 10 * row + column)
}

#[test]
fn either_order_works_and_a_mix_is_refused() {
    on_host_routes(2, |world| {
        for (order, other_order, axis) in
            [(Order::C, Order::Fortran, Axis(0)), (Order::Fortran, Order::C, Axis(1))]
        {
            let first = numbered(0, order);
            let second = numbered(1, order);
            let whole = world.all_gather_shaped(&numbered(world.rank(), order), 0).unwrap();
            assert_eq!(whole, ndarray::concatenate![axis, first, second].into_dyn());
            let outcome = world.all_reduce(&first, &mut numbered(0, other_order), Op::Sum);
            fails(outcome, InvalidArgument, &["order"]);
        }
        for (shape, order, whole) in [
            ((5, 1), Order::Fortran, [5, 2]),
            ((5, 1), Order::C, [10, 1]),
            ((1, 5), Order::C, [2, 5]),
        ] {
            let part = Array2::<u8>::zeros(shape.set_f(order == Order::Fortran));
            assert_eq!(world.all_gather_shaped(&part, 0).unwrap().shape(), whole);
        }
        let mut mine = numbered(0, if world.rank() == 0 { Order::Fortran } else { Order::C });
        let parts = allcomm::Parts::packed(&[24; 2]);
        fails(world.all_gather_varying(&mine, &mut [0; 48], parts), Mismatch, &["Fortran order"]);
        let outcome = world.all_reduce_in_place(&mut mine, Op::Sum);
        fails(outcome, Mismatch, &["in Fortran order"]);
    });
}

#[test]
fn any_view_is_packed_and_written_back_and_its_gaps_are_kept() {
    on_host_routes(2, |world| {
        let mut random = Rng::with_seed(5);
        for _ in 0..300 {
            let shape = (random.usize(1..6), random.usize(1..6), random.usize(1..6));
            let me = world.rank() as u16;
            let fortran = random.bool();
            let entry = |(i, j, k)| (36 * i + 6 * j + k) as u16;
            let make =
                |rank: u16| Array::from_shape_fn(shape.set_f(fortran), |at| entry(at) + rank);
            let cuts = [(); 3].map(|()| {
                Slice::new(random.isize(0..2), None, random.choice([1, 1, 2, -1, -3]).unwrap())
            });
            let cut = |axis: ndarray::AxisDescription| cuts[axis.axis.0];
            let mut array = make(me);
            let mut expected = make(me);
            world.all_reduce_in_place(&mut array.slice_each_axis_mut(cut), Op::Sum).unwrap();
            expected.slice_each_axis_mut(cut).assign(&(make(0) + make(1)).slice_each_axis(cut));
            assert_eq!(array, expected, "{cuts:?}");
        }
    });
}

#[test]
fn views_serve_in_every_kind_of_call() {
    on_host_routes(2, |world| {
        let me = world.rank();
        let peer = 1 - world.rank();
        let mut grid = numbered(me, Order::C);
        let (edge, mut ghost) = grid.multi_slice_mut((s![.., 4], s![.., 0]));
        world.send_receive(&edge, peer, &mut ghost, peer, 0).unwrap();
        assert_eq!(grid.column(0), numbered(peer, Order::C).column(4));
        assert_eq!(grid.column(1), numbered(me, Order::C).column(1));

        let backwards = || Array1::from_iter(0..6).slice_move(s![..;-2]);
        let mut receive = world.start_receive(backwards(), peer, 0);
        world.send(&[8, 9], peer, 0).unwrap();
        assert_eq!((receive.finish().unwrap(), receive.recover()), (2, arr1(&[8, 9, 1])));
        let sum = world.start_all_reduce_in_place(backwards(), Op::Sum);
        assert_eq!(sum.wait().unwrap(), arr1(&[10, 6, 2]));

        for (order, expected) in [(Order::C, [2, 4, 10]), (Order::Fortran, [10, 20, 30])] {
            let whole = numbered(0, order);
            let mut copy = Array1::zeros(7);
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
        let mut grid = numbered(world.rank(), Order::C).mapv(|value| [value as u8; 3]);
        world.broadcast(&mut grid.column_mut(2), 1).unwrap();
        assert_eq!((grid[(3, 2)], grid[(3, 1)]), ([132; 3], [100 * world.rank() as u8 + 31; 3]));
    });
}

#[test]
fn a_permuted_view_is_read_as_it_is_indexed_or_refused() {
    on_host_routes(2, |world| {
        let me = world.rank();
        let array = |depth| Array::from_shape_fn((2, 2, depth), |(i, j, _)| 100 * me + 10 * i + j);
        let mut flat = [0; 8];
        world.all_to_all(&array(2).permuted_axes([1, 0, 2]), &mut flat).unwrap();
        assert_eq!(flat, [0, 0, 10, 10, 100, 100, 110, 110].map(|value| value + me));

        let thin = array(1).permuted_axes([1, 0, 2]);
        let mut flat = [0; 4];
        let words = ["shape [2, 2, 1]", "as_standard_layout"];
        fails(world.all_to_all(&thin, &mut flat), InvalidArgument, &words);
        fails(world.all_reduce(&thin, &mut flat, Op::Sum), InvalidArgument, &words);
        fails(world.copy(&thin, 0..4, &mut flat, 0), InvalidArgument, &words);
        fails(
            world.exact_dot(&thin.mapv(|value| value as f64), &[0.0; 4]),
            InvalidArgument,
            &words,
        );
        let outcome = world.max_with_rank_by_element(&thin, &mut thin.clone(), &mut flat);
        fails(outcome, InvalidArgument, &words);
        world.all_to_all(&thin.as_standard_layout(), &mut flat).unwrap();
        assert_eq!(flat, [0, 10, 100, 110].map(|value| value + me));

        let row = arr1(&[1, 2]);
        fails(
            world.all_gather_counted(&row.broadcast((3, 2)).unwrap()),
            InvalidArgument,
            &["broadcast"],
        );
    });
}

#[test]
fn a_vector_with_a_new_first_axis_is_not_taken_for_fortran_order() {
    on_threads(2, allcomm::Config::new(), |world| {
        let row = arr1(&[world.rank(), 7, 8]).insert_axis(Axis(0));
        fails(world.all_gather_shaped(&row, 0), InvalidArgument, &["shape [1, 3]", "HostArray"]);
        let mut whole = Array2::zeros((2, 3));
        world.all_gather(&row, &mut whole).unwrap();
        assert_eq!(whole, ndarray::arr2(&[[0, 7, 8], [1, 7, 8]]));
        let sum = world.all_reduce_shaped(&row, Op::Sum).unwrap();
        assert_eq!(sum, ndarray::arr2(&[[1, 14, 16]]).into_dyn());
    });
}

/// How a view is made of a new array, whatever its lengths.
#[derive(Debug)]
struct Recipe {
    is_fortran: bool,
    /// For each axis of the array, the step of its slice, if it is sliced.
    steps: Vec<Option<isize>>,
    permutation: Vec<usize>,
}

impl Recipe {
    fn random(random: &mut Rng) -> Self {
        let axes = random.usize(2..=4);
        let steps = [None, None, None, None, Some(1), Some(-1), Some(2), Some(-3)];
        let mut permutation = Vec::from_iter(0..axes);
        match random.usize(..4) {
            0 => {}
            1 => permutation.reverse(),
            _ => random.shuffle(&mut permutation),
        }
        Self {
            is_fortran: random.bool(),
            steps: Vec::from_iter((0..axes).map(|_| random.choice(steps).unwrap())),
            permutation,
        }
    }

    /// The serial reference, which knows no lengths: the order is Fortran's only if the first axis is the fastest, the
    /// second is the next, and so on.
    fn order(&self) -> Order {
        let is_fortran = if self.is_fortran {
            self.permutation.is_sorted()
        } else {
            self.permutation.iter().rev().is_sorted()
        };
        if is_fortran { Order::Fortran } else { Order::C }
    }

    /// The view whose axes have these `lengths` before they are permuted. No two ranks or elements have one value.
    fn view(&self, lengths: &[usize], rank: usize) -> ArrayD<usize> {
        let full = |(&len, step): (&usize, &Option<isize>)| match step {
            None => len,
            Some(step) => 1 + len * step.unsigned_abs(),
        };
        let shape = Vec::from_iter(lengths.iter().zip(&self.steps).map(full));
        let values = Vec::from_iter((0..shape.iter().product()).map(|at: usize| 2 * at + rank));
        let mut array =
            ArrayD::from_shape_vec(IxDyn(&shape).set_f(self.is_fortran), values).unwrap();
        for (axis, step) in self.steps.iter().enumerate() {
            if let Some(step) = *step {
                array.slice_axis_inplace(Axis(axis), Slice::new(1, None, step));
            }
        }
        array.permuted_axes(&self.permutation[..])
    }

    fn elements(&self, view: &ArrayD<usize>) -> Vec<usize> {
        match self.order() {
            Order::C => view.iter().copied().collect(),
            Order::Fortran => view.t().iter().copied().collect(),
        }
    }
}

/// Puts one view through the calls that read it in different ways. Returns how many of them refused it.
fn check_view(world: &Communicator, recipe: &Recipe, lengths: &[usize]) -> usize {
    let views = [0, 1].map(|rank| recipe.view(lengths, rank));
    let mine = &views[world.rank()];
    let joined = views.each_ref().map(|view| recipe.elements(view)).concat();
    let mut refusals = 0;
    let mut is_right = |outcome: allcomm::Result<bool>| match outcome {
        Ok(is_right) => assert!(is_right, "{recipe:?}, {lengths:?}"),
        refused => {
            let error = refused.unwrap_err();
            assert!(error.to_string().contains("in C or in Fortran order"), "{error:?}");
            assert!(lengths.iter().any(|&len| len < 2), "{recipe:?}, {lengths:?}");
            refusals += 1;
        }
    };

    let mut flat = vec![0; joined.len()];
    is_right(world.all_gather(mine, &mut flat).map(|()| flat == joined));
    is_right(world.all_gather_counted(mine).map(|(all, _)| all.iter().eq(&joined)));
    let slowest = if recipe.order() == Order::C { 0 } else { lengths.len() - 1 };
    let stacked = ndarray::concatenate![Axis(slowest), views[0], views[1]];
    is_right(world.all_gather_shaped(mine, 0).map(|whole| whole == stacked));

    let mut written = recipe.view(lengths, 7);
    let counts = [mine.len(); 2];
    let outcome = world.scatter_varying(&joined, Parts::packed(&counts), &mut written, 0);
    is_right(outcome.map(|()| written == *mine));
    let mut written = recipe.view(lengths, 7);
    let elements = recipe.elements(mine);
    is_right(world.copy(&elements, 0..elements.len(), &mut written, 0).map(|()| written == *mine));

    let halo = Halo::indexed(world, mine.len(), &[]).unwrap();
    let mut flat = vec![0; joined.len()];
    is_right(halo.gather(mine, &mut flat, 0).map(|()| world.rank() != 0 || flat == joined));

    let peer = 1 - world.rank();
    let mut flat = vec![0; mine.len()];
    world.send(mine, peer, 0).unwrap();
    is_right(world.receive(&mut flat, peer, 0).map(|_| flat == recipe.elements(&views[peer])));

    // Elements that are paired by their index need no order.
    world.send_receive(mine, peer, &mut written, peer, 0).unwrap();
    assert_eq!(written, views[peer], "{recipe:?}, {lengths:?}");
    world.all_reduce(mine, &mut written, Op::Sum).unwrap();
    assert_eq!(written, &views[0] + &views[1], "{recipe:?}, {lengths:?}");
    refusals
}

#[test]
fn no_length_changes_the_order_in_which_a_view_is_read() {
    on_threads(2, allcomm::Config::new(), |world| {
        let mut random = Rng::with_seed(24);
        let mut accepted = 0;
        let mut refused = 0;
        for _ in 0..3000 {
            let recipe = Recipe::random(&mut random);
            let length = |_| random.choice([0, 1, 1, 1, 2, 2, 2, 3, 3]).unwrap();
            let lengths = Vec::from_iter(recipe.steps.iter().map(length));
            let refusals = check_view(&world, &recipe, &lengths);
            if lengths.contains(&1) {
                accepted += usize::from(refusals == 0);
                refused += usize::from(refusals > 0);
            }
        }
        assert!(accepted > 300 && refused > 300, "{accepted} accepted, {refused} refused");
    });
}

/// Sends every second element of an array to every third of another, which is one element longer than the message.
fn check_strided_message<T>(world: &Communicator, len: usize, value: impl Fn(usize) -> T)
where
    T: allcomm::Plain + PartialEq,
{
    let peer = 1 - world.rank();
    let whole = |rank: usize| Array1::from_shape_fn(2 * len, |at| value(at / 2 + at % 2 + rank));
    let mine = whole(world.rank());
    let sent = mine.slice(s![..;2]);
    let theirs = whole(peer).slice_move(s![..;2]);
    let blank = Array1::from_elem(3 * (len + 1), value(0));
    let mut expected = blank.clone();
    expected.slice_mut(s![..3 * len;3]).assign(&theirs);

    let mut room = blank.clone();
    let received = world.send_receive(&sent, peer, &mut room.slice_mut(s![..;3]), peer, 0);
    assert!(received.unwrap() == len && room == expected, "{len} elements at once");

    let request = world.start_receive(blank.clone().slice_move(s![..;3]), peer, 0);
    world.send(&sent, peer, 0).unwrap();
    assert!(request.wait().unwrap() == expected.slice(s![..;3]), "{len} to a started receive");

    let mut room = blank.clone();
    let request = world.start_send(theirs.to_vec(), peer, 0);
    let mut flat = vec![value(0); len];
    world.receive(&mut flat, peer, 0).unwrap();
    assert!(sent.iter().eq(&flat), "{len} elements from a started send");
    request.wait().unwrap();

    // Each rank sends first once, with the other in a blocking receive.
    for sender in 0..2 {
        if world.rank() == sender {
            world.send(&flat, peer, 0).unwrap();
            world.send(&sent, peer, 0).unwrap();
        } else {
            world.receive(&mut room.slice_mut(s![..;3]), peer, 0).unwrap();
            let mut theirs_flat = vec![value(0); len];
            world.receive(&mut theirs_flat, peer, 0).unwrap();
            assert!(room == expected && theirs.iter().eq(&theirs_flat), "{len} elements in turn");
        }
    }
}

fn check_strided_messages(world: &Communicator) {
    // These go inline, in a stream that ends in a part of a piece, and by a read of the sender's buffer.
    for bytes in [0, 100, 20_000, 100_000, 400_000] {
        check_strided_message(world, bytes / 8, |at| at as f64);
        check_strided_message(world, bytes / 24, |at| [at, 1, !at]);
        check_strided_message(world, bytes, |at| at % 7 == 1);
    }
    check_strided_message(world, 4, |at| [at as u8; 40_000]);
}

#[test]
fn strided_messages_arrive_by_every_way_and_leave_the_rest_alone() {
    on_host_routes(2, |world| check_strided_messages(&world));
}

#[test]
fn mpi_strided_messages_arrive_whether_or_not_the_kernel_allows_reads() {
    Job::new(2).test(|| {
        let world = allcomm::init().unwrap();
        check_strided_message(&world, 50_000, |at| at);
        forbid_ptrace();
        check_strided_message(&world, 50_000, |at| at);
    });
}

#[test]
fn mpi_a_strided_message_goes_to_a_gpu_and_back() {
    Job::new(2).test(|| {
        let StagedRank { world, stream, .. } = StagedRank::join(Config::new());
        for len in [10, 100_000] {
            if world.rank() == 0 {
                let mut pairs = Array2::from_shape_fn((len, 2), |(row, column)| row * column);
                world.send(&pairs.column(1), 1, 0).unwrap();
                world.receive(&mut pairs.column_mut(0), 1, 0).unwrap();
                assert!(pairs.column(0).iter().copied().eq(0..len));
            } else {
                let mut array = DeviceArray::<usize>::zeros(&stream, len).unwrap();
                world.receive(&mut array, 0, 0).unwrap();
                world.send(&array, 0, 0).unwrap();
            }
        }
    });
}

#[test]
fn a_batch_mixes_short_and_long_arrays_that_only_some_ranks_have_strided() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let lens = [5, 20_000, 0, 7, 30_001];
        let step = if rank == 1 { 2 } else { 1 };
        let mut arrays =
            lens.map(|len| Array::from_shape_fn(len * step, |at| at / step + len + rank));
        let mut views = arrays.each_mut().map(|array| array.slice_mut(s![..;step]));
        world.all_reduce_many(&mut views, Op::Sum).unwrap();
        for (array, len) in arrays.iter().zip(lens) {
            for (at, &value) in array.iter().enumerate() {
                let own = at / step + len;
                assert_eq!(value, if at % step == 0 { 3 * own + 3 } else { own + rank });
            }
        }
    });
}
