//! Copying between listed items and their parts, in one pass over the list, as cards are dealt.

use std::iter::zip;

use allcomm_reduce::{Size, copy_short, sized};

use super::itinerary::Itinerary;

impl Itinerary {
    /// Copies each of the `listed` items to its part if it `PACKS`, and otherwise from there. An item has `item_size` bytes, and
    /// `parts` has the address of the part for each rank.
    ///
    /// # Safety
    /// There is room for all listed items at `listed`, and for each sent part at its address. None of those overlap, one side
    /// can be read and the other written.
    pub(super) unsafe fn deal<const PACKS: bool>(
        &self,
        item_size: usize,
        listed: *mut u8,
        parts: &mut [*mut u8],
    ) {
        let ranks = self.ranks.iter().copied();
        // SAFETY: the itinerary's ranks and rows add up to its parts, for which the caller has promised room.
        unsafe {
            if let Some(lengths) = &self.row_lengths {
                let row_sizes = lengths.iter().map(|len| len * item_size);
                deal_pieces::<PACKS>(zip(ranks, row_sizes), listed, parts);
            } else {
                sized!(
                    item_size,
                    |size| deal_pieces::<PACKS>(ranks.map(|rank| (rank, size)), listed, parts),
                    1 2 4 8 12 16 24 32
                );
            }
        }
    }
}

/// Copies `pieces` that follow each other from `listed` on. Each has a rank and a size, and `next` has the address of the next
/// piece in each rank's part.
///
/// # Safety
/// Both sides have room for the pieces and don't overlap. One can be read, and the other written.
unsafe fn deal_pieces<const PACKS: bool>(
    pieces: impl Iterator<Item = (u32, impl Size)>,
    mut listed: *mut u8,
    next: &mut [*mut u8],
) {
    for (rank, size) in pieces {
        let packed = next[rank as usize];
        next[rank as usize] = packed.wrapping_add(size.get());
        let src = if PACKS { listed } else { packed };
        let dst = if PACKS { packed } else { listed };
        // SAFETY: the caller has promised room for this piece on both sides.
        unsafe { copy_short(src, dst, size.get()) };
        listed = listed.wrapping_add(size.get());
    }
}
