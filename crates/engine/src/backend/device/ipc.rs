//! Blocking calls on the `ipc` route, for ranks that all share one GPU: rank 0, the *leader*, maps the others' arrays and
//! does all the work. Processes take turns on a GPU, so the fewer touch it the better.
//!
//! After the agreement the ranks gather *buffer descriptors*, which say where their buffers are. The leader runs the
//! kernels and waits for them, and the ranks meet again.
//!
//! A buffer that is not in one of our slabs can't be mapped. Its rank copies it through a scratch slab,
//! a window at a time, and each window then takes two meetings. Each such copy costs a turn on the GPU, and one to the host doesn't,
//! so short calls with such buffers are left to `staged`.
//!
//! Threads need no mappings: the leader uses their arrays where they are.
//!
//! The leader keeps its mappings, and a rank keeps a reference to each slab that it has named. Once the
//! slab's owner has let go of it, the rank's next descriptor says so, the leader unmaps it, and the rank lets go.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use allcomm_device::driver::{Direction, IpcHandle};
use allcomm_device::kernel::{Fold, Kernel, Sources};
use allcomm_device::{Device, Mapping, Slab, SlabRef, Stream};
use allcomm_fallback::HostCollectives;
use allcomm_shm::AddressSpace;
use allcomm_types::plan::{Plan, Span};
use allcomm_types::trace::{self, Phase};
use allcomm_types::{ElementType, ErrorKind, Op, Reduction, Result};
use bytemuck::{Pod, Zeroable};

use super::staged::Rounds;
use crate::backend::pairwise;
use crate::backend::segments::share_among_threads;
use crate::model::config::DeviceRoute;
use crate::model::outcome::Outcome;
use crate::model::route::IPC_RANKS;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Awaited;
use crate::sys::exit::abort;

const LEADER: usize = 0;

/// The bytes of scratch in each direction. A window costs every rank a turn on the GPU, about 140 us.
const CHUNK: usize = 16 << 20;

/// The same in a second scratch slab, which a rank allocates at its first call that the other would cut into windows.
const WIDE_CHUNK: usize = 64 << 20;

/// Up to this many bytes, going through the host is quicker than through the scratch.
const QUICKER_STAGED: usize = 1 << 20;

/// How long a rank whose meeting has failed waits to hear that the leader's has too.
const LEADER_FOLLOWS: Duration = Duration::from_secs(5);

/// The values of [`SlabAddress::slab`] that are no slab's id.
const IN_SCRATCH: u64 = 0;
const IN_WIDE_SCRATCH: u64 = u64::MAX - 1;
const AT_ADDRESS: u64 = u64::MAX;

/// Where a buffer is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SlabAddress {
    slab: u64,
    /// Within the slab, or the leader's own address.
    offset: usize,
    handle: IpcHandle,
}

impl SlabAddress {
    fn is_copied(&self) -> bool {
        matches!(self.slab, IN_SCRATCH | IN_WIDE_SCRATCH)
    }
}

/// Followed, if blocks vary, by a span for each rank in the source and then in the destination.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Descriptor {
    /// The source and the destination, which are *sides* 0 and 1.
    locations: [SlabAddress; 2],
    /// Slabs to unmap, or zeros.
    retired: [u64; 4],
}

const WORDS: usize = size_of::<Descriptor>() / size_of::<usize>();

#[derive(Debug)]
pub(crate) struct Ipc {
    stream: Stream,
    threads: Option<Arc<AddressSpace>>,
    /// Half for each side. The leader needs none.
    scratch: Option<Slab>,
    wide_scratch: Option<Slab>,
    half: usize,
    /// Whether the settings leave the route, and the width of a window, to us.
    pub may_stage: bool,
    may_widen: bool,
    held_slabs: Vec<SlabRef>,
    /// On the leader: by rank and slab.
    mappings: HashMap<(usize, u64), Mapping>,
    /// Every rank's descriptor and spans, and on the leader where each side of each rank starts.
    descriptors: Vec<usize>,
    starts: Vec<[usize; 2]>,
}

