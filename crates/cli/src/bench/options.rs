//! The options that the benchmarks of calls share.

use allcomm_types::units::parse_bytes;

use crate::ranks::Ranks;

/// A day, for one contender at one size.
const MAX_SECONDS: f64 = 86_400.0;

#[derive(clap::Args, Debug)]
pub struct TimingOptions {
    /// Time to spend on each contender at each size; at least 7 calls are timed
    #[arg(long, default_value = "0.15", value_parser = seconds)]
    pub seconds: f64,

    /// Print JSON in place of tables
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub ranks: Ranks,
}

pub fn size(text: &str) -> Result<usize, &'static str> {
    parse_bytes(text)
        .filter(|&bytes| bytes > 0)
        .ok_or("expected a size above zero and under 16 GiB, such as 8, 1KiB or 64MiB")
}

fn seconds(text: &str) -> Result<f64, String> {
    (text.parse().ok())
        .filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds))
        .ok_or_else(|| format!("expected a number of seconds up to {MAX_SECONDS}, such as 0.5"))
}
