//! Draws the fields that a job streams to it. It needs no MPI; see `ripples.rs` for the job.
//!
//! ```text
//! cargo run -p allcomm-ucx --example viewer 127.0.0.1:13337
//! ```
//!
//! For a job on another host, listen on `0.0.0.0:13337`, and give both programs the same `ALLCOMM_TOKEN`.

use allcomm_ucx::{Array, Options, Result, Ucx};

const SHADES: &[u8] = b" .:-=+*#%@";

/// Returns the character for a value between -1 and 1.
fn shade(value: f32) -> char {
    let index = (value + 1.0) / 2.0 * SHADES.len() as f32;
    char::from(SHADES[(index as usize).min(SHADES.len() - 1)])
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let address = std::env::args().nth(1).expect("usage: viewer ADDRESS:PORT");
    let listener = Ucx::init(Options::new().device_frames_on_host(true))?.listen(address)?;
    println!("listening on {}", listener.local_addr());
    let job = listener.accept().await?;
    for step in 0.. {
        let Some(frames) = job.receive().await? else { break };
        let field = Array::from_frames(frames)?.to_host::<f32>()?;
        println!("step {step}: {} x f32", field.layout());
        let width = field.layout().shape().last().map_or(1, |&width| width.max(1));
        for row in field.chunks(width) {
            println!("{}", String::from_iter(row.iter().copied().map(shade)));
        }
    }
    Ok(())
}
