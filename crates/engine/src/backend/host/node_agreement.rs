//! Agreement among nodes, each of which has several ranks.
//!
//! A node's ranks first take a step, in which they compare headers and show their payloads. A round between nodes costs many such steps,
//! so the nodes then meet in [groups](super::butterfly::groups) of up to four, which halves the rounds. A node's rank `d` speaks
//! with the group's node `d`, all at once, and a step shows the others what it has heard. Nodes with too few ranks for that, or so many
//! that a step is slow, leave all talking to their [leaders](super::agreement).

use std::ops::Range;

use allcomm_reduce::{AddressList, Stores, copy};
use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};

use super::agreement::Agreement;
use super::butterfly::{self, Party, RADIX};
use super::envelopes::Envelopes;
use super::payloads::{Merge, Payloads, Piece};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;

/// A step among more ranks than this takes about as long as a message on a fast network.
const MOST_RANKS: usize = 32;

#[derive(Debug)]
pub(super) struct NodeAgreement {
    /// What the node's ranks show each other in each step.
    steps: Vec<Shown>,
    speaker: Speaker,
    /// Whether the blocks of a fold lie in the order of the positions.
    is_in_order: bool,
    sources: AddressList,
}

#[derive(Debug)]
enum Speaker {
    Silent,
    Leader(Agreement),
    /// It speaks with the party that has its number, in each group.
    OfParty(Envelopes),
}

/// A group, in whose step the node's rank `d` shows the payloads of party `d`. Runs are of positions, and a party's member is the rank that
/// speaks for it with this node. The first step, whose parties are the node's ranks, and a leader's step have no use for members.
#[derive(Debug)]
struct Shown {
    parties: Vec<Party>,
    /// The party whose `served` ranks the payloads are for.
    own: usize,
}

/// Where the bytes lie that pass between parties.
struct Spans {
    payloads: Payloads,
    /// Of a reduce-scatter, whose ranks each need only their own.
    block: Option<usize>,
}

impl Spans {
    /// What goes from a party that has `held` to one that serves `served`.
    fn of(&self, held: &Range<usize>, served: &Range<usize>) -> Span {
        match self.block {
            _ if held.is_empty() || served.is_empty() => Span::default(),
            Some(block) => Span { at: served.start * block, len: served.len() * block },
            None => self.payloads.span(held),
        }
    }

    /// The payloads that were `shown` in the last step.
    fn pieces<'a>(
        &'a self,
        node: &'a Node,
        shown: &'a Shown,
    ) -> impl Iterator<Item = Piece> + Clone {
        let served = &shown.parties[shown.own].served;
        let spans = shown.parties.iter().map(|party| self.of(&party.held, served));
        spans.enumerate().map(|(local, span)| (span, node.inbox(local, span.len)))
    }
}

impl NodeAgreement {
    pub fn new(topology: &Topology) -> Self {
        let me = topology.node();
        let nodes = topology.nodes();
        let local = topology.local_rank();
        let all = topology.positions(0..nodes);
        let party = |held| Party { member: 0, held, served: all.clone() };
        let ranks = topology.positions(me..me + 1).map(|at| party(at..at + 1)).collect();
        let mut steps = vec![Shown { parties: ranks, own: local }];
        let speaker =
            if topology.node_sizes().all(|it| (RADIX.min(nodes)..=MOST_RANKS).contains(&it)) {
                for mut parties in butterfly::groups(me, nodes) {
                    let own = parties.iter().position(|it| it.member == me).expect("it is a party");
                    for Party { member, held, served } in &mut parties {
                        *member = topology.rank_at(topology.start(*member) + own);
                        *held = topology.positions(held.clone());
                        *served = topology.positions(served.clone());
                    }
                    steps.push(Shown { parties, own });
                }
                if local < RADIX { Speaker::OfParty(Envelopes::new(1)) } else { Speaker::Silent }
            } else {
                steps.push(Shown { parties: vec![party(all.clone())], own: 0 });
                if local == 0 {
                    Speaker::Leader(Agreement::of_leaders(topology))
                } else {
                    Speaker::Silent
                }
            };
        Self {
            steps,
            speaker,
            is_in_order: topology.is_in_order(),
            sources: AddressList::default(),
        }
    }

