//! The `ipc+nccl` route, for several ranks on each of several GPUs.
//!
//! The first rank of each GPU is its *leader*, whose slab has three areas. For each window:
//!
//! 1. The GPU's ranks copy their blocks to the *input*, and meet.
//! 2. If the call folds, the leader folds those blocks into the *partial*.
//! 3. The leaders run the same collective over NCCL, each for all its ranks, into the *output*.
//! 4. The GPU's ranks meet again, and copy their blocks out.
//!
//! A scan is an all-gather, which the leader puts in rank order in the partial. Each rank then folds its prefix from there.
//!
//! Every GPU has places for as many ranks as the fullest, so that the leaders' blocks are equally long.
//!
//! NCCL runs even if a GPU's ranks have given up, and then sends what is wrong. So with the last window the leaders also
//! reduce a *verdict*, which each rank copies to its watch.

use std::sync::Arc;

use allcomm_device::Device;
use allcomm_device::kernel::{Fold, Guard, Payload, Piece, Sources};
use allcomm_types::plan::{Pattern, Plan, Ranks};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::meetings::Meetings;
use super::nccl::Nccl;
use super::slabs::{self, Slabs};
use super::watch::Watch;
use crate::model::outcome::Outcome;
use crate::model::topology::Topology;
use crate::progress::team::Team;

/// The bytes of an area: a window then lasts many launch latencies even over NVLink.
const AREA: usize = 32 << 20;

const LEADER: usize = 0;

#[derive(Debug)]
pub(crate) struct IpcNccl {
    pub slabs: Arc<Slabs>,
    /// On the leader.
    pub nccl: Option<Nccl>,
    gpus: Topology,
    /// The ranks on the fullest GPU.
    places: usize,
    area: usize,
}

/// Where a call's blocks lie in the areas, counted in blocks.
struct Arrangement<'a> {
    gpus: &'a Topology,
    pattern: Pattern,
    /// In a leader's block: the places for ranks that send, and for each of those the places for ranks that receive.
    senders: usize,
    receivers: usize,
}

impl<'a> Arrangement<'a> {
    fn new(gpus: &'a Topology, places: usize, pattern: Pattern) -> Self {
        let pattern = if pattern.scan.is_some() { Pattern::ALL_GATHER } else { pattern };
        let senders = if pattern.from == Ranks::All { places } else { 1 };
        Self { gpus, pattern, senders, receivers: if pattern.personal { places } else { 1 } }
    }

    /// The blocks that one rank has places for.
    fn outgoing(&self) -> usize {
        if self.pattern.personal { self.gpus.nodes() * self.receivers } else { 1 }
    }

    /// The blocks in a leader's block.
    fn joined(&self) -> usize {
        self.receivers * if self.pattern.fold.is_some() { 1 } else { self.senders }
    }

    /// The most blocks in an area.
    fn len(&self) -> usize {
        let gathered = self.pattern.from == Ranks::All && self.pattern.fold.is_none();
        (self.senders * self.outgoing()).max(if gathered {
            self.gpus.nodes() * self.joined()
        } else {
            0
        })
    }

    /// A rank's GPU and its place there, or zeros if there is only one place for such a rank.
    fn of(&self, rank: usize, are_many: bool) -> (usize, usize) {
        if are_many { (self.gpus.node_of(rank), self.gpus.local_rank_of(rank)) } else { (0, 0) }
    }

    fn input(&self, from: usize, to: usize) -> usize {
        let (_, sender) = self.of(from, self.pattern.from == Ranks::All);
        let (gpu, receiver) = self.of(to, self.pattern.personal);
        match self.pattern.fold {
            Some(_) => sender * self.outgoing() + gpu * self.receivers + receiver,
            None => gpu * self.joined() + sender * self.receivers + receiver,
        }
    }

    fn output(&self, from: usize, to: usize) -> usize {
        let (gpu, sender) =
            self.of(from, self.pattern.from == Ranks::All && self.pattern.fold.is_none());
        gpu * self.joined() + sender * self.receivers + self.of(to, self.pattern.personal).1
    }

