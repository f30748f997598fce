//! Folding packed values into scattered cells of an array: those that a list names, or those at equal distances.

use std::iter::zip;

use allcomm_types::Reduction;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::units::CACHE_LINE;

use crate::copy::Stores;
use crate::fold::{Kernel, dispatch, fold};
use crate::isa::{prefetch, prefetch_to_write};
use crate::rules::{Operator, Stored};

/// A cell of at least so many bytes is worth a [`fold`] of its own, which has the CPU's widest vectors.
const LONG_CELL: usize = 512;

/// Cells of up to a page that lie more than [`FAR`] bytes apart defeat the CPU's prefetcher, so they are fetched [`AHEAD`]
/// cache lines early.
const PREFETCHED_CELL: usize = 4096;
const FAR: isize = 1024;
const AHEAD: usize = 32;

/// The cells of an array that have some `indices`.
#[derive(Clone, Copy, Debug)]
pub struct Listed<'a> {
    /// The index of each cell. One may come several times.
    pub indices: &'a [u32],
    /// The indices of cells that will soon be needed, if any. One is fetched into the cache with each cell that is visited.
    pub upcoming: &'a [u32],
}

impl Listed<'_> {
    /// Gives `each` the address of one cell after another, if that of cell 0 is `array`.
    #[inline(always)]
    pub fn visit(self, array: *mut u8, cell_size: usize, mut each: impl FnMut(*mut u8)) {
        let cell = |index: u32| array.wrapping_add(index as usize * cell_size);
        for (&index, &upcoming) in zip(self.indices, self.upcoming) {
            prefetch(cell(upcoming));
            each(cell(index));
        }
        for &index in self.indices.get(self.upcoming.len()..).unwrap_or_default() {
            each(cell(index));
        }
    }
}

/// The cells of an array that lie at equal distances.
#[derive(Clone, Copy, Debug)]
pub struct Strided {
    /// The number of cells.
    pub count: usize,
    /// The bytes from the start of one to that of the next.
    pub stride: isize,
}

/// Some cells of an array, in an order.
trait Scattered: Copy {
    /// Gives `each` the address of one cell after another.
    fn visit(self, array: *mut u8, cell_size: usize, each: impl FnMut(*mut u8));
}

impl Scattered for Listed<'_> {
    #[inline(always)]
    fn visit(self, array: *mut u8, cell_size: usize, each: impl FnMut(*mut u8)) {
        Listed::visit(self, array, cell_size, each);
    }
}

impl Scattered for Strided {
    #[inline(always)]
    fn visit(self, array: *mut u8, cell_size: usize, mut each: impl FnMut(*mut u8)) {
        let cell = |index: usize| array.wrapping_offset(index as isize * self.stride);
        if self.stride > FAR && (1..=PREFETCHED_CELL).contains(&cell_size) {
            let cells_ahead = (AHEAD / cell_size.div_ceil(CACHE_LINE)).max(1);
            for index in 0..self.count {
                prefetch_to_write(cell(index + cells_ahead), cell_size);
                each(cell(index));
            }
        } else {
            for index in 0..self.count {
                each(cell(index));
            }
        }
    }
}

/// Folds each of the packed `values` into the next of the listed `cells` of `array`.
///
/// A cell that is listed several times takes its values in order. Each step gives the bits of a [`fold`] of the cell and the
/// value.
///
/// # Safety
/// `cell_size` is a whole number of the reduction's elements. The cells can be read and written, and a value for each can be
/// read at `values`, which lie elsewhere.
pub unsafe fn fold_listed(
    reduction: Reduction,
    cell_size: usize,
    cells: Listed,
    values: *const u8,
    array: *mut u8,
) {
    // SAFETY: the caller lends the cells and their values, which hold the reduction's elements.
    unsafe { ScatteredOperands { cell_size, cells, values, array }.fold(reduction) }
}

/// Does what [`fold_listed`] does, for `cells` at equal distances from the start of `array` on.
///
/// # Safety
/// `cell_size` is a whole number of the reduction's elements. The cells can be read and written, and a value for each can be
/// read at `values`, which lie elsewhere.
pub unsafe fn fold_strided(
    reduction: Reduction,
    cell_size: usize,
    cells: Strided,
    values: *const u8,
    array: *mut u8,
) {
    // SAFETY: the caller lends the cells and their values, which hold the reduction's elements.
    unsafe { ScatteredOperands { cell_size, cells, values, array }.fold(reduction) }
}

/// The arguments of [`fold_listed`] or [`fold_strided`]. They are *valid* if they meet its needs.
struct ScatteredOperands<C> {
    cell_size: usize,
    cells: C,
    values: *const u8,
    array: *mut u8,
}

