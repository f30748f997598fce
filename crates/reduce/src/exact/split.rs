//! Sums a block of values of similar magnitudes exactly, in vector registers.
//!
//! Let the *anchor* be 1.5 x 2^(u + 52), whose last bit is worth 2^u, and let |x| <= 2^(u + 50).
//! Then anchor + x has the anchor's exponent, so its bits, as an integer, exceed the anchor's by x
//! in whole units of 2^u. Those integers add up exactly. What the addition rounded off is an `f64`
//! of at most 2^(u - 1), and goes to the next *level*, whose unit is 51 bits lower. After the level
//! that reaches the last bit of the smallest value, nothing is left.

use std::array;

use super::accumulator::{Accumulator, FRACTION_BITS, exponent_field, unit_of};
use crate::isa::prefetch;

/// The values in a block. Its passes, and a dot product's two temporaries, stay in the L1 cache,
/// and a level's sum stays below 2^63.
pub(super) const BLOCK: usize = 512;
/// The values in a cache line.
pub(super) const LINE: usize = 8;
/// The values between two bursts of prefetches. A longer burst would fill the queue of cache misses.
const RUN: usize = 16 * LINE;

/// The bits that a level takes.
const LEVEL: i32 = 51;
/// The lowest unit that keeps all remainders normal, as subnormals stall some CPUs, and the highest
/// that has a finite anchor.
const UNITS: std::ops::RangeInclusive<i32> = f64::MIN_EXP - 1..=f64::MAX_EXP - 53;

/// Bounds on the exponent fields of a block's values, not counting zeros.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    low: u32,
    high: u32,
}

impl Extent {
    /// The extent of `values`, or `None` if all are zero.
    #[inline(always)]
    pub fn of(values: &[f64]) -> Option<Self> {
        // The upper halves suffice, and AVX2 has no 64-bit minimum. Less one, a zero wraps around.
        let mut low = u32::MAX;
        let mut high = 0;
        for value in values {
            let magnitude = value.to_bits() << 1;
            low = low.min((magnitude.wrapping_sub(1) >> 32) as u32);
            high = high.max((magnitude >> 32) as u32);
        }
        let field = |half: u32| half >> (FRACTION_BITS + 1 - 32);
        let all_are_zero = low == u32::MAX && high == 0;
        if all_are_zero { None } else { Some(Self { low: field(low), high: field(high) }) }
    }

    pub fn is_finite(self) -> bool {
        self.high < exponent_field(f64::INFINITY)
    }
}

/// Adds a block with this `extent` to `total`, or returns false if it is too wide or too extreme.
#[inline(always)]
pub(super) fn add(total: &mut Accumulator, values: &[f64], extent: Extent) -> bool {
    // The values are below 2^(their unit + 53), which must be 2^(first + 50) at most.
    let first = unit_of(extent.high) + 3;
    let further = ((first - unit_of(extent.low)) as u32).div_ceil(LEVEL as u32) as i32;
    if !UNITS.contains(&first) || !UNITS.contains(&(first - further * LEVEL)) {
        return false;
    }
    match 1 + further {
        2 => add_levels::<2>(total, values, first),
        3 => add_levels::<3>(total, values, first),
        4 => add_levels::<4>(total, values, first),
        5 => add_levels::<5>(total, values, first),
        6 => add_levels::<6>(total, values, first),
        // With more, the bins are as fast.
        _ => return false,
    }
    true
}

/// Adds `values` in so many levels, of which the `first` has that unit.
#[inline(always)]
fn add_levels<const LEVELS: usize>(total: &mut Accumulator, values: &[f64], first: i32) {
    let units: [i32; LEVELS] = array::from_fn(|level| first - level as i32 * LEVEL);
    let anchors = units.map(anchor);
    let mut sums = [0u64; LEVELS];
    for run in values.chunks(RUN) {
        let (lines, _) = run.as_chunks();
        for line in lines {
            prefetch_next_block(line);
        }
        // A plain reduction vectorises under every profile; explicit lanes didn't under LTO.
        for &value in run {
            let mut rest = value;
            for level in 0..LEVELS {
                let shifted = anchors[level] + rest;
                sums[level] = sums[level].wrapping_add(shifted.to_bits());
                rest -= shifted - anchors[level];
            }
        }
    }
    for level in 0..LEVELS {
        let offset = anchors[level].to_bits().wrapping_mul(values.len() as u64);
        total.add_scaled((sums[level].wrapping_sub(offset) as i64).into(), units[level]);
    }
}

/// The anchor of a level: 1.5 x 2^(`unit` + 52).
#[inline(always)]
fn anchor(unit: i32) -> f64 {
    let field = (unit - unit_of(1) + 1) as u64;
    f64::from_bits(field << FRACTION_BITS | 1 << (FRACTION_BITS - 1))
}

/// Keeps memory busy during a pass over a block that is already in the cache.
#[inline(always)]
pub(super) fn prefetch_next_block(line: &[f64; LINE]) {
    prefetch(line.as_ptr().wrapping_add(BLOCK).cast());
}
