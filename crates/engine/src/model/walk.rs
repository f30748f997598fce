//! Copying between the scattered elements of an array and a packed run of them.
//!
//! With `PACKS` the packed elements are written, and without it the scattered ones. Each function returns the packed
//! address after the last element that it copied.
//!
//! A copy is *valid* if its scattered elements lie in one array, as many elements fit at `packed`, the two sides don't
//! overlap, one side can be read and the other written.

use std::ops::Range;

use allcomm_reduce::{Listed, Size, copy_short, prefetch, prefetch_to_write, sized};
use allcomm_types::units::CACHE_LINE;

/// Rows of up to a page that lie more than [`FAR`] bytes apart defeat the CPU's prefetcher, so they are fetched
/// [`AHEAD`] cache lines early. That takes a quarter off a halo with faces of 8 MiB.
const PREFETCHED_ROW: usize = 4096;
const FAR: isize = 1024;
const AHEAD: usize = 32;

/// One axis of the scattered elements. Lists of axes start with the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dimension {
    /// The number of indices.
    pub len: usize,
    /// The bytes from one index to the next.
    pub stride: isize,
}

impl Dimension {
    /// An axis that can be added to any list without changing its elements.
    const SINGLE: Self = Self { len: 1, stride: 0 };

    /// The address of `index`, if `first` is that of index 0.
    #[inline(always)]
    fn at(self, first: *mut u8, index: usize) -> *mut u8 {
        first.wrapping_offset(index as isize * self.stride)
    }
}

/// Copies a `range` of the elements along `axes`. Element 0 is at `first`, and each has `size` bytes.
///
/// # Safety
/// The copy is [valid](self).
#[inline]
pub(crate) unsafe fn strided<const PACKS: bool>(
    size: usize,
    axes: &[Dimension],
    range: Range<usize>,
    first: *mut u8,
    packed: *mut u8,
) -> *mut u8 {
    // SAFETY: it is the copy that the caller has promised is valid.
    unsafe { sized!(size, |size| copy_range::<PACKS>(size, axes, range, first, packed)) }
}

/// Copies the listed `elements`. Element 0 is at `first`, and each has `size` bytes.
///
/// # Safety
/// The copy is [valid](self).
#[inline]
pub(crate) unsafe fn listed<const PACKS: bool>(
    size: usize,
    elements: Listed,
    first: *mut u8,
    packed: *mut u8,
) -> *mut u8 {
    // SAFETY: it is the copy that the caller has promised is valid.
    unsafe { sized!(size, |size| copy_listed::<PACKS>(size, elements, first, packed)) }
}

/// # Safety
/// The copy is [valid](self).
unsafe fn copy_listed<const PACKS: bool>(
    size: impl Size,
    elements: Listed,
    first: *mut u8,
    mut packed: *mut u8,
) -> *mut u8 {
    elements.visit(first, size.get(), |element| {
        // SAFETY: in a valid copy each index is that of an element of the array, and the element has its packed place.
        packed = unsafe { copy_bytes::<PACKS>(element, packed, size.get()) };
    });
    packed
}

/// Copies so many `bytes` that are contiguous on both sides.
///
/// # Safety
/// The copy is [valid](self).
#[inline(always)]
unsafe fn copy_bytes<const PACKS: bool>(
    scattered: *mut u8,
    packed: *mut u8,
    bytes: usize,
) -> *mut u8 {
    let src = if PACKS { scattered } else { packed };
    let dst = if PACKS { packed } else { scattered };
    // SAFETY: in a valid copy the bytes lie in both arrays.
    unsafe {
        copy_short(src, dst, bytes);
        packed.add(bytes)
    }
}

/// Copies a `range` of elements. A *slice* is all elements at one index of the slowest axis, and a range is the end of one
/// slice, some whole slices, and the start of another.
///
/// # Safety
/// The copy is [valid](self).
unsafe fn copy_range<const PACKS: bool>(
    size: impl Size,
    axes: &[Dimension],
    range: Range<usize>,
    first: *mut u8,
    mut packed: *mut u8,
) -> *mut u8 {
    if range.is_empty() {
        return packed;
    }
    let slowest = axes.first().copied().unwrap_or(Dimension::SINGLE);
    let rest = axes.get(1..).unwrap_or_default();
    let slice_len: usize = rest.iter().map(|axis| axis.len).product();
    if range.len() == slowest.len * slice_len {
        // SAFETY: the range is all elements, whose copy the caller has promised is valid.
        return unsafe { copy_all::<PACKS>(size, slowest, rest, first, packed) };
    }
    let whole_start = range.start.div_ceil(slice_len);
    let whole_end = range.end / slice_len;
    if range.start < whole_start * slice_len {
        let skipped = (whole_start - 1) * slice_len;
        let head = range.start - skipped..slice_len.min(range.end - skipped);
        let slice = slowest.at(first, whole_start - 1);
        // SAFETY: these are the first elements of the valid copy.
        packed = unsafe { copy_range::<PACKS>(size, rest, head, slice, packed) };
    }
    if whole_start > whole_end {
        return packed;
    }
    let whole_slices = Dimension { len: whole_end - whole_start, ..slowest };
    let tail = 0..range.end - whole_end * slice_len;
    // SAFETY: these are the remaining elements of the valid copy, in order.
    unsafe {
        packed =
            copy_all::<PACKS>(size, whole_slices, rest, slowest.at(first, whole_start), packed);
        copy_range::<PACKS>(size, rest, tail, slowest.at(first, whole_end), packed)
    }
}

