//! A job that streams its field to a process outside it, while it runs. Start `viewer.rs` first.
//!
//! ```text
//! cargo build -p allcomm-ucx --examples
//! mpirun -n 3 target/debug/examples/ripples 127.0.0.1:13337
//! ```

use std::ops::Range;

use allcomm::{HostArray, Parts, Result};
use allcomm_ucx::{Array, Options, Ucx};

const HEIGHT: usize = 24;
const WIDTH: usize = 72;
const STEPS: usize = 20;

/// Returns the rows of the field that `rank` computes.
fn rows_of(rank: usize, ranks: usize) -> Range<usize> {
    HEIGHT * rank / ranks..HEIGHT * (rank + 1) / ranks
}

/// Returns the height of a wave that spreads from the centre.
fn ripple(row: usize, column: usize, step: usize) -> f32 {
    let down = row as f32 - HEIGHT as f32 / 2.0;
    // A character is half as wide as it is tall.
    let across = (column as f32 - WIDTH as f32 / 2.0) / 2.0;
    (across.hypot(down) - step as f32).sin()
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).expect("usage: ripples ADDRESS:PORT");
    let world = allcomm::init()?;
    let viewer = match world.rank() {
        0 => Some(Ucx::init(Options::new())?.connect(address).await?),
        _ => None,
    };
    let ranks = world.size();
    let counts: Vec<_> = (0..ranks).map(|rank| rows_of(rank, ranks).len() * WIDTH).collect();

    for step in 0..STEPS {
        let mut mine = Vec::new();
        for row in rows_of(world.rank(), ranks) {
            mine.extend((0..WIDTH).map(|column| ripple(row, column, step)));
        }
        let mut field = HostArray::zeros(if viewer.is_some() { [HEIGHT, WIDTH] } else { [0, 0] })?;
        world.gather_varying(&mine, &mut field, Parts::packed(&counts), 0)?;
        if let Some(viewer) = &viewer {
            viewer.send(Array::from(field).into_frames()).await?;
        }
    }
    if let Some(viewer) = viewer {
        viewer.close().await?;
    }
    Ok(())
}
