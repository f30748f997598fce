//! Copying between scattered elements and packed ones. With `PACKS` the packed ones are written.
//!
//! Each function returns the packed address after the last element. All are safe to call if the scattered
//! elements lie in one array, there is room for them at `packed`, and the side that is written can be.

use std::ops::Range;

use allcomm_reduce::{prefetch, prefetch_to_write};

/// Rows of up to a page that lie more than [`FAR`] bytes apart defeat the CPU's prefetcher, so they are fetched
/// [`AHEAD`] cache lines early. That takes a quarter off a halo with faces of 8 MiB.
const PREFETCHED_ROW: usize = 4096;
const FAR: isize = 1024;
const AHEAD: usize = 32;

/// A length, and a stride in bytes. Lists of them start with the slowest.
pub(crate) type Stride = (usize, isize);

/// The bytes of an element, as a constant where they are a number's.
trait Size: Copy {
    fn get(self) -> usize;
}

#[derive(Clone, Copy)]
struct Fixed<const BYTES: usize>;

impl<const BYTES: usize> Size for Fixed<BYTES> {
    #[inline(always)]
    fn get(self) -> usize {
        BYTES
    }
}

impl Size for usize {
    #[inline(always)]
    fn get(self) -> usize {
        self
    }
}

/// Calls the form of a function for the `size` of an element.
macro_rules! sized {
    ($size:expr, $function:ident($($argument:expr),*)) => {
        match $size {
            1 => $function::<PACKS>(Fixed::<1>, $($argument),*),
            2 => $function::<PACKS>(Fixed::<2>, $($argument),*),
            4 => $function::<PACKS>(Fixed::<4>, $($argument),*),
            8 => $function::<PACKS>(Fixed::<8>, $($argument),*),
            16 => $function::<PACKS>(Fixed::<16>, $($argument),*),
            size => $function::<PACKS>(size, $($argument),*),
        }
    };
}

/// A `range` of the elements along `axes`, counted from the `first`.
#[inline]
pub(crate) unsafe fn strided<const PACKS: bool>(
    size: usize,
    axes: &[Stride],
    range: Range<usize>,
    first: *mut u8,
    packed: *mut u8,
) -> *mut u8 {
    // SAFETY: the module's condition, which the caller meets.
    unsafe { sized!(size, part(axes, range, first, packed)) }
}

/// The elements at `indices` from the `first`.
#[inline]
pub(crate) unsafe fn listed<const PACKS: bool>(
    size: usize,
    indices: &[usize],
    first: *mut u8,
    packed: *mut u8,
) -> *mut u8 {
    unsafe fn each<const PACKS: bool>(
        size: impl Size,
        indices: &[usize],
        first: *mut u8,
        packed: *mut u8,
    ) -> *mut u8 {
        // SAFETY: each index is that of an element of the array.
        indices.iter().fold(packed, |next, index| unsafe {
            run::<PACKS>(first.add(index * size.get()), next, size.get())
        })
    }
    // SAFETY: the module's condition, which the caller meets.
    unsafe { sized!(size, each(indices, first, packed)) }
}

#[inline(always)]
unsafe fn run<const PACKS: bool>(scattered: *mut u8, packed: *mut u8, bytes: usize) -> *mut u8 {
    let (src, dst) = if PACKS { (scattered, packed) } else { (packed, scattered) };
    // SAFETY: the run lies in both arrays, and so do two halves that overlap. Those need no call of `memcpy`,
    // which would take longer than the copy.
    unsafe {
        let halves = |half: usize| {
            src.copy_to_nonoverlapping(dst, half);
            src.add(bytes - half).copy_to_nonoverlapping(dst.add(bytes - half), half);
        };
        match bytes {
            16..=32 => halves(16),
            33..=64 => halves(32),
            65..=128 => halves(64),
            _ => src.copy_to_nonoverlapping(dst, bytes),
        }
        packed.add(bytes)
    }
}

#[inline(always)]
fn step(first: *mut u8, index: usize, stride: isize) -> *mut u8 {
    first.wrapping_offset(index as isize * stride)
}