/// Copies all elements along the `slowest` axis and the `rest`.
///
/// # Safety
/// The copy is [valid](self).
unsafe fn copy_all<const PACKS: bool>(
    size: impl Size,
    slowest: Dimension,
    rest: &[Dimension],
    first: *mut u8,
    mut packed: *mut u8,
) -> *mut u8 {
    let (slices, rows, row) = match *rest {
        [] => (Dimension::SINGLE, Dimension::SINGLE, slowest),
        [row] => (Dimension::SINGLE, slowest, row),
        [rows, row] => (slowest, rows, row),
        [next, ref rest @ ..] => {
            for index in 0..slowest.len {
                // SAFETY: each slice holds the next elements of the valid copy.
                packed = unsafe {
                    copy_all::<PACKS>(size, next, rest, slowest.at(first, index), packed)
                };
            }
            return packed;
        }
    };
    // Three axes need no further call, which would cost as much as copying a slice of a small face.
    for index in 0..slices.len {
        // SAFETY: each slice holds the next elements of the valid copy, along these two axes.
        packed = unsafe { copy_rows::<PACKS>(size, rows, row, slices.at(first, index), packed) };
    }
    packed
}

/// Copies all elements of two axes. `rows` is the slower, and `row` is the axis along each of those.
///
/// # Safety
/// The copy is [valid](self).
#[inline(always)]
unsafe fn copy_rows<const PACKS: bool>(
    size: impl Size,
    rows: Dimension,
    row: Dimension,
    first: *mut u8,
    mut packed: *mut u8,
) -> *mut u8 {
    let row_starts = (0..rows.len).map(|index| rows.at(first, index));
    let row_bytes = row.len * size.get();
    let is_contiguous = row.stride == size.get() as isize;
    if !is_contiguous {
        for start in row_starts {
            for index in 0..row.len {
                if row.stride > FAR {
                    fetch::<PACKS>(row.at(start, index + AHEAD), 1);
                }
                // SAFETY: it is the next element of the valid copy.
                packed = unsafe { copy_bytes::<PACKS>(row.at(start, index), packed, size.get()) };
            }
        }
    } else if row_bytes <= PREFETCHED_ROW && rows.stride > FAR {
        let rows_ahead = (AHEAD / row_bytes.div_ceil(CACHE_LINE)).max(1);
        for start in row_starts {
            fetch::<PACKS>(rows.at(start, rows_ahead), row_bytes);
            // SAFETY: it is the next row of the valid copy.
            packed = unsafe { copy_bytes::<PACKS>(start, packed, row_bytes) };
        }
    } else {
        for start in row_starts {
            // SAFETY: it is the next row of the valid copy.
            packed = unsafe { copy_bytes::<PACKS>(start, packed, row_bytes) };
        }
    }
    packed
}

/// Asks the cache for so many `bytes` of scattered elements. The `address` need not be valid.
#[inline(always)]
fn fetch<const PACKS: bool>(address: *mut u8, bytes: usize) {
    if PACKS {
        for offset in (0..bytes).step_by(CACHE_LINE) {
            prefetch(address.wrapping_add(offset));
        }
    } else {
        prefetch_to_write(address, bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The index of the test's first element, in an array of twice as many.
    const MIDDLE: usize = 1 << 17;
    const SIZE: isize = size_of::<u32>() as isize;

    fn random_axis(random: &mut fastrand::Rng) -> Dimension {
        let most = if random.clone().usize(..4) == 3 { 40 } else { 5 };
        Dimension {
            len: random.usize(1..most),
            stride: SIZE * [1, -3, 50, -700][random.usize(..4)],
        }
    }

    /// The index in the array of each element along `axes`, in order.
    fn indices_along(axes: &[Dimension]) -> Vec<isize> {
        let mut indices = vec![MIDDLE as isize];
        for &Dimension { len, stride } in axes {
            let along = |start: &isize| {
                let start = *start;
                (0..len as isize).map(move |index| start + index * stride / SIZE)
            };
            indices = indices.iter().flat_map(along).collect();
        }
        indices
    }

    #[test]
    fn any_range_of_any_axes_is_packed_in_order() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut array = Vec::from_iter(0..2 * MIDDLE as u32);
        for _ in 0..2000 {
            let axes = Vec::from_iter((0..random.usize(..=4)).map(|_| random_axis(&mut random)));
            let expected = indices_along(&axes);
            let one_end = random.usize(..=expected.len());
            let other_end = random.usize(..=expected.len());
            let range = one_end.min(other_end)..one_end.max(other_end);
            let mut packed = vec![0u32; range.len()];
            let first = array.as_mut_ptr().wrapping_add(MIDDLE).cast();
            // SAFETY: four axes reach under `MIDDLE` elements either way from the first, and the range has room.
            unsafe {
                strided::<true>(
                    SIZE as usize,
                    &axes,
                    range.clone(),
                    first,
                    packed.as_mut_ptr().cast(),
                )
            };
            let packed = Vec::from_iter(packed.iter().map(|&cell| cell as isize));
            assert_eq!(packed, expected[range], "{axes:?}");
        }
    }
}
