//! One rank's field, and moving a round's slabs out of it or into it.

use std::iter::once;
use std::num::NonZeroU32;

use allcomm_types::{CellType, Datatype, Layout};

use super::slabs::Slab;
use crate::engine::calls::Engine;
use crate::model::buffer::{Place, Raw};
use crate::model::call::Call;
use crate::model::outcome::Outcome;
use crate::redistribution::block::Block;
use crate::redistribution::transfer::Transfer;
use crate::redistribution::ways::{Direction, OwnBlocks, Ways};

/// One rank's part of the array that a file holds.
pub(crate) struct Field<'a> {
    pub cell: &'a CellType,
    /// Where the rank's cells lie in the global array, and in its own.
    pub block: Block,
    /// The layout of the global array.
    pub whole: Layout,
    /// The rank's array, which is flat and on the host.
    pub array: Raw<'a>,
}

impl Field<'_> {
    /// The bytes of the rank's own cells.
    pub(super) fn owned_bytes(&self) -> usize {
        self.block.cells.iter().map(|range| range.len()).product::<usize>() * self.cell.size()
    }

    /// Collective. Copies the cells of each rank's `slab` from the fields to its `buffer` if the `direction` is forward, and else back.
    ///
    /// # Safety
    /// The ranks have agreed on `call`, and the field's array can be read. Going back, it can be written, and the buffer holds values
    /// of its type.
    pub(super) unsafe fn trade(
        &self,
        engine: &mut Engine,
        call: &Call,
        direction: Direction,
        slab: &Slab,
        buffer: &mut [u8],
    ) -> Outcome<()> {
        assert_eq!(buffer.len(), slab.len * self.cell.size());
        // Cells travel as bytes. A field of `bool` would else be copied and checked whole in every round.
        let size = NonZeroU32::new(self.cell.size() as u32).expect("a cell has bytes");
        let own = OwnBlocks::new(Datatype::named("cell", size), &self.block, &slab.block);
        let own = engine.refuse_if_any_failed(own)?;
        let ways = Ways::new(engine, own)?;
        let way = ways.way(direction);

        let buffer = Raw::flat(buffer.as_mut_ptr(), slab.len, Place::Host);
        let [src, dst] = match direction {
            Direction::Forward => [self.array, buffer],
            Direction::Backward => [buffer, self.array],
        };
        let rank = engine.comm().rank;
        let ranks = engine.comm().size();
        let mut transfer = Transfer::default();
        // SAFETY: the way was made on this engine in this round of the agreed call. The caller lends the array, and the buffer has
        // room for the slab.
        unsafe {
            let work = transfer.list(way, once(src), once(dst), rank, ranks);
            transfer.run(engine, call, way, work)
        }
    }
}
