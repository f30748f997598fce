//! The [agreement](super) of ranks that share nodes.
//!
//! The ranks of each node first take a step in shared memory, in which they compare headers and publish their payloads.
//! Then the nodes run a butterfly. A round between nodes costs as much as many steps, so they meet in groups of four where
//! they can, and a node's rank `d` deals with the group's node `d`. Here is one round of nodes A to D, as B runs it:
//!
//! | B's rank | sends B's merged payloads to | publishes in the next step |
//! |---|---|---|
//! | 0 | A's rank 1 | what A's rank 1 sent back |
//! | 1 | nobody | B's merged payloads |
//! | 2 | C's rank 1 | what C's rank 1 sent back |
//! | 3 | D's rank 1 | what D's rank 1 sent back |
//!
//! After that step all of B's ranks can read the payloads of all four nodes, and know of any difference among them. The next
//! round merges those four pieces in turn, and after the last round each rank takes its result from them.
//!
//! If some node has too few ranks for that, or so many that a step is slow, each node's first rank is its *leader*. The
//! leaders agree [in pairs](super::pairs), and one more step publishes the outcome.

use std::ops::Range;
use std::task::{Poll, ready};

use allcomm_reduce::{AddressList, Stores, copy};
use allcomm_shm::{Header, Node, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::{Plan, Span};

use super::envelopes::Envelopes;
use super::pairs::PairAgreement;
use super::payloads::{Merge, MergedPiece, Payloads};
use crate::backend::host::butterfly::{Butterfly, FOURS, Participant, Round};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;
use crate::transport::comm::Comm;

/// The most ranks of a node that meets in fours. A step among more takes about as long as a message on a fast network.
const MAX_RANKS_FOR_FOURS: usize = 32;

/// One rank's state for agreeing among nodes. After an error it must not be used again.
#[derive(Debug)]
pub(crate) struct NodeAgreement {
    /// The node's steps: the first, and then one after each round between nodes.
    steps: Vec<Step>,
    role: Role,
    /// Whether each rank's position is its number, so that a range of positions has a range of a reduce-scatter's blocks.
    is_in_order: bool,
    sources: AddressList,
    cursor: Cursor,
}

/// How far the call in progress has got.
#[derive(Debug)]
struct Cursor {
    /// The last step that this rank has published. The round that follows a step has the same number.
    step: usize,
    /// The header that it was published under.
    header: Header,
    /// Whether the step is complete, and the round's transfers have been started.
    is_in_round: bool,
    /// The verdict as this rank knows it so far.
    verdict: Verdict,
}

impl Cursor {
    fn at_start(header: Header) -> Self {
        Self { step: 0, header, is_in_round: false, verdict: Verdict::Agreed }
    }
}

/// What the ranks of a node publish in one step.
#[derive(Debug)]
struct Step {
    /// For each of the node's first few ranks, the positions whose merged payloads it publishes.
    published: Vec<Range<usize>>,
    /// The positions whose results the node still works for.
    served: Range<usize>,
}

/// What a rank does between the steps.
#[derive(Debug)]
enum Role {
    /// It only takes the steps.
    Follower,
    /// It runs all rounds for its node, between the first step and the second.
    Leader(PairAgreement),
    /// It is among the first four ranks of a node that meets in fours, and has a duty in each round.
    Delegate { envelopes: Envelopes, duties: Vec<Duty> },
}

/// What a delegate does in one round.
#[derive(Debug)]
enum Duty {
    /// The round's group has no node with this rank's number.
    Idle,
    /// That node is its own, whose payloads it merges and publishes.
    MergeOwn,
    /// It exchanges messages with that node. The participants' ranges are of positions.
    Exchange {
        /// The rank of the other node that deals with this one.
        peer: usize,
        ours: Participant,
        theirs: Participant,
    },
}

impl NodeAgreement {
    pub fn new(topology: &Topology) -> Self {
        let node = topology.node();
        let all = topology.positions(0..topology.nodes());
        let each_rank = topology.positions(node..node + 1).map(|at| at..at + 1);
        let mut steps = vec![Step { published: each_rank.collect(), served: all.clone() }];
        let mut role = Role::Follower;

        let sizes_for_fours = FOURS.min(topology.nodes())..=MAX_RANKS_FOR_FOURS;
        if topology.node_sizes().all(|size| sizes_for_fours.contains(&size)) {
            let rounds = Butterfly::new(node, topology.nodes(), FOURS).rounds();
            steps.extend(rounds.clone().map(|round| Step::after(round, topology)));
            if topology.local_rank() < FOURS {
                let duties = rounds.map(|round| Duty::in_round(round, topology)).collect();
                role = Role::Delegate { envelopes: Envelopes::new(1), duties };
            }
        } else {
            steps.push(Step { published: vec![all.clone()], served: all });
            if topology.local_rank() == 0 {
                role = Role::Leader(PairAgreement::of_leaders(topology));
            }
        }
        Self {
            steps,
            role,
            is_in_order: topology.is_in_order(),
            sources: AddressList::default(),
            cursor: Cursor::at_start(Header::default()),
        }
    }

    /// Begins to compare `header` among all ranks, by publishing it in the node with this rank's payload, if the call has
    /// `payloads`.
    ///
    /// # Safety
    /// `plan` is valid and has those payloads. Nothing else uses the node until [`poll`](Self::poll) is ready.
    pub unsafe fn begin(
        &mut self,
        header: &Header,
        plan: &Plan,
        payloads: Option<Payloads>,
        node: &mut Node,
    ) {
        if let Some(payloads) = payloads {
            // SAFETY: the caller's plan is valid and has these payloads, and the outbox has room for one.
            unsafe { payloads.pack(plan, node.outbox(payloads.len)) };
        }
        match &mut self.role {
            Role::Follower => {}
            Role::Leader(agreement) => agreement.begin(header),
            Role::Delegate { envelopes, .. } => envelopes.begin(header),
        }
        self.cursor = Cursor::at_start(*header);
        // SAFETY: the caller leaves the node to `poll`, which begins by completing the step.
        unsafe { node.publish_step(header) };
    }

    /// Goes on with the comparison that has been begun. If the ranks agree and the call has `payloads`, this runs `plan` too.
    ///
    /// # Safety
    /// The comparison was [begun](Self::begin) with this `plan`, `payloads` and `node`, and has not yet been ready. The plan
    /// is still valid, and matches those of ranks with the same header.
    pub unsafe fn poll(
        &mut self,
        plan: &Plan,
        payloads: Option<Payloads>,
        node: &mut Node,
        topology: &Topology,
        waiter: &mut Waiter,
    ) -> Poll<Result<Verdict>> {
        let spans = Spans::new(plan, payloads.unwrap_or(Payloads::NONE), self.is_in_order);
        let last_step = self.steps.len() - 1;
        loop {
            if !self.cursor.is_in_round {
                ready!(waiter.poll_step(node));
                if node.complete_step(&self.cursor.header, waiter)? == Verdict::Differed {
                    self.cursor.verdict = Verdict::Differed;
                }
                if self.cursor.step == last_step {
                    break;
                }
                // SAFETY: the cursor's step has just been completed.
                unsafe { self.open_round(spans, node, waiter.member().comm()) }?;
                self.cursor.is_in_round = true;
            }
            self.cursor.verdict = ready!(self.poll_round(spans, node, waiter))?;
            self.cursor.step += 1;
            self.cursor.header = header_for(self.cursor.verdict, node);
            self.cursor.is_in_round = false;
            // SAFETY: the next turn of the loop completes the step, and until then the caller leaves the node alone.
            unsafe { node.publish_step(&self.cursor.header) };
        }
        let verdict = self.cursor.verdict;
        if let Role::Delegate { envelopes, .. } = &mut self.role {
            envelopes.end(verdict);
        }
        if verdict == Verdict::Agreed {
            let pieces = spans.pieces(node, &self.steps[last_step]);
            let position = |rank| topology.position(rank);
            // SAFETY: equal headers mean equal payloads, and the last step has published all that this node's ranks need.
            unsafe { spans.payloads.deliver(plan, pieces, position, &mut self.sources) };
        }
        Poll::Ready(Ok(verdict))
    }

    /// The bytes that this rank publishes after the cursor's round, if it has a part in that.
    fn to_publish(&self, spans: Spans, node: &Node) -> Option<Span> {
        let next = &self.steps[self.cursor.step + 1];
        Some(spans.span(next.published.get(node.rank())?, &next.served))
    }

    /// Begins this rank's part in the cursor's round: it merges what the node has so far, and starts to send that.
    ///
    /// # Safety
    /// The node's last step is the cursor's, and is complete.
    unsafe fn open_round(&mut self, spans: Spans, node: &Node, comm: &Comm) -> Result<()> {
        let Some(to_publish) = self.to_publish(spans, node) else { return Ok(()) };
        let Self { steps, role, sources, cursor, .. } = self;
        let mut merge_into = |span: Span, dst: *mut u8| {
            if cursor.verdict == Verdict::Agreed {
                let pieces = spans.pieces(node, &steps[cursor.step]);
                // SAFETY: the step that the caller promises has published the pieces. They make up any span that the node
                // sends or keeps, since it never serves more positions than it did, and any span fits in an outbox.
                unsafe { spans.payloads.merge(pieces, span, dst, sources) };
            }
        };
        match role {
            Role::Follower => {}
            Role::Leader(agreement) => {
                merge_into(spans.payloads.span(agreement.own_positions()), agreement.buffer());
                agreement.set_own_verdict(cursor.verdict);
            }
            Role::Delegate { envelopes, duties } => match &duties[cursor.step] {
                Duty::Idle => {}
                Duty::MergeOwn => merge_into(to_publish, node.outbox(to_publish.len)),
                Duty::Exchange { peer, ours, theirs } => {
                    if ours.sends_to(theirs) {
                        let to_send = spans.span(&ours.holds, &theirs.serves);
                        merge_into(to_send, envelopes.outbox());
                        // SAFETY: the outbox is next touched once `poll_sent` is ready.
                        unsafe { envelopes.send(comm, *peer, cursor.verdict, to_send.len) }?;
                    }
                    if theirs.sends_to(ours) {
                        envelopes.post_receive(comm, *peer, 0)?;
                    }
                }
            },
        }
        Ok(())
    }

    /// Is ready once this rank's outbox has what it has heard in the cursor's round. It gives the verdict as then known.
    fn poll_round(
        &mut self,
        spans: Spans,
        node: &Node,
        waiter: &mut Waiter,
    ) -> Poll<Result<Verdict>> {
        let known = self.cursor.verdict;
        let heard_nothing = Poll::Ready(Ok(known));
        let Some(Span { len, .. }) = self.to_publish(spans, node) else { return heard_nothing };
        let heard = match &mut self.role {
            Role::Follower => return heard_nothing,
            Role::Leader(agreement) => {
                match ready!(agreement.poll_exchange(spans.payloads, waiter))? {
                    Verdict::Agreed => Some(agreement.buffer().cast_const()),
                    Verdict::Differed => None,
                }
            }
            Role::Delegate { envelopes, duties } => {
                let Duty::Exchange { peer, ours, theirs } = &duties[self.cursor.step] else {
                    return heard_nothing;
                };
                ready!(envelopes.poll_sent(*peer, waiter))?;
                if !theirs.sends_to(ours) {
                    return heard_nothing;
                }
                ready!(envelopes.poll_received(*peer, 0, waiter))?
            }
        };
        match heard {
            Some(heard) if known == Verdict::Agreed => {
                // SAFETY: equal headers mean that this many bytes have come, and the outbox has room for them.
                unsafe { copy(heard, node.outbox(len), len, Stores::Cached) };
                Poll::Ready(Ok(Verdict::Agreed))
            }
            _ => Poll::Ready(Ok(Verdict::Differed)),
        }
    }
}

/// The header for the step after a round, which tells all of the node's ranks of a difference that any of them knows of.
fn header_for(known: Verdict, node: &Node) -> Header {
    let unlike_any_other = [1 + node.rank() as u64, 0, 0];
    match known {
        Verdict::Agreed => Header::default(),
        Verdict::Differed => unlike_any_other,
    }
}

/// The participant with that `index` in a round among nodes, with its ranges of nodes turned into ranges of positions.
fn participant_by_positions(round: Round, index: usize, topology: &Topology) -> Participant {
    let Participant { member, holds, serves } = round.participant(index);
    Participant { member, holds: topology.positions(holds), serves: topology.positions(serves) }
}

impl Step {
    /// The step that follows a `round` among nodes.
    fn after(round: Round, topology: &Topology) -> Self {
        let participant = |index| participant_by_positions(round, index, topology);
        Self {
            published: (0..round.group_size()).map(|index| participant(index).holds).collect(),
            served: participant(round.own_index()).serves,
        }
    }
}

impl Duty {
    /// This rank's duty in a `round` among nodes.
    fn in_round(round: Round, topology: &Topology) -> Self {
        let index = topology.local_rank();
        if index >= round.group_size() {
            return Self::Idle;
        }
        if index == round.own_index() {
            return Self::MergeOwn;
        }
        let ours = participant_by_positions(round, round.own_index(), topology);
        let theirs = participant_by_positions(round, index, topology);
        let peer = topology.rank_at(topology.start(theirs.member) + round.own_index());
        Self::Exchange { peer, ours, theirs }
    }
}

/// The payloads of one call, and which of their bytes pass between two nodes.
#[derive(Clone, Copy)]
struct Spans {
    payloads: Payloads,
    /// The length of a block, in a reduce-scatter whose nodes are sent only the blocks of the ranks that they serve.
    scattered_block: Option<usize>,
}

impl Spans {
    #[inline]
    fn new(plan: &Plan, payloads: Payloads, is_in_order: bool) -> Self {
        let is_reduce_scatter = matches!(payloads.merge, Merge::Folded(_)) && plan.pattern.personal;
        Self { payloads, scattered_block: (is_reduce_scatter && is_in_order).then_some(plan.block) }
    }

    /// The bytes of the whole that go from a node that has the payloads of the positions `held` to one that works for the
    /// positions `served`.
    fn span(&self, held: &Range<usize>, served: &Range<usize>) -> Span {
        if held.is_empty() || served.is_empty() {
            return Span::default();
        }
        match self.scattered_block {
            Some(block) => Span { at: served.start * block, len: served.len() * block },
            None => self.payloads.span(held),
        }
    }

    /// The pieces that the node's ranks published in `step`, which is the last that they took.
    fn pieces<'a>(
        &'a self,
        node: &'a Node,
        step: &'a Step,
    ) -> impl Iterator<Item = MergedPiece> + Clone {
        step.published.iter().enumerate().map(|(local_rank, held)| {
            let span = self.span(held, &step.served);
            MergedPiece { span, address: node.inbox(local_rank, span.len) }
        })
    }
}
