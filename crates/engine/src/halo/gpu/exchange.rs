//! A halo's exchange of device fields, on each route.
//!
//! | route | the packed cells travel |
//! |---|---|
//! | `peer`, `ipc` | through the sender's outboxes, which its neighbours read after a meeting |
//! | `nccl` | in one group of sends and receives |
//! | `staged`, `ipc+nccl` | through pinned memory and the host's lanes |
//!
//! In the first two, the neighbours first *greet* on the host: they exchange headers alone, and so find a mismatch before
//! any work is enqueued. A pair has two outboxes, for its even and its odd meetings.

use std::ptr::null;
use std::sync::Arc;

use allcomm_device::Capture;
use allcomm_device::driver::{Direction, RawStream};
use allcomm_device::kernel::{Face, Payload};
use allcomm_types::{Datatype, Error, Reduction, Result};

use super::mirror::{Launch, Mirror};
use crate::backend::device::meetings::Meetings;
use crate::backend::device::nccl::Nccl;
use crate::backend::device::peer::Peer;
use crate::backend::device::routes::{Devices, HaloRoute};
use crate::backend::device::signals::{self, Signals};
use crate::backend::pairwise::Wire;
use crate::halo::cells::Edge;
use crate::halo::exchanges::Exchanges;
use crate::halo::lane::Header;
use crate::halo::neighbours::Fields;
use crate::model::call::{Call, Collective, Mode};
use crate::model::outcome::{Outcome, Stop};
use crate::progress::team::Team;
use crate::sys::cleanup::FreedInBackground;

/// How much of an exchange a call makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    Whole,
    Start,
    Finish,
}

/// One call's arguments.
pub(crate) struct Exchange<'a> {
    pub header: Header,
    pub reduction: Option<Reduction>,
    pub part: Part,
    pub mode: Mode,
    pub fields: &'a [*mut u8],
    /// Theirs, and the capture that those are part of.
    pub streams: &'a [RawStream],
    pub capture: Option<Arc<Capture>>,
}

/// What a halo keeps for device fields.
pub(crate) struct DeviceHalo {
    lanes: Arc<Exchanges>,
    element: Datatype,
    /// The second is for graphs, which may be launched while a started exchange has cells in the first.
    mirrors: [Option<Arc<FreedInBackground<Mirror>>>; 2],
    /// Its exchanges so far, by which kernels tell graphs apart.
    count: u32,
}

impl DeviceHalo {
    pub fn new(lanes: Arc<Exchanges>, element: Datatype) -> Self {
        Self { lanes, element, mirrors: [None, None], count: 0 }
    }

    /// One with room for the `exchange`.
    fn mirror(
        &mut self,
        devices: &Devices,
        exchange: &Exchange,
    ) -> Result<Arc<FreedInBackground<Mirror>>> {
        let kept = &mut self.mirrors[usize::from(exchange.capture.is_some())];
        let fields = exchange.fields.len();
        if let Some(mirror) = kept.as_ref().filter(|mirror| mirror.room >= fields) {
            return Ok(mirror.clone());
        }
        let mirror =
            Mirror::new(&devices.backlog.device, &self.lanes.edges, self.element.size(), fields)?;
        Ok(kept
            .insert(FreedInBackground::new(
                mirror,
                &devices.backlog.device,
                &self.lanes.member.job.cleanup,
            ))
            .clone())
    }

    /// # Safety
    /// The fields have the edges' cells, are valid until the work is over, and are as many as the header says. Their streams
    /// are live. The communicator is [ready](Devices::set_up_halos).
    pub unsafe fn run(
        &mut self,
        team: Team,
        devices: &mut Devices,
        exchange: Exchange,
    ) -> Outcome<()> {
        if let Some(capture) = &exchange.capture {
            devices.allow_capture()?;
            exchange.fields.iter().for_each(|&field| capture.keep_memory(field));
        }
        if let (HaloRoute::Slabs(peer), element) = (devices.for_halo().0, self.element)
            && element.size() > peer.outbox
        {
            let message = format!(
                "ALLCOMM_CHUNK_SIZE leaves {} bytes for each neighbour, less than one {element}",
                peer.outbox
            );
            return Err(Stop::Refused(Error::invalid(message)));
        }
        if self.lanes.edges.is_empty() {
            return Ok(());
        }
        let mirror = self.mirror(devices, &exchange)?;
        devices.await_turn(team)?;
        exchange.capture.iter().for_each(|capture| capture.keep(mirror.clone()));
        let cells = Cells { mirror: &mirror, edges: &self.lanes.edges, exchange: &exchange };
        self.count = self.count.wrapping_add((exchange.part != Part::Finish).into());
        // SAFETY: the caller's promise. The mirror's memory is freed only behind the GPU's work.
        let outcome = unsafe {
            match devices.for_halo().0 {
                HaloRoute::Pinned => self.through_host(team, devices, &cells),
                _ => self.on_gpu(team, devices, &cells),
            }
        };
        if outcome.is_err() && exchange.mode == Mode::Blocking {
            // SAFETY: the caller's promise.
            unsafe { devices.backlog.let_go(team, exchange.streams[exchange.streams.len() - 1]) };
        }
        Ok(outcome?)
    }

