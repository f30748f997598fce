//! The bytes of a regular block, and the copy between two such blocks.
//!
//! MPI matches a sender's bytes with a receiver's by their order alone, so the two may have different shapes. A copy needs one
//! shape, which it gets by splitting the axes of both: 12 bytes in a row and 3 rows of 4 are both 3 times 4 bytes. No shape
//! serves 3 rows of 4 and 2 rows of 6.

use allcomm_types::boxes::{BoxCopy, CopyAxis, MAX_AXES};
use bytemuck::{Pod, Zeroable};

/// One axis of a [`Lattice`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Axis {
    /// The number of indices, which is 0 for an axis that is not used.
    len: usize,
    /// The bytes from one index to the next.
    stride: usize,
}

impl Axis {
    const UNUSED: Self = Self { len: 0, stride: 0 };

    /// What is left of it once its first `len` indices have become a faster axis. It is `None` if they don't divide it.
    fn after(self, len: usize) -> Option<Self> {
        let stride = self.stride.checked_mul(len)?;
        self.len.is_multiple_of(len).then_some(Self { len: self.len / len, stride })
    }
}

/// A run of bytes, repeated along up to four axes, as a vector or a subarray is. The runs may overlap, as those of a source can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Lattice {
    /// The offset of the first run.
    at: usize,
    /// The bytes of all runs.
    bytes: usize,
    /// The axes, from the fastest. The first is along the bytes of a run.
    axes: [Axis; 1 + MAX_AXES],
}

impl Lattice {
    /// The lattice with no bytes.
    pub const EMPTY: Self = Self { at: 0, bytes: 0, axes: [Axis::UNUSED; 1 + MAX_AXES] };

    /// Makes a single run of so many `bytes`.
    pub fn run(at: usize, bytes: usize) -> Self {
        if bytes == 0 {
            return Self::EMPTY;
        }
        let mut run = Self { at, bytes, ..Self::EMPTY };
        run.axes[0] = Axis { len: bytes, stride: 1 };
        run
    }

    /// The bytes of all its runs.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns `count` copies of it, from `at` on and `stride` apart. That is `None` if they need too many axes, go
    /// backwards, or start before offset 0.
    #[inline]
    pub fn repeated(mut self, at: isize, count: usize, stride: isize) -> Option<Self> {
        self.bytes = self.bytes.checked_mul(count).filter(|&bytes| bytes <= isize::MAX as usize)?;
        if self.bytes == 0 {
            return Some(Self::EMPTY);
        }
        self.at = self.at.checked_add_signed(at)?;
        if count == 1 {
            return Some(self);
        }
        let stride = usize::try_from(stride).ok()?;
        let used = self.used_axes().count();
        let slowest = &mut self.axes[used - 1];
        if slowest.stride.checked_mul(slowest.len)? == stride {
            slowest.len *= count;
        } else {
            *self.axes.get_mut(used)? = Axis { len: count, stride };
        }
        Some(self)
    }

    /// Returns its bytes and then those of `next`, if either has none, or if they are two runs with no gap between them.
    pub fn followed_by(self, next: Self) -> Option<Self> {
        if self.bytes == 0 {
            return Some(next);
        }
        if next.bytes == 0 {
            return Some(self);
        }
        let are_runs = self.used_axes().count() == 1 && next.used_axes().count() == 1;
        let are_adjacent = self.at.checked_add(self.bytes) == Some(next.at);
        (are_runs && are_adjacent).then(|| Self::run(self.at, self.bytes + next.bytes))
    }

    #[inline]
    fn used_axes(&self) -> impl Iterator<Item = Axis> {
        self.axes.into_iter().take_while(|axis| axis.len > 0)
    }

    /// The copy of its bytes, in order, to those of `destination`. Both have as many, and have some. It is `None` if the two
    /// have no common shape, or one of too many axes.
    pub(super) fn copy_to(&self, destination: &Self) -> Option<BoxCopy> {
        let mut common = [CopyAxis::SINGLE; 1 + MAX_AXES];
        let mut unfilled = common.iter_mut();
        let mut src_axes = self.used_axes();
        let mut dst_axes = destination.used_axes();
        let mut next_src = src_axes.next();
        let mut next_dst = dst_axes.next();
        while let (Some(src), Some(dst)) = (next_src, next_dst) {
            let len = src.len.min(dst.len);
            *unfilled.next()? = CopyAxis { len, src_stride: src.stride, dst_stride: dst.stride };
            next_src = if src.len == len { src_axes.next() } else { Some(src.after(len)?) };
            next_dst = if dst.len == len { dst_axes.next() } else { Some(dst.after(len)?) };
        }
        let [run, axes @ ..] = common;
        Some(BoxCopy::new(self.at, destination.at, axes, run.len))
    }
}
