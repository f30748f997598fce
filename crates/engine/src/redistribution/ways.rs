//! Making a plan: from each rank's two blocks to its schedule for each direction.

use allcomm_types::{Datatype, Error, Layout, Result};

use super::block::{Block, Cells, PlacedBlock};
use super::coverage::{self, Dispute};
use super::schedule::{Pieces, Schedule};
use crate::engine::calls::Engine;
use crate::model::outcome::{Outcome, Stop};

/// Which way a call moves the cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the blocks that the ranks have, to those that they want.
    Forward,
    /// From the blocks that they want, to those that they have.
    Backward,
}

/// One direction of a plan, on one rank.
#[derive(Debug)]
pub(crate) struct Way {
    pub element: Datatype,
    pub source: Layout,
    pub destination: Layout,
    /// The pieces lie in arrays of those shapes. It is an error if the plan can't run this way.
    pub schedule: Result<Schedule>,
    /// No rank's source or destination has more bytes.
    pub largest_array: usize,
}

impl Way {
    pub fn source_bytes(&self) -> usize {
        self.source.len() * self.element.size()
    }

    pub fn destination_bytes(&self) -> usize {
        self.destination.len() * self.element.size()
    }
}

/// Both directions of a redistribution, on one rank.
#[derive(Debug)]
pub(crate) struct Ways {
    forward: Way,
    backward: Way,
}

/// One rank's two blocks, once they have been checked.
pub(crate) struct OwnBlocks {
    element: Datatype,
    axes: usize,
    /// The block that it has, and the one that it wants.
    placed: [PlacedBlock; 2],
    had: Layout,
    wanted: Layout,
}

impl OwnBlocks {
    pub fn new(element: Datatype, have: &Block, want: &Block) -> Result<Self> {
        let (placed_have, had) = have.place("have", element)?;
        let (placed_want, wanted) = want.place("want", element)?;
        let axes = have.cells.len();
        if want.cells.len() != axes {
            let message =
                format!("the block `have` has {axes} axes, and `want` {}", want.cells.len());
            return Err(Error::invalid(message));
        }
        Ok(Self { element, axes, placed: [placed_have, placed_want], had, wanted })
    }
}

impl Ways {
    /// Collective, inside a call on which the ranks have agreed, with one element type and one number of axes.
    pub fn new(engine: &mut Engine, own: OwnBlocks) -> Outcome<Self> {
        let OwnBlocks { element, axes, placed, had, wanted } = own;
        let rank = engine.comm().rank;
        engine.set_up_host()?;
        let all = engine.gather_from_all(placed)?;
        let (haves, wants): (Vec<_>, Vec<_>) =
            all.into_iter().map(|[have, want]| (have, want)).unzip();
        let cells_of =
            |blocks: &[PlacedBlock]| Vec::from_iter(blocks.iter().map(|block| block.cells));
        let had_cells: Vec<Cells> = cells_of(&haves);
        let wanted_cells: Vec<Cells> = cells_of(&wants);

        let dispute = coverage::sent_twice(rank, &had_cells, &wanted_cells)
            .or_else(|| coverage::never_sent(rank, wanted_cells[rank], &had_cells));
        if let Some(dispute) = first_dispute(engine, dispute)? {
            return Err(Stop::Refused(dispute.in_plan(axes)));
        }
        let forward = Schedule::new(engine, Pieces::between(rank, &haves, &wants, element.size()))?;
        let backward =
            match first_dispute(engine, coverage::sent_twice(rank, &wanted_cells, &had_cells))? {
                Some(dispute) => Err(dispute.in_backward_call(axes)),
                None => Ok(Schedule::new(
                    engine,
                    Pieces::between(rank, &wants, &haves, element.size()),
                )?),
            };
        let [largest_array] =
            engine.greatest_of_all([had.len().max(wanted.len()) * element.size()])?;
        Ok(Self {
            forward: Way {
                element,
                source: had.clone(),
                destination: wanted.clone(),
                schedule: Ok(forward),
                largest_array,
            },
            backward: Way {
                element,
                source: wanted,
                destination: had,
                schedule: backward,
                largest_array,
            },
        })
    }

    pub fn way(&self, direction: Direction) -> &Way {
        match direction {
            Direction::Forward => &self.forward,
            Direction::Backward => &self.backward,
        }
    }
}

/// Collective. The dispute of the first rank that has found one.
fn first_dispute(engine: &mut Engine, own: Option<Dispute>) -> Outcome<Option<Dispute>> {
    if !engine.holds_anywhere(own.is_some())? {
        return Ok(None);
    }
    Ok(engine.team().first(own)?.map(|(_, dispute)| dispute))
}
