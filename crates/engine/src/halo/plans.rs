//! Making grids and halos. These are collective calls, in which the ranks check their plans against each other.

use std::sync::Arc;

use allcomm_shm::duplex::Duplex;
use allcomm_shm::{RingPool, RingWriter};
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Datatype, Error, Layout, Order, Result};

use super::decomposition::{Axis, Decomposition, GivenCuts, Stencil};
use super::edge::{Edge, SharedCells};
use super::grid_edges::GridField;
use super::handle::{Halo, Interior};
use super::neighbourhood::Neighbourhood;
use super::owners;
use super::payload::MAX_CELL;
use super::related::Relation;
use crate::engine::calls::Engine;
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, digest};
use crate::model::collective::Collective;
use crate::model::outcome::Outcome;
use crate::progress::member::Member;

impl Communicator {
    /// Cuts a grid among the ranks.
    pub fn grid(
        &self,
        axes: &[Axis],
        cuts: &GivenCuts,
        order: Order,
    ) -> Result<Arc<Decomposition>> {
        let cut = Decomposition::new(axes, cuts, order, &self.member().topology);
        self.agree_on_grid(cut, &describe_grid(axes, cuts, order))
    }

    /// Makes the grid that has that `relation` to a `parent` that this communicator has made.
    pub fn related_grid(
        &self,
        parent: &Decomposition,
        relation: Relation,
    ) -> Result<Arc<Decomposition>> {
        let note = format!("{}\nrelation={relation:?}", parent.describe());
        self.agree_on_grid(parent.related(relation), &note)
    }

    fn agree_on_grid(&self, cut: Result<Decomposition>, note: &str) -> Result<Arc<Decomposition>> {
        let call = Call { digest: digest(note) as u32, ..Call::bare(Collective::Grid) };
        self.perform(&call, |engine| engine.agree(&call, cut, &note)).map(Arc::new)
    }

    /// Groups the ranks that lie along one `axis` of a `grid` that this communicator has made, in order of their coordinates.
    pub fn split_along(&self, grid: &Decomposition, axis: usize) -> Result<Arc<Self>> {
        let note = format!("{}\naxis={axis}", grid.describe());
        let call = Call { digest: digest(&note) as u32, ..Call::bare(Collective::Split) };
        let claim = grid.makers.claim("communicators", digest(&note), self.rank());
        let line = claim.and_then(|()| grid.line(self.rank(), axis));
        self.perform(&call, |engine| {
            let members = engine.agree(&call, line, &note)?;
            Ok(Self::group_of(engine, &members)?.expect("every rank is in a line"))
        })
    }

    /// Makes the halo of a `grid` that this communicator has made, with a width for each axis.
    pub fn grid_halo(
        &self,
        grid: &Arc<Decomposition>,
        element: Datatype,
        widths: &[usize],
        stencil: Stencil,
    ) -> Result<Halo> {
        assert_eq!(widths.len(), grid.axes().len());
        let of_grid = grid.describe();
        let note = format!("{of_grid}\nwidth={widths:?}\nstencil={stencil:?}");
        let call = Call {
            element: Some(element),
            digest: digest(&note) as u32,
            ..Call::bare(Collective::Halo)
        };
        let plan_field = || {
            let field = GridField::new(grid, self.rank(), widths, stencil)?;
            let layout = field_layout(&field.shape, grid.order(), element)?;
            grid.makers.claim("halos", digest(format!("{note}\n{element}")), self.rank())?;
            Ok((field, layout))
        };
        self.perform(&call, |engine| {
            let _timer = Timer::of(Phase::SetUp);
            let (field, layout) = engine.agree(&call, plan_field(), &note)?;
            let shared = field.shared_cells(element.size());
            let interior = Interior::Block { grid: grid.clone(), widths: widths.into() };
            self.finish_halo(engine, element, layout, interior, shared)
        })
    }

    /// Makes the halo of a rank that owns `owned_count` cells of a mesh, and needs ghosts of those with `ghost_ids`.
    pub fn indexed_halo(
        &self,
        element: Datatype,
        owned_count: usize,
        ghost_ids: &[usize],
    ) -> Result<Halo> {
        let call = Call { element: Some(element), ..Call::bare(Collective::IndexedHalo) };
        let len = owned_count.saturating_add(ghost_ids.len());
        self.perform(&call, |engine| {
            let _timer = Timer::of(Phase::SetUp);
            let layout = engine.agree(&call, field_layout(&[len], Order::C, element), &"")?;
            let shared = owners::shared_cells(engine, element.size(), owned_count, ghost_ids)?;
            self.finish_halo(engine, element, layout, Interior::First(owned_count), shared)
        })
    }

