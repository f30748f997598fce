//! Agreement over the network: Bruck's all-gather, with the comparison of headers folded into it.
//!
//! In round `k` each of `n` members sends to the member `2^k` before it, and receives from the one
//! `2^k` after it, so after `ceil(log2 n)` rounds each has heard from all, directly or not. A
//! message holds its sender's header and whether the sender has seen any difference, so its size
//! doesn't grow with `n`. Short payloads piggyback, each member passing on those that it has, and
//! then the agreement is the whole call.
//!
//! A member is a rank, or the first rank of a node speaking for all of its ranks. It then has a payload
//! for each of them, or one that folds them all.

use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::model::topology::Topology;
use crate::progress::waiter::Waiter;
use crate::transport::comm::{Comm, InFlight, tags};

/// Payloads piggyback if all ranks' together are at most this many bytes, which cost about as much as
/// the extra rounds of a separate collective would.
pub(super) const PIGGYBACK: usize = Node::MIN_PAYLOAD;

/// The length of a payload of `plan`, if it piggybacks.
#[inline]
pub(super) fn piggybacked(plan: &Plan) -> Option<usize> {
    let len = plan.outgoing_blocks().saturating_mul(plan.block);
    (len.saturating_mul(plan.size) <= PIGGYBACK).then_some(len)
}

/// Payloads end up in order of position, starting from the member's own, at position `first`.
#[inline]
pub(super) fn rotated(position: usize, first: usize, ranks: usize) -> usize {
    if position >= first { position - first } else { position + ranks - first }
}

#[derive(Debug)]
#[repr(C)]
struct AgreementMessage {
    header: Header,
    differs: u64,
    payloads: [u8; PIGGYBACK],
}

const PREFIX: usize = std::mem::offset_of!(AgreementMessage, payloads);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Round {
    to: usize,
    from: usize,
    by_rank: Counts,
    by_member: Counts,
}

/// The payloads sent in a round, held before it, and received in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Counts {
    sent: usize,
    held: usize,
    received: usize,
}

/// What piggybacks with the headers: this many bytes for each rank, or for each member.
#[derive(Clone, Copy)]
pub(super) enum Payloads {
    ByRank(usize),
    ByMember(usize),
}

#[derive(Debug)]
pub(super) struct Agreement {
    rounds: Vec<Round>,
    /// The outgoing and the incoming message; made at first use.
    messages: Option<Box<[AgreementMessage; 2]>>,
}

impl Agreement {
    /// Among all ranks.
    pub fn flat(comm: &Comm) -> Self {
        Self {
            rounds: rounds(comm.rank, comm.size(), |member| member, |member| member),
            messages: None,
        }
    }

    /// Among the nodes' first ranks.
    pub fn of_leaders(topology: &Topology) -> Self {
        let leaders: Vec<_> = topology.ranks_numbered(0).collect();
        let rounds = rounds(
            topology.node(),
            leaders.len(),
            |node| leaders[node],
            |node| topology.start(node),
        );
        Self { rounds, messages: None }
    }

    #[inline]
    fn messages(&mut self) -> &mut Box<[AgreementMessage; 2]> {
        const EMPTY: AgreementMessage =
            AgreementMessage { header: [0; 3], differs: 0, payloads: [0; PIGGYBACK] };
        self.messages.get_or_insert_with(|| Box::new([EMPTY; 2]))
    }

    /// Where this member's payloads go before an exchange, and where everyone's are after it.
    #[inline]
    pub fn outbox(&mut self) -> *mut u8 {
        self.messages()[0].payloads.as_mut_ptr()
    }

    /// Compares `header` among the members, and gathers their `payloads`. `so_far` is
    /// the verdict among the ranks that this member speaks for.
    pub fn exchange(
        &mut self,
        header: &Header,
        so_far: Verdict,
        payloads: Payloads,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        self.messages();
        let (comm, mut flight) = (waiter.member().comm(), InFlight::new(self.messages.take()));
        let ours = &mut flight.memory().as_mut().expect("they were just made")[0];
        (ours.header, ours.differs) = (*header, u64::from(so_far == Verdict::Differed));
        for round in &self.rounds {
            let (counts, len) = match payloads {
                Payloads::ByRank(len) => (round.by_rank, len),
                Payloads::ByMember(len) => (round.by_member, len),
            };
            let src = flight.memory().as_mut().expect("they were just made").as_mut_ptr();
            // SAFETY: neither message is touched until its transfer ends, and none is longer than
            // `AgreementMessage`, whatever call its sender is in.
            unsafe {
                flight.add(comm.receive(
                    Some(round.from),
                    tags::AGREE,
                    src.add(1).cast(),
                    size_of::<AgreementMessage>(),
                )?);
                flight.add(comm.send(
                    round.to,
                    tags::AGREE,
                    src.cast(),
                    PREFIX + counts.sent * len,
                )?);
            }
            waiter.finish(&mut flight, [round.from, round.to])?;
            let [ours, theirs] = &mut **flight.memory().as_mut().expect("they were just made");
            ours.differs |= theirs.differs | u64::from(theirs.header != *header);
            let bytes = counts.received * len;
            ours.payloads[counts.held * len..][..bytes].copy_from_slice(&theirs.payloads[..bytes]);
        }
        self.messages = flight.into_memory();
        Ok(if self.messages()[0].differs == 0 { Verdict::Agreed } else { Verdict::Differed })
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
    let payloads = |first: usize, count: usize| before(first + count) - before(first);
    let distances = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&distance| distance < members);
    let round = |distance: usize| {
        let count = distance.min(members - distance);
        Round {
            to: rank_of((me + members - distance) % members),
            from: rank_of((me + distance) % members),
            by_rank: Counts {
                sent: payloads(me, count),
                held: payloads(me, distance),
                received: payloads(me + distance, count),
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
    fn every_member_ends_up_with_every_payload_in_logarithmic_time() {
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
