//! Copying a box of one array to a box of another, in whatever orders of axes.
//!
//! Where both arrays have the same fastest axis, the copy goes run by run. Where they don't, one of the two would be used a
//! cell to a cache line. So such a copy is *transposed* in squares that stay in the first-level cache, and both arrays are
//! used in rows of a square's edge.

use std::mem::MaybeUninit;

use allcomm_types::boxes::{BoxCopy, CopyAxis, MAX_AXES};
use allcomm_types::units::CACHE_LINE;

use crate::copy::{STREAMED, Stores, copy, end_streaming, stream_tile};
use crate::isa::{prefetch_near, prefetch_to_write};
use crate::short_copy::{Size, copy_short};
use crate::sized;

/// The most bytes of a square.
const SQUARE: usize = 16 << 10;

/// Runs of this many bytes use their cache lines well enough as they are.
const TRANSPOSED_BELOW: usize = CACHE_LINE;

/// The CPU's own prefetcher follows a run of this many bytes. Shorter ones with gaps between them are fetched ahead.
const LONG_RUN: usize = 4 << 10;

/// They are fetched about this many bytes ahead.
const AHEAD: usize = 2 << 10;

/// Shorter runs are not written past the cache, since too many of their cache lines would be written in part.
const STREAMED_FROM: usize = 4 * CACHE_LINE;

/// Makes the copy from the array at `src` to that at `dst`.
///
/// # Safety
/// The box can be read in the one and written in the other, and the two boxes have no byte in common.
pub unsafe fn copy_box(copy: &BoxCopy, src: *const u8, dst: *mut u8, stores: Stores) {
    let first = Cursor { src, dst }.advanced(copy.src_at, copy.dst_at);
    let mut axes = copy.axes;
    let in_source = copy.fastest_in_source();
    if in_source != MAX_AXES - 1 && copy.run < TRANSPOSED_BELOW {
        axes[in_source..MAX_AXES - 1].rotate_left(1);
        // SAFETY: these are the caller's cells, with their axes in another sequence.
        sized!(copy.run, |size| unsafe { transpose(size, axes, first, stores) });
    } else {
        let [slowest, slower, rows, columns] = axes;
        for plane in first.planes(slowest, slower) {
            // SAFETY: the plane is part of the caller's box.
            sized!(copy.run, |size| unsafe { copy_plane(size, rows, columns, plane, stores) });
        }
    }
    if stores == Stores::Streaming {
        end_streaming();
    }
}

/// The place of one run in both arrays.
#[derive(Clone, Copy)]
struct Cursor {
    src: *const u8,
    dst: *mut u8,
}

impl Cursor {
    #[inline(always)]
    fn advanced(self, in_src: usize, in_dst: usize) -> Self {
        Self { src: self.src.wrapping_add(in_src), dst: self.dst.wrapping_add(in_dst) }
    }

    /// The place so many `steps` further along an `axis`.
    #[inline(always)]
    fn at(self, axis: CopyAxis, steps: usize) -> Self {
        self.advanced(steps * axis.src_stride, steps * axis.dst_stride)
    }

    /// The place of each plane, from this one on, along the two slowest axes.
    #[inline(always)]
    fn planes(self, slowest: CopyAxis, slower: CopyAxis) -> impl Iterator<Item = Self> {
        (0..slowest.len).flat_map(move |outer| {
            (0..slower.len).map(move |inner| self.at(slowest, outer).at(slower, inner))
        })
    }
}

/// Copies the runs along two axes, from the `first` on.
///
/// # Safety
/// They can be read at its source, and written at its destination, which is elsewhere.
unsafe fn copy_plane(
    run: impl Size,
    slow: CopyAxis,
    fast: CopyAxis,
    first: Cursor,
    stores: Stores,
) {
    for index in 0..slow.len {
        // SAFETY: these runs are among the caller's.
        unsafe { copy_runs(run, fast, first.at(slow, index), stores) };
    }
}