    /// Makes a halo once its `shared` cells are known. If that fails on any rank, it fails on all.
    pub(super) fn finish_halo(
        &self,
        engine: &mut Engine,
        element: Datatype,
        layout: Layout,
        interior: Interior,
        shared: SharedCells,
    ) -> Outcome<Halo> {
        let id = engine.history.number() as u32;
        let edges: Arc<[Edge]> = Edge::all(shared).into();
        let neighbours = edges.iter().map(|edge| edge.peer);
        let make = || Halo::new(self.share(), id, element, layout, interior, edges.clone());
        let has_lane = |peer| Neighbourhood::of(&mut self.member().link()).has_lane(peer);
        // Most halos need no new lane on any rank, and then one vote shows both that, and that no rank has failed.
        let halo = if neighbours.clone().all(has_lane) {
            let halo = make();
            if !engine.holds_anywhere(halo.is_err())? {
                return Ok(halo?);
            }
            open_lanes(engine, self.member(), neighbours)?;
            halo
        } else {
            // This answers the vote of the ranks that have all their lanes.
            engine.holds_anywhere(true)?;
            open_lanes(engine, self.member(), neighbours)?;
            make()
        };
        engine.refuse_if_any_failed(halo)
    }
}

/// A grid's arguments, as lines for the report of a mismatch.
fn describe_grid(axes: &[Axis], cuts: &GivenCuts, order: Order) -> String {
    let cells = Vec::from_iter(axes.iter().map(|axis| axis.cells));
    let periodic = Vec::from_iter(axes.iter().map(|axis| axis.is_periodic));
    let ranks = Vec::from_iter(axes.iter().map(|axis| axis.ranks));
    format!("cells={cells:?}\nperiodic={periodic:?}\nranks={ranks:?}\ncuts={cuts:?}\norder={order}")
}

/// The layout of a field, unless a cell or the whole field would be too large.
pub(super) fn field_layout(shape: &[usize], order: Order, element: Datatype) -> Result<Layout> {
    let size = element.size();
    if size > MAX_CELL {
        let message = format!("{element} has {size} bytes, but a halo's cell at most {MAX_CELL}");
        return Err(Error::invalid(message));
    }
    let layout = Layout::new(shape, order);
    layout.bytes(element)?;
    Ok(layout)
}

/// Opens a lane to each of the `neighbours` that has none. All ranks call it together.
///
/// The new lanes inside a node get rings, unless some rank can't open one. Then they all use the transport.
fn open_lanes(
    engine: &mut Engine,
    member: &Member,
    neighbours: impl Iterator<Item = usize>,
) -> Outcome<()> {
    let context = digest((member.comm().context, "halos", engine.history.number()));
    // Each rank opens the rings that it will write, and once all have, finds those that it will read.
    let mut opened = Vec::new();
    for peer in neighbours {
        let is_new = Neighbourhood::of(&mut member.link()).add_lane(peer);
        if is_new
            && let Some(rings) = member.rings()
            && let Some(place) = rings.place(peer)
        {
            let writer = rings.open(context, place);
            opened.push(OpenedRing { peer, pool: &rings.pool, place, writer });
        }
    }
    let has_failed = opened.iter().any(|ring| ring.writer.is_none());
    let have_all_opened = !engine.holds_anywhere(has_failed)?;
    for OpenedRing { peer, pool, place, writer } in opened {
        // SAFETY: no other call has this context, and this looks once for each peer, so the ring gets one reader.
        let reader = unsafe { pool.find(context, place) };
        if have_all_opened
            && let Some(writer) = writer
            && let Some(reader) = reader
        {
            // SAFETY: all ranks have opened their rings, so the peer makes a `Duplex` of the other two ends.
            let duplex = unsafe { Duplex::new(writer, reader) };
            Neighbourhood::of(&mut member.link()).use_duplex(peer, duplex);
        }
    }
    Ok(())
}

/// This rank's half of a new lane inside its node.
struct OpenedRing<'a> {
    peer: usize,
    pool: &'a Arc<RingPool>,
    /// The peer's number in the pool.
    place: usize,
    /// The ring to the peer, unless it could not be opened.
    writer: Option<RingWriter>,
}