    /// An average has been divided on each GPU, so that halves don't overflow.
    fn among_leaders(&self) -> Result<Pattern> {
        let by_gpu = |ranks| match ranks {
            Ranks::Only(root) => Ranks::Only(self.gpus.node_of(root)),
            Ranks::All => Ranks::All,
        };
        let sum = |fold: Reduction| match fold.op() {
            Op::Avg => Reduction::new(fold.element(), Op::Sum),
            _ => Ok(fold),
        };
        let Pattern { from, to, fold, .. } = self.pattern;
        Ok(Pattern {
            from: by_gpu(from),
            to: by_gpu(to),
            fold: fold.map(sum).transpose()?,
            ..self.pattern
        })
    }
}

impl IpcNccl {
    /// Collective, for ranks that are grouped by `gpus`. It must be [connected](Self::connect) before any call.
    pub fn set_up(team: Team, device: &Device, gpus: Topology) -> Outcome<Self> {
        let places = gpus.node_sizes().max().expect("there is a GPU");
        let least = 64 * gpus.nodes() * places * places;
        let area = team.member.settings.chunk_size.unwrap_or(AREA).max(least).next_multiple_of(256);
        let scratch = if gpus.local_rank() == LEADER { 3 * area + 256 } else { 0 };
        let slabs =
            Arc::new(Slabs::set_up(team, device, (gpus.node_ranks().to_vec(), true), scratch)?);
        Ok(Self { slabs, nccl: None, gpus, places, area })
    }

    /// Collective. Starts NCCL among the leaders.
    pub fn connect(mut self, team: Team) -> Outcome<Self> {
        let leads = self.gpus.local_rank() == LEADER;
        let place = leads.then_some((self.gpus.node(), self.gpus.nodes()));
        self.nccl = Nccl::set_up(team, &self.slabs.device, place)?;
        Nccl::make_scratch(self.nccl.as_ref(), team)?;
        Ok(self)
    }

    /// # Safety
    /// `plan` is valid until its work is over, and all ranks pass matching ones.
    pub unsafe fn enqueue(&self, plan: &Plan, work: &mut Meetings, watch: &Watch) -> Result<()> {
        let blocks = Arrangement::new(&self.gpus, self.places, plan.pattern);
        let me = plan.rank;
        let [input, partial, output, verdict] =
            [0, 1, 2, 3].map(|index| self.slabs.scratch(LEADER, index * self.area));
        let leaders = Plan {
            pattern: blocks.among_leaders()?,
            ..Plan::empty(self.gpus.node(), self.gpus.nodes())
        };
        let size = plan.size;
        let scanned = plan.pattern.scan.and(plan.pattern.fold);
        for window in plan.windows(self.area / blocks.len() / 64 * 64) {
            let is_last = window.at + window.len == plan.block;
            let told =
                is_last.then_some(Piece { src: verdict, dst: watch.verdict_word(), bytes: 4 });
            let outgoing = (0..plan.outgoing_blocks()).filter(|_| plan.sends()).map(|to| {
                let piece = plan.outgoing(to).clip(window);
                let dst = input.wrapping_add(blocks.input(me, to) * window.len);
                Piece { src: plan.src_at(piece), dst, bytes: piece.len }
            });
            let senders = plan.senders().take(plan.incoming_blocks());
            let incoming = senders.filter(|_| plan.receives() && scanned.is_none()).map(|from| {
                let piece = plan.incoming(from).clip(window);
                let src = output.wrapping_add(blocks.output(from, me) * window.len);
                Piece { src, dst: plan.dst_at(piece), bytes: piece.len }
            });
            // SAFETY: the caller's promise. The window was cut to fit an area, and the leader uses those only
            // between the two meetings.
            unsafe {
                work.copy(outgoing)?;
                work.meet(self.slabs.all())?;
                if let Some(nccl) = &self.nccl {
                    let stride = blocks.outgoing() * window.len;
                    if let Some(reduction) = blocks.pattern.fold {
                        let sources = Sources::Strided {
                            first: input,
                            stride,
                            count: self.slabs.ranks.len(),
                        };
                        work.fold(Fold {
                            ranks: plan.size,
                            ..Fold::new(reduction, sources, &[partial], stride)
                        })?;
                    }
                    let src = if blocks.pattern.fold.is_some() { partial } else { input };
                    let plan =
                        Plan { block: blocks.joined() * window.len, src, dst: output, ..leaders };
                    self.among_leaders(nccl, &plan, work)?;
                    work.copy((0..size).filter(|_| scanned.is_some()).map(|from| Piece {
                        src: output.wrapping_add(blocks.output(from, me) * window.len),
                        dst: partial.wrapping_add(from * window.len),
                        bytes: window.len,
                    }))?;
                    is_last.then(|| self.judge(nccl, verdict, work)).transpose()?;
                }
                work.meet(self.slabs.all())?;
                if let Some(reduction) = scanned.filter(|_| plan.receives()) {
                    let sources = Sources::Strided {
                        first: partial,
                        stride: window.len,
                        count: plan.operands(me),
                    };
                    work.fold(Fold::new(reduction, sources, &[plan.dst_at(window)], window.len))?;
                }
                work.copy(incoming.chain(told))?;
            }
        }
        // SAFETY: there is no payload.
        unsafe { work.end(0, Payload::NONE) }
    }

