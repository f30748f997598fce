//! Transposes a matrix that is split by rows over the ranks, as a parallel FFT does between its axes.
//!
//! ```text
//! cargo build --release --example transpose
//! mpirun -n 3 target/release/examples/transpose
//! ```

use std::ops::Range;

use allcomm::{Communicator, Op, Parts, Result};

const ROWS: usize = 1000;
const COLUMNS: usize = 700;

/// A rank's share of `len` rows. The shares need not be equal.
fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    len * rank / ranks..len * (rank + 1) / ranks
}

/// From this rank's rows of a matrix to its rows of the transpose.
fn transpose(world: &Communicator, mine: &[f64], [rows, columns]: [usize; 2]) -> Result<Vec<f64>> {
    let me = world.rank();
    let ranks = world.size();
    let height = share(rows, me, ranks).len();
    let width = share(columns, me, ranks).len();

    // Column by column, so that what each rank is to get lies together.
    let column = |column| mine.iter().skip(column).step_by(columns).copied();
    let outgoing: Vec<_> = (0..columns).flat_map(column).collect();
    let sent: Vec<_> = (0..ranks).map(|to| height * share(columns, to, ranks).len()).collect();
    let received: Vec<_> = (0..ranks).map(|from| share(rows, from, ranks).len() * width).collect();
    let mut incoming = vec![0.0; rows * width];
    let sent = Parts::packed(&sent);
    let received = Parts::packed(&received);
    world.all_to_all_varying(&outgoing, sent, &mut incoming, received)?;

    // Each rank has sent a stretch of each new row.
    let mut result = Vec::with_capacity(incoming.len());
    for row in 0..width {
        for stretch in (0..ranks).map(|from| share(rows, from, ranks)) {
            let start = stretch.start * width + row * stretch.len();
            result.extend_from_slice(&incoming[start..][..stretch.len()]);
        }
    }
    Ok(result)
}

fn main() -> Result<()> {
    let world = allcomm::init()?;
    let me = world.rank();
    let ranks = world.size();
    let entry = |row: usize, column: usize| (row * COLUMNS + column) as f64;
    let row = |row| (0..COLUMNS).map(move |column| entry(row, column));
    let mine: Vec<_> = share(ROWS, me, ranks).flat_map(row).collect();

    let transposed = transpose(&world, &mine, [ROWS, COLUMNS])?;

    let column = |column| (0..ROWS).map(move |row| entry(row, column));
    let expected = share(COLUMNS, me, ranks).flat_map(column);
    let right = expected.zip(transposed).filter(|(expected, found)| expected == found).count();
    if let Some(right) = world.reduce_scalar(right, Op::Sum, 0)? {
        println!("{right} of {} entries are in their places", ROWS * COLUMNS);
        assert_eq!(right, ROWS * COLUMNS);
    }
    Ok(())
}