impl Ipc {
    /// Mapping the scratch slabs shows whether IPC works here at all.
    pub fn set_up(team: Team, device: &Device) -> Outcome<Self> {
        let half = pairwise::scratch_size(
            team.member.settings.chunk_size.unwrap_or(CHUNK),
            team.comm().size(),
        );
        let threads = share_among_threads(team, "ipc", || AddressSpace::new(1))?;
        let leads = team.comm().rank == LEADER;
        let maps = threads.is_none();
        let begin = || {
            if leads {
                device.driver().load_kernels()?;
            }
            let scratch = (maps && !leads).then(|| Slab::new(device, 2 * half)).transpose()?;
            let handle = scratch.as_ref().map_or(Ok([0; _]), |scratch| scratch.handle())?;
            let (held_slabs, mappings, descriptors, starts) = Default::default();
            let stream = device.new_stream()?;
            let settings = &team.member.settings;
            let ipc = Self {
                wide_scratch: None,
                may_stage: settings.device_route == DeviceRoute::Auto,
                may_widen: settings.chunk_size.is_none(),
                stream,
                threads,
                scratch,
                half,
                held_slabs,
                mappings,
                descriptors,
                starts,
            };
            Ok((ipc, handle))
        };
        let (mut ipc, handle): (_, IpcHandle) = team.confirm(begin())?;
        let handles = team.all_gather(handle)?;
        let others =
            handles.iter().enumerate().filter(|&(rank, _)| maps && leads && rank != LEADER);
        let mapped =
            others.map(|(rank, handle)| Ok(((rank, IN_SCRATCH), Mapping::open(device, handle)?)));
        ipc.mappings = team.confirm(mapped.collect())?;
        Ok(ipc)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().chain(&self.wide_scratch).map(|scratch| scratch.size()).sum()
    }

    /// Comes before an `orderly` close notice, after which the others may free what is mapped here. Unmapping
    /// waits for the GPU, so after a failure the memory is leaked instead.
    pub fn unmap(&mut self, orderly: bool) {
        if orderly {
            self.mappings.clear();
        } else {
            std::mem::forget((
                take(&mut self.mappings),
                take(&mut self.held_slabs),
                [self.scratch.take(), self.wide_scratch.take()],
            ));
        }
    }

    /// Returns `false`, on all ranks and before anything is written, for a call that is left to `staged`.
    ///
    /// # Safety
    /// `plan` is valid, no work on its buffers is pending, and all ranks pass matching plans.
    pub unsafe fn run(&mut self, plan: &Plan, host: &mut Rounds) -> Result<bool> {
        if plan.block == 0 {
            return Ok(true);
        }
        let blocks = plan.outgoing_blocks().max(plan.incoming_blocks());
        let bytes = blocks.saturating_mul(plan.block);
        let descriptor = self.write_descriptor(plan, bytes);
        let stride = self.descriptors.len() / plan.size;
        let meeting = Plan::empty(plan.rank, plan.size);
        let all = self.descriptors.as_mut_ptr();
        let src = all.wrapping_add(plan.rank * stride).cast();
        let block = stride * size_of::<usize>();
        // SAFETY: the caller's promise. The descriptors are gathered in place, the leader works only between
        // two meetings, and a rank touches its scratch only outside them.
        unsafe {
            let gather = Plan { src, dst: all.cast(), block, ..meeting };
            self.meet(&gather, host)?;
            let places = (0..plan.size).flat_map(|rank| self.descriptor(plan, rank).locations);
            let room = places.filter(SlabAddress::is_copied).map(|it| self.room(&it)).min();
            let copies = room.is_some();
            let retires =
                || (0..plan.size).any(|rank| self.descriptor(plan, rank).retired != [0; 4]);
            if copies && self.may_stage && bytes <= QUICKER_STAGED && !retires() {
                return Ok(false);
            }
            if plan.rank == LEADER {
                self.map(plan)?;
            }
            for window in plan.windows(room.map_or(plan.block, |room| room / blocks / 64 * 64)) {
                if copies {
                    self.drained(self.copy_side(plan, &descriptor, 0, window))?;
                    self.meet(&meeting, host)?;
                }
                if plan.rank == LEADER {
                    let folds = plan.pattern.fold.is_some();
                    let _timer =
                        trace::Timer::of(if folds { Phase::Reduction } else { Phase::Copies });
                    let visit = self.threads.as_ref().map(|space| space.visit(LEADER));
                    if matches!(visit, Some(None)) {
                        // A thread has given up, and the wait finds out why.
                        return host.waiter.until(Awaited::Unknown, || Ok(false)).map(|()| true);
                    }
                    self.drained(self.launch(plan, window))?;
                }
                self.meet(&meeting, host)?;
                if descriptor.locations[1].is_copied() {
                    self.drained(self.copy_side(plan, &descriptor, 1, window))?;
                }
            }
        }
        self.held_slabs.retain(|slab| !descriptor.retired.contains(&slab.id()));
        Ok(true)
    }

    /// The bytes for each side in the scratch that a copied buffer names.
    fn room(&self, place: &SlabAddress) -> usize {
        if place.slab == IN_SCRATCH { self.half } else { WIDE_CHUNK }
    }

