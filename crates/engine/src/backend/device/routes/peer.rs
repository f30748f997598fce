//! Collectives whose ranks meet in their streams: the `peer` route, and enqueued calls on `ipc`.
//!
//! | algorithm | for | steps |
//! |---|---|---|
//! | short | kernels that meet | one kernel copies to its slab, meets, and folds or copies from all slabs |
//! | direct | long arrays of threads on one GPU | meet; each rank works on its share of the arrays themselves; meet |
//! | windows | the rest | for each window: copy to the slab; meet; fold or copy from all slabs |
//!
//! A *window* is as much of each block as fits in the slab. A slab's scratch memory holds the outboxes, and behind them two
//! *halves*, which the windows use in turn. A rank writes a half only after a meeting, to which every peer came having read
//! what was there.
//!
//! Between GPUs, a fold that all ranks get is shared: each rank folds one part, and the others copy that. So each byte crosses
//! twice, and not `P` times. On one GPU the second meeting would cost more than it saves.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use allcomm_device::Device;
use allcomm_device::kernel::{CopyPiece, Fold, MAX_LISTED, SHORT, ShortCall, Sources};
use allcomm_fallback::HostCollectives;
use allcomm_types::plan::{Pattern, Plan, Span};
use allcomm_types::{Reduction, Result};

use super::host_rounds::HostRounds;
use super::interface::{DeviceBackend, Replays, StreamCall};
use crate::backend::device::outboxes::Outboxes;
use crate::backend::device::pairs::PairPath;
use crate::backend::device::shared::slabs::{PeersOn, Slabs};
use crate::backend::device::streams::meetings::Meetings;
use crate::backend::device::streams::turn::Turn;
use crate::backend::host::routes::Host;
use crate::backend::pairwise::scratch_size;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;

/// The bytes of a half. Between processes a window costs every rank a time slice of the GPU, about 140 us.
const HALF: usize = 16 << 20;

/// The bytes of all of a rank's outboxes for one meeting. On 8 ranks a face of 1 MiB takes one round.
const OUTBOXES: usize = 8 << 20;

/// The most elements that a short call reads. One block takes about as long for them as two more launches do.
const SHORT_READS: usize = 32 << 10;

/// The bytes that count as one such element in a call that only copies.
const COPIED_ELEMENT: usize = 8;

#[derive(Debug)]
pub(super) struct PeerRoute {
    slabs: Arc<Slabs>,
    outboxes: Outboxes,
    long_calls: LongCalls,
}

/// The algorithm for the calls that are not short.
#[derive(Debug)]
enum LongCalls {
    Direct(Direct),
    ByWindows(DoubleBuffer),
}

impl PeerRoute {
    /// Collective. All ranks are each other's peers.
    pub fn set_up(team: Team, device: &Device, peers_on: PeersOn) -> Outcome<Self> {
        let ranks = team.comm().size();
        let chunk = team.member.settings.chunk_size;
        let outbox_size = scratch_size(chunk.unwrap_or(OUTBOXES), ranks) / ranks;
        let mut scratch = Outboxes::extent(ranks, outbox_size);
        let long_calls = if peers_on == PeersOn::OneGpu && team.comm().ranks_are_threads() {
            LongCalls::Direct(Direct::new(ranks))
        } else {
            let double_buffer = DoubleBuffer {
                start: scratch,
                size: scratch_size(chunk.unwrap_or(HALF), ranks),
                next: 0,
            };
            scratch += 2 * double_buffer.size;
            LongCalls::ByWindows(double_buffer)
        };
        let slabs =
            Arc::new(Slabs::set_up(team, device, Vec::from_iter(0..ranks), peers_on, scratch)?);
        Ok(Self { outboxes: Outboxes::new(slabs.clone(), outbox_size), slabs, long_calls })
    }
}

impl DeviceBackend for PeerRoute {
    unsafe fn enqueue(
        &mut self,
        turn: &mut Turn,
        host: &mut Host,
        work: &StreamCall,
    ) -> Result<()> {
        let plan = work.plan;
        let team = turn.team;
        let all = self.slabs.all_peers();
        let mut meetings = Meetings::new(turn, &self.slabs, &work.call, work.launch);
        if let Some(read) = work.reader {
            meetings.meet(all)?;
            read(meetings.turn.device, meetings.turn.stream(), meetings.guard())?;
            return meetings.end(all);
        }
        if self.slabs.signals.are_kernels()
            && let Some(payload) = short_payload(plan, team)
        {
            // SAFETY: the payload's memory is the plan's arrays, which the caller keeps.
            return unsafe { meetings.end_with(all, payload) };
        }
        // SAFETY: the caller keeps the arrays, and has matching plans.
        unsafe {
            match &mut self.long_calls {
                LongCalls::Direct(direct) => direct.enqueue(plan, &mut meetings, host)?,
                LongCalls::ByWindows(double_buffer) => {
                    double_buffer.enqueue(plan, &mut meetings)?;
                }
            }
        }
        meetings.end(all)
    }

    fn lets_kernels_read_peers(&self) -> bool {
        matches!(self.long_calls, LongCalls::Direct(_))
    }

