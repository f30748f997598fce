//! `allcomm bench pool`: a warm pool's allocation and free, beside the driver's.

use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use allcomm::{Device, DeviceBuffer, Result};
use allcomm_types::units::Bytes;

use super::cuda;
use super::measure::median;

const SIZES: [usize; 4] = [256, 32 << 10, 1 << 20, 64 << 20];

/// A round allocates this many blocks and then frees them, and a figure is the median of the rounds.
const BLOCKS: usize = 8;
const ROUNDS: usize = 101;

/// The seconds for one allocation and its free.
fn round<T>(mut allocate: impl FnMut() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    let blocks = black_box([(); BLOCKS].map(|()| allocate()));
    blocks.into_iter().try_for_each(|block| block.map(drop))?;
    Ok(start.elapsed().as_secs_f64() / BLOCKS as f64)
}

pub fn run() -> Result<ExitCode> {
    let device = Device::open(0)?;
    let stream = device.new_stream()?;
    println!("One allocation and its free, {BLOCKS} at a time, on {device:?}\n");
    println!("{:>9} {:>10} {:>15} {:>8}", "size", "pool us", "cuMemAlloc us", "ratio");
    for size in SIZES {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..ROUNDS {
            ours.push(round(|| DeviceBuffer::new(&stream, size))?);
            theirs.push(round(|| cuda::Allocation::new(&device, size))?);
        }
        let ours = median(&mut ours) * 1e6;
        let theirs = median(&mut theirs) * 1e6;
        println!("{:>9} {ours:>10.3} {theirs:>15.2} {:>8.1}", Bytes(size), theirs / ours);
    }
    Ok(ExitCode::SUCCESS)
}
