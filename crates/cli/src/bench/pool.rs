//! `allcomm bench pool`: a warm pool's allocation and free, beside the driver's.

use std::array;
use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use allcomm::{Device, DeviceBuffer, Result};
use allcomm_types::units::Bytes;

use super::cuda;
use super::turns::median;
use crate::output::microseconds;

const SIZES: [usize; 4] = [256, 32 << 10, 1 << 20, 64 << 20];

/// A round allocates this many blocks and then frees them, and a figure is the median of the rounds.
const BLOCKS: usize = 8;
const ROUNDS: usize = 101;

/// Returns the seconds for one allocation and its free.
fn round<T>(mut allocate: impl FnMut() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    let blocks: [_; BLOCKS] = black_box(array::from_fn(|_| allocate()));
    for block in blocks {
        drop(block?);
    }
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
        let ours = microseconds(median(&mut ours));
        let theirs = microseconds(median(&mut theirs));
        println!("{:>9} {ours:>10.3} {theirs:>15.2} {:>8.1}", Bytes(size), theirs / ours);
    }
    Ok(ExitCode::SUCCESS)
}
