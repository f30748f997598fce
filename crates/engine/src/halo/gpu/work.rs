//! One exchange of device fields, and the steps that its paths have in common.

use std::iter::once;
use std::sync::Arc;

use allcomm_device::Capture;
use allcomm_device::driver::RawStream;
use allcomm_device::kernel::Face;
use allcomm_types::{Reduction, Result};

use super::packed::{FaceCopy, Launch, PackedCells};
use crate::backend::device::{Nccl, Pairs, Turn};
use crate::backend::pairwise::Wire;
use crate::halo::edge::{CellKind, Edge};
use crate::halo::header::ExchangeHeader;
use crate::halo::mixed::SizedField;
use crate::model::call::Mode;
use crate::sys::cleanup::FreedInBackground;

/// How much of an exchange a call makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExchangePart {
    Whole,
    /// The cells are packed and begin to travel. Those that come are left packed.
    Start,
    /// The cells that have come since a start are unpacked.
    Finish,
}

/// The arguments of one call.
pub(crate) struct GpuExchange<'a> {
    pub header: ExchangeHeader,
    /// How an accumulation folds ghosts into their owners. A plain exchange has none.
    pub reduction: Option<Reduction>,
    pub part: ExchangePart,
    pub mode: Mode,
    /// The fields' device addresses.
    pub fields: &'a [*mut u8],
    /// The same addresses with the size of each field's cells, if the exchange is mixed.
    pub mixed: &'a [SizedField],
    /// The fields' streams.
    pub streams: &'a [RawStream],
    /// The graph capture that those streams are part of, if any.
    pub capture: Option<Arc<Capture>>,
}

impl GpuExchange<'_> {
    /// The number of elements that are packed for each cell. All fields of a mixed exchange make one element together.
    pub(super) fn elements_per_cell(&self) -> usize {
        if self.header.is_mixed() { 1 } else { self.fields.len() }
    }
}

/// An exchange whose fields have been checked, with the memory in which it packs them.
pub(super) struct ExchangeWork<'a> {
    exchange: &'a GpuExchange<'a>,
    edges: &'a [Edge],
    /// The neighbours whose cells go another way.
    left_out: &'a [usize],
    packed: &'a Arc<FreedInBackground<PackedCells>>,
}

impl<'a> ExchangeWork<'a> {
    /// # Safety
    /// The fields have the cells of `edges`, and stay valid and free of other access until the exchange's work is over.
    /// Their streams are live, and part of its capture if it has one. `packed` was made for those edges and for any
    /// reduction, has room for the fields, and is used by nothing else.
    pub unsafe fn new(
        exchange: &'a GpuExchange<'a>,
        edges: &'a [Edge],
        packed: &'a Arc<FreedInBackground<PackedCells>>,
    ) -> Self {
        Self { exchange, edges, left_out: &[], packed }
    }

