//! Who talks to whom when `n` members combine what they hold in about `log2 n` rounds.
//!
//! In each round a member swaps with the one whose number differs in one bit, so what it holds is always that of a run of
//! members, which doubles. Where `n` is no power of two, some members first give theirs to the one before, and get the whole back.

use std::ops::Range;

/// One member's round. An empty run of members means no message that way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Round {
    pub peer: usize,
    pub sent: Range<usize>,
    pub received: Range<usize>,
}

pub(super) fn rounds(me: usize, members: usize) -> impl DoubleEndedIterator<Item = Round> + Clone {
    let (bits, all, own) = (members.ilog2(), 0..members, me..me + 1);
    let extra = members - (1 << bits);
    let (is_paired, first) = (me < 2 * extra, move |slot: usize| slot + slot.min(extra));
    let (is_client, slot) = if is_paired { (me % 2 == 1, me / 2) } else { (false, me - extra) };
    let one_way = |sends: bool, run: Range<usize>| {
        let (sent, received) = if sends { (run, 0..0) } else { (0..0, run) };
        is_paired.then_some(Round { peer: me ^ 1, sent, received })
    };
    let swap = move |bit: u32| {
        let run = |slot: usize| first(slot >> bit << bit)..first(((slot >> bit) + 1) << bit);
        Round { peer: first(slot ^ 1 << bit), sent: run(slot), received: run(slot ^ 1 << bit) }
    };
    let before = one_way(is_client, if is_client { own } else { me + 1..me + 2 });
    let swaps = (0..if is_client { 0 } else { bits }).map(swap);
    before.into_iter().chain(swaps).chain(one_way(!is_client, all))
}

#[test]
fn every_member_ends_up_with_all_and_its_peers_agree() {
    for members in (1..40).chain([1000]) {
        let all = Vec::from_iter((0..members).map(|me| Vec::from_iter(rounds(me, members))));
        for (me, own) in all.iter().enumerate() {
            assert!(own.len() as u32 <= members.ilog2() + 2);
            let mut held = me..me + 1;
            for Round { peer, sent, received } in own.iter().cloned() {
                assert!(all[peer].contains(&Round {
                    peer: me,
                    sent: received.clone(),
                    received: sent.clone()
                }));
                assert!(sent.is_empty() || sent == held);
                held = match received {
                    _ if received.is_empty() => held,
                    _ if received.len() == members => received,
                    _ if received.end == held.start => received.start..held.end,
                    _ if held.end == received.start => held.start..received.end,
                    _ => panic!("{received:?} is not next to {held:?}"),
                };
            }
            assert_eq!(held, 0..members);
        }
    }
}
