//! What a call costs as the job grows, counted among threads on pretend nodes. With `--nocapture` it prints the table.

use std::time::Duration;

use allcomm_engine::raw::{
    Arguments, Collective, Communicator, Config, Parts, Place, Raw, run_threads,
};
use allcomm_types::{Datatype, ElementType, ErrorKind, Op, Result};

const CALLS: [&str; 12] = [
    "barrier",
    "all-reduce, 8 B",
    "all-reduce, 1 KiB",
    "all-reduce, 64 KiB",
    "all-reduce of bf16, 8 KiB",
    "reduce of maxima, 64 KiB",
    "broadcast, 64 KiB",
    "scan, 8 KiB",
    "all-to-all of varying parts, 64 B to the next rank",
    // A node must get all of these, so their bytes grow with the ranks.
    "all-gather, 64 B",
    "all-gather of varying parts, up to 64 B",
    "reduce-scatter, 64 B",
];
const GROWING: usize = 9;

fn raw<T>(values: &mut [T]) -> Raw<'static> {
    Raw::flat(values.as_mut_ptr(), values.len(), Place::Host)
}

/// Makes one of the [`CALLS`], and checks its result.
fn call(world: &Communicator, index: usize) -> Result<()> {
    use Collective::*;
    let rank = world.rank();
    let size = world.size();
    let value = |rank: usize, at: usize| (rank * 3 + at) as f64;
    let sum = |ranks: usize, at: usize| (0..ranks).map(|rank| value(rank, at)).sum::<f64>();
    let run = |collective,
               (op, root),
               lengths: [usize; 2],
               parts: [Option<&[usize]>; 2],
               expected: &dyn Fn(usize) -> f64| {
        let mut src = Vec::from_iter((0..lengths[0]).map(|at| value(rank, at)));
        let mut dst = vec![0.0; lengths[1]];
        let arguments = Arguments {
            op,
            root,
            ..Arguments::new::<f64>(collective, Some(raw(&mut src)), raw(&mut dst))
        };
        // SAFETY: both arrays are this function's own.
        unsafe {
            match parts {
                [None, None] => world.collective(arguments),
                _ => world.varying(arguments, parts.map(|counts| counts.map(Parts::packed))),
            }?;
        };
        assert!(dst.iter().enumerate().all(|(at, &it)| it == expected(at)), "call {index}");
        Ok(())
    };
    let summed = (Some(Op::Sum), None);
    let equal = [None; 2];
    let total = sum(size, 0);
    let prefix = sum(rank + 1, 0);
    let all_reduce =
        |len| run(AllReduce, summed, [len; 2], equal, &|at| total + (size * at) as f64);
    match index {
        0 => world.barrier(),
        1..=3 => all_reduce([1, 128, 8192][index - 1]),
        4 => {
            // 256, and then ones, each of which a sum in half precision would lose.
            let mut halves = vec![if rank == 0 { 0x4380u16 } else { 0x3f80 }; 4096];
            let arguments = Arguments::new::<u16>(AllReduce, None, raw(&mut halves)).op(Op::Sum);
            // SAFETY: the array is this function's own.
            unsafe {
                world.collective(Arguments {
                    element: Datatype::from(ElementType::Bf16),
                    ..arguments
                })
            }?;
            let sum = f32::from_bits(u32::from(halves[4095]) << 16);
            assert!((sum / (255 + size) as f32 - 1.0).abs() <= 1.0 / 256.0, "{sum}");
            Ok(())
        }
        5 => run(
            Reduce,
            (Some(Op::Max), Some(9)),
            [8192, if rank == 9 { 8192 } else { 0 }],
            equal,
            &|at| value(size - 1, at),
        ),
        6 => run(Broadcast, (None, Some(9)), [8192; 2], equal, &|at| value(9, at)),
        7 => run(Scan, summed, [1024; 2], equal, &|at| prefix + ((rank + 1) * at) as f64),
        8 => {
            let only =
                |peer| Vec::from_iter((0..size).map(|other| 8 * usize::from(other == peer % size)));
            let before = (rank + size - 1) % size;
            run(
                AllToAllVarying,
                (None, None),
                [8; 2],
                [Some(&only(rank + 1)), Some(&only(before))],
                &|at| value(before, at),
            )
        }
        9 => run(AllGather, (None, None), [8, 8 * size], equal, &|at| value(at / 8, at % 8)),
        10 => {
            let counts = Vec::from_iter((0..size).map(|rank| rank % 9));
            let all = Vec::from_iter(
                (0..size).flat_map(|rank| (0..counts[rank]).map(move |at| value(rank, at))),
            );
            run(
                AllGatherVarying,
                (None, None),
                [counts[rank], all.len()],
                [None, Some(&counts)],
                &|at| all[at],
            )
        }
        _ => {
            let (op, len) = if index == 11 { (Op::Sum, 8) } else { (Op::Avg, 1024) };
            run(ReduceScatter, (Some(op), None), [len * size, len], equal, &|at| {
                (total + (size * (len * rank + at)) as f64)
                    / if op == Op::Avg { size as f64 } else { 1.0 }
            })
        }
    }
}

