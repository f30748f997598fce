//! The options that the benchmarks of calls share.

use allcomm_types::units::parse_bytes;

use crate::ranks::Ranks;

/// One contender may take at most a day at one size.
const MAX_SECONDS: f64 = 86_400.0;

#[derive(clap::Args, Debug)]
pub struct TimingOptions {
    /// Time to spend on each contender at each size; at least 7 calls are timed
    #[arg(long, default_value = "0.15", value_parser = parse_seconds)]
    pub seconds: f64,

    /// Print JSON in place of tables
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub ranks: Ranks,
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    match parse_bytes(text) {
        Some(bytes @ 1..) => Ok(bytes),
        _ => Err("expected a size above zero and under 16 GiB, such as 8, 1KiB or 64MiB"),
    }
}

fn parse_seconds(text: &str) -> Result<f64, String> {
    match text.parse() {
        Ok(seconds @ 0.0..=MAX_SECONDS) => Ok(seconds),
        _ => Err(format!("expected a number of seconds up to {MAX_SECONDS}, such as 0.5")),
    }
}
