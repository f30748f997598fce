//! Step 1: the whole plate in one process, without allcomm.

use crate::plate::{Block, CELLS, Solution, TOLERANCE};

pub fn solve() -> Solution {
    let block = Block { rows: 0..CELLS, columns: 0..CELLS };
    let mut field = block.initial_field();
    let mut next = block.initial_field();
    let mut sweeps = 0;
    let mut change = f64::INFINITY;
    while change > TOLERANCE {
        change = block.sweep(&field, &mut next);
        std::mem::swap(&mut field, &mut next);
        sweeps += 1;
    }
    Solution { sweeps, temperatures: block.without_border(&field) }
}

pub fn main() {
    solve().print();
}
