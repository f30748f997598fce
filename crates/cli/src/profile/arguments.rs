//! The command line.

use std::path::PathBuf;

use allcomm::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::memory::Memory;
use crate::{error, launcher, node};

/// Each call's times and its events in the timeline are kept to the end: gigabytes, at this many.
const MAX_ITERATIONS: u64 = 10_000_000;

/// What to all-reduce.
#[derive(clap::Args, Debug)]
pub struct Arguments {
    /// The array's axes, such as 1000x1000
    #[arg(long, value_parser = shape)]
    pub(super) shape: Shape,

    /// The type of its elements
    #[arg(long, value_enum, default_value_t = Dtype::F64)]
    pub(super) dtype: Dtype,

    /// The lowest and highest of the random inputs
    #[arg(long, default_value = "-1,1", allow_hyphen_values = true, value_parser = range)]
    pub(super) range: [f64; 2],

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
        let size = match self.dtype {
            Dtype::F16 | Dtype::Bf16 => 2,
            Dtype::F32 | Dtype::I32 => 4,
            Dtype::F64 | Dtype::I64 => 8,
        };
        // The source, the destination, and the array in which they are filled and checked.
        let host_arrays = match self.memory {
            Memory::Host => 3,
            Memory::Device => 1,
        };
        node::require_room(len, host_arrays * size, launcher::local_ranks())
            .map_err(|why| error::invalid(format!("--shape is too large; {why}")))
    }
}

#[derive(Clone, Debug, Serialize)]
pub(super) struct Shape(pub Vec<usize>);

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

fn shape(text: &str) -> Result<Shape, &'static str> {
    let axes: Result<_, _> = text.split(['x', 'X', ',']).map(|axis| axis.trim().parse()).collect();
    axes.map(Shape).map_err(|_| "expected lengths such as 1000x1000")
}

fn range(text: &str) -> Result<[f64; 2], &'static str> {
    let parse = || {
        let (low, high) = text.split_once(',')?;
        let [low, high]: [f64; 2] = [low.trim().parse().ok()?, high.trim().parse().ok()?];
        (low <= high && (high - low).is_finite()).then_some([low, high])
    };
    parse().ok_or("expected two numbers, the lower first, such as -1,1")
}