/// Copies the runs along one `axis`, from the `first` on. If they are streamed, [`end_streaming`] must follow.
///
/// # Safety
/// They can be read at its source, and written at its destination, which is elsewhere.
#[inline(always)]
unsafe fn copy_runs(run: impl Size, axis: CopyAxis, first: Cursor, stores: Stores) {
    let run = run.get();
    let places = (0..axis.len).map(|index| first.at(axis, index));
    if !(CACHE_LINE..LONG_RUN).contains(&run) {
        for Cursor { src, dst } in places {
            // SAFETY: it is one of the caller's runs.
            unsafe {
                if run < CACHE_LINE {
                    copy_short(src, dst, run);
                } else {
                    copy(src, dst, run, stores);
                }
            }
        }
        return;
    }
    let is_aligned = (first.dst.addr() | axis.dst_stride | run).is_multiple_of(STREAMED);
    let is_long = run >= STREAMED_FROM || axis.dst_stride == run;
    let streams = stores == Stores::Streaming && is_aligned && is_long;
    let runs_ahead = AHEAD.div_ceil(run);
    for (index, place) in places.enumerate() {
        // Past the last run lie lines that another core may be using.
        if index + runs_ahead < axis.len {
            let later = place.at(axis, runs_ahead);
            prefetch_run(later.src, run);
            if !streams {
                prefetch_to_write(later.dst, run);
            }
        }
        // SAFETY: it is one of the caller's runs, and is aligned if it is streamed.
        unsafe {
            if streams { stream_run(place, run) } else { copy_short(place.src, place.dst, run) }
        }
    }
}

#[inline(always)]
fn prefetch_run(first: *const u8, bytes: usize) {
    for line in (0..bytes).step_by(CACHE_LINE) {
        prefetch_near(first.wrapping_add(line));
    }
}

/// # Safety
/// So many `bytes` can be read at the source and written at the destination. That and `bytes` are multiples of [`STREAMED`].
#[inline(always)]
unsafe fn stream_run(place: Cursor, bytes: usize) {
    for at in (0..bytes).step_by(STREAMED) {
        // SAFETY: these bytes lie in the caller's run, whose destination is aligned.
        unsafe {
            stream_tile(&place.src.add(at).cast::<[u8; STREAMED]>().read(), place.dst.add(at));
        };
    }
}

/// Room for one square.
#[repr(align(64))]
struct SquareRoom([MaybeUninit<u8>; SQUARE]);

/// Cells along two axes, of which `across` is the faster in the source, and `down` in the destination.
#[derive(Clone, Copy)]
struct Square {
    corner: Cursor,
    across: CopyAxis,
    down: CopyAxis,
}

/// Copies the cells along some `axes`, of which the last two are a square's.
///
/// # Safety
/// They can be read at the source of the `first`, and written at its destination, which is elsewhere.
unsafe fn transpose(cell: impl Size, axes: [CopyAxis; MAX_AXES], first: Cursor, stores: Stores) {
    let [slowest, slower, across, down] = axes;
    let edge = 1 << ((SQUARE / cell.get()).ilog2() / 2);
    let square_at = move |plane: Cursor, top: usize, left: usize| Square {
        corner: plane.at(down, top).at(across, left),
        across: CopyAxis { len: edge.min(across.len - left), ..across },
        down: CopyAxis { len: edge.min(down.len - top), ..down },
    };
    // Rows of the destination that are far apart may all fall in one set of the cache, so those go by way of a square of ours.
    let has_dense_rows = down.dst_stride == cell.get();
    let has_far_rows = across.dst_stride * across.len.min(edge) > SQUARE;
    let mut room = SquareRoom([MaybeUninit::uninit(); SQUARE]);
    let room = room.0.as_mut_ptr().cast::<u8>();
    let copy_square = |square: Square, next: Cursor| {
        if !(has_dense_rows && has_far_rows) {
            // SAFETY: the square is part of the caller's cells.
            return unsafe { transpose_square(cell, square, next) };
        }
        let row = square.down.len * cell.get();
        let into_room = Square {
            corner: Cursor { dst: room, ..square.corner },
            across: CopyAxis { dst_stride: row, ..square.across },
            ..square
        };
        let out_of_room = CopyAxis { src_stride: row, ..square.across };
        // SAFETY: the square is part of the caller's cells, the room holds it, and that is written before it is read.
        unsafe {
            transpose_square(cell, into_room, Cursor { dst: room, ..next });
            copy_runs(row, out_of_room, Cursor { src: room, ..square.corner }, stores);
        }
    };

    // Each square is copied once the next is known, so that this can be fetched meanwhile.
    let mut waiting = None;
    for plane in first.planes(slowest, slower) {
        for top in (0..down.len).step_by(edge) {
            for left in (0..across.len).step_by(edge) {
                let next = square_at(plane, top, left);
                if let Some(square) = waiting.replace(next) {
                    copy_square(square, next.corner);
                }
            }
        }
    }
    if let Some(last) = waiting {
        copy_square(last, last.corner);
    }
}

