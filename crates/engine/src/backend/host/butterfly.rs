//! The schedule of a butterfly: who talks to whom when `n` members combine what they hold in about `log n` rounds.
//!
//! A *member* is a rank or a node. With a *radix* of 2 this is recursive doubling: in each round a member swaps with the
//! one whose number differs in one bit. With a radix of 4 it meets three others in each round, and needs half the rounds.
//! Either way, what a member holds is always the data of a range of members, so it can be combined in their order.
//!
//! ```text
//! 8 members, radix 2:   {0 1} {2 3} {4 5} {6 7}     {0 2} {1 3} {4 6} {5 7}     {0 4} {1 5} {2 6} {3 7}
//! 8 members, radix 4:   {0 1 2 3} {4 5 6 7}         {0 4} {1 5} {2 6} {3 7}
//! ```
//!
//! Those rounds have *seats* for a power of two of members. If there are more, each of the first few seats is shared by
//! two: the odd one, the *client*, hands its data to the even one, its *proxy*, and gets the whole back at the end.
//!
//! ```text
//! 5 members, radix 2:   1 -> 0     {0 2} {3 4}     {0 3} {2 4}     0 -> 1
//! ```

use std::ops::Range;

/// The radix of recursive doubling.
pub(super) const PAIRS: usize = 2;

/// The radix at which nodes meet, where each has a rank to spare for each partner.
pub(super) const FOURS: usize = 4;

/// The empty range of members.
const NOBODY: Range<usize> = 0..0;

/// One member's view of a butterfly.
#[derive(Clone, Copy, Debug)]
pub(super) struct Butterfly {
    me: usize,
    members: usize,
    radix: usize,
    seats: usize,
}

impl Butterfly {
    /// The butterfly that member `me` of so many `members` takes part in. The `radix` is a power of two.
    pub fn new(me: usize, members: usize, radix: usize) -> Self {
        // Members that fit in one group need no proxies, whatever their number.
        let seats = if members <= radix { members } else { 1 << members.ilog2() };
        Self { me, members, radix, seats }
    }

    /// The rounds that this member has a part in, in order.
    pub fn rounds(self) -> impl DoubleEndedIterator<Item = Round> + Clone {
        let is_client = self.shares_seat() && self.me % 2 == 1;
        let seat_bits = self.seats.next_power_of_two().ilog2();
        let meetings = if is_client { 0 } else { seat_bits.div_ceil(self.radix.ilog2()) };
        let meetings =
            (0..meetings).map(move |done| RoundKind::Meet { stride: self.radix.pow(done) });
        let hand_in = self.shares_seat().then_some(RoundKind::HandIn);
        let hand_back = self.shares_seat().then_some(RoundKind::HandBack);
        let kinds = hand_in.into_iter().chain(meetings).chain(hand_back);
        kinds.map(move |kind| Round { butterfly: self, kind })
    }

    fn shared_seats(self) -> usize {
        self.members - self.seats
    }

    /// Whether this member is a proxy or a client.
    fn shares_seat(self) -> bool {
        self.me < 2 * self.shared_seats()
    }

    fn own_seat(self) -> usize {
        if self.shares_seat() { self.me / 2 } else { self.me - self.shared_seats() }
    }

    /// The members that have these `seats`.
    fn members_in(self, seats: Range<usize>) -> Range<usize> {
        let first_member = |seat: usize| seat + seat.min(self.shared_seats());
        first_member(seats.start)..first_member(seats.end)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RoundKind {
    /// A client gives its data to its proxy.
    HandIn,
    /// Seats that are `stride` apart, each of which holds the data of that many, exchange all to all.
    Meet { stride: usize },
    /// A proxy gives the whole to its client.
    HandBack,
}

/// One round of a member's, in which it is in a group with up to `radix - 1` others.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    butterfly: Butterfly,
    pub kind: RoundKind,
}

/// One member of the group of a [`Round`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Participant {
    pub member: usize,
    /// The members whose data it brings to the round.
    pub holds: Range<usize>,
    /// A range with all the members whose results depend on what it takes away from the round.
    pub serves: Range<usize>,
}

impl Participant {
    /// Whether it has a message for `other` in their round.
    pub fn sends_to(&self, other: &Self) -> bool {
        !self.holds.is_empty() && !other.serves.is_empty()
    }
}

/// A round whose group is a pair, as one of the two sees it. An empty range means no message that way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Swap {
    pub peer: usize,
    /// The members whose data goes to the peer.
    pub sent: Range<usize>,
    /// The members whose data comes from the peer.
    pub received: Range<usize>,
}

impl Round {
    /// The number of members in the group.
    pub fn group_size(self) -> usize {
        match self.kind {
            RoundKind::HandIn | RoundKind::HandBack => 2,
            RoundKind::Meet { stride } => self.butterfly.radix.min(self.butterfly.seats / stride),
        }
    }

    /// This member's index in the group.
    pub fn own_index(self) -> usize {
        match self.kind {
            RoundKind::HandIn | RoundKind::HandBack => self.butterfly.me % 2,
            RoundKind::Meet { stride } => self.butterfly.own_seat() / stride % self.group_size(),
        }
    }

