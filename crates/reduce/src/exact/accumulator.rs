//! A fixed-point number that holds any sum of products of `f64`, and its rounding.

use std::iter::zip;

/// The bits of a significand that are stored.
pub(super) const FRACTION_BITS: u32 = 52;
/// The exponent of the last bit of a subnormal.
pub(super) const MIN_UNIT: i32 = -1074;
/// The exponent of the accumulator's last bit, which is that of the smallest product.
const UNIT: i32 = 2 * MIN_UNIT;

/// A limb is a digit of this many bits in an `i64`; the rest is room for carries that are put off.
const DIGIT: u32 = 32;
/// The number of limbs. Products are below 2^2048, and there are fewer than 2^64 of them.
const LIMBS: usize = ((2048 + 64 - UNIT) as usize).div_ceil(DIGIT as usize);

// After the limbs come flags for what they can't express. Any value above zero means "seen".
const NAN: usize = LIMBS;
const PLUS_INFINITY: usize = LIMBS + 1;
const MINUS_INFINITY: usize = LIMBS + 2;
const MINUS_ZERO: usize = LIMBS + 3;
const NOT_MINUS_ZERO: usize = LIMBS + 4;
const WORDS: usize = LIMBS + 5;

/// An exact sum. The default is the sum of no terms.
#[derive(Clone, Debug)]
pub struct Accumulator {
    words: [i64; WORDS],
}

impl Default for Accumulator {
    fn default() -> Self {
        Self { words: [0; WORDS] }
    }
}

impl Accumulator {
    /// The additions that fit between two calls of [`carry`](Self::carry), with room to spare.
    pub(super) const ROOM: usize = 1 << (61 - DIGIT);

    /// The state as integers. The element-wise sum of the words of fewer than 2^31 accumulators is the
    /// state of their total, and doesn't overflow.
    pub fn words_mut(&mut self) -> &mut [i64] {
        &mut self.words
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (word, other) in zip(&mut self.words, &other.words) {
            *word += other;
        }
        self.carry();
    }

    /// Adds `integer` x 2^`unit`.
    #[inline(always)]
    pub(super) fn add_scaled(&mut self, integer: i128, unit: i32) {
        let position = (unit - UNIT) as u32;
        let first = (position / DIGIT) as usize;
        let shift = position % DIGIT;
        // The shift may not fit in 128 bits, so the lowest digit is taken off first.
        let low = (integer as u32) << shift;
        let high = integer >> (DIGIT - shift);
        let limbs = &mut self.words[..LIMBS][first..first + 5];
        limbs[0] += i64::from(low);
        limbs[1] += i64::from(high as u32);
        limbs[2] += i64::from((high >> DIGIT) as u32);
        limbs[3] += i64::from((high >> (2 * DIGIT)) as u32);
        limbs[4] += (high >> (3 * DIGIT)) as i64;
    }

    #[inline(always)]
    pub(super) fn add_value(&mut self, value: f64) {
        if !value.is_finite() {
            return self.add_non_finite(value);
        }
        let Scaled { integer, unit } = Scaled::of(value);
        self.add_scaled(integer.into(), unit);
    }

    #[inline(always)]
    pub(super) fn add_product(&mut self, x: f64, y: f64) {
        if !(x.is_finite() && y.is_finite()) {
            return self.add_non_finite(x * y);
        }
        let x = Scaled::of(x);
        let y = Scaled::of(y);
        self.add_scaled(i128::from(x.integer) * i128::from(y.integer), x.unit + y.unit);
    }

    #[cold]
    fn add_non_finite(&mut self, value: f64) {
        let flag = match value {
            f64::INFINITY => PLUS_INFINITY,
            f64::NEG_INFINITY => MINUS_INFINITY,
            _ => NAN,
        };
        self.words[flag] = 1;
    }

    /// Records whether some terms, at least one, were all -0. Only then is an exact zero negative.
    pub(super) fn note_zeros(&mut self, all_minus_zero: bool) {
        self.words[if all_minus_zero { MINUS_ZERO } else { NOT_MINUS_ZERO }] = 1;
    }

