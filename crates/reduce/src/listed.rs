//! Folding packed values into the cells of an array that a list names.

use allcomm_types::Reduction;
use allcomm_types::trace::{Phase, Timer};

use crate::fold::{Kernel, dispatch};
use crate::rules::{Operator, Stored};

/// Folds each of the packed `values` into the cell of `array` that has the next of the `indices`.
///
/// A cell that is listed several times takes its values in order. Each step gives the bits of a [`fold`](crate::fold) of
/// the cell and the value.
///
/// # Safety
/// `cell_size` is a whole number of the reduction's elements. The listed cells can be read and written, and a cell for each
/// index can be read at `values`, which lie elsewhere.
pub unsafe fn fold_listed(
    reduction: Reduction,
    cell_size: usize,
    indices: &[usize],
    values: *const u8,
    array: *mut u8,
) {
    let _timer = Timer::of(Phase::Reduction);
    // SAFETY: the caller lends the cells and their values, which hold the reduction's elements.
    unsafe { dispatch(reduction, &ListedOperands { cell_size, indices, values, array }) }
}

/// The arguments of [`fold_listed`].
struct ListedOperands<'a> {
    cell_size: usize,
    indices: &'a [usize],
    values: *const u8,
    array: *mut u8,
}

impl Kernel for ListedOperands<'_> {
    unsafe fn run<T: Stored, O: Operator<T::Wide>, const N: usize>(&self) {
        let Self { cell_size, indices, values, array } = *self;
        let values = values.cast::<T>();
        let array = array.cast::<T>();
        let per_cell = cell_size / size_of::<T>();
        // Most cells are one number, and a loop over their numbers would double the time.
        if per_cell == 1 {
            for (position, &index) in indices.iter().enumerate() {
                // SAFETY: the caller lends each listed cell, and a value for it.
                unsafe { fold_one::<T, O>(array.add(index), values.add(position)) };
            }
            return;
        }
        for (position, &index) in indices.iter().enumerate() {
            let cell = array.wrapping_add(index * per_cell);
            let value = values.wrapping_add(position * per_cell);
            for number in 0..per_cell {
                // SAFETY: the caller lends each listed cell and a value for it, and both hold that many numbers.
                unsafe { fold_one::<T, O>(cell.add(number), value.add(number)) };
            }
        }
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
    use crate::{Stores, fold};

    const CELLS: usize = 20;
    const VALUES: usize = 100;

    fn matches_a_fold_for_each_value(
        reduction: Reduction,
        size: usize,
        random: &mut fastrand::Rng,
    ) {
        let indices = Vec::from_iter((0..VALUES).map(|_| random.usize(..CELLS)));
        let values = Vec::from_iter((0..VALUES * size).map(|_| random.u8(..)));
        let mut array = Vec::from_iter((0..CELLS * size).map(|_| random.u8(..)));
        let mut expected = array.clone();
        for (index, value) in indices.iter().zip(values.chunks(size)) {
            let cell = expected[index * size..][..size].as_mut_ptr();
            // SAFETY: the cell and the value both have that size.
            unsafe { fold(reduction, 2, &[cell, value.as_ptr()], cell, size, Stores::Cached) };
        }
        // SAFETY: the indices lie in the array, and there is a value for each.
        unsafe { fold_listed(reduction, size, &indices, values.as_ptr(), array.as_mut_ptr()) };
        assert!(array == expected, "{reduction:?}, in cells of {size} bytes");
    }

    #[test]
    fn repeated_cells_get_the_bits_of_one_fold_after_another() {
        let mut random = fastrand::Rng::with_seed(2);
        for &element in ElementType::ALL {
            for reduction in Op::ALL.iter().filter_map(|&op| Reduction::new(element, op).ok()) {
                matches_a_fold_for_each_value(reduction, element.size(), &mut random);
                matches_a_fold_for_each_value(reduction, 3 * element.size(), &mut random);
            }
        }
    }
}