    /// Where a side of so many `bytes` is copied to. Without memory for the wide scratch, the other one serves.
    fn scratch_for(&mut self, side: usize, bytes: usize) -> SlabAddress {
        let is_long = bytes > self.half;
        if is_long && take(&mut self.may_widen) {
            self.wide_scratch = Slab::new(self.stream.device(), 2 * WIDE_CHUNK).ok();
        }
        match self.wide_scratch.as_ref().filter(|_| is_long).and_then(|it| it.handle().ok()) {
            Some(handle) => {
                SlabAddress { slab: IN_WIDE_SCRATCH, offset: side * WIDE_CHUNK, handle }
            }
            None => SlabAddress { slab: IN_SCRATCH, offset: side * self.half, handle: [0; _] },
        }
    }

    /// An error is passed on only once the leader can no longer write this rank's array.
    ///
    /// # Safety
    /// As for [`HostCollectives::run`].
    unsafe fn meet(&self, plan: &Plan, host: &mut Rounds) -> Result<()> {
        // SAFETY: the caller's promise.
        let Err(error) = (unsafe { host.run(plan) }) else { return Ok(()) };
        host.waiter.member().fail(&error);
        let is_gone = error.ranks() == [LEADER] && error.kind() == ErrorKind::PeerLeft;
        match &self.threads {
            Some(space) => space.close(),
            None if plan.rank == LEADER
                || is_gone
                || host.waiter.hears_from(LEADER, LEADER_FOLLOWS) => {}
            None => abort(
                1,
                &format!("{error:?}; rank {LEADER} holds this rank's array, so the job ends"),
            ),
        }
        Err(error)
    }

    /// Waits for the stream, whatever became of enqueuing.
    fn drained(&self, enqueued: Result<()>) -> Result<()> {
        enqueued.and(self.stream.synchronize())
    }

    fn write_descriptor(&mut self, plan: &Plan, bytes: usize) -> Descriptor {
        let mut descriptor = Descriptor::zeroed();
        let retired = self.held_slabs.iter().filter(|slab| slab.is_retired());
        descriptor.retired.iter_mut().zip(retired).for_each(|(id, slab)| *id = slab.id());
        let stride = WORDS + if plan.varying.is_some() { 4 * plan.size } else { 0 };
        self.descriptors.resize(plan.size * stride, 0);
        let ours = plan.rank * stride;
        for (side, address) in [plan.src, plan.dst.cast_const()].into_iter().enumerate() {
            let place = &mut descriptor.locations[side];
            let mut is_empty = true;
            for (index, span) in blocks_of(plan, side).enumerate() {
                is_empty &= span.len == 0;
                if plan.varying.is_some() {
                    self.descriptors[ours + WORDS + 2 * (side * plan.size + index)..][..2]
                        .copy_from_slice(&[span.at, span.len]);
                }
            }
            if is_empty || plan.rank == LEADER || self.threads.is_some() {
                place.slab = AT_ADDRESS;
                place.offset = address as usize;
            } else if let Some(slab) = self.stream.device().slab_holding(address)
                && let Ok(handle) = slab.handle()
            {
                let offset = address as usize - slab.as_ptr() as usize;
                *place = SlabAddress { slab: slab.id(), offset, handle };
                if self.held_slabs.iter().all(|held| held.id() != slab.id()) {
                    self.held_slabs.push(slab);
                }
            } else {
                *place = self.scratch_for(side, bytes);
            }
        }
        self.descriptors[ours..][..WORDS].copy_from_slice(bytemuck::cast_slice(&[descriptor]));
        descriptor
    }

    fn words(&self, plan: &Plan, rank: usize) -> &[usize] {
        &self.descriptors[rank * (self.descriptors.len() / plan.size)..]
    }

    fn descriptor(&self, plan: &Plan, rank: usize) -> &Descriptor {
        &bytemuck::cast_slice(&self.words(plan, rank)[..WORDS])[0]
    }

    /// Brings the leader's mappings up to date with the descriptors.
    fn map(&mut self, plan: &Plan) -> Result<()> {
        self.starts.resize(plan.size, [0; 2]);
        for rank in 0..plan.size {
            let Descriptor { locations, retired } = *self.descriptor(plan, rank);
            for id in retired.into_iter().filter(|&id| id != 0) {
                self.mappings.remove(&(rank, id));
            }
            for (side, SlabAddress { slab, offset, handle }) in locations.into_iter().enumerate() {
                let start = match (slab, self.mappings.entry((rank, slab))) {
                    (AT_ADDRESS, _) => std::ptr::null_mut(),
                    (_, Entry::Occupied(known)) => known.get().as_ptr(),
                    (_, Entry::Vacant(new)) => {
                        new.insert(Mapping::open(self.stream.device(), &handle)?).as_ptr()
                    }
                };
                self.starts[rank][side] = start as usize + offset;
            }
        }
        Ok(())
    }

