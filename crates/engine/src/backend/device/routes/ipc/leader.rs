//! Blocking calls on the `ipc` route: rank 0, the *leader*, maps the others' arrays and does all the work.
//!
//! After the agreement the ranks gather *descriptors*, which say where their buffers are. The leader runs the
//! kernels and waits for them, and the ranks pass a barrier on the host.
//!
//! A buffer that is not in one of our slabs can't be mapped. Its rank copies it through a scratch slab, a window at a time,
//! and each window then takes two barriers. Each such copy costs a turn on the GPU, and one to the host doesn't, so short
//! calls with such buffers are left to the `staged` route's pipeline.
//!
//! Threads need no mappings: the leader uses their arrays where they are.
//!
//! The leader keeps its mappings, and a rank keeps a reference to each slab that it has named. Once the slab's owner has let
//! go of it, the rank's next descriptor *retires* it: the leader unmaps it, and the rank lets go.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::mem::{forget, take};
use std::sync::Arc;
use std::time::Duration;

use allcomm_device::driver::{Direction, IpcHandle};
use allcomm_device::{Device, Mapping, Slab, SlabRef, Stream};
use allcomm_fallback::HostCollectives;
use allcomm_shm::AddressSpace;
use allcomm_types::plan::{Plan, Span};
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{ErrorKind, Result};
use bytemuck::Zeroable;

use super::descriptors::{
    BufferPlace, BufferRole, Descriptor, Descriptors, NO_SLAB, SCRATCH, WIDE_SCRATCH,
};
use super::kernels::WindowKernels;
use crate::backend::device::routes::host_rounds::HostRounds;
use crate::backend::device::shared::slabs::Closing;
use crate::backend::pairwise;
use crate::backend::segments::share_among_threads;
use crate::model::config::DeviceRoute;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Awaited;
use crate::sys::exit::abort;

const LEADER: usize = 0;

/// The bytes of scratch for each of the two buffers. A window costs every rank a turn on the GPU, about 140 us.
const ROOM: usize = 16 << 20;

/// The same in a second scratch slab, which a rank allocates at its first call that the other would cut into windows.
const WIDE_ROOM: usize = 64 << 20;

/// A window is a multiple of this many bytes, which is a whole number of any element.
const WINDOW_UNIT: usize = 64;

/// Up to this many bytes, going through the host is quicker than through the scratch.
const QUICKER_STAGED: usize = 1 << 20;

/// How long a rank whose barrier has failed waits to hear that the leader's has too.
const LEADER_FOLLOWS: Duration = Duration::from_secs(5);

/// What has become of a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Served {
    Done,
    /// All ranks have found that the stager is quicker, and nothing has been written.
    LeftToStager,
}

/// A slab of another rank's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RanksSlab {
    rank: usize,
    slab: u64,
}

/// One rank's state for these calls, be it the leader or not.
#[derive(Debug)]
pub(super) struct LeaderCalls {
    stream: Stream,
    /// What keeps the arrays of ranks that are threads valid while the leader is in them.
    threads: Option<Arc<AddressSpace>>,
    /// Each has a half for the source and one for the destination. The leader and threads need none.
    scratch: Option<Slab>,
    wide_scratch: Option<Slab>,
    /// The bytes of such a half in `scratch`.
    room: usize,
    /// Whether the settings leave the route to us, so that short calls may be staged.
    may_stage: bool,
    /// Whether they leave the width of a window to us, and the wide scratch has not been tried yet.
    may_widen: bool,
    /// This rank's slabs that the leader may have mapped.
    held_slabs: Vec<SlabRef>,
    descriptors: Descriptors,
    /// The leader's mappings of the other ranks' slabs.
    mappings: HashMap<RanksSlab, Mapping>,
    /// The leader's address of each rank's two buffers, in the present call.
    buffer_starts: Vec<[usize; 2]>,
}

