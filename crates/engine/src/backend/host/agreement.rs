//! Agreement over the network: a [butterfly](super::butterfly) that compares headers.
//!
//! A message holds its sender's header and whether the sender has seen any difference, so its size doesn't grow with the members.
//! The partners don't depend on the call, so ranks in different calls still meet, and no message is longer than any receive.
//! Short payloads piggyback, and then the agreement is the whole call. Two partners fold the same operands in the same order, so all
//! get the same bits.
//!
//! A member is a rank, or the first rank of a node speaking for all of its ranks.

use std::ops::Range;

use allcomm_reduce::{AddressList, Stores, copy, deliver, fold, pack};
use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::plan::{Plan, Ranks, Span};
use allcomm_types::{Op, Reduction, Result};

use super::butterfly::{self, Round};
use crate::model::topology::Topology;
use crate::progress::waiter::Waiter;
use crate::transport::comm::{Comm, InFlight, tags};

/// The most bytes that piggyback, which cost about as much as the extra rounds of a separate collective would.
/// They pass from node to node, where a round costs the most.
pub(super) const PIGGYBACK: usize = Node::MIN_PAYLOAD;

/// What piggybacks: so many bytes from each rank that sends.
#[derive(Clone, Copy)]
pub(super) struct Payloads {
    pub len: usize,
    pub merge: Merge,
}

#[derive(Clone, Copy)]
pub(super) enum Merge {
    /// Side by side, in the order of the members.
    Gathered,
    /// Only this rank has one.
    OfRoot(usize),
    Folded(Reduction),
}

impl Payloads {
    pub const NONE: Self = Self { len: 0, merge: Merge::Gathered };

    /// Those of `plan`, if they come to `most` bytes or fewer, which is within [`PIGGYBACK`]. Its fold, if it has one, may be made in pairs if it `is_tree`.
    #[inline]
    pub fn of(plan: &Plan, most: usize, is_tree: impl FnOnce(Reduction) -> bool) -> Option<Self> {
        let merge = match (plan.pattern.fold, plan.pattern.from) {
            (Some(it), _) if plan.pattern.scan.is_none() && is_tree(it) => Merge::Folded(it),
            (_, Ranks::Only(root)) => Merge::OfRoot(root),
            _ => Merge::Gathered,
        };
        let payloads = Self { len: plan.outgoing_blocks().saturating_mul(plan.block), merge };
        (payloads.merged(plan.size) <= most.min(PIGGYBACK)).then_some(payloads)
    }

    /// The bytes of those of so many `ranks`.
    #[inline]
    pub fn merged(&self, ranks: usize) -> usize {
        if matches!(self.merge, Merge::Gathered) {
            self.len.saturating_mul(ranks)
        } else {
            self.len
        }
    }

    /// # Safety
    /// They are those of `plan`, which is valid, and `payload` has room for one.
    #[inline]
    pub unsafe fn pack(&self, plan: &Plan, payload: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.merge {
                Merge::Folded(_) => copy(plan.src, payload, self.len, Stores::Cached),
                _ => pack(plan, Span { at: 0, len: plan.block }, payload),
            }
        }
    }

    /// Ends `plan`, once all ranks' payloads have been `merged`. `position` gives a rank's place among gathered ones.
    ///
    /// # Safety
    /// As for [`pack`](Self::pack), and the ranks have agreed.
    #[inline]
    pub unsafe fn deliver(
        &self,
        plan: &Plan,
        (merged, position): (*const u8, impl Fn(usize) -> usize),
        sources: &mut AddressList,
    ) {
        let (whole, stores) = (Span { at: 0, len: plan.block }, Stores::Cached);
        // SAFETY: the caller's promise.
        unsafe {
            match self.merge {
                Merge::Folded(_) if !plan.receives() => {}
                Merge::Folded(it) if it.op() != Op::Avg && plan.size > 1 => {
                    copy(merged.add(plan.outgoing(plan.rank).at), plan.dst, plan.block, stores)
                }
                Merge::Folded(it) => fold(
                    it,
                    plan.size,
                    &[merged.add(plan.outgoing(plan.rank).at)],
                    plan.dst,
                    plan.block,
                    stores,
                ),
                Merge::OfRoot(_) => deliver(plan, whole, |_| merged, sources, stores),
                Merge::Gathered => deliver(
                    plan,
                    whole,
                    |from| merged.add(position(from) * self.len),
                    sources,
                    stores,
                ),
            }
        }
    }
}

#[derive(Debug)]
#[repr(C)]
struct AgreementMessage {
    header: Header,
    differs: u64,
    payloads: [u8; PIGGYBACK],
}

const PREFIX: usize = std::mem::offset_of!(AgreementMessage, payloads);

type Flight = InFlight<Box<AgreementMessage>>;

