//! Whether every cell that some rank is to get has exactly one source.
//!
//! Each rank compares its own blocks with all others, so the work is linear in the ranks and doesn't depend on the cells.

use allcomm_types::Error;
use bytemuck::{Pod, Zeroable};

use super::block::{Cell, Cells};

/// A cell that two ranks would send to a third, or that none would.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Dispute {
    cell: Cell,
    /// The two ranks that would send it, or [`NOBODY`] twice.
    senders: [usize; 2],
    receiver: usize,
}

const NOBODY: usize = usize::MAX;

/// A cell that `rank` shares with a later one among the `senders`, and that one of the `receivers` would get.
pub(super) fn sent_twice(rank: usize, senders: &[Cells], receivers: &[Cells]) -> Option<Dispute> {
    for other in rank + 1..senders.len() {
        let Some(shared) = senders[rank].common(&senders[other]) else { continue };
        for (receiver, wanted) in receivers.iter().enumerate() {
            if let Some(Cells { starts: cell, .. }) = shared.common(wanted) {
                return Some(Dispute { cell, senders: [rank, other], receiver });
            }
        }
    }
    None
}

/// A cell that `rank` has `wanted`, and that none of the `senders` has. It may miss one if two senders have another.
pub(super) fn never_sent(rank: usize, wanted: Cells, senders: &[Cells]) -> Option<Dispute> {
    let pieces = Vec::from_iter(senders.iter().filter_map(|had| had.common(&wanted)));
    let has_gap = |cells: &Cells| {
        let inside = pieces.iter().filter_map(|piece| piece.common(cells));
        inside.map(|piece| piece.count()).fold(0, usize::saturating_add) < cells.count()
    };
    if wanted.is_empty() || !has_gap(&wanted) {
        return None;
    }
    // Of the two halves of a box that has a gap, one has a gap too. Taking the earlier leads to the first such cell.
    let mut cells = wanted;
    while let Some(axis) = cells.lens().iter().position(|&len| len > 1) {
        let middle = cells.starts[axis] + cells.lens()[axis] / 2;
        let mut earlier = cells;
        earlier.ends[axis] = middle;
        if has_gap(&earlier) {
            cells = earlier;
        } else {
            cells.starts[axis] = middle;
        }
    }
    Some(Dispute { cell: cells.starts, senders: [NOBODY; 2], receiver: rank })
}

impl Dispute {
    /// The error of a plan with so many `axes`, whose senders are the blocks that ranks have.
    pub fn in_plan(&self, axes: usize) -> Error {
        let Self { senders: [first, second], receiver, .. } = *self;
        let wanted = format!("rank {receiver} wants the cell {:?}", &self.cell[..axes]);
        if first == NOBODY {
            return Error::invalid(format!("{wanted}, which no rank has")).blaming([receiver]);
        }
        let message = format!(
            "{wanted}, which ranks {first} and {second} both have; leave a block's ghosts out of its cells"
        );
        Error::invalid(message).blaming([first, second])
    }

    /// The error of a call backward, whose senders are the blocks that ranks want.
    pub fn in_backward_call(&self, axes: usize) -> Error {
        let Self { senders: [first, second], receiver, .. } = *self;
        let message = format!(
            "ranks {first} and {second} both want the cell {:?}, so rank {receiver} would get two values for it; make \
             another plan for the way back, in which only one has it",
            &self.cell[..axes]
        );
        Error::invalid(message).blaming([first, second])
    }
}
