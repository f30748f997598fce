//! The blocking, started and enqueued forms of each collective.

mod case;
mod device;

use std::sync::Arc;

use allcomm::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use allcomm::{Config, HostArray, Op, Parts};

use self::case::Row::*;
use self::case::{Case, Form, HOST_FORMS, all_rows};
use crate::common::{fails, host_routes, on_host_routes, on_threads, still_works};

#[test]
fn each_form_on_the_host_gives_the_serial_result() {
    for ranks in [1, 4] {
        on_host_routes(ranks, |world| {
            // The longest length is past what travels with the headers.
            for len in [0, 3, 5000] {
                for row in all_rows() {
                    let case = Case::new(&world, row, len);
                    let mixed = HOST_FORMS[world.rank() % 2];
                    for form in [Form::Blocking, Form::Started, mixed] {
                        let result = case.on_host(&world, form, case.dst()).unwrap();
                        assert!(result == case.expected(), "{form:?} {case:?}");
                    }
                }
            }
        });
    }
}

#[test]
fn a_mistake_in_any_form_is_an_error_on_all_ranks() {
    on_threads(3, Config::new(), |world| {
        for form in HOST_FORMS {
            for row in
                [Reduce, ReduceInPlace, Broadcast, Gather, Scatter, GatherVarying, ScatterVarying]
            {
                let case = Case::new(&world, row, 2);
                let result = Case { root: 3, ..case }.on_host(&world, form, case.dst());
                fails(result, InvalidArgument, &["root 3 is not one of the 3 ranks"]);
            }
            for row in all_rows() {
                let case = Case::new(&world, row, if world.rank() == 1 { 3 } else { 2 });
                let error =
                    fails(case.on_host(&world, form, case.dst()), Mismatch, &["the same count"]);
                assert!(error.ranks().contains(&1), "{case:?}: {error}");
            }
            // Only the root, which receives in every row, has a destination that is too short.
            let with_lengths = [
                AllReduce,
                Reduce,
                ReduceScatter,
                Scan,
                ExclusiveScan,
                AllGather,
                AllGatherInPlace,
            ];
            let more =
                [Gather, Scatter, AllToAll, AllGatherVarying, GatherVarying, AllToAllVarying];
            for row in with_lengths.into_iter().chain(more) {
                let case = Case::new(&world, row, 2);
                let mut dst = case.dst();
                let mut kind = PeerFailed;
                if case.rank == case.root {
                    dst.pop();
                    kind = InvalidArgument;
                }
                fails(case.on_host(&world, form, dst), kind, &[]);
            }
        }
        fails(
            world.scan_in_place(&mut [1.0], Op::Avg),
            InvalidArgument,
            &["a scan has no average"],
        );
        let counts = [1, 1];
        let result =
            world.reduce_scatter_varying(&[1, 2], Parts::packed(&counts), &mut [0], Op::Sum);
        fails(result, InvalidArgument, &["the source has 2 counts, but there are 3 ranks"]);
        still_works(&world);
    });
}

#[test]
fn a_scan_in_place_meets_one_that_is_not() {
    on_host_routes(3, |world| {
        let case = Case::new(
            &world,
            if world.rank() == 1 { ExclusiveScanInPlace } else { ExclusiveScan },
            40_000,
        );
        assert!(case.on_host(&world, Form::Blocking, case.dst()).unwrap() == case.expected());
    });
}

#[test]
fn a_varying_reduce_scatter_folds_in_rank_order_at_any_offsets_and_in_windows() {
    let counts = [700, 0, 33, 1];
    let term = |rank: usize, part: usize, index: usize| {
        [1e16, 1.0, -1e16, 0.1][rank] * (1 + part + index) as f64
    };
    for config in host_routes() {
        on_threads(4, config.chunk_size(4096), |world| {
            let rank = world.rank();
            // The parts lie in reverse order, after gaps that differ between the ranks.
            let offsets = [3, 2, 1, 0].map(|place| 800 * place + rank);
            let mut whole = vec![f64::NAN; 3200];
            for part in 0..4 {
                for index in 0..counts[part] {
                    whole[offsets[part] + index] = term(rank, part, index);
                }
            }
            let sum = |index| {
                (1..4).fold(term(0, rank, index), |sum, from| sum + term(from, rank, index))
            };
            let parts = Parts::new(&counts, &offsets);
            let mut part = vec![0.0; counts[rank]];
            world.reduce_scatter_varying(&whole, parts, &mut part, Op::Sum).unwrap();
            assert_eq!(part, Vec::from_iter((0..counts[rank]).map(sum)));
            world.reduce_scatter_varying(&whole, parts, &mut part, Op::Avg).unwrap();
            assert_eq!(part, Vec::from_iter((0..counts[rank]).map(|index| sum(index) / 4.0)));
        });
    }
}