    /// Compares `header` among all ranks, and runs `plan` if it has `payloads` that piggyback.
    ///
    /// # Safety
    /// `plan` is valid, matches those of ranks with the same header, and has those payloads.
    pub unsafe fn run(
        &mut self,
        (header, plan, payloads): (&Header, &Plan, Option<Payloads>),
        (node, topology): (&mut Node, &Topology),
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let carried = payloads.unwrap_or(Payloads::NONE);
        let scatters = matches!(carried.merge, Merge::Folded(_)) && plan.pattern.personal;
        let spans = Spans {
            payloads: carried,
            block: (scatters && self.is_in_order).then_some(plan.block),
        };
        // SAFETY: the plan is valid, and the outbox has room for a payload.
        payloads.inspect(|it| unsafe { it.pack(plan, node.outbox(it.len)) });
        if let Speaker::Leader(Agreement { envelopes, .. }) | Speaker::OfParty(envelopes) =
            &mut self.speaker
        {
            envelopes.open(header);
        }
        let mut verdict = node.step(header, waiter)?;
        for step in 1..self.steps.len() {
            // SAFETY: the verdict is that of the last step.
            verdict = unsafe { self.speak(step, (verdict, &spans), node, waiter) }?;
            // A rank that knows of a difference passes it on as a header that no other rank has.
            let sign = if verdict == Verdict::Agreed { 0 } else { 1 + node.rank() as u64 };
            if node.step(&[sign, 0, 0], waiter)? == Verdict::Differed {
                verdict = Verdict::Differed;
            }
        }
        if let Speaker::OfParty(envelopes) = &mut self.speaker {
            verdict = envelopes.close(verdict);
        }
        if verdict == Verdict::Agreed {
            let pieces = spans.pieces(node, &self.steps[self.steps.len() - 1]);
            // SAFETY: equal headers mean equal payloads, and the last step has shown all that this node serves.
            unsafe {
                carried.deliver(plan, (pieces, |rank| topology.position(rank)), &mut self.sources);
            };
        }
        Ok(verdict)
    }

    /// Fills this rank's outbox for a `step`, from what was shown in the one before and what it hears from another node.
    ///
    /// # Safety
    /// If the `verdict` is `Agreed`, the node's ranks have shown their pieces.
    unsafe fn speak(
        &mut self,
        step: usize,
        (mut verdict, spans): (Verdict, &Spans),
        node: &Node,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let before = &self.steps[step - 1];
        let Shown { parties, own } = &self.steps[step];
        let (Some(theirs), ours) = (parties.get(node.rank()), &parties[*own]) else {
            return Ok(verdict);
        };
        let comm = waiter.member().comm();
        let is_agreed = verdict == Verdict::Agreed;
        // SAFETY: the caller's promise. A node holds what it was shown, and serves no more than it did. Any span fits in an outbox.
        let mut merge = |span, dst| unsafe {
            is_agreed.then(|| {
                spans.payloads.merge(spans.pieces(node, before), (span, dst), &mut self.sources);
            });
        };
        let sent = spans.of(&ours.held, &theirs.served);
        let shown = spans.of(&theirs.held, &ours.served);
        let heard = match &mut self.speaker {
            Speaker::Leader(agreement) => {
                let first = before.parties[0].held.start;
                let ranks = before.parties.len();
                merge(spans.payloads.span(&(first..first + ranks)), agreement.envelopes.outbox());
                verdict =
                    agreement.exchange(verdict, (spans.payloads, first..first + ranks), waiter)?;
                Some(agreement.envelopes.outbox().cast_const())
            }
            Speaker::OfParty(envelopes) if node.rank() != *own => {
                let peer = theirs.member;
                let hears = theirs.sends_to(ours);
                if ours.sends_to(theirs) {
                    merge(sent, envelopes.outbox());
                    // SAFETY: the outbox is next touched after `sent`.
                    unsafe { envelopes.send(comm, peer, verdict, sent.len) }?;
                }
                hears.then(|| envelopes.post(comm, peer, 0)).transpose()?;
                envelopes.sent(peer, waiter)?;
                if !hears {
                    return Ok(verdict);
                }
                envelopes.received(peer, 0, waiter)?
            }
            _ => {
                merge(shown, node.outbox(shown.len));
                return Ok(verdict);
            }
        };
        let Some(heard) = heard.filter(|_| verdict == Verdict::Agreed) else {
            return Ok(Verdict::Differed);
        };
        // SAFETY: equal headers mean that as many bytes have come.
        unsafe { copy(heard, node.outbox(shown.len), shown.len, Stores::Cached) };
        Ok(verdict)
    }
}