/// Copies one `square`, and fetches the same places of the one whose corner is `next`.
///
/// It takes a *strip* of the source's rows at a time, so that each step along them writes about one cache line.
///
/// # Safety
/// The square's cells can be read at its source, and written at its destination, which is elsewhere.
#[inline(always)]
unsafe fn transpose_square(cell: impl Size, square: Square, next: Cursor) {
    let Square { corner, across, down } = square;
    let strip = (CACHE_LINE / cell.get()).clamp(2, 16);
    let copy_cell = |row: usize, column: usize| {
        let Cursor { src, dst } = corner.at(down, row).at(across, column);
        // SAFETY: it is one of the caller's cells.
        unsafe { copy_short(src, dst, cell.get()) };
    };
    let in_strips = down.len - down.len % strip;
    // The strips fetch the start of each line's worth, which misses the end of a row that is not aligned.
    for row in 0..down.len {
        let first = next.at(down, row);
        prefetch_near(first.at(across, across.len - 1).src.wrapping_add(cell.get() - 1));
        if row >= in_strips && across.src_stride < CACHE_LINE {
            prefetch_run(first.src, across.len * across.src_stride);
        }
    }
    for column in 0..across.len {
        let last = next.at(across, column).at(down, down.len - 1);
        prefetch_to_write(last.dst.wrapping_add(cell.get() - 1), 1);
    }
    for top in (0..in_strips).step_by(strip) {
        for column in 0..across.len {
            // The strip's rows take turns at having a line fetched.
            let turn = column % strip;
            prefetch_near(next.at(down, top + turn).at(across, column - turn).src);
            prefetch_to_write(next.at(down, top).at(across, column).dst, 1);
            for row in top..top + strip {
                copy_cell(row, column);
            }
        }
    }
    for column in 0..across.len {
        for row in in_strips..down.len {
            copy_cell(row, column);
        }
    }
}

#[cfg(test)]
mod tests {
    use allcomm_types::boxes::Tiling;

    use super::*;

    /// The strides of an array with these `lens`, in a random order of axes and with random gaps, and the array's bytes.
    fn random_strides(
        random: &mut fastrand::Rng,
        lens: [usize; 4],
        cell: usize,
    ) -> ([usize; 4], usize) {
        let mut order = [0, 1, 2, 3];
        if random.bool() {
            random.shuffle(&mut order);
        }
        let mut strides = [0; 4];
        let mut stride = cell;
        for axis in order {
            strides[axis] = stride;
            stride *= lens[axis] + random.usize(..2) * random.usize(..3);
        }
        (strides, stride)
    }

    #[test]
    fn a_box_arrives_whole_and_in_tiles_and_nothing_else_is_written() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..400 {
            let cell = [1, 2, 3, 4, 8, 16, 24, 80][random.usize(..8)];
            let mut lens =
                [random.usize(1..70), random.usize(1..70), random.usize(1..4), random.usize(1..3)];
            random.shuffle(&mut lens);
            let (src_strides, src_len) = random_strides(&mut random, lens, cell);
            let (dst_strides, dst_len) = random_strides(&mut random, lens, cell);
            let axes = std::array::from_fn(|axis| CopyAxis {
                len: lens[axis],
                src_stride: src_strides[axis],
                dst_stride: dst_strides[axis],
            });
            let mut src = vec![0; src_len + 3];
            random.fill(&mut src);
            let mut expected = vec![0; dst_len + 16];
            for number in 0..lens.iter().product() {
                let index =
                    |axis: usize| number / lens[..axis].iter().product::<usize>() % lens[axis];
                let offset = |strides: [usize; 4]| {
                    (0..4).map(|axis| index(axis) * strides[axis]).sum::<usize>()
                };
                let value = &src[3 + offset(src_strides)..][..cell];
                expected[16 + offset(dst_strides)..][..cell].copy_from_slice(value);
            }

            let whole = BoxCopy::new(3, 16, axes, cell);
            let stores = if random.bool() { Stores::Cached } else { Stores::Streaming };
            let mut dst = vec![0; expected.len()];
            // SAFETY: the strides are those of the two vectors.
            unsafe { copy_box(&whole, src.as_ptr(), dst.as_mut_ptr(), stores) };
            assert!(dst == expected, "{whole:?}");

            let mut packed = vec![0; [64, 1000, 16 << 10][random.usize(..3)]];
            let tiling = Tiling::new(whole, packed.len());
            dst.fill(0);
            for tile in (0..tiling.count()).map(|number| tiling.tile(number)) {
                assert!(tile.bytes() <= packed.len(), "{tiling:?}");
                // SAFETY: the tile is part of the box, and has just been found to fit in the packed memory.
                unsafe {
                    copy_box(&tile.packing(), src.as_ptr(), packed.as_mut_ptr(), Stores::Cached);
                    copy_box(&tile.unpacking(), packed.as_ptr(), dst.as_mut_ptr(), stores);
                }
            }
            assert!(dst == expected, "{tiling:?}");
        }
    }
}