    unsafe fn on_gpu(&self, team: Team, devices: &mut Devices, cells: &Cells) -> Result<()> {
        let &Exchange { header, reduction, part, mode, fields, streams, ref capture } =
            cells.exchange;
        if part != Part::Finish {
            self.lanes.greet(header)?;
        }
        let call = Call {
            element: Some(self.element),
            op: reduction.map(Reduction::op),
            root: Some(self.count),
            count: fields.len() as u64,
            digest: header.halo,
            ..Call::bare(Collective::Exchange)
        };
        let (route, backlog, rendezvous) = devices.for_halo();
        // SAFETY: the promise made to `run`.
        unsafe {
            backlog.enqueue(streams, capture.clone(), mode, |turn| match route {
                HaloRoute::Slabs(peer) if part != Part::Finish => {
                    let header = signals::header(&call, team.history.number());
                    let mut work = Meetings {
                        team,
                        slabs: &peer.slabs,
                        rendezvous,
                        turn,
                        header,
                        holds_all_ranks: false,
                    };
                    cells.through_outboxes(peer, &mut work)
                }
                HaloRoute::Nccl(nccl) if part != Part::Finish => {
                    let neighbours = cells.edges.iter().map(|edge| edge.peer);
                    rendezvous.launch_in_step(team, turn, neighbours, |stream| {
                        cells.over_nccl(team, nccl, stream)
                    })
                }
                _ => cells.unpack(Launch::on(turn.stream)),
            })?;
        }
        if mode == Mode::Blocking { backlog.wait(team) } else { Ok(()) }
    }

    unsafe fn through_host(&self, team: Team, devices: &mut Devices, cells: &Cells) -> Result<()> {
        let &Exchange { header, reduction, part, mode, fields, streams, .. } = cells.exchange;
        let mirror = cells.mirror;
        let [sent, received] = header.kinds();
        let count = fields.len();
        let peers = cells.edges.iter().map(|edge| edge.peer);
        let packed = move |mirror: &Mirror| {
            mirror.on_host().map(|start| Fields::Packed { start, size: mirror.size, count })
        };
        // SAFETY: the promise made to `run`. The lanes use the pinned cells only between the download and the upload.
        unsafe {
            let download = |stream| {
                mirror.pack(fields, sent, Launch::on(stream))?;
                mirror.carry(Direction::Down, sent, count, stream)
            };
            let upload = |stream| {
                mirror.carry(Direction::Up, received, count, stream)?;
                cells.unpack(Launch::on(stream))
            };
            // Otherwise MPI forbids the thread, and the call waits.
            if mode != Mode::Blocking && team.comm().is_threaded() {
                let (proxy, backlog, rendezvous) = devices.for_proxy(team)?;
                return backlog.enqueue(streams, None, mode, |turn| {
                    download(turn.stream)?;
                    let deferred = self.lanes.defer();
                    let mirror = mirror.clone();
                    let task = move |is_ready: Result<()>| {
                        is_ready
                            .and_then(|()| deferred.exchange(header, packed(&mirror)?, reduction))
                    };
                    let number = proxy.run_after(turn.stream, task)?;
                    rendezvous.meet(team, peers)?;
                    proxy.hold(turn.stream, number).and_then(|()| upload(turn.stream))
                });
            }
            let (_, backlog, rendezvous) = devices.for_halo();
            if part != Part::Finish {
                backlog.enqueue(streams, None, Mode::Blocking, |turn| download(turn.stream))?;
                rendezvous.arrive(team.comm().rank, peers);
                backlog.wait(team)?;
            }
            match part {
                Part::Start => return self.lanes.start(header, packed(mirror)?),
                Part::Whole => self.lanes.exchange(header, packed(mirror)?, reduction)?,
                Part::Finish => self.lanes.finish(packed(mirror)?, reduction)?,
            }
            backlog
                .enqueue(streams, None, Mode::Blocking, |turn| upload(turn.stream))
                .and_then(|()| backlog.wait(team))
        }
    }
}

/// The methods need what [`DeviceHalo::run`] does.
struct Cells<'a> {
    mirror: &'a Arc<FreedInBackground<Mirror>>,
    edges: &'a [Edge],
    exchange: &'a Exchange<'a>,
}