    /// Enqueues finding out whether the ranks of any GPU have given up.
    unsafe fn judge(&self, nccl: &Nccl, verdict: *mut u8, work: &Meetings) -> Result<()> {
        let own = Piece { src: self.slabs.failure_word(), dst: verdict, bytes: 4 };
        let pattern = Pattern::all_reduce(Reduction::new(ElementType::U32, Op::Max)?);
        let plan = Plan {
            pattern,
            block: 4,
            src: verdict,
            dst: verdict,
            ..Plan::empty(self.gpus.node(), self.gpus.nodes())
        };
        // SAFETY: the caller is the leader, between the two meetings.
        unsafe {
            slabs::copy(&self.slabs.device, Guard::NONE, [own].into_iter(), work.turn.stream)?;
            self.among_leaders(nccl, &plan, work)
        }
    }

    /// # Safety
    /// As for [`Nccl::enqueue`], on the call's stream.
    unsafe fn among_leaders(&self, nccl: &Nccl, plan: &Plan, work: &Meetings) -> Result<()> {
        let ranks = 0..work.team.comm().size();
        let leaders = ranks.filter(|&rank| self.gpus.local_rank_of(rank) == LEADER);
        work.rendezvous.launch_in_step(work.team, work.turn, leaders, |stream| {
            // SAFETY: the caller vouches for the plan, and the turn's stream is live.
            unsafe { nccl.enqueue(work.team, plan, stream) }
        })
    }
}

#[test]
fn each_block_comes_out_where_its_receiver_looks() {
    let gpus = Topology::new(0, [5, 3, 5, 5, 8, 3].into_iter());
    let patterns = [
        Pattern::ALL_GATHER,
        Pattern::ALL_TO_ALL,
        Pattern::broadcast(5),
        Pattern::gather(2),
        Pattern::scatter(3),
    ];
    for pattern in patterns {
        let blocks = Arrangement::new(&gpus, 3, pattern);
        let plan = Plan { pattern, ..Plan::empty(0, 6) };
        let leaders = Plan {
            pattern: blocks.among_leaders().unwrap(),
            block: blocks.joined(),
            ..Plan::empty(0, 3)
        };
        let mut inputs = vec![vec![None; blocks.len()]; 3];
        let pairs = || plan.senders().flat_map(|from| plan.receivers().map(move |to| (from, to)));
        for (from, to) in pairs() {
            inputs[gpus.node_of(from)][blocks.input(from, to)] =
                Some((from, plan.outgoing_index(to)));
        }
        for (from, to) in pairs() {
            let sent = leaders.outgoing(gpus.node_of(to));
            let received = leaders.incoming(gpus.node_of(from));
            let at = blocks.output(from, to) - received.at;
            assert!(at < received.len && received.at + received.len <= blocks.len());
            assert_eq!(
                inputs[gpus.node_of(from)][sent.at + at],
                Some((from, plan.outgoing_index(to)))
            );
        }
    }
}
