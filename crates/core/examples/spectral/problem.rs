//! What the command line says of the problem.

use clap::builder::RangedU64ValueParser;

/// An axis has at most this many points.
const MAX_POINTS: usize = 1 << 16;

#[derive(clap::Args)]
pub struct Problem {
    /// Points along each axis, as one number or as three, such as 96x80x50
    #[arg(long, default_value = "64", value_parser = parse_grid)]
    pub grid: [usize; 3],
    /// Time steps; the packet swings to and fro in 628
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=u32::MAX.into()))]
    pub steps: usize,
    /// Take the steps again and again for this long, and report the mean time
    #[arg(long, default_value_t = 0.0)]
    pub seconds: f64,
}

fn parse_grid(text: &str) -> Result<[usize; 3], String> {
    let parse = |word: &str| word.parse().ok().filter(|points| (1..=MAX_POINTS).contains(points));
    match Option::<Vec<usize>>::from_iter(text.split('x').map(parse)).as_deref() {
        Some(&[points]) => Ok([points; 3]),
        Some(&[x, y, z]) => Ok([x, y, z]),
        _ => Err(format!("expected one or three numbers from 1 to {MAX_POINTS}, such as 96x80x50")),
    }
}
