//! Agreement over MPI: Bruck's all-gather, with the comparison of headers folded into it.
//!
//! In round `k` each of `n` members sends to the member `2^k` before it, and receives from the one
//! `2^k` after it, so after `ceil(log2 n)` rounds each has heard from all, directly or not. A
//! message holds its sender's header and whether the sender has seen any difference, so its size
//! doesn't grow with `n`. Short parcels ride along, each member passing on those that it has, and
//! then the agreement is the whole call.
//!
//! A member is a rank, or the first rank of a node speaking for all of its ranks. It then has a parcel
//! for each of them, or one that folds them all.

use std::mem::ManuallyDrop;

use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::link::{Awaited, Waiter};
use crate::mpi::{Comm, Pending, tags};
use crate::topology::Topology;

/// Parcels ride if all ranks' together are at most this many bytes, which cost about as much as
/// the extra rounds of a separate collective would.
pub(super) const RIDE: usize = Node::MIN_PAYLOAD;

/// The length of a parcel of `plan`, if it rides.
#[inline]
pub(super) fn riding_parcel(plan: &Plan) -> Option<usize> {
    let len = plan.outgoing_blocks().saturating_mul(plan.block);
    (len.saturating_mul(plan.size) <= RIDE).then_some(len)
}

/// Parcels end up in order of position, starting from the member's own, at position `first`.
#[inline]
pub(super) fn rotated(position: usize, first: usize, ranks: usize) -> usize {
    if position >= first { position - first } else { position + ranks - first }
}

#[derive(Debug)]
#[repr(C)]
struct Message {
    header: Header,
    differs: u64,
    parcels: [u8; RIDE],
}

const PREFIX: usize = std::mem::offset_of!(Message, parcels);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Round {
    to: usize,
    from: usize,
    by_rank: Counts,
    by_member: Counts,
}

/// The parcels sent in a round, held before it, and received in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Counts {
    sent: usize,
    held: usize,
    received: usize,
}

/// What rides with the headers: this many bytes for each rank, or for each member.
#[derive(Clone, Copy)]
pub(super) enum Parcels {
    ByRank(usize),
    ByMember(usize),
}

#[derive(Debug)]
pub(super) struct Network {
    rounds: Vec<Round>,
    /// The outgoing and the incoming message; made at first use.
    messages: Option<Box<[Message; 2]>>,
}

impl Network {
    /// Among all ranks.
    pub fn flat(comm: &Comm) -> Self {
        Self {
            rounds: rounds(comm.rank(), comm.size(), |member| member, |member| member),
            messages: None,
        }
    }

    /// Among the nodes' first ranks.
    pub fn of_leaders(topology: &Topology) -> Self {
        let leaders: Vec<_> = topology.leaders().collect();
        let rounds = rounds(
            topology.node(),
            leaders.len(),
            |node| leaders[node],
            |node| topology.start(node),
        );
        Self { rounds, messages: None }
    }

    #[inline]
    fn messages(&mut self) -> &mut Box<[Message; 2]> {
        const EMPTY: Message = Message { header: [0; 3], differs: 0, parcels: [0; RIDE] };
        self.messages.get_or_insert_with(|| Box::new([EMPTY; 2]))
    }

    /// Where this member's parcels go before an exchange, and where everyone's are after it.
    #[inline]
    pub fn outbox(&mut self) -> *mut u8 {
        self.messages()[0].parcels.as_mut_ptr()
    }

    /// Compares `header` among the members, and gathers their `parcels`. `so_far` is
    /// the verdict among the ranks that this member speaks for.
    pub fn exchange(
        &mut self,
        comm: &Comm,
        header: &Header,
        so_far: Verdict,
        parcels: Parcels,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        self.messages();
        // If a wait fails, MPI keeps hold of the messages, so they are leaked.
        let mut messages = ManuallyDrop::new(self.messages.take());
        let [ours, theirs] = &mut **messages.as_mut().expect("they were just made");
        (ours.header, ours.differs) = (*header, u64::from(so_far == Verdict::Differed));
        for round in &self.rounds {
            let (counts, len) = match parcels {
                Parcels::ByRank(len) => (round.by_rank, len),
                Parcels::ByMember(len) => (round.by_member, len),
            };
            let (src, dst) = ((&raw const *ours).cast(), (&raw mut *theirs).cast());
            // SAFETY: neither message is touched until its transfer ends, and none is longer than
            // `Message`, whatever call its sender is in.
            let (mut send, mut receive) = unsafe {
                let send =
                    Pending::send(comm, round.to, tags::AGREE, src, PREFIX + counts.sent * len)?;
                (
                    send,
                    Pending::receive(
                        comm,
                        Some(round.from),
                        tags::AGREE,
                        dst,
                        size_of::<Message>(),
                    )?,
                )
            };
            waiter.until(Awaited::Relay(round.from), || receive.test())?;
            waiter.until(Awaited::Relay(round.to), || send.test())?;
            ours.differs |= theirs.differs | u64::from(theirs.header != *header);
            let bytes = counts.received * len;
            ours.parcels[counts.held * len..][..bytes].copy_from_slice(&theirs.parcels[..bytes]);
        }
        let verdict = if ours.differs == 0 { Verdict::Agreed } else { Verdict::Differed };
        self.messages = ManuallyDrop::into_inner(messages);
        Ok(verdict)
    }
}

/// `start(m)` is the number of ranks that the members before `m` speak for, for `m` up to `members`.
fn rounds(
    me: usize,
    members: usize,
    rank_of: impl Fn(usize) -> usize,
    start: impl Fn(usize) -> usize,
) -> Vec<Round> {
    let before = |member: usize| member / members * start(members) + start(member % members);
    let parcels = |first: usize, count: usize| before(first + count) - before(first);
    let distances = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&distance| distance < members);
    let round = |distance: usize| {
        let count = distance.min(members - distance);
        Round {
            to: rank_of((me + members - distance) % members),
            from: rank_of((me + distance) % members),
            by_rank: Counts {
                sent: parcels(me, count),
                held: parcels(me, distance),
                received: parcels(me + distance, count),
            },
            by_member: Counts { sent: count, held: distance, received: count },
        }
    };
    distances.map(round).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_ends_up_with_every_parcel_in_logarithmic_time() {
        let mut random = fastrand::Rng::with_seed(3);
        for members in (1..20).chain([1000]) {
            let mut starts = vec![0];
            (0..members).for_each(|member| starts.push(starts[member] + random.usize(1..4)));
            let plans: Vec<_> =
                (0..members).map(|me| rounds(me, members, |m| m, |m| starts[m])).collect();
            let mut held: Vec<Vec<_>> =
                (0..members).map(|me| (starts[me]..starts[me + 1]).collect()).collect();
            assert_eq!(plans[0].len() as u32, members.next_power_of_two().ilog2());
            for k in 0..plans[0].len() {
                for (me, round) in plans.iter().map(|plan| plan[k]).enumerate() {
                    let theirs = plans[round.from][k];
                    assert_eq!(
                        (theirs.to, theirs.by_rank.sent, held[me].len()),
                        (me, round.by_rank.received, round.by_rank.held)
                    );
                    let message = held[round.from][..theirs.by_rank.sent].to_vec();
                    held[me].extend(message);
                }
            }
            for (me, held) in held.iter().enumerate() {
                let ranks = starts[members];
                assert!(
                    (0..ranks)
                        .all(|position| held[rotated(position, starts[me], ranks)] == position)
                );
            }
        }
    }
}
