//! Making grids and halos, which is when the ranks check their plans against each other.

use std::collections::BTreeMap;
use std::sync::Arc;

use allcomm_shm::duplex::Duplex;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Datatype, Error, Layout, Order, Result};
use rustc_hash::FxHashMap;

use super::cells::{Cells, Edge, GHOSTS, OWNED};
use super::decomposition::{Axis, Decomposition, Stencil};
use super::handle::{Halo, Interior};
use super::lane::MAX_CELL;
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, Collective, digest};
use crate::model::fallible::{self, out_of_memory};
use crate::model::outcome::Outcome;
use crate::progress::sparse::KeyRanges;
use crate::progress::team::Team;

/// A grid, as lines for the report of a mismatch.
fn describe(axes: &[Axis], order: Order) -> String {
    let cells = Vec::from_iter(axes.iter().map(|axis| axis.cells));
    let periodic = Vec::from_iter(axes.iter().map(|axis| axis.is_periodic));
    let ranks = Vec::from_iter(axes.iter().map(|axis| axis.ranks));
    format!("cells={cells:?}\nperiodic={periodic:?}\nranks={ranks:?}\norder={order}")
}

fn layout(shape: &[usize], order: Order, element: Datatype) -> Result<Layout> {
    if element.size() > MAX_CELL {
        let size = element.size();
        return Err(Error::invalid(format!(
            "{element} has {size} bytes, but a halo's cell at most {MAX_CELL}"
        )));
    }
    let layout = Layout::new(shape, order);
    layout.bytes(element).map(|_| layout)
}

impl Communicator {
    /// Cuts a grid among the ranks.
    pub fn grid(&self, axes: &[Axis], order: Order) -> Result<Arc<Decomposition>> {
        let note = describe(axes, order);
        let call = Call { digest: digest(&note) as u32, ..Call::bare(Collective::Grid) };
        let cut = Decomposition::new(axes, order, &self.member().topology);
        self.perform(&call, |engine| engine.agree(&call, cut, &note)).map(Arc::new)
    }

    /// The halo of a `grid` that this communicator has made, with a width for each axis.
    pub fn grid_halo(
        &self,
        grid: &Arc<Decomposition>,
        element: Datatype,
        widths: &[usize],
        stencil: Stencil,
    ) -> Result<Halo> {
        assert_eq!(widths.len(), grid.axes().len());
        let note = format!(
            "{}\nwidth={widths:?}\nstencil={stencil:?}",
            describe(grid.axes(), grid.order())
        );
        let call = Call {
            element: Some(element),
            digest: digest(&note) as u32,
            ..Call::bare(Collective::Halo)
        };
        self.perform(&call, |engine| {
            let _timer = Timer::of(Phase::SetUp);
            let shape = grid.field_shape(self.rank(), widths);
            let field = engine.agree(
                &call,
                shape.and_then(|shape| layout(&shape, grid.order(), element)),
                &note,
            )?;
            let cells =
                grid.shared_cells(self.rank(), (field.shape(), widths, stencil), element.size());
            self.connect(
                engine.team(),
                element,
                field,
                Interior::Block(grid.clone(), widths.into()),
                cells,
            )
        })
    }

    /// The halo of a rank that owns so many cells, and needs those with `ghost_ids`.
    pub fn indexed_halo(
        &self,
        element: Datatype,
        owned: usize,
        ghost_ids: &[usize],
    ) -> Result<Halo> {
        let call = Call { element: Some(element), ..Call::bare(Collective::IndexedHalo) };
        self.perform(&call, |engine| {
            let _timer = Timer::of(Phase::SetUp);
            let local = layout(&[owned.saturating_add(ghost_ids.len())], Order::C, element)
                .and_then(|field| Ok((field, requests(self.rank(), ghost_ids)?)));
            let (field, asking) = engine.agree(&call, local, &"")?;
            let cells = find_owners(engine.team(), element.size(), owned, ghost_ids, asking)?;
            self.connect(engine.team(), element, field, Interior::First(owned), cells)
        })
    }