    /// Enqueues the copies between a window of one of this rank's buffers and its scratch, if that is used.
    unsafe fn copy_side(
        &self,
        plan: &Plan,
        descriptor: &Descriptor,
        side: usize,
        window: Span,
    ) -> Result<()> {
        let SlabAddress { slab, offset, .. } = descriptor.locations[side];
        let scratch = match (slab, &self.scratch, &self.wide_scratch) {
            (IN_SCRATCH, Some(scratch), _) | (IN_WIDE_SCRATCH, _, Some(scratch)) => scratch,
            _ => return Ok(()),
        };
        blocks_of(plan, side).enumerate().try_for_each(|(index, span)| {
            let piece = span.clip(window);
            let place = scratch.as_ptr().wrapping_add(offset + index * window.len);
            let (src, dst) = match side {
                0 => (plan.src_at(piece), place),
                _ => (place.cast_const(), plan.dst_at(piece)),
            };
            // SAFETY: the piece lies in the buffer, and the window was cut to fit the scratch.
            unsafe { self.stream.copy(Direction::Within, src, dst, piece.len) }
        })
    }

    /// The leader's address and the length of `window` of block `index` on a side of `rank`.
    fn piece(
        &self,
        plan: &Plan,
        [rank, side, index]: [usize; 3],
        window: Span,
    ) -> (*mut u8, usize) {
        let span = match plan.varying {
            None => Span { at: index * plan.block, len: plan.block },
            Some(_) => {
                let words = &self.words(plan, rank)[WORDS + 2 * (side * plan.size + index)..];
                Span { at: words[0], len: words[1] }
            }
        };
        let is_copied = self.descriptor(plan, rank).locations[side].is_copied();
        let piece = span.clip(window);
        let start = self.starts[rank][side] as *mut u8;
        (start.wrapping_add(if is_copied { index * window.len } else { piece.at }), piece.len)
    }

    /// Enqueues a kernel for each different result: it reads the blocks that make that result, and writes
    /// it for every rank that is to get it.
    unsafe fn launch(&self, plan: &Plan, window: Span) -> Result<()> {
        let mut sources = [std::ptr::null(); IPC_RANKS];
        let mut destinations = [std::ptr::null_mut(); IPC_RANKS];
        for incoming in 0..plan.incoming_blocks() {
            let sender = plan.senders().start + incoming;
            let are_alike = !plan.pattern.personal && plan.pattern.scan.is_none();
            for to in plan.receivers().take(if are_alike { 1 } else { plan.size }) {
                let outgoing = plan.outgoing_index(to);
                let folds = plan.pattern.fold.is_some();
                let senders = if folds { 0..plan.operands(to) } else { sender..sender + 1 };
                let receivers = if are_alike { plan.receivers() } else { to..to + 1 };
                let sources = &mut sources[..senders.len()];
                let destinations = &mut destinations[..receivers.len()];
                let bytes = self.piece(plan, [sender, 0, outgoing], window).1;
                for (source, rank) in sources.iter_mut().zip(senders.clone()) {
                    *source = self.piece(plan, [rank, 0, outgoing], window).0;
                }
                for (destination, rank) in destinations.iter_mut().zip(receivers) {
                    *destination = self.piece(plan, [rank, 1, incoming], window).0;
                }
                let reduction = plan
                    .pattern
                    .fold
                    .map_or_else(|| copying(sources[0], destinations, bytes), Ok)?;
                let fold = Fold::new(reduction, Sources::Listed(sources), destinations, bytes);
                if bytes > 0 {
                    // SAFETY: each piece lies in a buffer or the scratch of a rank whose plan is valid.
                    unsafe {
                        self.stream.device().driver().launch(Kernel::Fold(&fold), self.stream.raw())
                    }?;
                }
            }
        }
        Ok(())
    }
}

/// The blocks of a side of this rank.
fn blocks_of(plan: &Plan, side: usize) -> impl Iterator<Item = Span> {
    let count = match side {
        0 => usize::from(plan.sends()) * plan.outgoing_blocks(),
        _ => usize::from(plan.receives()) * plan.incoming_blocks(),
    };
    (0..count).map(move |index| if side == 0 { plan.outgoing(index) } else { plan.incoming(index) })
}

/// A fold of one source is a copy. This is the one with the widest elements that the addresses allow.
fn copying(src: *const u8, destinations: &[*mut u8], bytes: usize) -> Result<Reduction> {
    let bits = destinations.iter().fold(src.addr() | bytes | 8, |bits, dst| bits | dst.addr());
    let widths = [ElementType::U8, ElementType::U16, ElementType::U32, ElementType::U64];
    Reduction::new(widths[bits.trailing_zeros() as usize], Op::BitOr)
}
