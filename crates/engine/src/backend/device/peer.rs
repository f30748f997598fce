//! Collectives whose ranks meet in their streams: the `peer` route, and enqueued calls on `ipc`.
//!
//! | algorithm | for | steps |
//! |---|---|---|
//! | short | kernels that meet | one kernel copies to its slab, meets, and folds or copies from all slabs |
//! | in place | long arrays of threads on one GPU | meet; each rank works on its share of the arrays themselves; meet |
//! | windows | the rest | for each window: copy to the slab; meet; fold or copy from all slabs |
//!
//! Windows use two *halves* of a slab in turn. A rank writes a half only after a meeting, to which every peer came
//! having read what was there. Between GPUs, a fold that all ranks get is shared, so that each byte crosses twice and
//! not `P` times; on one GPU the second meeting would cost more.

use std::ptr::{null, null_mut};
use std::sync::Arc;

use allcomm_device::Device;
use allcomm_device::kernel::{Fold, MAX_LISTED, Payload, Piece, SHORT, Sources};
use allcomm_fallback::HostCollectives;
use allcomm_types::plan::{Pattern, Plan, Span};
use allcomm_types::{Reduction, Result};

use super::meetings::Meetings;
use super::signals::Signals;
use super::slabs::Slabs;
use crate::backend::pairwise::scratch_size;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;

/// The bytes of a half. Between processes a window costs every rank a turn on the GPU, about 140 us.
const HALF: usize = 16 << 20;

/// The bytes of all of a rank's outboxes for one meeting. On 8 ranks a face of 1 MiB takes one round.
const OUTBOXES: usize = 8 << 20;

/// The most elements that a short call reads. One block takes about as long for them as two more launches do.
const SHORT_READS: usize = 32 << 10;

/// A slab's scratch is two *outboxes* for each peer, for halos, and then the halves.
#[derive(Debug)]
pub(crate) struct Peer {
    pub slabs: Arc<Slabs>,
    /// The bytes of one.
    pub outbox: usize,
    /// Zero where long arrays are used in place.
    half: usize,
    /// The half to write next.
    parity: usize,
    /// What this rank tells each other, and what it is told: a block's source, and a destination.
    addresses: [Vec<[usize; 2]>; 2],
}

impl Peer {
    /// Collective, for all ranks.
    pub fn set_up(team: Team, device: &Device, share_gpu: bool) -> Outcome<Self> {
        let size = team.comm().size();
        let chunk = team.member.settings.chunk_size;
        let outbox = scratch_size(chunk.unwrap_or(OUTBOXES), size) / size;
        let is_in_place = share_gpu && team.comm().ranks_are_threads();
        let half = if is_in_place { 0 } else { scratch_size(chunk.unwrap_or(HALF), size) };
        let peers = (Vec::from_iter(0..size), share_gpu);
        let slabs = Arc::new(Slabs::set_up(team, device, peers, 2 * (size * outbox + half))?);
        Ok(Self { slabs, outbox, half, parity: 0, addresses: [(); 2].map(|()| vec![[0; 2]; size]) })
    }

    /// The first of the two in which `owner` puts cells for `peer`.
    pub fn outbox_of(&self, owner: usize, peer: usize) -> *mut u8 {
        self.slabs.scratch(owner, 2 * peer * self.outbox)
    }