impl Cells<'_> {
    /// Does nothing at a start, which leaves the cells that have come in the mirror.
    unsafe fn unpack(&self, launch: Launch) -> Result<()> {
        let &Exchange { fields, reduction, part, .. } = self.exchange;
        match part {
            Part::Start => Ok(()),
            // SAFETY: the caller's promise.
            _ => unsafe { self.mirror.unpack(fields, reduction, launch) },
        }
    }

    unsafe fn over_nccl(&self, team: Team, nccl: &Nccl, stream: RawStream) -> Result<()> {
        let fields = self.exchange.fields;
        let [sent, received] = self.exchange.header.kinds();
        let piece = |edge: &Edge, kind: usize| {
            (
                self.mirror.packed(edge.first[kind], fields.len()),
                edge.cells[kind].len() * fields.len() * self.mirror.size,
            )
        };
        // SAFETY: the caller's promise, and the neighbours' edges are these, reversed.
        unsafe {
            self.mirror.pack(fields, sent, Launch::on(stream))?;
            nccl.transfer(team, stream, |wire| {
                for edge in self.edges {
                    let (src, outgoing) = piece(edge, sent);
                    let (dst, incoming) = piece(edge, received);
                    if edge.peer == team.comm().rank {
                        wire.copy(src, dst, outgoing)?;
                        continue;
                    }
                    (outgoing > 0).then(|| wire.send(edge.peer, src, outgoing)).transpose()?;
                    (incoming > 0).then(|| wire.receive(edge.peer, dst, incoming)).transpose()?;
                }
                wire.flush()
            })?;
            self.unpack(Launch::on(stream))
        }
    }

    /// Cells go straight between fields and outboxes where they can. Faces that take several rounds go by way of the mirror,
    /// and so do cells that are kept for a fold or a finish.
    unsafe fn through_outboxes(&self, peer: &Peer, work: &mut Meetings) -> Result<()> {
        let &Exchange { fields, reduction, part, header, .. } = self.exchange;
        let mirror = self.mirror;
        let [sent, received] = header.kinds();
        let count = fields.len();
        let own = peer.slabs.own;
        let launch = Launch { stream: work.turn.stream, guard: work.guard(), half: peer.outbox };
        let width = peer.outbox / mirror.size;
        let rounds_of =
            |edge: &Edge| (edge.cells[0].len().max(edge.cells[1].len()) * count).div_ceil(width);
        let rounds = self.edges.iter().map(rounds_of).max().unwrap_or(0);
        let packs_fields = rounds == 1;
        let unpacks_fields = rounds == 1 && reduction.is_none() && part == Part::Whole;
        // SAFETY: the caller's promise. Each round fits an outbox, which its reader left before the pair's last meeting.
        unsafe {
            (!packs_fields).then(|| mirror.pack(fields, sent, launch)).transpose()?;
            for round in 0..rounds {
                let edges = self.edges.iter().filter(|edge| round < rounds_of(edge));
                let copy = |packs: bool, uses_fields: bool| {
                    let face = |edge: &Edge| {
                        let (kind, outbox) = match packs {
                            true => (sent, peer.outbox_of(own, edge.peer)),
                            false => (received, peer.outbox_of(edge.peer, own)),
                        };
                        let (packed, meetings) = match &peer.slabs.signals {
                            Signals::Kernels(_) => (outbox, peer.slabs.meetings_with(edge.peer)),
                            Signals::Flags(flags) => {
                                let parity = (flags.meetings_with(edge.peer) as usize
                                    + usize::from(packs))
                                    % 2;
                                (outbox.wrapping_add(parity * peer.outbox), null())
                            }
                        };
                        let first = edge.first[kind];
                        let cells = edge.cells[kind].len();
                        let skip = round * width;
                        let elements = cells * count;
                        match uses_fields {
                            true => Face { first, cells, packed, meetings },
                            false => Face {
                                first: first * count + skip,
                                cells: elements.saturating_sub(skip).min(width),
                                packed,
                                meetings,
                            },
                        }
                    };
                    match uses_fields {
                        true => mirror.copy_faces(fields, edges.clone().map(face), packs, launch),
                        false => mirror.copy_packed(edges.clone().map(face), packs, launch),
                    }
                };
                copy(true, packs_fields)?;
                work.meet(edges.clone().fold(0, |peers, edge| peers | 1 << edge.peer))?;
                copy(false, unpacks_fields)?;
            }
            (!unpacks_fields).then(|| self.unpack(launch)).transpose()?;
            work.end(0, Payload::NONE)
        }
    }
}
