//! The blocks of a pencil FFT. A *pencil* has the whole of one axis, and a share of the other two.

use clap::ValueEnum;

use crate::bench::place::Place;
use crate::bench::programs::global_array::{C_ORDER, GlobalArray, share};
use crate::bench::programs::plain_redistribution::Block;

/// How the axes of a pencil lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Axes {
    /// Every pencil is in C order
    Kept,
    /// A pencil's whole axis is its fastest
    Reordered,
}

/// Returns the pencils of the rank in this `place`, in the order in which an FFT visits them: along the last axis, the middle one,
/// and the first.
pub fn pencils(global: GlobalArray, place: Place, axes: Axes) -> [Block; 3] {
    // The ranks form a matrix that is as square as it can be.
    let divides = |&columns: &usize| place.ranks.is_multiple_of(columns);
    let columns = (1..=place.ranks.isqrt()).rfind(divides).expect("1 divides any number");
    let by_row = |cells| share(cells, place.rank / columns, place.ranks / columns);
    let by_column = |cells| share(cells, place.rank % columns, columns);
    let order = |reordered| if axes == Axes::Reordered { reordered } else { C_ORDER };
    let GlobalArray([x, y, z]) = global;
    [
        Block::new([by_row(x), by_column(y), 0..z], C_ORDER),
        Block::new([by_row(x), 0..y, by_column(z)], order([0, 2, 1])),
        Block::new([0..x, by_row(y), by_column(z)], order([2, 1, 0])),
    ]
}
