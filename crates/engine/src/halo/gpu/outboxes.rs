//! A halo's exchange through outboxes, on the `peer` and `ipc` routes.
//!
//! Cells go straight between the fields and the outboxes where they can. Faces that take several rounds go by way of the
//! packed memory, and so do cells that are kept for a fold, and those of a started exchange.

use allcomm_device::kernel::Face;
use allcomm_types::Result;

use super::packed::{FaceCopy, Launch};
use super::work::{ExchangePart, ExchangeWork, GpuExchange};
use crate::backend::device::{OutboxLocation, OutboxRounds, Outboxes, Turn};
use crate::halo::edge::Edge;
use crate::model::call::Call;

/// What is at the other end of a copy to or from an outbox.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Local {
    Fields,
    PackedMemory,
}

/// Enqueues `work`. The kernels compare `call` with the neighbours'.
pub(super) fn enqueue(
    work: &ExchangeWork,
    outboxes: &Outboxes,
    turn: &mut Turn,
    call: &Call,
) -> Result<()> {
    let GpuExchange { reduction, part, .. } = *work.exchange();
    let elements = work.exchange().elements_per_cell();
    let rounds = outboxes.begin(turn, call);
    let launch = Launch::in_rounds(&rounds, outboxes.size());
    let width = outboxes.size() / work.packed().room.element_size;
    let mut faces = FaceRounds { work, rounds, launch, width };

    let round_count = work.edges().map(|edge| rounds_of(edge, elements, width)).max().unwrap_or(0);
    let reads_fields = round_count == 1 && part == ExchangePart::Whole;
    let source = if reads_fields { Local::Fields } else { Local::PackedMemory };
    let destination = if reduction.is_none() { source } else { Local::PackedMemory };

    if source == Local::PackedMemory {
        work.pack_unless_started(launch)?;
    }
    for round in 0..round_count {
        faces.copy(round, FaceCopy::Pack, source)?;
        faces.meet(round)?;
        faces.copy(round, FaceCopy::Unpack, destination)?;
    }
    if destination == Local::PackedMemory {
        work.unpack(launch)?;
    }
    faces.rounds.end()
}

/// The rounds of one exchange.
struct FaceRounds<'a, 't> {
    work: &'a ExchangeWork<'a>,
    rounds: OutboxRounds<'a, 't>,
    launch: Launch,
    /// The elements that fit in an outbox.
    width: usize,
}

impl<'a> FaceRounds<'a, '_> {
    /// The edges that take part in a `round`.
    fn edges_in(&self, round: usize) -> impl Iterator<Item = &'a Edge> + Clone + use<'a> {
        let elements = self.work.exchange().elements_per_cell();
        let width = self.width;
        self.work.edges().filter(move |edge| round < rounds_of(edge, elements, width))
    }

    fn meet(&mut self, round: usize) -> Result<()> {
        let neighbours = self.edges_in(round).map(|edge| edge.peer);
        self.rounds.meet(neighbours)
    }

    /// Enqueues a round's copies into this rank's outboxes, or out of its neighbours'. Only an exchange of one round can
    /// use the fields themselves.
    fn copy(&self, round: usize, way: FaceCopy, local: Local) -> Result<()> {
        let header = self.work.exchange().header;
        let elements = self.work.exchange().elements_per_cell();
        let face_of = |edge: &Edge| {
            let (kind, outbox) = match way {
                FaceCopy::Pack => (header.sent(), self.rounds.outgoing(edge.peer)),
                FaceCopy::Unpack => (header.received(), self.rounds.incoming(edge.peer)),
            };
            let OutboxLocation { address, meeting_count } = outbox;
            let whole = Face {
                first: edge.first[kind],
                cells: edge.cells[kind].len(),
                packed: address,
                meetings: meeting_count,
            };
            if local == Local::Fields {
                return whole;
            }
            // In the packed memory a face is a run of elements, of which this round takes some.
            let done = round * self.width;
            let left = (whole.cells * elements).saturating_sub(done);
            Face { first: whole.first * elements + done, cells: left.min(self.width), ..whole }
        };
        let faces = self.edges_in(round).map(face_of);
        let packed = self.work.packed();
        // SAFETY: the work keeps the fields and the packed memory, and a turn's stream is live. A round's faces fit in their
        // outboxes, which the meetings keep the writer and the reader from using at once.
        unsafe {
            match local {
                Local::Fields => self.work.copy_faces(faces, way, self.launch),
                Local::PackedMemory => packed.copy_runs(faces, way, self.launch),
            }
        }
    }
}

/// The rounds that an `edge` takes with so many `elements` to a cell, if `width` of them fit in an outbox. Both its ends get
/// the same number.
fn rounds_of(edge: &Edge, elements: usize, width: usize) -> usize {
    (edge.longest() * elements).div_ceil(width)
}