/// For each call, the most messages and the most bytes that a node sends.
fn costs(ranks: usize, per_node: usize, reproducible: bool) -> Vec<[u64; 2]> {
    let config = Config::new().ranks_per_node(per_node).reproducible(reproducible).warn_after(None);
    let all = run_threads(ranks, config, |world| {
        let cost = |index| {
            let before = world.transfers().unwrap();
            call(&world, index)
                .map(|()| world.transfers().unwrap())
                .map(|after| [after.count - before.count, after.bytes - before.bytes])
        };
        (0..CALLS.len()).map(cost).collect::<Result<Vec<_>>>()
    });
    let all = all.unwrap();
    let most = |index: usize, it: usize| {
        all.chunks(per_node).map(|node| node.iter().map(|rank| rank[index][it]).sum()).max()
    };
    (0..CALLS.len()).map(|index| [0, 1].map(|it| most(index, it).unwrap())).collect()
}

fn grows_slowly(sizes: &[usize], per_node: usize) {
    for reproducible in [false, true] {
        let all = Vec::from_iter(sizes.iter().map(|&ranks| costs(ranks, per_node, reproducible)));
        for (index, name) in CALLS.iter().enumerate() {
            let row = Vec::from_iter(all.iter().map(|costs| costs[index]));
            println!(
                "{name}, reproducible={reproducible}, on {sizes:?} ranks, {per_node} a node: {row:?}"
            );
            for (costs, ranks) in row.windows(2).zip(sizes.windows(2)) {
                // Four times the ranks. A fold in rank order has to bring a cache line of each together.
                let is_ordered = index == 7 || (reproducible && (1..5).contains(&index));
                let slack = 64 * if is_ordered { ranks[1] } else { per_node } as u64;
                let factor = if index < GROWING { 2 } else { 8 };
                // A varying call has three agreements and a butterfly of data. A fold in rank order has one, and then two butterflies in
                // each lane. An agreement among nodes sends three messages for two rounds of a butterfly.
                let may_transpose = is_ordered || (reproducible && index == 11);
                let (agreements, butterflies) =
                    if may_transpose { (1, 2 * per_node.min(4) as u64) } else { (3, 1) };
                let rounds = u64::from((ranks[1] / per_node).ilog2());
                let most = agreements * (rounds + if per_node > 1 { rounds / 2 } else { 0 })
                    + butterflies * rounds;
                assert!(costs[1][0] <= most, "the messages of {name}: {row:?}");
                assert!(
                    costs[1][1] <= factor * costs[0][1] + slack,
                    "the bytes of {name}: {row:?}"
                );
            }
        }
    }
}

#[test]
fn messages_grow_with_the_logarithm_of_the_nodes() {
    grows_slowly(&[64, 256, 1024], 8);
    grows_slowly(&[16, 64], 1);
}

#[test]
fn any_number_of_nodes_gives_the_right_results() {
    for (ranks, per_node) in [(11, 1), (13, 2), (23, 4), (37, 3), (44, 4), (94, 5)] {
        for reproducible in [false, true] {
            costs(ranks, per_node, reproducible);
        }
    }
}