impl LeaderCalls {
    /// Collective. Mapping the scratch slabs shows whether IPC works here at all.
    pub fn set_up(team: Team, device: &Device) -> Outcome<Self> {
        let threads = share_among_threads(team, "ipc", || AddressSpace::new(1))?;
        let made = Self::new(team, device, threads).and_then(|calls| {
            let handle =
                calls.scratch.as_deref().map_or(Ok(IpcHandle::zeroed()), SlabRef::handle)?;
            Ok((calls, handle))
        });
        let (mut calls, handle) = team.all_ok(made)?;
        let handles = team.all_gather(handle)?;
        let mut mappings = Ok(HashMap::new());
        if team.comm().rank == LEADER && calls.threads.is_none() {
            mappings = map_scratch_slabs(device, &handles);
        }
        calls.mappings = team.all_ok(mappings)?;
        Ok(calls)
    }

    fn new(team: Team, device: &Device, threads: Option<Arc<AddressSpace>>) -> Result<Self> {
        let settings = &team.member.settings;
        let room = pairwise::scratch_size(settings.chunk_size.unwrap_or(ROOM), team.comm().size());
        let mut scratch = None;
        if team.comm().rank == LEADER {
            device.driver().load_kernels()?;
        } else if threads.is_none() {
            scratch = Some(Slab::new(device, 2 * room)?);
        }
        Ok(Self {
            stream: device.new_stream()?,
            threads,
            scratch,
            wide_scratch: None,
            room,
            may_stage: settings.device_route == DeviceRoute::Auto,
            may_widen: settings.chunk_size.is_none(),
            held_slabs: Vec::new(),
            descriptors: Descriptors::default(),
            mappings: HashMap::new(),
            buffer_starts: Vec::new(),
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        self.scratch.iter().chain(&self.wide_scratch).map(|scratch| scratch.size()).sum()
    }

    /// Leaves no more calls to the stager.
    pub fn stop_staging(&mut self) {
        self.may_stage = false;
    }

    /// Lets go of the other ranks' memory, or after a failure leaks whatever the ranks share.
    pub fn unmap(&mut self, closing: Closing) {
        match closing {
            Closing::Orderly => self.mappings.clear(),
            Closing::Abrupt => {
                forget(take(&mut self.mappings));
                forget(take(&mut self.held_slabs));
                forget(self.scratch.take());
                forget(self.wide_scratch.take());
            }
        }
    }

    /// Runs `plan`, unless it is left to the stager.
    ///
    /// # Safety
    /// `plan` is valid, no work on its buffers is pending, and all ranks pass matching plans.
    pub unsafe fn run(&mut self, plan: &Plan, rounds: &mut HostRounds) -> Result<Served> {
        if plan.block == 0 {
            return Ok(Served::Done);
        }
        let blocks = plan.outgoing_blocks().max(plan.incoming_blocks());
        let bytes = blocks.saturating_mul(plan.block);
        let own = self.describe(plan, bytes);
        self.descriptors.write_own(plan, own);
        let gathering = self.descriptors.gathering(plan);
        // SAFETY: matching plans have records of one length, and nothing else uses those during the all-gather.
        unsafe { self.run_on_host(&gathering, rounds) }?;

        let least_room = self.least_room(plan);
        let is_any_copied = least_room.is_some();
        if is_any_copied && self.may_stage && bytes <= QUICKER_STAGED && !self.retires_any(plan) {
            return Ok(Served::LeftToStager);
        }
        if plan.rank == LEADER {
            self.update_mappings(plan)?;
        }
        let width = least_room.map_or(plan.block, |room| room / blocks / WINDOW_UNIT * WINDOW_UNIT);
        for window in plan.windows(width) {
            if is_any_copied {
                // SAFETY: the caller's plan is valid, the window fits, and the leader is not at work.
                unsafe { self.copy_through_scratch(plan, &own, BufferRole::Source, window) }?;
                self.barrier(plan, rounds)?;
            }
            if plan.rank == LEADER {
                // SAFETY: all ranks' plans are valid and mapped, and they wait in the next barrier.
                unsafe { self.lead(plan, window, rounds) }?;
            }
            self.barrier(plan, rounds)?;
            if own.place(BufferRole::Destination).is_copied() {
                // SAFETY: the caller's plan is valid, the window fits, and the leader is not at work.
                unsafe { self.copy_through_scratch(plan, &own, BufferRole::Destination, window) }?;
            }
        }
        self.held_slabs.retain(|slab| !own.retired.contains(&slab.id()));
        Ok(Served::Done)
    }

    /// This rank's descriptor, for buffers of up to so many `bytes`.
    fn describe(&mut self, plan: &Plan, bytes: usize) -> Descriptor {
        let mut descriptor = Descriptor::zeroed();
        let retired = self.held_slabs.iter().filter(|slab| slab.is_retired());
        for (id, slab) in descriptor.retired.iter_mut().zip(retired) {
            *id = slab.id();
        }
        for role in BufferRole::BOTH {
            descriptor.places[role as usize] = self.place_of(plan, role, bytes);
        }
        descriptor
    }

    fn place_of(&mut self, plan: &Plan, role: BufferRole, bytes: usize) -> BufferPlace {
        let address = role.address(plan);
        let is_empty = role.blocks(plan).all(|block| block.len == 0);
        if is_empty || plan.rank == LEADER || self.threads.is_some() {
            return BufferPlace { slab: NO_SLAB, offset: address as usize, ..Zeroable::zeroed() };
        }
        if let Some(slab) = self.stream.device().slab_holding(address)
            && let Ok(handle) = slab.handle()
        {
            let offset = address as usize - slab.as_ptr() as usize;
            let place = BufferPlace { slab: slab.id(), offset, handle };
            if self.held_slabs.iter().all(|held| held.id() != slab.id()) {
                self.held_slabs.push(slab);
            }
            return place;
        }
        self.place_in_scratch(role, bytes)
    }

    /// Where a buffer of so many `bytes` is copied to or from. Without memory for the wide scratch, the other one serves.
    fn place_in_scratch(&mut self, role: BufferRole, bytes: usize) -> BufferPlace {
        if bytes > self.room {
            if take(&mut self.may_widen) {
                self.wide_scratch = Slab::new(self.stream.device(), 2 * WIDE_ROOM).ok();
            }
            if let Some(wide) = &self.wide_scratch
                && let Ok(handle) = wide.handle()
            {
                return BufferPlace {
                    slab: WIDE_SCRATCH,
                    offset: role as usize * WIDE_ROOM,
                    handle,
                };
            }
        }
        BufferPlace { slab: SCRATCH, offset: role as usize * self.room, ..Zeroable::zeroed() }
    }

    /// The least scratch that any rank has for a buffer which it copies, or `None` if no rank copies one.
    fn least_room(&self, plan: &Plan) -> Option<usize> {
        let places = (0..plan.size).flat_map(|rank| &self.descriptors.of(rank).places);
        let copied = places.filter(|place| place.is_copied());
        copied.map(|place| if place.slab == SCRATCH { self.room } else { WIDE_ROOM }).min()
    }

    fn retires_any(&self, plan: &Plan) -> bool {
        (0..plan.size).any(|rank| self.descriptors.of(rank).retired_slabs().next().is_some())
    }

    fn barrier(&self, plan: &Plan, rounds: &mut HostRounds) -> Result<()> {
        // SAFETY: an empty plan is valid, and the same on all ranks.
        unsafe { self.run_on_host(&Plan::empty(plan.rank, plan.size), rounds) }
    }

    /// Runs a host collective. An error is passed on only once the leader can no longer write this rank's array.
    ///
    /// # Safety
    /// `plan` is valid, and all ranks pass matching ones.
    unsafe fn run_on_host(&self, plan: &Plan, rounds: &mut HostRounds) -> Result<()> {
        // SAFETY: the caller has a valid plan that matches the other ranks'.
        let Err(error) = (unsafe { rounds.run(plan) }) else { return Ok(()) };
        rounds.waiter.member().fail(&error);
        if let Some(space) = &self.threads {
            space.close();
            return Err(error);
        }
        let has_leader_left = error.ranks() == [LEADER] && error.kind() == ErrorKind::PeerLeft;
        if plan.rank == LEADER
            || has_leader_left
            || rounds.waiter.hears_from(LEADER, LEADER_FOLLOWS)
        {
            return Err(error);
        }
        abort(1, &format!("{error:?}; rank {LEADER} holds this rank's array, so the job ends"))
    }

    /// Copies a `window` of one of this rank's buffers to or from its scratch, if that is used, and waits for the stream.
    ///
    /// # Safety
    /// `plan` is valid, and `own` is this rank's descriptor for it. The window of all the buffer's blocks fits in the
    /// scratch, which the leader is not using.
    unsafe fn copy_through_scratch(
        &self,
        plan: &Plan,
        own: &Descriptor,
        role: BufferRole,
        window: Span,
    ) -> Result<()> {
        let place = own.place(role);
        let scratch = match place.slab {
            SCRATCH => self.scratch.as_ref(),
            WIDE_SCRATCH => self.wide_scratch.as_ref(),
            _ => None,
        };
        let Some(scratch) = scratch else { return self.stream.synchronize() };
        let enqueued = role.blocks(plan).enumerate().try_for_each(|(index, block)| {
            let piece = block.clip(window);
            let in_scratch = scratch.as_ptr().wrapping_add(place.offset + index * window.len);
            let (src, dst) = match role {
                BufferRole::Source => (plan.src_at(piece), in_scratch),
                BufferRole::Destination => (in_scratch.cast_const(), plan.dst_at(piece)),
            };
            // SAFETY: the piece lies in the caller's buffer and fits in the scratch, and the stream is drained below.
            unsafe { self.stream.copy(Direction::Within, src, dst, piece.len) }
        });
        enqueued.and(self.stream.synchronize())
    }

    /// Brings the leader's mappings and addresses up to date with the descriptors.
    fn update_mappings(&mut self, plan: &Plan) -> Result<()> {
        self.buffer_starts.resize(plan.size, [0; 2]);
        for rank in 0..plan.size {
            let descriptor = self.descriptors.of(rank);
            for slab in descriptor.retired_slabs() {
                self.mappings.remove(&RanksSlab { rank, slab });
            }
            for role in BufferRole::BOTH {
                let &BufferPlace { slab, offset, handle } = descriptor.place(role);
                let mut start = offset;
                if slab != NO_SLAB {
                    let mapping = match self.mappings.entry(RanksSlab { rank, slab }) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => {
                            new.insert(Mapping::open(self.stream.device(), &handle)?)
                        }
                    };
                    start += mapping.as_ptr() as usize;
                }
                self.buffer_starts[rank][role as usize] = start;
            }
        }
        Ok(())
    }

    /// Does the leader's work on one `window`, and waits for it.
    ///
    /// # Safety
    /// Every rank's plan is valid and matches this one, the mappings are up to date, and no other rank touches its buffers or
    /// its scratch meanwhile.
    unsafe fn lead(&self, plan: &Plan, window: Span, rounds: &mut HostRounds) -> Result<()> {
        let phase = if plan.pattern.fold.is_some() { Phase::Reduction } else { Phase::Copies };
        let _timer = Timer::of(phase);
        let _visit = match self.threads.as_ref().map(|space| space.visit(LEADER)) {
            // A thread has given up, and may have freed its arrays. The wait finds out why, and ends only in that error.
            Some(None) => return rounds.waiter.until(Awaited::Unknown, || Ok(false)),
            visit => visit,
        };
        let Self { stream, descriptors, buffer_starts, .. } = self;
        let kernels = WindowKernels { stream, descriptors, buffer_starts, plan, window };
        // SAFETY: the caller keeps every rank's buffers to the leader, and the stream is drained below.
        let enqueued = unsafe { kernels.launch() };
        enqueued.and(self.stream.synchronize())
    }
}

/// Maps the scratch slab of every rank but the leader, from all ranks' `handles`.
fn map_scratch_slabs(
    device: &Device,
    handles: &[IpcHandle],
) -> Result<HashMap<RanksSlab, Mapping>> {
    let mut mappings = HashMap::new();
    for (rank, handle) in handles.iter().enumerate().filter(|&(rank, _)| rank != LEADER) {
        mappings.insert(RanksSlab { rank, slab: SCRATCH }, Mapping::open(device, handle)?);
    }
    Ok(mappings)
}
