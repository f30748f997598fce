//! Closures as operators, extremes with their ranks, and what scans, batches and sparse exchanges refuse.
//! `allcomm check` compares their ordinary results with a serial fold.

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Config, Op, Route};
use num_complex::Complex64;

use crate::common::{fails, on_host_routes, on_threads, still_works};

#[test]
fn a_panic_on_one_rank_is_an_error_on_all() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        for len in [1, 200_000] {
            let op = |a: u32, b| {
                if rank == 1 { std::panic::resume_unwind(Box::new("no luck")) } else { a + b }
            };
            let kind = if rank == 1 { InvalidArgument } else { PeerFailed };
            fails(
                world.all_reduce_in_place_with(&mut vec![1; len], op),
                kind,
                &["panicked: no luck"],
            );
            still_works(&world);
        }
    });
}

#[test]
fn a_nan_wins_zeros_have_signs_and_a_tie_goes_to_the_lowest_rank() {
    const NAN: f64 = f64::NAN;
    /// The ranks' values, and the ranks that have the maximum and the minimum.
    struct Row {
        values: [f64; 3],
        max: usize,
        min: usize,
    }
    let table = [
        Row { values: [1.0, NAN, NAN], max: 1, min: 1 },
        Row { values: [f64::INFINITY, 0.0, -NAN], max: 2, min: 2 },
        Row { values: [-0.0, 0.0, -0.0], max: 1, min: 0 },
        Row { values: [0.0, 0.0, -0.0], max: 0, min: 2 },
        Row { values: [2.0, 3.0, 3.0], max: 1, min: 0 },
    ];
    on_host_routes(3, |world| {
        let is_same = |a: f64, b: f64| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for len in [table.len(), 30_001] {
            let rows = Vec::from_iter(table.iter().cycle().take(len));
            let mine = Vec::from_iter(rows.iter().map(|row| row.values[world.rank()]));
            let mut best = vec![0.0; len];
            let mut ranks = vec![9; len];
            world.max_with_rank_by_element(&mine, &mut best, &mut ranks).unwrap();
            for (at, row) in rows.iter().enumerate() {
                assert!(ranks[at] == row.max && is_same(best[at], row.values[row.max]));
            }
            world.min_with_rank_by_element(&mine, &mut best, &mut ranks).unwrap();
            for (at, row) in rows.iter().enumerate() {
                assert!(ranks[at] == row.min && is_same(best[at], row.values[row.min]));
            }
        }
        assert_eq!(world.max_with_rank([1, u64::MAX, 2][world.rank()]).unwrap(), (u64::MAX, 1));
        assert_eq!(world.min_with_rank([1, 0, i8::MIN][world.rank()]).unwrap(), (i8::MIN, 2));
    });
}

#[test]
fn bad_arguments_are_refused_on_all_ranks() {
    on_host_routes(2, |world| {
        let rank = world.rank();
        fails(world.max_with_rank(Complex64::ONE), InvalidArgument, &["max", "not defined"]);
        fails(world.scan_scalar(1.0, Op::Avg), InvalidArgument, &["no average"]);
        let kind = if rank == 1 { InvalidArgument } else { PeerFailed };
        let outcome = world.max_with_rank_by_element(&[1; 2], &mut [0; 2], &mut [0; 2][rank..]);
        fails(outcome, kind, &["list of ranks 1"]);
        for (to, words) in [
            (&[(2, 3)][..], "rank 2"),
            (&[(0, 1), (0, 2)], "twice"),
            (&[(0, 4)], "4"),
            (&[(0, usize::MAX), (1, 4)], "holds 3"),
        ] {
            fails(
                world.all_to_all_sparse(&[0; 3], if rank == 1 { to } else { &[(0, 3)] }),
                kind,
                &[words],
            );
        }
        let mut arrays = [vec![1; 2 + rank], vec![1; 3 - rank]];
        fails(
            world.all_reduce_many(&mut arrays, Op::Sum),
            Mismatch,
            &["1 of 2, 1 of 3", "1 of 3, 1 of 2"],
        );
        assert_eq!(arrays.concat(), [1; 5]);
        let outcome = if rank == 0 {
            world.scan_scalar(1, Op::Sum)
        } else {
            world.exclusive_scan_scalar(1, Op::Sum)
        };
        fails(outcome, Mismatch, &["exclusive_scan"]);
        still_works(&world);
    });
}

#[test]
fn a_call_of_several_passes_counts_once() {
    on_threads(2, Config::new(), |world| {
        world.all_reduce_in_place_with(&mut vec![1u8; 1 << 20], |a, b| a ^ b).unwrap();
        world.all_reduce_many(&mut [[1u8; 3]; 4], Op::Sum).unwrap();
        world.all_gather_counted(&[1u8; 5]).unwrap();
        let stats = world.stats();
        assert_eq!(stats.usage(Route::Shm).calls(), 3, "{stats}");
    });
}