/// Cuts a `range` into the end of one slice along the slowest axis, whole slices, and the start of another.
unsafe fn part<const PACKS: bool>(
    size: impl Size,
    axes: &[Stride],
    range: Range<usize>,
    first: *mut u8,
    mut packed: *mut u8,
) -> *mut u8 {
    let (&(len, stride), rest) = axes.split_first().unwrap_or((&(1, 0), &[]));
    let inner: usize = rest.iter().map(|axis| axis.0).product();
    // SAFETY: each call is for some of the range's elements, in order.
    unsafe {
        if range.is_empty() {
            return packed;
        }
        if range.len() == len * inner {
            return whole::<PACKS>(size, (len, stride), rest, first, packed);
        }
        let start = range.start.div_ceil(inner);
        let end = range.end / inner;
        if range.start < start * inner {
            let before = (start - 1) * inner;
            let head = range.start - before..inner.min(range.end - before);
            packed = part::<PACKS>(size, rest, head, step(first, start - 1, stride), packed);
        }
        if start > end {
            return packed;
        }
        packed =
            whole::<PACKS>(size, (end - start, stride), rest, step(first, start, stride), packed);
        part::<PACKS>(size, rest, 0..range.end - end * inner, step(first, end, stride), packed)
    }
}

unsafe fn whole<const PACKS: bool>(
    size: impl Size,
    (len, stride): Stride,
    rest: &[Stride],
    first: *mut u8,
    packed: *mut u8,
) -> *mut u8 {
    // SAFETY: the rows and elements are those of the axes.
    unsafe {
        let ((rows, apart), (len, stride)) = match *rest {
            [] => ((1, 0), (len, stride)),
            [row] => ((len, stride), row),
            [next, ref rest @ ..] => {
                return (0..len).fold(packed, |packed, index| {
                    whole::<PACKS>(size, next, rest, step(first, index, stride), packed)
                });
            }
        };
        let rows = (0..rows).map(|index| step(first, index, apart));
        let fetch = |address: *mut u8, bytes: usize| match PACKS {
            true => (0..bytes).step_by(64).for_each(|at| prefetch(address.wrapping_add(at))),
            false => prefetch_to_write(address, bytes),
        };
        match (stride == size.get() as isize, len * size.get()) {
            (true, bytes @ ..=PREFETCHED_ROW) if apart > FAR => {
                let ahead = (AHEAD / bytes.div_ceil(64)).max(1);
                rows.fold(packed, |packed, row| {
                    fetch(step(row, ahead, apart), bytes);
                    run::<PACKS>(row, packed, bytes)
                })
            }
            (true, bytes) => rows.fold(packed, |packed, row| run::<PACKS>(row, packed, bytes)),
            (false, _) => rows.fold(packed, |packed, row| {
                (0..len).fold(packed, |packed, index| {
                    if stride > FAR {
                        fetch(step(row, index + AHEAD, stride), 1);
                    }
                    run::<PACKS>(step(row, index, stride), packed, size.get())
                })
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_range_of_any_axes_is_packed_in_order() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut array = Vec::from_iter(0..1u32 << 18);
        for _ in 0..2000 {
            let axes = Vec::from_iter((0..random.usize(..=4)).map(|_| {
                (
                    random.usize(1..[5, 40][random.clone().usize(..4) / 3]),
                    [1, -3, 50, -700][random.usize(..4)],
                )
            }));
            let expected = axes.iter().fold(vec![1 << 17], |cells, &(len, stride)| {
                cells
                    .iter()
                    .flat_map(|cell| (0..len as isize).map(move |index| cell + index * stride))
                    .collect()
            });
            let [a, b] = [(); 2].map(|()| random.usize(..=expected.len()));
            let range = a.min(b)..a.max(b);
            let mut packed = vec![0u32; a.abs_diff(b)];
            let axes = Vec::from_iter(axes.iter().map(|&(len, stride)| (len, 4 * stride)));
            // SAFETY: four axes reach under 2^17 elements from the middle, and the range has room.
            unsafe {
                super::strided::<true>(
                    4,
                    &axes,
                    range.clone(),
                    array.as_mut_ptr().add(1 << 17).cast(),
                    packed.as_mut_ptr().cast(),
                )
            };
            assert!(
                packed.iter().map(|&cell| cell as isize).eq(expected[range].iter().copied()),
                "{axes:?}"
            );
        }
    }
}