    fn replays(&self) -> Replays {
        Replays::WithQueuePerRank
    }

    fn pair_path(&self) -> PairPath<'_> {
        PairPath::Outboxes(&self.outboxes)
    }

    fn slabs(&self) -> Option<&Arc<Slabs>> {
        Some(&self.slabs)
    }
}

/// The plan as the payload of one meeting, if it is short. All ranks decide alike.
fn short_payload(plan: &Plan, team: Team) -> Option<ShortCall> {
    let fold = plan.pattern.fold;
    let sent = plan.outgoing_blocks() * plan.block;
    let element_size = fold.map_or(COPIED_ELEMENT, |fold| fold.element().size());
    let reads = plan.senders().len() * plan.block / element_size;
    let most_sent = team.member.settings.chunk_size.unwrap_or(SHORT).min(SHORT);
    if plan.varying.is_some() || sent > most_sent || reads > SHORT_READS {
        return None;
    }
    let senders = plan.senders().len().min(plan.operands(plan.rank));
    Some(ShortCall {
        src: plan.src,
        dst: plan.dst,
        sent: if plan.sends() { sent as u32 } else { 0 },
        skip: (plan.outgoing_index(plan.rank) * plan.block) as u32,
        block: plan.block as u32,
        first_sender: plan.senders().start as u32,
        senders: if plan.receives() { senders as u32 } else { 0 },
        element: fold.map_or(0, |fold| fold.element() as u32),
        op: fold.map_or(0, |fold| fold.op() as u32),
        is_present: true,
        folds: fold.is_some(),
    })
}

/// What one rank tells another, so that the other's kernels can use its arrays.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
struct ArrayAddresses {
    /// The address of the block that it sends to the other.
    block: usize,
    /// The address of its destination.
    dst: usize,
}

/// The algorithm for threads on one GPU, whose kernels can use each other's arrays.
#[derive(Debug)]
struct Direct {
    /// What this rank tells each rank.
    told: Vec<ArrayAddresses>,
    /// What each rank has told this one.
    heard: Vec<ArrayAddresses>,
}

impl Direct {
    fn new(ranks: usize) -> Self {
        let blank = vec![ArrayAddresses::default(); ranks];
        Self { told: blank.clone(), heard: blank }
    }

    /// Enqueues all but the call's last meeting, which keeps each rank's arrays until the others have left them.
    ///
    /// A graph holds the peers' addresses too. Its headers are its own, so it gets past the first meeting only with the
    /// graphs that were captured beside it, and those keep the arrays.
    ///
    /// # Safety
    /// The arrays of `plan` stay valid until its work is over, and all ranks pass matching plans.
    unsafe fn enqueue(
        &mut self,
        plan: &Plan,
        meetings: &mut Meetings,
        host: &mut Host,
    ) -> Result<()> {
        for (to, addresses) in self.told.iter_mut().enumerate() {
            let block = if plan.sends() { plan.src_at(plan.outgoing(to)) } else { null() };
            *addresses = ArrayAddresses { block: block as usize, dst: plan.dst as usize };
        }
        let swap = Plan {
            pattern: Pattern::ALL_TO_ALL,
            src: self.told.as_ptr().cast(),
            dst: self.heard.as_mut_ptr().cast(),
            block: size_of::<ArrayAddresses>(),
            ..Plan::empty(plan.rank, plan.size)
        };
        // SAFETY: on every rank, both lists have an entry for each rank.
        unsafe { HostRounds::new(meetings.turn.team, host).run(&swap) }?;
        meetings.meet(meetings.slabs.all_peers())?;

        let block_of = |from: usize| self.heard[from].block as *const u8;
        let whole = Span { at: 0, len: plan.block };
        let Some(reduction) = plan.pattern.common_fold() else {
            // SAFETY: between this meeting and the last, every rank's arrays are the call's.
            return unsafe { receive(meetings, plan, whole, block_of) };
        };
        let share = whole.share(plan.rank, plan.size);
        let mut destinations = [null_mut(); MAX_LISTED];
        for (destination, to) in destinations.iter_mut().zip(plan.receivers()) {
            *destination = (self.heard[to].dst + share.at) as *mut u8;
        }
        let destinations = &destinations[..plan.receivers().len()];
        let operands = (0..plan.size).map(|from| block_of(from).wrapping_add(share.at));
        // SAFETY: between this meeting and the last, every rank's arrays are the call's, and the ranks' shares are disjoint.
        unsafe { fold(meetings, reduction, operands, destinations, share.len) }
    }
}

/// The algorithm that goes by windows, through the two halves of each slab.
#[derive(Debug)]
struct DoubleBuffer {
    /// Where the first half starts in a slab's scratch memory.
    start: usize,
    /// The bytes of one half.
    size: usize,
    /// The half to write next: 0 or 1.
    next: usize,
}

