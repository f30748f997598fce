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

/// The rows that a `rank` owns, out of `len`. The ranks' shares need not be equal.
fn share(len: usize, rank: usize, ranks: usize) -> Range<usize> {
    len * rank / ranks..len * (rank + 1) / ranks
}

/// Takes this rank's rows of a matrix, and returns its rows of the transpose.
fn transpose(world: &Communicator, mine: &[f64], rows: usize, columns: usize) -> Result<Vec<f64>> {
    let ranks = world.size();
    let own_rows = share(rows, world.rank(), ranks).len();
    let own_columns = share(columns, world.rank(), ranks).len();

    // Packing column by column puts together all that goes to one rank.
    let mut outgoing = Vec::with_capacity(mine.len());
    for column in 0..columns {
        for row in 0..own_rows {
            outgoing.push(mine[row * columns + column]);
        }
    }

    let mut send_counts = Vec::new();
    let mut receive_counts = Vec::new();
    for peer in 0..ranks {
        send_counts.push(own_rows * share(columns, peer, ranks).len());
        receive_counts.push(share(rows, peer, ranks).len() * own_columns);
    }
    let mut incoming = vec![0.0; rows * own_columns];
    let sent = Parts::packed(&send_counts);
    let received = Parts::packed(&receive_counts);
    world.all_to_all_varying(&outgoing, sent, &mut incoming, received)?;

    // Each of our columns becomes a row, and every peer has sent a piece of it.
    let mut transposed = Vec::with_capacity(incoming.len());
    for column in 0..own_columns {
        for peer in 0..ranks {
            let peer_rows = share(rows, peer, ranks);
            let start = peer_rows.start * own_columns + column * peer_rows.len();
            transposed.extend_from_slice(&incoming[start..start + peer_rows.len()]);
        }
    }
    Ok(transposed)
}

/// An entry of the matrix. No two are equal.
fn entry(row: usize, column: usize) -> f64 {
    (row * COLUMNS + column) as f64
}

fn main() -> Result<()> {
    let world = allcomm::init()?;
    let mut mine = Vec::new();
    for row in share(ROWS, world.rank(), world.size()) {
        for column in 0..COLUMNS {
            mine.push(entry(row, column));
        }
    }

    let transposed = transpose(&world, &mine, ROWS, COLUMNS)?;

    let mut correct = 0_usize;
    for (new_row, column) in share(COLUMNS, world.rank(), world.size()).enumerate() {
        for row in 0..ROWS {
            if transposed[new_row * ROWS + row] == entry(row, column) {
                correct += 1;
            }
        }
    }
    if let Some(total) = world.reduce_scalar(correct, Op::Sum, 0)? {
        println!("{total} of {} entries are in their places", ROWS * COLUMNS);
        assert_eq!(total, ROWS * COLUMNS);
    }
    Ok(())
}