    /// The member with that `index` in the group. Members are in ascending order, as are the ranges that they hold.
    pub fn participant(self, index: usize) -> Participant {
        let butterfly = self.butterfly;
        let all = 0..butterfly.members;
        // The two that share a seat are neighbours, and the proxy is the first.
        let member = || butterfly.me - self.own_index() + index;
        let itself = || member()..member() + 1;
        let is_proxy = index == 0;
        match self.kind {
            RoundKind::HandIn => {
                let serves = if is_proxy { all } else { NOBODY };
                Participant { member: member(), holds: itself(), serves }
            }
            RoundKind::HandBack => {
                let holds = if is_proxy { all } else { NOBODY };
                Participant { member: member(), holds, serves: itself() }
            }
            RoundKind::Meet { stride } => self.seated_participant(index, stride),
        }
    }

    /// The member with that `index` in a meeting of seats that are `stride` apart.
    #[inline]
    fn seated_participant(self, index: usize, stride: usize) -> Participant {
        let butterfly = self.butterfly;
        let seat = butterfly.own_seat() - self.own_index() * stride + index * stride;
        let seated = butterfly.members_in(seat..seat + 1);
        let first_held = seat / stride * stride;
        let is_last_meeting = stride * self.group_size() == butterfly.seats;
        Participant {
            member: seated.start,
            holds: butterfly.members_in(first_held..first_held + stride),
            serves: if is_last_meeting { seated } else { 0..butterfly.members },
        }
    }

    /// The two messages of a round of a butterfly of [`PAIRS`].
    pub fn as_swap(self) -> Swap {
        debug_assert_eq!(self.group_size(), PAIRS);
        let ours = self.participant(self.own_index());
        let theirs = self.participant(1 - self.own_index());
        Swap {
            peer: theirs.member,
            sent: if ours.sends_to(&theirs) { ours.holds.clone() } else { NOBODY },
            received: if theirs.sends_to(&ours) { theirs.holds } else { NOBODY },
        }
    }
}

/// The rounds of recursive doubling for member `me` of so many `members`.
pub(super) fn swaps(me: usize, members: usize) -> impl Iterator<Item = Swap> {
    Butterfly::new(me, members, PAIRS).rounds().map(Round::as_swap)
}

/// The smallest range that covers two neighbouring ones.
#[inline]
pub(super) fn joined(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.min(other.start)..one.end.max(other.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    type Group = Vec<Participant>;

    fn groups(me: usize, members: usize, radix: usize) -> Vec<Group> {
        let group =
            |round: Round| (0..round.group_size()).map(|at| round.participant(at)).collect();
        Butterfly::new(me, members, radix).rounds().map(group).collect()
    }

    /// Follows member `me` through its groups, given those of all the members.
    fn check_member(me: usize, groups_of: &[Vec<Group>], radix: usize) {
        let members = groups_of.len();
        assert!(groups_of[me].len() as u32 <= members.ilog2().div_ceil(radix.ilog2()) + 2);
        let mut holds = me..me + 1;
        let mut serves = 0..members;
        for group in &groups_of[me] {
            assert!(group.len() <= radix);
            let ours = group.iter().find(|participant| participant.member == me).unwrap();
            assert_eq!(ours.holds, holds);
            holds = NOBODY;
            for theirs in group {
                assert!(groups_of[theirs.member].contains(group));
                if ours.sends_to(theirs) {
                    assert!(theirs.serves.clone().all(|member| serves.contains(&member)));
                }
                if theirs.sends_to(ours) && holds.is_empty() {
                    holds = theirs.holds.clone();
                } else if theirs.sends_to(ours) {
                    assert_eq!(holds.end, theirs.holds.start);
                    holds.end = theirs.holds.end;
                }
            }
            serves = ours.serves.clone();
        }
        assert_eq!(holds, 0..members);
        assert_eq!(serves, me..me + 1);
    }

    #[test]
    fn groups_bring_every_member_all_and_look_the_same_to_their_participants() {
        for radix in [PAIRS, FOURS] {
            for members in (2..70).chain([1000]) {
                let groups_of = Vec::from_iter((0..members).map(|me| groups(me, members, radix)));
                for me in 0..members {
                    check_member(me, &groups_of, radix);
                }
            }
        }
    }

    #[test]
    fn every_member_ends_up_with_all_and_its_peers_agree() {
        for members in (1..40).chain([1000]) {
            let swaps_of =
                Vec::from_iter((0..members).map(|me| Vec::from_iter(swaps(me, members))));
            for (me, own) in swaps_of.iter().enumerate() {
                assert!(own.len() as u32 <= members.ilog2() + 2);
                let mut holds = me..me + 1;
                for Swap { peer, sent, received } in own {
                    let mirrored =
                        Swap { peer: me, sent: received.clone(), received: sent.clone() };
                    assert!(swaps_of[*peer].contains(&mirrored));
                    assert!(sent.is_empty() || *sent == holds);
                    if received.is_empty() {
                        continue;
                    }
                    let is_adjacent = received.end == holds.start || holds.end == received.start;
                    assert!(is_adjacent || received.len() == members, "{received:?}, {holds:?}");
                    holds = joined(&holds, received);
                }
                assert_eq!(holds, 0..members);
            }
        }
    }
}