    /// # Safety
    /// `plan` is valid until its work is over, and all ranks pass matching ones.
    pub unsafe fn enqueue(
        &mut self,
        plan: &Plan,
        work: &mut Meetings,
        host: &mut impl HostCollectives,
    ) -> Result<()> {
        let all = self.slabs.all();
        let by_kernels = matches!(self.slabs.signals, Signals::Kernels(_));
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(payload) = short(plan, work.team).filter(|_| by_kernels) {
                return work.end(all, payload);
            }
            if self.half == 0 {
                self.in_place(plan, work, host)?;
            } else {
                // The last meeting frees both halves, so each call and each replay can start with the same.
                self.parity = if by_kernels { 0 } else { self.parity };
                let width = self.half / plan.outgoing_blocks();
                plan.windows(width).try_for_each(|window| self.window(plan, window, work))?;
            }
            work.end(all, Payload::NONE)
        }
    }

    /// A graph holds the peers' addresses too. Its headers are its own, so it gets past the first meeting only with the
    /// graphs that were captured beside it, and those keep the arrays.
    unsafe fn in_place(
        &mut self,
        plan: &Plan,
        work: &mut Meetings,
        host: &mut impl HostCollectives,
    ) -> Result<()> {
        let [ours, theirs] = &mut self.addresses;
        for (to, addresses) in ours.iter_mut().enumerate() {
            let src = if plan.sends() { plan.src_at(plan.outgoing(to)) } else { null() };
            *addresses = [src as usize, plan.dst as usize];
        }
        let src = ours.as_ptr().cast();
        let dst = theirs.as_mut_ptr().cast();
        let block = size_of::<[usize; 2]>();
        let pattern = Pattern::ALL_TO_ALL;
        // SAFETY: both lists have an entry for each rank. Between the two meetings, all ranks' arrays are the call's.
        unsafe {
            host.run(&Plan { pattern, src, dst, block, ..Plan::empty(plan.rank, plan.size) })?;
            work.meet(self.slabs.all())?;
            let source = |from: usize| theirs[from][0] as *const u8;
            let whole = Span { at: 0, len: plan.block };
            match plan.pattern.common_fold() {
                Some(reduction) => {
                    let share = whole.share(plan.rank, plan.size);
                    let mut destinations = [null_mut(); MAX_LISTED];
                    for (destination, to) in destinations.iter_mut().zip(plan.receivers()) {
                        *destination = (theirs[to][1] + share.at) as *mut u8;
                    }
                    let source = |from| source(from).wrapping_add(share.at);
                    fold(
                        work,
                        reduction,
                        (0..plan.size).map(source),
                        &destinations[..plan.receivers().len()],
                        share.len,
                    )
                }
                None => receive(plan, whole, source, work),
            }
        }
    }

    /// Where each rank's next half starts.
    fn next_half(&mut self) -> impl Fn(usize, usize) -> *mut u8 + use<> {
        let slabs = self.slabs.clone();
        let start = 2 * self.slabs.ranks.len() * self.outbox;
        let start = start + self.parity * self.half;
        self.parity ^= 1;
        move |rank, at| slabs.scratch(rank, start + at)
    }

    unsafe fn window(&mut self, plan: &Plan, window: Span, work: &mut Meetings) -> Result<()> {
        let half = self.next_half();
        let all = self.slabs.all();
        let me = plan.rank;
        let outgoing = (0..plan.outgoing_blocks()).filter(|_| plan.sends()).map(|to| {
            let piece = plan.outgoing(to).clip(window);
            Piece { src: plan.src_at(piece), dst: half(me, to * window.len), bytes: piece.len }
        });
        // SAFETY: the window was cut to fit a half, and the meetings order the ranks' uses of those.
        unsafe {
            work.copy(outgoing)?;
            work.meet(all)?;
            let Some(reduction) = plan.pattern.common_fold().filter(|_| !self.slabs.share_gpu)
            else {
                let source = |from| half(from, plan.outgoing_index(me) * window.len).cast_const();
                return receive(plan, window, source, work);
            };
            let results = self.next_half();
            let share = |rank| Span { at: 0, ..window }.share(rank, plan.size);
            let source = |from| half(from, share(me).at).cast_const();
            fold(work, reduction, (0..plan.size).map(source), &[results(me, 0)], share(me).len)?;
            work.meet(all)?;
            work.copy((0..plan.size).filter(|_| plan.receives()).map(|from| Piece {
                src: results(from, 0),
                dst: plan.dst.wrapping_add(window.at + share(from).at),
                bytes: share(from).len,
            }))
        }
    }
}

/// The plan as the payload of one meeting, if it is short. All ranks decide alike.
fn short(plan: &Plan, team: Team) -> Option<Payload> {
    let fold = plan.pattern.fold;
    let sent = plan.outgoing_blocks() * plan.block;
    let reads = plan.senders().len() * plan.block / fold.map_or(8, |fold| fold.element().size());
    let most = team.member.settings.chunk_size.unwrap_or(SHORT).min(SHORT);
    (plan.varying.is_none() && sent <= most && reads <= SHORT_READS).then(|| Payload {
        src: plan.src,
        dst: plan.dst,
        sent: if plan.sends() { sent as u32 } else { 0 },
        skip: (plan.outgoing_index(plan.rank) * plan.block) as u32,
        block: plan.block as u32,
        first_sender: plan.senders().start as u32,
        senders: if plan.receives() {
            plan.senders().len().min(plan.operands(plan.rank)) as u32
        } else {
            0
        },
        element: fold.map_or(0, |fold| fold.element() as u32),
        op: fold.map_or(0, |fold| fold.op() as u32),
        is_present: true,
        folds: fold.is_some(),
    })
}

/// Enqueues the fold of so many `bytes` at each of the `operands`.
unsafe fn fold(
    work: &Meetings,
    reduction: Reduction,
    operands: impl ExactSizeIterator<Item = *const u8>,
    destinations: &[*mut u8],
    bytes: usize,
) -> Result<()> {
    let size = operands.len();
    let mut sources = [null(); MAX_LISTED];
    sources.iter_mut().zip(operands).for_each(|(source, operand)| *source = operand);
    // SAFETY: the callers vouch for the addresses.
    unsafe {
        work.fold(Fold::new(reduction, Sources::Listed(&sources[..size]), destinations, bytes))
    }
}

/// Enqueues the writing of a `window` of this rank's result, whose pieces are at each sender's `source`.
unsafe fn receive(
    plan: &Plan,
    window: Span,
    source: impl Fn(usize) -> *const u8,
    work: &Meetings,
) -> Result<()> {
    let piece = |from| {
        let piece = plan.incoming(from).clip(window);
        Piece { src: source(from), dst: plan.dst_at(piece), bytes: piece.len }
    };
    // SAFETY: the callers vouch for the sources, and the pieces lie in the destination.
    unsafe {
        match plan.pattern.fold {
            _ if !plan.receives() => Ok(()),
            Some(reduction) => fold(
                work,
                reduction,
                (0..plan.operands(plan.rank)).map(&source),
                &[piece(0).dst],
                window.len,
            ),
            None => work.copy(plan.senders().map(piece)),
        }
    }
}
