//! The command line.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use allcomm::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::memory::Memory;
use crate::{error, launcher, node};

/// Each call's times and its events in the timeline are kept to the end, which takes gigabytes at
/// this many calls.
const MAX_ITERATIONS: u64 = 10_000_000;

/// What to all-reduce.
#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The array's axes, such as 1000x1000
    #[arg(long, value_parser = parse_axes)]
    pub(super) shape: Axes,

    /// The type of its elements
    #[arg(long, value_enum, default_value_t = Dtype::F64)]
    pub(super) dtype: Dtype,

    /// The lowest and highest of the random inputs
    #[arg(long, default_value = "-1,1", allow_hyphen_values = true, value_parser = parse_range)]
    pub(super) range: RangeInclusive<f64>,

    /// The calls to make: the first, the second, and the rest
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(3..=MAX_ITERATIONS))]
    pub(super) iterations: u64,

    /// Where the arrays are
    #[arg(long, value_enum, default_value_t = Memory::Host)]
    pub(super) memory: Memory,

    /// The file for the figures
    #[arg(long, default_value = "allcomm-profile.json")]
    pub(super) json: PathBuf,

    /// The file for the timeline
    #[arg(long, default_value = "allcomm-trace.json")]
    pub(super) trace: PathBuf,
}

impl Arguments {
    /// Refuses a shape that the node has no memory for.
    pub fn validate(&self) -> Result<()> {
        let len = self.shape.0.iter().fold(1, |len: usize, &axis| len.saturating_mul(axis));
        // There are a source, a destination, and a host array in which those are filled and checked.
        let host_arrays = match self.memory {
            Memory::Host => 3,
            Memory::Device => 1,
        };
        node::require_room(len, host_arrays * self.dtype.size(), launcher::local_ranks())
            .map_err(|why| error::invalid(format!("--shape is too large; {why}")))
    }
}

/// The length of each axis of the array.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Axes(pub Vec<usize>);

#[derive(Clone, Copy, Debug, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Dtype {
    F16,
    Bf16,
    F32,
    F64,
    I32,
    I64,
}

impl Dtype {
    fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

fn parse_axes(text: &str) -> Result<Axes, &'static str> {
    let mut lengths = Vec::new();
    for axis in text.split(['x', 'X', ',']) {
        lengths.push(axis.trim().parse().map_err(|_| "expected lengths such as 1000x1000")?);
    }
    Ok(Axes(lengths))
}

fn parse_range(text: &str) -> Result<RangeInclusive<f64>, &'static str> {
    if let Some((low, high)) = text.split_once(',')
        && let Ok(low) = low.trim().parse::<f64>()
        && let Ok(high) = high.trim().parse::<f64>()
        && low <= high
        && (high - low).is_finite()
    {
        return Ok(low..=high);
    }
    Err("expected two numbers, the lower first, such as -1,1")
}
