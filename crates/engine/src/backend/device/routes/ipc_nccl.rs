//! The `ipc+nccl` route, for several ranks on each of several GPUs.
//!
//! The first rank of each GPU is its *leader*, whose slab has three *areas*. A call goes through them a window at a time:
//!
//! 1. The GPU's ranks copy their blocks to the *input*, and meet.
//! 2. If the call folds, the leader folds those blocks into the *partial*.
//! 3. The leaders run the same collective over NCCL, each for all its ranks, into the *output*.
//! 4. The GPU's ranks meet again, and copy their blocks out.
//!
//! A scan is an all-gather, which the leader puts in rank order in the partial. Each rank then folds its prefix from there.
//!
//! NCCL runs even if a GPU's ranks have given up, and then sends what is wrong. So with the last window the leaders also
//! reduce a word that says whether the result is *spoiled*, which each rank copies to its watch.

use std::sync::Arc;

use allcomm_device::Device;
use allcomm_device::kernel::{CopyPiece, Fold, Sources};
use allcomm_types::plan::{Pattern, Plan, Span};
use allcomm_types::{ElementType, Op, Reduction, Result};

use super::arrangement::Arrangement;
use super::interface::{DeviceBackend, StreamCall};
use crate::backend::device::nccl::collectives;
use crate::backend::device::nccl::handle::NcclRank;
use crate::backend::device::nccl::wire::Nccl;
use crate::backend::device::shared::copies::copy_pieces;
use crate::backend::device::shared::peer_set::PeerSet;
use crate::backend::device::shared::slabs::{PeersOn, Slabs};
use crate::backend::device::streams::meetings::{MeetingLaunch, Meetings};
use crate::backend::device::streams::turn::Turn;
use crate::backend::host::routes::Host;
use crate::model::outcome::Outcome;
use crate::model::topology::Topology;
use crate::progress::team::Team;

/// The bytes of an area: a window then lasts many launch latencies even over NVLink.
const AREA: usize = 32 << 20;

/// Areas are aligned as the driver's own allocations are.
const AREA_ALIGNMENT: usize = 256;

/// A window is a multiple of this many bytes, which is a whole number of any element.
const WINDOW_UNIT: usize = 64;

/// The bytes of the word that says whether a result is spoiled.
const SPOILED_BYTES: usize = size_of::<u32>();

/// The leader's place among the ranks of its GPU.
const LEADER: usize = 0;

/// The parts of a leader's scratch memory, in their order. The last is only a word.
#[derive(Clone, Copy)]
enum Area {
    Input,
    Partial,
    Output,
    Spoiled,
}

#[derive(Debug)]
pub(super) struct IpcNcclRoute {
    /// The slabs of the ranks on this GPU.
    slabs: Arc<Slabs>,
    /// Only a leader has one.
    nccl: Option<Nccl>,
    /// The ranks grouped by GPU. Each of this topology's nodes is a GPU.
    by_gpu: Topology,
    /// The number of ranks on the fullest GPU.
    places: usize,
    area_size: usize,
}

impl IpcNcclRoute {
    /// Collective. Sets up the slabs on each GPU. The route must then be [connected](Self::connect), before any call.
    pub fn set_up(team: Team, device: &Device, by_gpu: Topology) -> Outcome<Self> {
        let places = by_gpu.node_sizes().max().expect("there is a GPU");
        // An all-to-all has the most blocks in an area.
        let least = WINDOW_UNIT * by_gpu.nodes() * places * places;
        let wanted = team.member.settings.chunk_size.unwrap_or(AREA);
        let area_size = wanted.max(least).next_multiple_of(AREA_ALIGNMENT);
        let leaders_scratch = Area::Spoiled as usize * area_size + AREA_ALIGNMENT;
        let scratch = if by_gpu.local_rank() == LEADER { leaders_scratch } else { 0 };
        let peers = by_gpu.node_ranks().to_vec();
        let slabs = Arc::new(Slabs::set_up(team, device, peers, PeersOn::OneGpu, scratch)?);
        Ok(Self { slabs, nccl: None, by_gpu, places, area_size })
    }

    /// Collective. Starts NCCL among the leaders.
    pub fn connect(mut self, team: Team) -> Outcome<Self> {
        let is_leader = self.by_gpu.local_rank() == LEADER;
        let place = NcclRank { rank: self.by_gpu.node(), size: self.by_gpu.nodes() };
        self.nccl = Nccl::set_up(team, &self.slabs.device, is_leader.then_some(place))?;
        Nccl::make_scratch(self.nccl.as_ref(), team)?;
        Ok(self)
    }

