//! What a plan or a call refuses.

use std::ops::Range;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Block, Config, HostArray, Layout, Order, Redistribution};

use crate::common::{fails, on_host_routes, on_threads, still_works};

#[test]
fn a_cell_that_nobody_has_or_that_two_have_is_named_on_all_ranks() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let plan = |rows: [Range<usize>; 3], wanted: Range<usize>| {
            let want = Block::new([if rank == 2 { wanted } else { 0..1 }, 3..7]);
            Redistribution::<f64>::new(&world, Block::new([rows[rank].clone(), 0..8]), want)
        };
        let error = fails(
            plan([0..4, 4..6, 7..9], 2..9),
            InvalidArgument,
            &["rank 2 wants the cell [6, 3], which no rank has"],
        );
        assert_eq!(error.ranks(), [2]);
        let error = fails(
            plan([0..4, 5..9, 4..6], 2..9),
            InvalidArgument,
            &["cell [5, 3], which ranks 1 and 2 both have"],
        );
        assert_eq!(error.ranks(), [1, 2]);

        // Neither matters where no rank wants the cell. But all want the first row, so there is no way back.
        let mut plan = plan([0..4, 5..9, 5..6], 0..4).unwrap();
        let wanted = vec![0.0; plan.want_layout().len()];
        let mut had = vec![0.0; plan.have_layout().len()];
        fails(
            plan.backward(&wanted, &mut had),
            InvalidArgument,
            &["ranks 0 and 1 both want the cell [0, 3]"],
        );
        still_works(&world);
    });
}

#[test]
fn bad_blocks_are_refused_on_all_ranks() {
    on_threads(2, Config::new(), |world| {
        let is_wrong = world.rank() == 1;
        let kind = if is_wrong { InvalidArgument } else { PeerFailed };
        let good = || Block::new([0..0, 0..4]);
        for (bad, words) in [
            (good().order([1, 1]), "must list each axis from 0 to 1 once"),
            (Block::new([Range { start: 3, end: 2 }, 0..4]), "end before they start"),
        ] {
            let have = if is_wrong { bad } else { good() };
            fails(Redistribution::<u8>::new(&world, have, good()), kind, &[words]);
        }
        let huge = || Block::new([0..usize::MAX, 0..usize::MAX]);
        assert!(Redistribution::<u8>::new(&world, huge(), good()).is_err());
        let flat = || Block::new([Range { start: 0, end: 0 }]);
        let outcome = if is_wrong {
            Redistribution::<u8>::new(&world, flat(), flat())
        } else {
            Redistribution::new(&world, good(), good())
        };
        fails(outcome, Mismatch, &["axes=1", "axes=2"]);
        still_works(&world);
    });
}

#[test]
fn calls_that_differ_or_whose_arrays_do_not_fit_write_nothing() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let cell = |rank: usize| Block::new([rank % 3..rank % 3 + 1, 0..2]);
        let mut plans = [1, 2].map(|shift| {
            Redistribution::<u8>::new(&world, cell(rank), cell(rank + shift)).unwrap()
        });
        let src = [[1; 2]; 2];
        let mut dst = [[0; 2]; 2];
        let is_odd = rank == 1;

        let kind = if is_odd { InvalidArgument } else { PeerFailed };
        let short = &src[0][..if is_odd { 1 } else { 2 }];
        fails(
            plans[0].forward(short, &mut dst[0]),
            kind,
            &["rank 1 passed a source of 1 elements, but needs 2"],
        );
        fails(
            plans[0].forward_many(&src[..usize::from(!is_odd) + 1], &mut dst),
            kind,
            &["1 sources and 2 destinations"],
        );
        let fields = if is_odd { 1 } else { 2 };
        fails(
            plans[0].forward_many(&src[..fields], &mut dst[..fields]),
            Mismatch,
            &["rank 1 passed 1 field"],
        );
        fails(
            plans[usize::from(is_odd)].forward(&src[0], &mut dst[0]),
            Mismatch,
            &["plan=that from call"],
        );
        let outcome = if is_odd {
            plans[0].backward(&src[0], &mut dst[0])
        } else {
            plans[0].forward(&src[0], &mut dst[0])
        };
        fails(outcome, Mismatch, &["backward redistribution"]);
        assert_eq!(dst, [[0; 2]; 2]);
        still_works(&world);
    });
}

#[test]
fn a_square_array_in_the_wrong_order_is_refused() {
    on_host_routes(1, |world| {
        let square = || Block::new([0..2, 0..2]);
        let mut in_c = HostArray::from(vec![1, 2, 3, 4]);
        in_c.reshape(Layout::new([2, 2], Order::C)).unwrap();
        let mut moved = [0; 4];
        let mut plan = Redistribution::new(&world, square().fortran(), square()).unwrap();
        fails(plan.forward(&in_c, &mut moved), InvalidArgument, &["in Fortran order"]);
        let mut plan = Redistribution::new(&world, square().order([1, 0]), square()).unwrap();
        plan.forward(&in_c, &mut moved).unwrap();
        assert_eq!(moved, [1, 3, 2, 4]);
    });
}