#[test]
fn among_a_few_nodes_a_reduce_scatter_sends_only_the_other_nodes_blocks() {
    for (per_node, blocks) in [(4, 4), (2, 6)] {
        let sent = run_threads(8, Config::new().ranks_per_node(per_node), |world| {
            let before = world.transfers().unwrap().bytes;
            call(&world, CALLS.len()).map(|()| world.transfers().unwrap().bytes - before)
        });
        assert_eq!(sent.unwrap()[..per_node].iter().sum::<u64>() / 8192, blocks);
    }
}

#[test]
fn one_rank_in_another_call_is_found_whether_or_not_the_calls_are_repeats() {
    // Ranks on their own, leaders, one group, and two rounds of groups with a proxy.
    for (ranks, per_node) in [(6, 1), (7, 2), (8, 4), (36, 4)] {
        let outcome = run_threads(ranks, Config::new().ranks_per_node(per_node), |world| {
            let sum = |len: usize| {
                let mut ones = vec![1u32; len];
                let arguments = Arguments::new::<u32>(Collective::AllReduce, None, raw(&mut ones));
                // SAFETY: the array is this function's own.
                unsafe { world.collective(arguments.op(Op::Sum)) }.map(|()| ones)
            };
            let mut random = fastrand::Rng::with_seed(7);
            for odd in (0..ranks).cycle().take(100) {
                // The long ones are mostly new, and take the places of the others in the tables.
                let mut len =
                    || if random.bool() { random.usize(1..4) } else { random.usize(4..10_000) };
                let usual = len();
                let other = len();
                if usual != other {
                    let error = sum(if world.rank() == odd { other } else { usual }).unwrap_err();
                    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[odd][..]));
                }
                assert_eq!(sum(usual)?, vec![ranks as u32; usual]);
            }
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn a_timeout_names_the_absent_rank_among_hundreds() {
    const ABSENT: usize = 137;
    // The neighbours of the absent rank come as early as the others, or long after one of those.
    for lateness in [Duration::ZERO, Duration::from_secs(3)] {
        let config =
            Config::new().ranks_per_node(8).timeout(Duration::from_secs(4)).warn_after(None);
        let end = std::sync::Barrier::new(264);
        let outcome = run_threads(264, config, |world| {
            std::thread::sleep(if world.rank() == 0 { Duration::ZERO } else { lateness });
            let error = (world.rank() != ABSENT).then(|| world.barrier().unwrap_err());
            end.wait();
            error.inspect(|it| {
                assert_eq!((it.kind(), it.ranks()), (ErrorKind::Timeout, &[ABSENT][..]), "{it}");
            });
            Ok(())
        });
        assert_eq!(outcome.unwrap_err().ranks(), [ABSENT]);
    }
}

#[test]
fn one_long_part_of_an_all_gather_has_the_rounds_to_itself() {
    const LONG: usize = 1 << 17;
    let counts = Vec::from_iter((0..64).map(|rank| if rank == 9 { LONG } else { 1 }));
    let sent = run_threads(64, Config::new().ranks_per_node(8), |world| {
        let mut src = vec![world.rank() as u64; counts[world.rank()]];
        let mut dst = vec![0u64; LONG + 63];
        let arguments =
            Arguments::new::<u64>(Collective::AllGatherVarying, Some(raw(&mut src)), raw(&mut dst));
        let before = world.transfers().unwrap().count;
        // SAFETY: both arrays are this function's own.
        unsafe { world.varying(arguments, [None, Some(Parts::packed(&counts))]) }?;
        let ranks = (0..64).flat_map(|rank| std::iter::repeat_n(rank as u64, counts[rank]));
        assert!(dst.into_iter().eq(ranks));
        Ok(world.transfers().unwrap().count - before)
    });
    // Three agreements and two rounds, each among 8 nodes.
    assert!(sent.unwrap().into_iter().all(|messages| messages <= 5 * 3));
}