    fn area(&self, area: Area) -> *mut u8 {
        self.slabs.scratch(LEADER, area as usize * self.area_size)
    }

    /// An empty plan among the leaders.
    fn leaders_plan(&self) -> Plan<'static> {
        Plan::empty(self.by_gpu.node(), self.by_gpu.nodes())
    }

    /// Enqueues a collective among the leaders.
    ///
    /// # Safety
    /// The arrays of `plan` stay valid until its work is over, and all leaders pass matching plans.
    unsafe fn among_leaders(&self, nccl: &Nccl, plan: &Plan, turn: &Turn) -> Result<()> {
        let ranks = 0..turn.team.comm().size();
        let leaders = ranks.filter(|&rank| self.by_gpu.local_rank_of(rank) == LEADER);
        turn.launch_in_step(leaders, |stream| {
            // SAFETY: the caller keeps the arrays and has matching plans, and a turn's stream is live.
            unsafe { collectives::enqueue(nccl, turn.team, plan, stream) }
        })
    }
}

impl DeviceBackend for IpcNcclRoute {
    unsafe fn enqueue(
        &mut self,
        turn: &mut Turn,
        _host: &mut Host,
        work: &StreamCall,
    ) -> Result<()> {
        let plan = work.plan;
        let blocks = Arrangement::new(&self.by_gpu, self.places, plan.pattern);
        let leaders_pattern = blocks.among_leaders()?;
        let mut meetings =
            Meetings::new(turn, &self.slabs, &work.call, MeetingLaunch::ArriveThenWait);
        let width = self.area_size / blocks.most_in_area() / WINDOW_UNIT * WINDOW_UNIT;
        for span in plan.windows(width) {
            let window = Window { route: self, plan, blocks: &blocks, span };
            // SAFETY: the caller keeps the source, and the leader left the input before the last meeting.
            unsafe { window.copy_in(&meetings) }?;
            meetings.meet(self.slabs.all_peers())?;
            if let Some(nccl) = &self.nccl {
                // SAFETY: this is the leader between the two meetings, and the caller has matching plans.
                unsafe { window.lead(nccl, leaders_pattern, &meetings) }?;
            }
            meetings.meet(self.slabs.all_peers())?;
            // SAFETY: the caller keeps the destination, and the leader writes the areas again only after the next meeting.
            unsafe { window.copy_out(&meetings) }?;
        }
        meetings.end(PeerSet::NONE)
    }

    fn slabs(&self) -> Option<&Arc<Slabs>> {
        Some(&self.slabs)
    }

    fn nccl(&self) -> Option<&Nccl> {
        self.nccl.as_ref()
    }
}

/// One window of a call. It has been cut so that its blocks fit in an area.
struct Window<'a> {
    route: &'a IpcNcclRoute,
    plan: &'a Plan<'a>,
    blocks: &'a Arrangement<'a>,
    span: Span,
}

