//! The values of a 3-D array that is spread over the ranks, and the check of a block of it.
//!
//! Each cell's value says which cell it is and in which call it was written, so a misplaced or stale one is wrong.

use std::array::from_fn;
use std::fmt::Display;
use std::ops::Range;

use allcomm::Plain;
use num_complex::Complex64;

use super::plain_redistribution::Block;
use crate::bench::values::Verdict;
use crate::error;

pub const C_ORDER: [usize; 3] = [0, 1, 2];

pub trait Element: Plain + Default + PartialEq + Display {
    /// Returns the value, in the `call` of this number, of the cell that has this `index` in C order.
    fn of(index: i32, call: usize) -> Self;
}

impl Element for f64 {
    fn of(index: i32, call: usize) -> Self {
        // Every index is below this, and the sum stays exact for millions of calls.
        const INDICES: f64 = (1u64 << i32::BITS) as f64;
        f64::from(index) + INDICES * (1 + call % (1 << 20)) as f64
    }
}

impl Element for Complex64 {
    fn of(index: i32, call: usize) -> Self {
        Self::new(f64::from(index), (1 + call) as f64)
    }
}

/// Returns the share of so many `cells` that the `part` of this number gets, out of so many `parts`.
pub fn share(cells: usize, part: usize, parts: usize) -> Range<usize> {
    cells * part / parts..cells * (part + 1) / parts
}

/// Describes a `block` to the library.
pub fn our_block(block: &Block) -> allcomm::Block<3> {
    allcomm::Block::new(block.cells.clone()).order(block.order).ghosts(block.ghosts)
}

/// An array that has this many cells along each axis, and fewer than 2^31 in all.
#[derive(Clone, Copy, Debug)]
pub struct GlobalArray(pub [usize; 3]);

/// Cells that lie next to each other in a block's array.
struct Row {
    in_array: Range<usize>,
    /// The index in the global array of the first cell, and the step to the next.
    first: i32,
    step: i32,
}

impl Row {
    #[inline]
    fn values<T: Element>(&self, call: usize) -> impl Iterator<Item = T> {
        (0..self.in_array.len() as i32).map(move |at| T::of(self.first + at * self.step, call))
    }
}

impl GlobalArray {
    /// Returns all cells, in C order.
    pub fn whole(self) -> Block {
        Block::new(from_fn(|axis| 0..self.0[axis]), C_ORDER)
    }

    fn for_each_row(self, block: &Block, mut visit: impl FnMut(Row)) {
        let whole = self.whole();
        let [slow, middle, fast] = block.order;
        let step = self.0[fast + 1..].iter().product::<usize>() as i32;
        let mut cell = [block.cells[fast].start; 3];
        for plane in block.cells[slow].clone() {
            for row in block.cells[middle].clone() {
                cell[slow] = plane;
                cell[middle] = row;
                let start = block.index_of(cell);
                let in_array = start..start + block.cells[fast].len();
                visit(Row { in_array, first: whole.index_of(cell) as i32, step });
            }
        }
    }

    /// Gives the cells of a `block` their values for the `call` of this number.
    pub fn write<T: Element>(self, block: &Block, array: &mut [T], call: usize) {
        self.for_each_row(block, |row| {
            for (cell, value) in array[row.in_array.clone()].iter_mut().zip(row.values(call)) {
                *cell = value;
            }
        });
    }

    /// Checks that the cells of a `block` have their values for the `call` of this number.
    pub fn check<T: Element>(self, block: &Block, array: &[T], call: usize) -> Verdict {
        let mut verdict = Ok(());
        self.for_each_row(block, |row| {
            let mut pairs = row.in_array.clone().zip(row.values::<T>(call));
            if verdict.is_ok()
                && let Some((index, expected)) = pairs.find(|&(at, value)| array[at] != value)
            {
                let found = array[index];
                let message = format!("wrong result: element {index} is {found}, not {expected}");
                verdict = Err(error::wrong_result(message));
            }
        });
        verdict
    }
}

#[test]
fn a_stale_cell_and_a_block_in_another_order_are_wrong() {
    let global = GlobalArray([4, 5, 6]);
    let block = Block::new([1..3, 0..5, 2..5], [0, 2, 1]);
    let mut array = vec![Complex64::default(); block.array_len()];
    global.write(&block, &mut array, 7);
    assert_eq!(array[1], Complex64::new(38.0, 8.0));
    global.check(&block, &array, 7).unwrap();
    assert!(global.check(&Block::new(block.cells.clone(), C_ORDER), &array, 7).is_err());
    array[29].im -= 1.0;
    assert!(global.check(&block, &array, 7).unwrap_err().to_string().contains("element 29"));
}