    /// The same work, with no transfer to or from some `neighbours`. It may leave anything in the ghosts that those own.
    pub fn without<'b>(&self, neighbours: &'b [usize]) -> ExchangeWork<'b>
    where
        'a: 'b,
    {
        ExchangeWork { left_out: neighbours, ..*self }
    }

    pub fn exchange(&self) -> &'a GpuExchange<'a> {
        self.exchange
    }

    /// The edges along which it transfers cells.
    pub fn edges(&self) -> impl Iterator<Item = &'a Edge> + Clone + use<'a> {
        let left_out = self.left_out;
        self.edges.iter().filter(move |edge| !left_out.contains(&edge.peer))
    }

    pub fn packed(&self) -> &'a Arc<FreedInBackground<PackedCells>> {
        self.packed
    }

    pub fn neighbours(&self) -> impl Iterator<Item = usize> + Clone + use<'a> {
        self.edges().map(|edge| edge.peer)
    }

    /// Has `steps` enqueue on the fields' streams, in the communicator's next turn.
    pub fn enqueue(
        &self,
        pairs: &mut Pairs,
        mode: Mode,
        steps: impl FnOnce(&mut Turn) -> Result<()>,
    ) -> Result<()> {
        let GpuExchange { streams, capture, .. } = self.exchange;
        // SAFETY: `new` was promised streams that are live, and part of that capture.
        unsafe { pairs.enqueue(streams, capture.as_deref(), mode, steps) }
    }

    /// Enqueues the packing of the cells that this rank sends.
    pub fn pack(&self, launch: Launch) -> Result<()> {
        self.copy_all(self.exchange.header.sent(), FaceCopy::Pack, launch)
    }

    /// Enqueues the copy of all cells of one `kind` between the fields and the packed memory.
    fn copy_all(&self, kind: CellKind, way: FaceCopy, launch: Launch) -> Result<()> {
        let elements = self.exchange.elements_per_cell();
        let face_of = |edge: &Edge| {
            let first = edge.first[kind];
            self.packed.face(first..first + edge.cells[kind].len(), elements)
        };
        // SAFETY: `new` was promised packed memory with room for the fields, in which these faces lie.
        unsafe {
            if self.exchange.header.is_mixed() {
                self.copy_faces(self.edges.iter().map(face_of), way, launch)
            } else {
                let all = self.packed.face(self.packed.cells_of(kind), elements);
                self.copy_faces(once(all), way, launch)
            }
        }
    }

    /// Enqueues the copies between some `faces` of the fields, and the places where those say that they are packed.
    ///
    /// # Safety
    /// The faces are of the edges' cells. Their places have room for those, and stay valid and free of conflicting access until
    /// the work is over.
    pub unsafe fn copy_faces(
        &self,
        faces: impl Iterator<Item = Face> + Clone,
        way: FaceCopy,
        launch: Launch,
    ) -> Result<()> {
        let GpuExchange { fields, mixed, header, .. } = *self.exchange;
        // SAFETY: `new` was promised the fields, the caller keeps the places, and a launch's stream is live.
        unsafe {
            if header.is_mixed() {
                self.packed.copy_mixed_faces(mixed, faces, way, launch)
            } else {
                self.packed.copy_faces(fields, faces, way, launch)
            }
        }
    }

    /// Does what [`pack`](Self::pack) does, at the head of a transfer. A start has packed already, in the fields' streams.
    pub fn pack_unless_started(&self, launch: Launch) -> Result<()> {
        if self.exchange.part == ExchangePart::Start { Ok(()) } else { self.pack(launch) }
    }

    /// Enqueues the writing of the ghosts that have come, or their fold into the owned cells. A start leaves them packed.
    pub fn unpack(&self, launch: Launch) -> Result<()> {
        let GpuExchange { fields, reduction, part, .. } = *self.exchange;
        if part == ExchangePart::Start {
            return Ok(());
        }
        match reduction {
            // SAFETY: `new` was promised the fields, and packed memory that was made for this exchange. A launch's stream is live.
            Some(reduction) => unsafe { self.packed.accumulate(fields, reduction, launch) },
            // No ghost is listed twice, so the kernel's threads never write the same one.
            None => self.copy_all(CellKind::Ghosts, FaceCopy::Unpack, launch),
        }
    }

    /// Enqueues the exchange on the `nccl` route.
    pub fn over_nccl(&self, nccl: &Nccl, turn: &Turn) -> Result<()> {
        turn.launch_in_step(self.neighbours(), |stream| {
            self.pack_unless_started(Launch::of(turn))?;
            nccl.transfer(turn.team, stream, |wire| {
                for edge in self.edges() {
                    self.add_transfers(wire, edge, turn.team.comm().rank)?;
                }
                wire.flush()
            })?;
            self.unpack(Launch::of(turn))
        })
    }

    /// Adds the send and the receive of one `edge` of this `rank`.
    fn add_transfers(&self, wire: &mut impl Wire, edge: &Edge, rank: usize) -> Result<()> {
        let header = self.exchange.header;
        let elements = self.exchange.elements_per_cell();
        let cell_size = elements * self.packed.room.element_size;
        let src = self.packed.address(edge.first[header.sent()], elements);
        let dst = self.packed.address(edge.first[header.received()], elements);
        let outgoing = edge.cells[header.sent()].len() * cell_size;
        let incoming = edge.cells[header.received()].len() * cell_size;
        // SAFETY: both faces lie in the packed memory, which is freed only behind the GPU's work. The neighbour's edge is
        // this one reversed, so its lengths match.
        unsafe {
            if edge.peer == rank {
                return wire.copy(src, dst, outgoing);
            }
            if outgoing > 0 {
                wire.send(edge.peer, src, outgoing)?;
            }
            if incoming > 0 {
                wire.receive(edge.peer, dst, incoming)?;
            }
        }
        Ok(())
    }
}