impl<C: Scattered> ScatteredOperands<C> {
    /// # Safety
    /// The operands are valid for the `reduction`.
    unsafe fn fold(&self, reduction: Reduction) {
        let _timer = Timer::of(Phase::Reduction);
        let Self { cell_size, cells, mut values, array } = *self;
        if cell_size < LONG_CELL {
            // SAFETY: the caller promises operands that are valid for the reduction.
            return unsafe { dispatch(reduction, self) };
        }
        cells.visit(array, cell_size, |cell| {
            // SAFETY: the caller lends each cell and a value for it, which hold the reduction's elements.
            unsafe { fold(reduction, 2, &[cell, values], cell, cell_size, Stores::Cached) };
            values = values.wrapping_add(cell_size);
        });
    }
}

impl<C: Scattered> Kernel for ScatteredOperands<C> {
    unsafe fn run<T: Stored, O: Operator<T::Wide>, const N: usize>(&self) {
        let Self { cell_size, cells, values, array } = *self;
        let mut value = values.cast::<T>();
        let per_cell = cell_size / size_of::<T>();
        // Most cells are one number, and a loop over their numbers would double the time.
        if per_cell == 1 {
            cells.visit(array, size_of::<T>(), |cell| {
                // SAFETY: the caller lends each cell, and a value for it.
                unsafe { fold_one::<T, O>(cell.cast(), value) };
                value = value.wrapping_add(1);
            });
            return;
        }
        cells.visit(array, cell_size, |cell| {
            for number in 0..per_cell {
                // SAFETY: the caller lends each cell and a value for it, and both hold that many numbers.
                unsafe { fold_one::<T, O>(cell.cast::<T>().add(number), value.add(number)) };
            }
            value = value.wrapping_add(per_cell);
        });
    }
}

/// Replaces `total` with its fold with `value`.
///
/// # Safety
/// Both can be read, and `total` can be written.
#[inline(always)]
unsafe fn fold_one<T: Stored, O: Operator<T::Wide>>(total: *mut T, value: *const T) {
    // SAFETY: the caller lets us read both.
    let [left, right] = T::widen(unsafe { [total.read_unaligned(), value.read_unaligned()] });
    let [result] = T::narrow([O::finish(O::combine(left, right), 2)]);
    // SAFETY: the caller lets us write the total.
    unsafe { total.write_unaligned(result) };
}

#[cfg(test)]
mod tests {
    use allcomm_types::{ElementType, Op};

    use super::*;

    const CELLS: usize = 20;
    const VALUES: usize = 100;

    /// Checks that `fold_all`, which gets the values and the array, folds them into the cells with those `indices`.
    fn matches_a_fold_for_each_value(
        reduction: Reduction,
        size: usize,
        indices: &[u32],
        fold_all: impl Fn(*const u8, *mut u8),
    ) {
        let mut random = fastrand::Rng::with_seed(size as u64);
        let mut values = vec![0; indices.len() * size];
        random.fill(&mut values);
        let mut array = vec![0; CELLS * size];
        random.fill(&mut array);
        let mut expected = array.clone();
        for (&index, value) in indices.iter().zip(values.chunks(size)) {
            let cell = expected[index as usize * size..][..size].as_mut_ptr();
            // SAFETY: the cell and the value both have that size.
            unsafe { fold(reduction, 2, &[cell, value.as_ptr()], cell, size, Stores::Cached) };
        }
        fold_all(values.as_ptr(), array.as_mut_ptr());
        assert!(array == expected, "{reduction:?}, in cells of {size} bytes");
    }

    fn check_both_kinds(reduction: Reduction, size: usize, indices: &[u32]) {
        let listed = Listed { indices, upcoming: &indices[VALUES / 2..] };
        // SAFETY: the indices lie in the array, and there is a value for each.
        matches_a_fold_for_each_value(reduction, size, indices, |values, array| unsafe {
            fold_listed(reduction, size, listed, values, array);
        });
        let strided = Strided { count: 4, stride: 6 * size as isize };
        // SAFETY: the four cells lie in the array, and there is a value for each.
        matches_a_fold_for_each_value(reduction, size, &[0, 6, 12, 18], |values, array| unsafe {
            fold_strided(reduction, size, strided, values, array);
        });
    }

    #[test]
    fn scattered_cells_get_the_bits_of_one_fold_after_another() {
        let mut random = fastrand::Rng::with_seed(2);
        let indices = Vec::from_iter((0..VALUES).map(|_| random.u32(..CELLS as u32)));
        for &element in ElementType::ALL {
            for reduction in Op::ALL.iter().filter_map(|&op| Reduction::new(element, op).ok()) {
                for size in [element.size(), 3 * element.size(), LONG_CELL / 2, LONG_CELL] {
                    check_both_kinds(reduction, size, &indices);
                }
            }
        }
    }
}
