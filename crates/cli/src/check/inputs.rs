//! Seeded operands whose order matters, salted with the values that libraries get wrong.
//!
//! Every rank makes every rank's operands, so nothing here may depend on the machine's `libm`.

use allcomm::{ElementType, Op};
use fastrand::Rng;

use super::number::{Bits, Format, mask};
use super::reference::Evaluation;

/// The terms of a sum spread over this many binades.
const TERM_BINADES: u8 = 8;

/// Factors lie in an interval around 1 whose width is the first of these over the number of ranks,
/// and at most the second.
const FACTOR_SPREAD: f64 = 8.0;
const MAX_FACTOR_SPREAD: f64 = 0.9;

/// Fills `column` with the operands of one element of a result, one for each rank.
///
/// If the evaluation may be in any order, whether the result is finite, infinite or NaN doesn't
/// depend on that order, so that a rounding bound can judge it.
pub fn fill(
    column: &mut [Bits],
    element: ElementType,
    op: Op,
    evaluation: Evaluation,
    random: &mut Rng,
) {
    let Some(format) = Format::of(element) else {
        return fill_integers(column, mask(element), op, random);
    };
    let floats = Floats { format, op, ranks: column.len() };
    if element.is_complex() && op == Op::Prod && evaluation == Evaluation::AnyOrder {
        // Parts that are zero or infinite would make the order matter. The modulus stays near 1,
        // since 0.8² + 0.6² is 1.
        for value in column {
            let re = format.encode(0.8 * floats.ordinary(random));
            let im = format.encode(0.6 * floats.ordinary(random));
            *value = re | im << format.width();
        }
        return;
    }
    column.fill(0);
    let parts = if element.is_complex() { 2 } else { 1 };
    for part in 0..parts {
        let trap = Trap::draw(evaluation, random);
        let first = random.usize(..column.len());
        let second = random.usize(..column.len());
        for (rank, value) in column.iter_mut().enumerate() {
            let bits = match trap {
                Trap::NegativeZeros if rank != first => format.sign(),
                Trap::NegativeZeros | Trap::Zeros => choose(random, [0, format.sign()]),
                Trap::Subnormals if op != Op::Prod || rank == first => floats.subnormal(random),
                Trap::Specials if rank == first || rank == second => floats.special(random),
                Trap::Huge => floats.huge(random),
                Trap::AnyBits => Bits::from(random.u64(..) >> (u64::BITS - format.width())),
                _ => format.encode(floats.ordinary(random)),
            };
            *value |= bits << (part * format.width());
        }
    }
}

/// The unusual values that a column of floats has.
#[derive(Clone, Copy)]
enum Trap {
    None,
    /// All ranks have -0, except that one may have +0.
    NegativeZeros,
    /// All ranks have zeros, of either sign.
    Zeros,
    /// All ranks have subnormal terms, or one has a subnormal factor.
    Subnormals,
    /// Up to two ranks have a zero, an infinity or a NaN.
    Specials,
    /// All ranks have numbers whose sum may overflow.
    Huge,
    /// All ranks have random bits.
    AnyBits,
}

impl Trap {
    /// Most columns have no trap.
    fn draw(evaluation: Evaluation, random: &mut Rng) -> Self {
        let may_overflow = evaluation == Evaluation::RankOrder;
        match random.u8(..16) {
            0 => Self::NegativeZeros,
            1 => Self::Zeros,
            2 => Self::Subnormals,
            3 | 4 => Self::Specials,
            5 if may_overflow => Self::Huge,
            6 if may_overflow => Self::AnyBits,
            _ => Self::None,
        }
    }
}

fn choose<const N: usize>(random: &mut Rng, choices: [Bits; N]) -> Bits {
    choices[random.usize(..N)]
}

/// Draws values from the whole range of `mask`: sums and products wrap, and half have the top bit
/// set. One column in eight has only the extremes of the signed and the unsigned range.
fn fill_integers(column: &mut [Bits], mask: Bits, op: Op, random: &mut Rng) {
    let has_extremes = random.u8(..8) == 0;
    // Among many ranks, common bits keep a result from collapsing to all zeros or all ones.
    let common = Bits::from(random.u64(..));
    for value in column {
        let own = Bits::from(random.u64(..));
        let bits = match op {
            _ if has_extremes => choose(random, [0, 1, mask / 2, mask / 2 + 1, mask]),
            Op::Prod => own | (common & 1),
            Op::BitAnd => own | common,
            Op::BitOr => own & common,
            _ => own,
        };
        *value = bits & mask;
    }
}

/// Draws the floats of one column.
struct Floats {
    format: Format,
    op: Op,
    ranks: usize,
}

impl Floats {
    /// Returns a normal number. Terms differ in scale, so that each addition rounds. Factors are so
    /// near 1 that no product of them leaves the normal range of `f16`.
    fn ordinary(&self, random: &mut Rng) -> f64 {
        let sign = if random.bool() { 1.0 } else { -1.0 };
        let one_to_two =
            f64::from_bits(1f64.to_bits() | random.u64(..) & Format::F64.fraction() as u64);
        match self.op {
            Op::Prod => {
                let spread = (FACTOR_SPREAD / self.ranks as f64).min(MAX_FACTOR_SPREAD);
                sign * (1.0 + (one_to_two - 1.5) * spread)
            }
            _ => sign * one_to_two / f64::from(1 << random.u8(..TERM_BINADES)),
        }
    }

    fn subnormal(&self, random: &mut Rng) -> Bits {
        Bits::from(random.u64(..)) & (self.format.sign() | self.format.fraction())
    }

    /// Returns a zero, an infinity or a NaN, of either sign. The NaN may signal, and carry a payload.
    fn special(&self, random: &mut Rng) -> Bits {
        let infinity = self.format.infinity();
        let noise = self.subnormal(random);
        let sign = noise & self.format.sign();
        let nan_with_payload = noise | infinity | 1;
        choose(random, [sign, sign | infinity, sign | self.format.nan(), nan_with_payload])
    }

    /// Returns a number in the top binade, where a sum overflows unless it is taken in a wider type.
    fn huge(&self, random: &mut Rng) -> Bits {
        (self.format.infinity() - self.format.fraction() - 1) | self.subnormal(random)
    }
}