#[test]
fn a_started_varying_call_compares_rows() {
    on_threads(2, Config::new(), |world| {
        let part =
            HostArray::<f32>::zeros(if world.rank() == 0 { [2, 3] } else { [3, 2] }).unwrap();
        let request = world.start_all_gather_varying(part, vec![0.0; 12], Parts::packed(&[6, 6]));
        fails(request.wait(), Mismatch, &["their rows don't line up"]);
    });
}

#[test]
fn started_composite_calls_are_under_way_together_and_meet_blocking_ones() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let digits = |left: usize, right: usize| 10 * left + right;
        let terms = Arc::new(vec![1e100, rank as f64, -1e100]);
        if rank == 1 {
            world.all_reduce_with(&[2], &mut [0], digits).unwrap();
            world.all_reduce_in_place_with(&mut vec![2; 5000], digits).unwrap();
            world.max_with_rank_by_element(&[1, 7], &mut [0; 2], &mut [0; 2]).unwrap();
            world.min_with_rank_by_element(&[-1, 7], &mut [0; 2], &mut [0; 2]).unwrap();
            world.exact_sum(&terms).unwrap();
            world.exact_dot(&terms, &[1.0; 3]).unwrap();
            return;
        }
        let value = rank as i32;
        let requests = (
            world.start_all_reduce_with(vec![rank + 1], vec![0], digits),
            world.start_all_reduce_in_place_with(vec![rank + 1; 5000], digits),
            world.start_max_with_rank_by_element(vec![value, 7], vec![0; 2], vec![9; 2]),
            world.start_min_with_rank_by_element(vec![-value, 7], vec![0; 2], vec![9; 2]),
            world.start_exact_sum(terms.clone()),
            world.start_exact_dot(terms, vec![1.0; 3]),
        );
        let (
            (_, short),
            long,
            (_, highest, of_highest),
            (_, lowest, of_lowest),
            (_, sum),
            (_, _, dot),
        ) = allcomm::wait_all(requests).unwrap();
        assert_eq!(short, [123]);
        assert_eq!(long, [123; 5000]);
        assert_eq!(highest, [2, 7]);
        assert_eq!(of_highest, [2, 0]);
        assert_eq!(lowest, [-2, 7]);
        assert_eq!(of_lowest, [2, 0]);
        assert_eq!(sum, 3.0);
        assert_eq!(dot, 3.0);
    });
}

#[test]
fn started_counted_calls_give_what_the_blocking_ones_do() {
    on_host_routes(3, |world| {
        let rank = world.rank();
        let part = vec![rank; rank];
        let (src, (all, counts)) = world.start_all_gather_counted(part.clone()).wait().unwrap();
        assert_eq!(src, part);
        assert_eq!(all[..], [1, 2, 2]);
        assert_eq!(counts, [0, 1, 2]);

        let (_, gathered) = world.start_gather_counted(part, 1).wait().unwrap();
        assert_eq!(gathered.map(|(all, _)| all.to_vec()), (rank == 1).then(|| vec![1, 2, 2]));

        let request = world.start_all_to_all_counted(vec![rank; 3], Parts::packed(&[0, 1, 2]));
        let (_, (arrived, counts)) = request.wait().unwrap();
        assert_eq!(arrived[..], [vec![0; rank], vec![1; rank], vec![2; rank]].concat());
        assert_eq!(counts, [rank; 3]);

        let request = world.start_all_to_all_sparse(vec![rank; 2], &[((rank + 1) % 3, 2)]);
        let (_, (arrived, from)) = request.wait().unwrap();
        let previous = (rank + 2) % 3;
        assert_eq!(arrived[..], [previous; 2]);
        assert_eq!(from, [(previous, 2)]);
    });
}