impl Window<'_> {
    fn is_last(&self) -> bool {
        self.span.at + self.span.len == self.plan.block
    }

    /// The address of block `index` of an `area`.
    fn block(&self, area: Area, index: usize) -> *mut u8 {
        self.route.area(area).wrapping_add(index * self.span.len)
    }

    /// Enqueues step 1, but for the meeting.
    ///
    /// # Safety
    /// The plan's source stays valid until the work is over, and the leader is not using the input.
    unsafe fn copy_in(&self, meetings: &Meetings) -> Result<()> {
        let plan = self.plan;
        if !plan.sends() {
            return Ok(());
        }
        let pieces = (0..plan.outgoing_blocks()).map(|to| {
            let piece = plan.outgoing(to).clip(self.span);
            let dst = self.block(Area::Input, self.blocks.input(plan.rank, to));
            CopyPiece { src: plan.src_at(piece), dst, bytes: piece.len }
        });
        // SAFETY: the caller keeps the source, and each place in the input is this rank's alone.
        unsafe { meetings.copy(pieces) }
    }

    /// Enqueues steps 2 and 3, in which the leaders run `pattern`.
    ///
    /// # Safety
    /// This rank is its GPU's leader, between the window's two meetings. All ranks have matching plans.
    unsafe fn lead(&self, nccl: &Nccl, pattern: Pattern, meetings: &Meetings) -> Result<()> {
        let Self { route, plan, blocks, span } = *self;
        let mut src = route.area(Area::Input);
        if let Some(reduction) = blocks.pattern.fold {
            let stride = blocks.per_sender() * span.len;
            let sources = Sources::Strided { first: src, stride, count: route.slabs.ranks.len() };
            src = route.area(Area::Partial);
            let partial = [src];
            let fold = Fold { ranks: plan.size, ..Fold::new(reduction, sources, &partial, stride) };
            // SAFETY: between the two meetings the areas are the leader's.
            unsafe { meetings.fold(fold) }?;
        }
        let block = blocks.per_leader() * span.len;
        let dst = route.area(Area::Output);
        let leaders = Plan { pattern, block, src, dst, ..route.leaders_plan() };
        // SAFETY: between the two meetings the areas are the leader's, and every leader has the same pattern and window.
        unsafe { route.among_leaders(nccl, &leaders, meetings.turn) }?;
        if plan.pattern.scan.is_some() {
            let in_rank_order = (0..plan.size).map(|from| CopyPiece {
                src: self.block(Area::Output, blocks.output(from, plan.rank)),
                dst: self.block(Area::Partial, from),
                bytes: span.len,
            });
            // SAFETY: between the two meetings the areas are the leader's.
            unsafe { meetings.copy(in_rank_order) }?;
        }
        if self.is_last() {
            // SAFETY: this is the leader, between the two meetings of every leader's last window.
            unsafe { self.reduce_failures(nccl, meetings.turn) }?;
        }
        Ok(())
    }

    /// Enqueues finding out whether the ranks of any GPU have given up.
    ///
    /// # Safety
    /// This rank is its GPU's leader, between the window's two meetings, and every other leader does the same.
    unsafe fn reduce_failures(&self, nccl: &Nccl, turn: &Turn) -> Result<()> {
        let route = self.route;
        let word = route.area(Area::Spoiled);
        let own = CopyPiece { src: route.slabs.failure_word(), dst: word, bytes: SPOILED_BYTES };
        let pattern = Pattern::all_reduce(Reduction::new(ElementType::U32, Op::Max)?);
        let plan =
            Plan { pattern, block: SPOILED_BYTES, src: word, dst: word, ..route.leaders_plan() };
        // The copy has no guard, since it must run after a failure too.
        // SAFETY: the slabs keep both words, the second is the leader's for now, and a turn's stream is live.
        unsafe { copy_pieces(turn.device, std::iter::once(own), turn.stream()) }?;
        // SAFETY: the slabs keep the word, and the caller has every leader pass this plan.
        unsafe { route.among_leaders(nccl, &plan, turn) }
    }

    /// Enqueues step 4, after the meeting.
    ///
    /// # Safety
    /// The plan's destination stays valid until the work is over, and the leader has filled the areas and is not using them.
    unsafe fn copy_out(&self, meetings: &Meetings) -> Result<()> {
        let Self { route, plan, blocks, span } = *self;
        let scan = plan.pattern.scan.and(plan.pattern.fold);
        if plan.receives()
            && let Some(reduction) = scan
        {
            let first = route.area(Area::Partial);
            let count = plan.operands(plan.rank);
            let sources = Sources::Strided { first, stride: span.len, count };
            let result = [plan.dst_at(span)];
            // SAFETY: the caller keeps the destination, and the partial has every rank's block.
            unsafe { meetings.fold(Fold::new(reduction, sources, &result, span.len)) }?;
        }
        // A scan has just written its result, so it copies nothing.
        let copied_blocks =
            if plan.receives() && scan.is_none() { plan.incoming_blocks() } else { 0 };
        let incoming = plan.senders().take(copied_blocks).map(|from| {
            let piece = plan.incoming(from).clip(span);
            let src = self.block(Area::Output, blocks.output(from, plan.rank));
            CopyPiece { src, dst: plan.dst_at(piece), bytes: piece.len }
        });
        let spoiled = CopyPiece {
            src: route.area(Area::Spoiled),
            dst: meetings.turn.spoiled_word(),
            bytes: SPOILED_BYTES,
        };
        // SAFETY: the caller keeps the destination, the watch keeps its word, and the leader has filled the areas.
        unsafe { meetings.copy(incoming.chain(self.is_last().then_some(spoiled))) }
    }
}
