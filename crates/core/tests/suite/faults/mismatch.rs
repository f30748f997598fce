//! Every way in which one rank's call can differ from the others'.

use allcomm::{ErrorKind, Op, Order};

use super::stage::Collective::{AllGather, AllReduce, Barrier, Broadcast, ReduceScatter};
use super::stage::{Call, Effect, LENGTHS, Rank, UNTOUCHED};
use crate::common::fails;

/// Two calls that don't match.
struct Difference {
    /// The call of all ranks but one.
    usual: Call,
    odd: Call,
    /// The phrases that the error must contain, with `|` between them.
    words: String,
}

fn table(usual: Call) -> Vec<Difference> {
    let len = usual.len;
    let to = |collective| Call { collective, ..usual };
    let counts = |odd: usize| format!("passed {odd} x u32|passed {len} x u32|same count");
    let long = LENGTHS[2] + 2;
    let rows = [
        (usual, to(AllGather), "called all_gather|called all_reduce|same order".into()),
        (usual, to(Barrier), "called barrier|called all_reduce".into()),
        (to(ReduceScatter), to(Broadcast(0)), "called broadcast|called reduce_scatter".into()),
        (usual, Call { len: len + 2, ..usual }, counts(len + 2)),
        (usual, Call { len: long, ..usual }, counts(long)),
        (usual, Call { len: 0, ..usual }, counts(0)),
        (to(Broadcast(0)), Call { len: 0, ..to(Broadcast(0)) }, counts(0)),
        (to(AllGather), Call { len: 2, ..to(AllGather) }, counts(2)),
        (usual, Call { signed: true, ..usual }, "x i32|x u32|same element type".into()),
        (usual, to(AllReduce(Op::Max)), "with max|with sum|same operator".into()),
        (to(Broadcast(0)), to(Broadcast(1)), "with root 1|with root 0|same root".into()),
        (usual, Call { order: Order::Fortran, ..usual }, "in Fortran order|in C order".into()),
        (usual, Call { on_device: !usual.on_device, ..usual }, "on the host|on the device".into()),
    ];
    rows.map(|(usual, odd, words)| Difference { usual, odd, words }).into()
}

/// Runs the table, with each rank in turn as the odd one.
pub fn every_kind(rank: &Rank) {
    let me = rank.world.rank();
    let size = rank.world.size();
    for len in LENGTHS {
        for (row, difference) in table(rank.stage.call(len)).into_iter().enumerate() {
            let Difference { usual, odd, words } = difference;
            // Of two ranks, the second counts as the odd one.
            let culprit = if size == 2 { 1 } else { row % size };
            let Effect { result, value } = rank.make(if me == culprit { odd } else { usual });
            let name = format!("rank {culprit} ");
            let words: Vec<_> = words.split('|').chain([name.as_str()]).collect();
            assert_eq!(fails(result, ErrorKind::Mismatch, &words).ranks(), [culprit]);
            assert_eq!(value, Some(UNTOUCHED), "{odd:?} against {usual:?}");
        }
        rank.works();
    }
}
