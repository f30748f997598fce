//! A job that streams its field to a process outside it, while it runs. Start `viewer.rs` first.
//!
//! ```text
//! cargo build -p allcomm-ucx --examples
//! mpirun -n 3 target/debug/examples/ripples 127.0.0.1:13337
//! ```

use allcomm::{HostArray, Parts, Result};
use allcomm_ucx::{Array, Options, Ucx};

const SHAPE: [usize; 2] = [24, 72];

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).expect("usage: ripples ADDRESS:PORT");
    let world = allcomm::init()?;
    let viewer = match world.rank() {
        0 => Some(Ucx::init(Options::new())?.connect(address).await?),
        _ => None,
    };
    let rows = |rank: usize| SHAPE[0] * rank / world.size()..SHAPE[0] * (rank + 1) / world.size();
    let counts: Vec<_> = (0..world.size()).map(|rank| rows(rank).len() * SHAPE[1]).collect();

    for step in 0..20 {
        let height = |y: usize, x: usize| {
            ((x as f32 / 2.0 - 18.0).hypot(y as f32 - 12.0) - step as f32).sin()
        };
        let mine: Vec<_> =
            rows(world.rank()).flat_map(|y| (0..SHAPE[1]).map(move |x| height(y, x))).collect();
        let mut field = HostArray::zeros(if viewer.is_some() { SHAPE } else { [0; 2] })?;
        world.gather_varying(&mine, &mut field, Parts::packed(&counts), 0)?;
        if let Some(viewer) = &viewer {
            viewer.send(Array::from(field).into_frames()).await?;
        }
    }
    if let Some(viewer) = viewer { viewer.close().await } else { Ok(()) }
}
