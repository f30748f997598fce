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
    let bits = members.ilog2();
    let all = 0..members;
    let own = me..me + 1;
    let extra = members - (1 << bits);
    let is_paired = me < 2 * extra;
    let first = move |slot: usize| slot + slot.min(extra);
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

/// The most members in one of the [`groups`].
pub(super) const RADIX: usize = 4;

/// A member of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Party {
    pub member: usize,
    /// The members whose data it brings.
    pub held: Range<usize>,
    /// A run with all the members whose results depend on what it takes away.
    pub served: Range<usize>,
}

impl Party {
    pub fn sends_to(&self, other: &Self) -> bool {
        !self.held.is_empty() && !other.served.is_empty()
    }
}

/// The same in about `log4 n` rounds, in each of which this member is in a group that talks all to all.
pub(super) fn groups(me: usize, members: usize) -> Vec<Vec<Party>> {
    let slots = if members <= RADIX { members } else { 1 << members.ilog2() };
    let extra = members - slots;
    let all = 0..members;
    let none = 0..0;
    let first = |slot: usize| slot + slot.min(extra);
    let own = |member| member..member + 1;
    let party = |member, held, served| Party { member, held, served };
    let [proxy, client] = [me & !1, me | 1];
    let is_paired = me < 2 * extra;
    let slot = if is_paired { me / 2 } else { me - extra };
    let mut stride = 1;
    let mut groups = Vec::new();
    while stride < slots && !(is_paired && me == client) {
        let width = stride * RADIX.min(slots / stride);
        let of_run = |start: usize| {
            let slot = start + slot % stride;
            let served = if width == slots { first(slot)..first(slot + 1) } else { all.clone() };
            party(first(slot), first(start)..first(start + stride), served)
        };
        groups.push((slot / width * width..).take(width).step_by(stride).map(of_run).collect());
        stride = width;
    }
    if is_paired {
        let before =
            [party(proxy, own(proxy), all.clone()), party(client, own(client), none.clone())];
        groups.insert(0, before.into());
        groups.push(vec![party(proxy, all, own(proxy)), party(client, none, own(client))]);
    }
    groups
}

#[test]
fn groups_bring_every_member_all_and_look_the_same_to_their_parties() {
    for members in (2..70).chain([1000]) {
        let all = Vec::from_iter((0..members).map(|me| groups(me, members)));
        for (me, own) in all.iter().enumerate() {
            assert!(own.len() as u32 <= members.ilog2().div_ceil(2) + 2);
            let mut held = me..me + 1;
            let mut served = 0..members;
            for group in own {
                assert!(
                    group.len() <= RADIX && group.iter().all(|it| all[it.member].contains(group))
                );
                let ours = group.iter().find(|it| it.member == me).unwrap();
                assert_eq!(ours.held, held);
                let fed = group.iter().filter(|it| ours.sends_to(it));
                assert!(fed.flat_map(|it| it.served.clone()).all(|it| served.contains(&it)));
                let heard = group.iter().filter(|it| it.sends_to(ours)).map(|it| it.held.clone());
                let join = |run: Range<usize>, next: Range<usize>| {
                    assert_eq!(run.end, next.start);
                    run.start..next.end
                };
                held = heard.reduce(join).unwrap_or_default();
                served = ours.served.clone();
            }
            assert_eq!((held, served), (0..members, me..me + 1));
        }
    }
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
