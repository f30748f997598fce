//! The copy of a *box*: the cells that lie in a range along each axis, from one array to another.
//!
//! The two arrays may order their axes differently, and either may have gaps. Once the strides are known, only bytes are left:
//! the copy moves *runs* of bytes that are contiguous in both arrays, along up to four axes.

use std::cmp::Reverse;

/// The most axes of a box.
pub const MAX_AXES: usize = 4;

/// One axis of a [`BoxCopy`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyAxis {
    /// The number of indices.
    pub len: usize,
    /// The bytes from one index to the next in the source.
    pub src_stride: usize,
    /// The bytes from one index to the next in the destination.
    pub dst_stride: usize,
}

impl CopyAxis {
    /// An axis that changes no copy.
    pub const SINGLE: Self = Self { len: 1, src_stride: 0, dst_stride: 0 };

    /// Whether it goes on where a `faster` axis ends, in both arrays.
    #[inline]
    fn continues(self, faster: Self) -> bool {
        self.src_stride == faster.len * faster.src_stride
            && self.dst_stride == faster.len * faster.dst_stride
    }
}

/// A copy between a box of one array and a box of another. No byte of the destination is written twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BoxCopy {
    /// The offset of the first run in the source.
    pub src_at: usize,
    /// The offset of the first run in the destination.
    pub dst_at: usize,
    /// The axes in the destination's order, from the slowest. Those that are not needed come first, and are single.
    pub axes: [CopyAxis; MAX_AXES],
    /// The bytes of a run.
    pub run: usize,
}

impl BoxCopy {
    /// The copy of cells of `cell_size` bytes along these `axes`, which may come in any order. None of them is empty.
    #[inline]
    pub fn new(
        src_at: usize,
        dst_at: usize,
        mut axes: [CopyAxis; MAX_AXES],
        cell_size: usize,
    ) -> Self {
        axes.sort_unstable_by_key(|axis| Reverse(axis.dst_stride));
        Self { src_at, dst_at, axes, run: cell_size }.merged()
    }

    /// The same copy, with the longest runs and the fewest axes.
    #[inline]
    fn merged(self) -> Self {
        let mut merged = Self { axes: [CopyAxis::SINGLE; MAX_AXES], ..self };
        let mut slowest = MAX_AXES;
        for axis in self.axes.into_iter().rev().filter(|axis| axis.len > 1) {
            match merged.axes.get_mut(slowest) {
                None if axis.src_stride == merged.run && axis.dst_stride == merged.run => {
                    merged.run *= axis.len;
                }
                Some(faster) if axis.continues(*faster) => faster.len *= axis.len,
                _ => {
                    slowest -= 1;
                    merged.axes[slowest] = axis;
                }
            }
        }
        merged
    }

    /// The bytes that it moves.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product::<usize>() * self.run
    }

    /// The index of the axis that is the fastest in the source. The last is the fastest in the destination.
    #[inline]
    pub fn fastest_in_source(&self) -> usize {
        let used = (0..MAX_AXES).filter(|&index| self.axes[index].len > 1);
        used.min_by_key(|&index| self.axes[index].src_stride).unwrap_or(MAX_AXES - 1)
    }

    /// The stride of each axis once the box is *packed*: with no gaps, and in the destination's order.
    #[inline]
    fn packed_strides(&self) -> [usize; MAX_AXES] {
        let mut strides = [0; MAX_AXES];
        let mut stride = self.run;
        for index in (0..MAX_AXES).rev() {
            strides[index] = stride;
            stride *= self.axes[index].len;
        }
        strides
    }

    /// The first half of the copy, from the source to the start of packed memory. It does any transposing.
    #[inline]
    pub fn packing(mut self) -> Self {
        for (stride, axis) in self.packed_strides().into_iter().zip(&mut self.axes) {
            axis.dst_stride = stride;
        }
        Self { dst_at: 0, ..self }.merged()
    }

    /// The second half of the copy, from the start of packed memory to the destination.
    #[inline]
    pub fn unpacking(mut self) -> Self {
        for (stride, axis) in self.packed_strides().into_iter().zip(&mut self.axes) {
            axis.src_stride = stride;
        }
        Self { src_at: 0, ..self }.merged()
    }
}

/// A copy that is cut into smaller boxes, its *tiles*.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    whole: BoxCopy,
    /// The indices that a tile has along each axis. The last tile along an axis may have fewer.
    extents: [usize; MAX_AXES],
    /// The bytes that a tile has of each run.
    run: usize,
}

impl Tiling {
    /// Cuts `whole` into tiles of at most `capacity` bytes.
    ///
    /// It cuts the slow axes first. The fastest axis of each array is cut last, so that both are read and written in whole
    /// cache lines.
    pub fn new(whole: BoxCopy, capacity: usize) -> Self {
        let extents = whole.axes.map(|axis| axis.len);
        let mut tiling = Self { whole, extents, run: whole.run.min(capacity) };
        let in_source = whole.fastest_in_source();
        let in_destination = MAX_AXES - 1;
        for index in (0..in_destination).filter(|&index| index != in_source) {
            tiling.shorten(index, capacity);
        }
        if in_source == in_destination {
            tiling.shorten(in_source, capacity);
        }
        while tiling.tile_bytes() > capacity {
            let extents = &mut tiling.extents;
            let is_longer_in_source = extents[in_source] > extents[in_destination];
            let longer = if is_longer_in_source { in_source } else { in_destination };
            extents[longer] = extents[longer].div_ceil(2);
        }
        tiling
    }

    /// Shortens the tiles along one axis until they have no more than `capacity` bytes, or only one index.
    fn shorten(&mut self, axis: usize, capacity: usize) {
        let bytes_of_one_index = self.tile_bytes() / self.extents[axis];
        self.extents[axis] = (capacity / bytes_of_one_index).clamp(1, self.extents[axis]);
    }

    /// The copy that has been cut.
    #[inline]
    pub fn whole(&self) -> &BoxCopy {
        &self.whole
    }

    /// The bytes of the largest tile.
    #[inline]
    pub fn tile_bytes(&self) -> usize {
        self.extents.iter().product::<usize>() * self.run
    }

    /// The number of tiles.
    pub fn count(&self) -> usize {
        let along_axes = self.whole.axes.iter().zip(self.extents);
        let boxes: usize = along_axes.map(|(axis, extent)| axis.len.div_ceil(extent)).product();
        boxes * self.whole.run.div_ceil(self.run)
    }

    /// The tile with this `number`. They are numbered in the destination's order.
    #[inline]
    pub fn tile(&self, mut number: usize) -> BoxCopy {
        let mut tile = self.whole;
        // This gives the tile's first index along the next slower axis, which has `len` indices.
        let mut next_start = |len: usize, extent: usize| {
            if extent == len {
                return 0;
            }
            let tiles = len.div_ceil(extent);
            let start = number % tiles * extent;
            number /= tiles;
            start
        };
        let skipped = next_start(tile.run, self.run);
        tile.src_at += skipped;
        tile.dst_at += skipped;
        tile.run = self.run.min(tile.run - skipped);
        for (axis, extent) in tile.axes.iter_mut().zip(self.extents).rev() {
            let start = next_start(axis.len, extent);
            tile.src_at += start * axis.src_stride;
            tile.dst_at += start * axis.dst_stride;
            axis.len = extent.min(axis.len - start);
        }
        tile
    }
}

/// What one rank copies to another, or gets from it. Both ends have the same copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The other rank.
    pub peer: usize,
    /// The copy from the sender's source to the receiver's destination.
    pub copy: BoxCopy,
}