    /// Opens lanes to the neighbours that have none. They are rings unless some rank can't open one.
    fn connect(
        &self,
        team: Team,
        element: Datatype,
        field: Layout,
        owned: Interior,
        cells: BTreeMap<usize, [Cells; 2]>,
    ) -> Outcome<Halo> {
        let member = self.member();
        let context = digest((team.comm().context, "halos", team.history.number()));
        let new = Vec::from_iter(
            cells.keys().filter(|&&peer| member.link().messages.halos.add_lane(peer)),
        );
        let near = new
            .into_iter()
            .filter_map(|&peer| Some((peer, &member.rings()?.mesh, member.rings()?.place(peer)?)));
        let opened = Vec::from_iter(
            near.map(|(peer, mesh, place)| (peer, mesh, place, mesh.open(context, place))),
        );
        let all_opened =
            team.first(opened.iter().any(|lane| lane.3.is_none()).then_some(0u8))?.is_none();
        for (peer, mesh, place, writer) in opened {
            // SAFETY: no other call has this context, and it looks once for each peer.
            let reader = unsafe { mesh.find(context, place) };
            if let Some((writer, reader)) = writer.zip(reader).filter(|_| all_opened) {
                // SAFETY: all ranks have opened their rings, so the peer does the same.
                let rings = unsafe { Duplex::new(writer, reader) };
                member.link().messages.halos.use_rings(peer, rings);
            }
        }
        let edges = Edge::all(cells).into();
        team.confirm(Halo::new(
            self.share(),
            team.history.number() as u32,
            element,
            field,
            owned,
            edges,
        ))
    }
}

/// What a rank asks of the owner of a ghost: its own rank, how many of its earlier ghosts have that id, the ghost's
/// index, and the id.
type Request = [usize; 4];

/// In the order in which the cells travel. Repeats of an id go last, so that a list falls into few runs with no cell twice.
fn requests(rank: usize, ghost_ids: &[usize]) -> Result<Vec<Request>> {
    let mut requests = fallible::with_capacity(ghost_ids.len())?;
    let mut seen = FxHashMap::<usize, usize>::default();
    for (index, &id) in ghost_ids.iter().enumerate() {
        seen.try_reserve(1).map_err(out_of_memory)?;
        let repeats = seen.entry(id).or_default();
        requests.push([rank, *repeats, index, id]);
        *repeats += 1;
    }
    requests.sort_unstable();
    Ok(requests)
}

/// Sends each id to its owner, which answers each rank that asks with the first id that it owns.
fn find_owners(
    team: Team,
    size: usize,
    owned: usize,
    ghost_ids: &[usize],
    asking: Vec<Request>,
) -> Outcome<BTreeMap<usize, [Cells; 2]>> {
    let rank = team.comm().rank;
    let ids = KeyRanges::new(team, owned)?;
    let unowned = ghost_ids.iter().position(|&id| id as u128 >= ids.total).map(|index| {
        let id = ghost_ids[index];
        let total = ids.total;
        Error::invalid(format!(
            "ghost {index} of rank {rank} has the id {id}, but the ranks own {total} cells in all"
        ))
        .blaming([rank])
    });
    team.confirm(unowned.map_or(Ok(()), Err))?;

    let first = ids.own.start as usize;
    let mut asked = ids.route(team, fallible::collect(asking.iter().copied())?, |&[.., id]| id)?;
    asked.sort_unstable();
    let mut lists = BTreeMap::<usize, [Vec<usize>; 2]>::new();
    for [peer, .., id] in asked {
        fallible::push(&mut lists.entry(peer).or_default()[OWNED], id - first)?;
    }

    let answers = lists.keys().map(|&peer| [first, rank, peer]).collect();
    let mut owners = KeyRanges::of_ranks(team).route(team, answers, |&[_, _, peer]| peer)?;
    owners.sort_unstable();
    for [.., index, id] in asking {
        let [_, owner, _] = owners[owners.partition_point(|&[first, ..]| first <= id) - 1];
        fallible::push(&mut lists.entry(owner).or_default()[GHOSTS], owned + index)?;
    }
    let mut cells = BTreeMap::new();
    for (peer, [ours, ghosts]) in lists {
        cells.insert(peer, [Cells::listed(size, ours)?, Cells::listed(size, ghosts)?]);
    }
    Ok(cells)
}