#[test]
fn a_started_composite_call_that_fails_gives_back_its_buffers() {
    on_threads(2, Config::new(), |world| {
        let mut request = world.start_gather_counted(vec![7u8], 2);
        fails(request.finish(), InvalidArgument, &["root 2"]);
        assert_eq!(request.recover(), [7]);

        let mut request = world.start_exact_dot(vec![1.0], vec![2.0; 2]);
        fails(request.finish(), InvalidArgument, &["they must be equally long"]);
        assert_eq!(request.recover(), (vec![1.0], vec![2.0; 2]));

        let request = world.start_max_with_rank_by_element(vec![1], vec![0], Vec::new());
        fails(request.wait(), InvalidArgument, &["the list of ranks 0"]);

        let request = world.start_all_reduce_in_place_with(vec![1], |_, _| -> i32 { panic!("no") });
        fails(request.wait(), InvalidArgument, &["the operator panicked: no"]);

        // A request that is dropped still takes part.
        drop(world.start_all_gather_counted(vec![world.rank()]));
        still_works(&world);
    });
}

#[test]
#[cfg(feature = "serde-1")]
fn started_value_calls_give_what_the_blocking_ones_do() {
    on_threads(3, Config::new(), |world| {
        let rank = world.rank();
        let name = format!("rank {rank}");
        let names = ["rank 0", "rank 1", "rank 2"];
        if rank == 0 {
            assert_eq!(world.broadcast_value::<String>(None, 2).unwrap(), "rank 2");
        } else {
            assert_eq!(world.start_broadcast_value(Some(&name), 2).wait().unwrap(), "rank 2");
        }
        assert_eq!(world.start_all_gather_value(&name).wait().unwrap(), names);
        let gathered = world.start_gather_value(&name, 1).wait().unwrap();
        assert_eq!(gathered.is_some_and(|gathered| gathered == names), rank == 1);

        let kind = if rank == 0 { InvalidArgument } else { PeerFailed };
        fails(
            world.start_broadcast_value::<u8>(None, 0).wait(),
            kind,
            &["the root passed no value"],
        );
        // Only rank 1 can't decode the value.
        let outcome = match rank {
            1 => world.start_broadcast_value::<u8>(None, 0).wait().map(drop),
            _ => world.start_broadcast_value(Some(&name), 0).wait().map(drop),
        };
        fails(outcome, if rank == 1 { Mismatch } else { PeerFailed }, &[]);
        still_works(&world);
    });
}

#[test]
#[cfg(feature = "serde-1")]
fn a_panic_in_a_started_calls_deserializer_is_an_error() {
    #[derive(serde::Serialize)]
    struct Brittle;

    impl<'de> serde::Deserialize<'de> for Brittle {
        fn deserialize<D: serde::Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
            panic!("it can't be read")
        }
    }

    on_threads(2, Config::new(), |world| {
        fails(world.start_all_gather_value(&Brittle).wait(), InvalidArgument, &["panicked"]);
        still_works(&world);
    });
}

#[test]
fn an_operator_that_makes_a_collective_is_refused_and_does_not_hang() {
    on_threads(2, Config::new(), |world| {
        let grid = allcomm::Grid::new(&world, [8], [true]).unwrap();
        let operator = move |first: u8, second: u8| {
            let halo = grid.halo::<f64>(1, allcomm::Stencil::Star);
            fails(halo, InvalidArgument, &["from inside another"]);
            first + second
        };
        assert_eq!(world.all_reduce_scalar_with(1, &operator).unwrap(), 2);
        assert_eq!(world.start_all_reduce_in_place_with(vec![1], operator).wait().unwrap(), [2]);
    });
}

#[test]
fn the_question_mark_passes_on_an_io_error() {
    let outcome = allcomm::run_threads(1, |_world| Ok(std::fs::read("/no/such/mesh")?));
    fails(outcome, allcomm::ErrorKind::Io, &["No such file"]);
}