#[derive(Debug)]
pub(super) struct Agreement {
    /// With ranks for peers, and runs of the ranks' positions.
    rounds: Vec<Round>,
    /// The incoming message of each round, and then the outgoing one; made at first use.
    messages: Vec<Flight>,
}

impl Agreement {
    /// Among all ranks.
    pub fn flat(comm: &Comm) -> Self {
        Self { rounds: butterfly::rounds(comm.rank, comm.size()).collect(), messages: Vec::new() }
    }

    /// Among the nodes' first ranks.
    pub fn of_leaders(topology: &Topology) -> Self {
        let leaders: Vec<_> = topology.ranks_numbered(0).collect();
        let ranks = |nodes: Range<usize>| topology.start(nodes.start)..topology.start(nodes.end);
        let rounds = butterfly::rounds(topology.node(), leaders.len()).map(|it| Round {
            peer: leaders[it.peer],
            sent: ranks(it.sent),
            received: ranks(it.received),
        });
        Self { rounds: rounds.collect(), messages: Vec::new() }
    }

    /// Where this member's payloads go before an exchange, and where everyone's are after it.
    #[inline]
    pub fn outbox(&mut self) -> *mut u8 {
        const EMPTY: AgreementMessage =
            AgreementMessage { header: [0; 3], differs: 0, payloads: [0; PIGGYBACK] };
        if self.messages.is_empty() {
            self.messages.resize_with(self.rounds.len() + 1, || InFlight::new(Box::new(EMPTY)));
        }
        self.messages[self.rounds.len()].memory().payloads.as_mut_ptr()
    }

    /// Compares `header` among the members, and merges their `payloads`, in which a root is named by its position. `so_far` is the
    /// verdict among the ranks that this member speaks for, whose positions are `held`. After an error it must not be used again.
    pub fn exchange(
        &mut self,
        (header, so_far): (&Header, Verdict),
        (payloads, mut held): (Payloads, Range<usize>),
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        self.outbox();
        let (comm, ranks) = (waiter.member().comm(), waiter.member().comm().size());
        let (outgoing, incoming) = self.messages.split_last_mut().expect("they were just made");
        let ours = outgoing.memory();
        (ours.header, ours.differs) = (*header, u64::from(so_far == Verdict::Differed));
        let bytes = |run: &Range<usize>| match payloads.merge {
            Merge::OfRoot(root) if !run.contains(&root) => 0,
            _ => payloads.merged(run.len()),
        };
        for (index, Round { peer, sent, received }) in self.rounds.iter().enumerate() {
            // SAFETY: no message is touched until its transfer ends, and none is longer than `AgreementMessage`.
            unsafe {
                if !sent.is_empty() {
                    let src = (&raw const **outgoing.memory()).cast();
                    outgoing.add(comm.send(*peer, tags::AGREE, src, PREFIX + bytes(sent))?);
                }
                // While the first message is on its way, and before any can be taken in.
                for (round, flight) in self.rounds.iter().zip(&mut *incoming).filter(|_| index == 0)
                {
                    if !round.received.is_empty() {
                        let (dst, room) =
                            ((&raw mut **flight.memory()).cast(), size_of::<AgreementMessage>());
                        flight.add(comm.receive(Some(round.peer), tags::AGREE, dst, room)?);
                    }
                }
            }
            waiter.finish_with(outgoing, *peer)?;
            if received.is_empty() {
                continue;
            }
            waiter.finish_with(&mut incoming[index], *peer)?;
            let (ours, theirs) = (&mut **outgoing.memory(), &**incoming[index].memory());
            ours.differs |= theirs.differs | u64::from(theirs.header != *header);
            let (len, is_before) = (bytes(received), received.start < held.start);
            let (ours, theirs, differs) =
                (&mut ours.payloads, &theirs.payloads[..len], ours.differs != 0);
            match payloads.merge {
                _ if differs || len == 0 => {}
                Merge::Gathered if received.len() < ranks => {
                    ours.copy_within(..if is_before { bytes(&held) } else { 0 }, len);
                    ours[if is_before { 0 } else { bytes(&held) }..][..len].copy_from_slice(theirs);
                }
                Merge::Folded(reduction) if received.len() < ranks => {
                    let dst = ours.as_mut_ptr();
                    let operands =
                        if is_before { [theirs.as_ptr(), dst] } else { [dst, theirs.as_ptr()] };
                    // SAFETY: both hold a payload of the reduction's elements.
                    unsafe {
                        fold(reduction.partial(), ranks, &operands, dst, len, Stores::Cached)
                    };
                }
                _ => ours[..len].copy_from_slice(theirs),
            }
            held = held.start.min(received.start)..held.end.max(received.end);
        }
        Ok(if outgoing.memory().differs == 0 { Verdict::Agreed } else { Verdict::Differed })
    }
}