impl DoubleBuffer {
    /// Enqueues all but the call's last meeting.
    ///
    /// # Safety
    /// The arrays of `plan` stay valid until its work is over, and all ranks pass matching plans.
    unsafe fn enqueue(&mut self, plan: &Plan, meetings: &mut Meetings) -> Result<()> {
        // Where kernels meet, the last meeting frees both halves. So each call and each replay can start with the same.
        if meetings.slabs.signals.are_kernels() {
            self.next = 0;
        }
        for window in plan.windows(self.size / plan.outgoing_blocks()) {
            // SAFETY: the caller keeps the arrays and has matching plans, and the window was cut to fit.
            unsafe { self.enqueue_window(plan, window, meetings) }?;
        }
        Ok(())
    }

    /// Returns where the next half starts in each slab's scratch memory.
    fn take_next(&mut self) -> usize {
        let start = self.start + self.next * self.size;
        self.next ^= 1;
        start
    }

    /// # Safety
    /// The arrays of `plan` stay valid until its work is over, and all ranks pass matching plans. The `window` of each of the
    /// outgoing blocks, side by side, fits in a half.
    unsafe fn enqueue_window(
        &mut self,
        plan: &Plan,
        window: Span,
        meetings: &mut Meetings,
    ) -> Result<()> {
        let slabs = meetings.slabs;
        let inputs = self.take_next();
        let input = |rank, offset| slabs.scratch(rank, inputs + offset);
        if plan.sends() {
            let outgoing = (0..plan.outgoing_blocks()).map(|to| {
                let piece = plan.outgoing(to).clip(window);
                CopyPiece {
                    src: plan.src_at(piece),
                    dst: input(plan.rank, to * window.len),
                    bytes: piece.len,
                }
            });
            // SAFETY: the caller keeps the source, the pieces fit in the half, and the peers left that before the last meeting.
            unsafe { meetings.copy(outgoing) }?;
        }
        meetings.meet(slabs.all_peers())?;

        let shared_fold = match slabs.peers_on {
            PeersOn::SeveralGpus => plan.pattern.common_fold(),
            PeersOn::OneGpu => None,
        };
        let Some(reduction) = shared_fold else {
            let own_block = plan.outgoing_index(plan.rank) * window.len;
            // SAFETY: the caller keeps the destination, and the peers have filled their halves before the meeting.
            return unsafe {
                receive(meetings, plan, window, |from| input(from, own_block).cast_const())
            };
        };

        let results = self.take_next();
        let share_of = |rank| Span { at: 0, ..window }.share(rank, plan.size);
        let share = share_of(plan.rank);
        let operands = (0..plan.size).map(|from| input(from, share.at).cast_const());
        // SAFETY: the peers have filled one half before the meeting, and had left this rank's other half by then.
        unsafe {
            fold(meetings, reduction, operands, &[slabs.scratch(plan.rank, results)], share.len)
        }?;
        meetings.meet(slabs.all_peers())?;
        if !plan.receives() {
            return Ok(());
        }
        let shares = (0..plan.size).map(|from| CopyPiece {
            src: slabs.scratch(from, results),
            dst: plan.dst.wrapping_add(window.at + share_of(from).at),
            bytes: share_of(from).len,
        });
        // SAFETY: the caller keeps the destination, and the peers have folded their shares before the meeting.
        unsafe { meetings.copy(shares) }
    }
}

/// Enqueues the fold of the `operands` into each of the `destinations`.
///
/// # Safety
/// Each of those addresses holds so many `bytes`, which stay valid, and free of conflicting access, until the fold is over.
unsafe fn fold(
    meetings: &Meetings,
    reduction: Reduction,
    operands: impl ExactSizeIterator<Item = *const u8>,
    destinations: &[*mut u8],
    bytes: usize,
) -> Result<()> {
    let count = operands.len();
    let mut sources = [null(); MAX_LISTED];
    for (source, operand) in sources.iter_mut().zip(operands) {
        *source = operand;
    }
    let fold = Fold::new(reduction, Sources::Listed(&sources[..count]), destinations, bytes);
    // SAFETY: the caller keeps the sources and the destinations until the fold is over.
    unsafe { meetings.fold(fold) }
}

/// Enqueues the writing of a `window` of this rank's result, if it has one.
///
/// # Safety
/// `source_of` gives the address of that window of each sender's block for this rank. Those, and the plan's destination,
/// stay valid and free of conflicting access until the work is over.
unsafe fn receive(
    meetings: &Meetings,
    plan: &Plan,
    window: Span,
    source_of: impl Fn(usize) -> *const u8,
) -> Result<()> {
    if !plan.receives() {
        return Ok(());
    }
    let place_of = |from| plan.incoming(from).clip(window);
    if let Some(reduction) = plan.pattern.fold {
        let operands = (0..plan.operands(plan.rank)).map(source_of);
        // SAFETY: the caller keeps the sources, and the destination in which the window lies.
        return unsafe {
            fold(meetings, reduction, operands, &[plan.dst_at(place_of(0))], window.len)
        };
    }
    let pieces = plan.senders().map(|from| {
        let place = place_of(from);
        CopyPiece { src: source_of(from), dst: plan.dst_at(place), bytes: place.len }
    });
    // SAFETY: the caller keeps the sources, and the destination in which the pieces lie.
    unsafe { meetings.copy(pieces) }
}