    /// Propagates the carries, so that each limb is one digit again, except the last, which holds the sign.
    pub(super) fn carry(&mut self) {
        let mut carry = 0;
        for limb in &mut self.words[..LIMBS - 1] {
            let sum = *limb + carry;
            *limb = i64::from(sum as u32);
            carry = sum >> DIGIT;
        }
        self.words[LIMBS - 1] += carry;
    }

    /// The nearest `f64`, and the even one in a tie.
    pub fn round(mut self) -> f64 {
        let seen = |flag: usize| self.words[flag] > 0;
        if seen(NAN) || (seen(PLUS_INFINITY) && seen(MINUS_INFINITY)) {
            return f64::NAN;
        }
        if seen(PLUS_INFINITY) {
            return f64::INFINITY;
        }
        if seen(MINUS_INFINITY) {
            return f64::NEG_INFINITY;
        }
        if seen(MINUS_ZERO) && !seen(NOT_MINUS_ZERO) {
            return -0.0;
        }
        self.carry();
        if self.words[LIMBS - 1] >= 0 {
            return nearest(&self.words[..LIMBS]);
        }
        for limb in &mut self.words[..LIMBS] {
            *limb = -*limb;
        }
        self.carry();
        -nearest(&self.words[..LIMBS])
    }
}

/// The `f64` nearest to the magnitude with these `digits`.
fn nearest(digits: &[i64]) -> f64 {
    let Some(top) = digits.iter().rposition(|&digit| digit != 0) else { return 0.0 };
    let leading = UNIT + (top as u32 * DIGIT + digits[top].ilog2()) as i32;
    if leading >= f64::MAX_EXP {
        return f64::INFINITY;
    }
    // Three digits hold the significand and the half bit below it, wherever those start.
    let unit = (leading - FRACTION_BITS as i32).max(MIN_UNIT);
    let half = (unit - 1 - UNIT) as u32;
    let first = (half / DIGIT) as usize;
    let shift = half % DIGIT;
    let window = (digits[first..first + 3].iter().rev())
        .fold(0, |window, &digit| window << DIGIT | digit as u128);
    let significand = (window >> shift >> 1) as u64;
    let has_half = window >> shift & 1 == 1;
    let has_more = window & ((1 << shift) - 1) != 0 || digits[..first].iter().any(|&low| low != 0);
    let up = has_half && (has_more || significand & 1 == 1);
    // The leading bit adds one to the exponent field, as does a carry out of the rounding. That
    // also makes subnormals normal, and the largest numbers infinite, when they should be.
    f64::from_bits((((unit - MIN_UNIT) as u64) << FRACTION_BITS) + significand + u64::from(up))
}

/// A number as `integer` x 2^`unit`.
struct Scaled {
    integer: i64,
    unit: i32,
}

impl Scaled {
    /// Takes a finite `value` apart, exactly.
    #[inline(always)]
    fn of(value: f64) -> Self {
        let magnitude = significand(value) as i64;
        // The sign is 0 or -1, so this negates without a branch.
        let sign = value.to_bits() as i64 >> 63;
        Self { integer: (magnitude ^ sign) - sign, unit: unit_of(exponent_field(value)) }
    }
}

/// The bits of `value` between its sign and its fraction.
#[inline(always)]
pub(super) fn exponent_field(value: f64) -> u32 {
    (value.to_bits() << 1 >> (FRACTION_BITS + 1)) as u32
}

/// The stored bits, under the leading one unless `value` is subnormal or zero.
#[inline(always)]
pub(super) fn significand(value: f64) -> u64 {
    let leading = u64::from(exponent_field(value) != 0) << FRACTION_BITS;
    value.to_bits() & ((1 << FRACTION_BITS) - 1) | leading
}

/// The exponent of the last bit of the values with this exponent field.
#[inline(always)]
pub(super) fn unit_of(field: u32) -> i32 {
    field.max(1) as i32 - 1 + MIN_UNIT
}
