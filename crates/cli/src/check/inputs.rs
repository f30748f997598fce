//! Seeded operands whose order matters, salted with the values that libraries get wrong.
//!
//! Every rank makes every rank's operands, so nothing here may depend on the machine's `libm`.

use allcomm::{ElementType, Op};
use fastrand::Rng;

use super::number::{Bits, Format, mask};

/// Fills `column` with the operands of one element of a result, one for each rank.
///
/// With `any_order`, whether the result is finite, infinite or NaN doesn't depend on the order of
/// evaluation, so that a rounding bound can judge it.
pub fn fill(column: &mut [Bits], element: ElementType, op: Op, any_order: bool, random: &mut Rng) {
    let Some(format) = Format::of(element) else {
        return integers(column, mask(element), op, random);
    };
    let floats = Floats { format, op, ranks: column.len() };
    column.fill(0);
    if element.is_complex() && op == Op::Prod && any_order {
        // Parts that are zero or infinite would make the order matter.
        for value in column {
            let [re, im] = [0.8, 0.6].map(|scale| format.encode(scale * floats.ordinary(random)));
            *value = re | im << format.width();
        }
        return;
    }
    for part in 0..1 + u32::from(element.is_complex()) {
        let trap = random.u8(..16);
        let one = random.usize(..column.len());
        let other = random.usize(..column.len());
        for (rank, value) in column.iter_mut().enumerate() {
            let bits = match trap {
                0 => format.sign() * Bits::from(rank != one || random.bool()),
                1 => format.sign() * Bits::from(random.bool()),
                2 if op != Op::Prod || rank == one => floats.subnormal(random),
                3 | 4 if rank == one || rank == other => floats.special(random),
                5 if !any_order => floats.huge(random),
                6 if !any_order => Bits::from(random.u64(..) >> (64 - format.width())),
                _ => format.encode(floats.ordinary(random)),
            };
            *value |= bits << (part * format.width());
        }
    }
}

/// Values over the whole range: sums and products wrap, and half have the top bit set.
fn integers(column: &mut [Bits], mask: Bits, op: Op, random: &mut Rng) {
    let extreme = random.u8(..8) == 0;
    // Among many ranks, these keep a result from collapsing to all zeros or all ones.
    let common = Bits::from(random.u64(..));
    for value in column {
        let bits = Bits::from(random.u64(..));
        *value = mask
            & match op {
                _ if extreme => [0, 1, mask / 2, mask / 2 + 1, mask][random.usize(..5)],
                Op::Prod => bits | (common & 1),
                Op::BitAnd => bits | common,
                Op::BitOr => bits & common,
                _ => bits,
            };
    }
}

struct Floats {
    format: Format,
    op: Op,
    ranks: usize,
}

impl Floats {
    /// Terms differ in scale, so that each addition rounds. Factors are so near 1 that no product
    /// of them leaves the normal range of `f16`.
    fn ordinary(&self, random: &mut Rng) -> f64 {
        let sign = if random.bool() { 1.0 } else { -1.0 };
        let one_to_two = f64::from_bits(1f64.to_bits() | random.u64(..) >> 12);
        match self.op {
            Op::Prod => sign * (1.0 + (one_to_two - 1.5) * (8.0 / self.ranks as f64).min(0.9)),
            _ => sign * one_to_two / f64::from(1 << random.u8(..8)),
        }
    }

    fn subnormal(&self, random: &mut Rng) -> Bits {
        Bits::from(random.u64(..)) & (self.format.sign() | self.format.fraction())
    }

    /// A zero, an infinity or a NaN, of either sign. The NaN may signal, and carry a payload.
    fn special(&self, random: &mut Rng) -> Bits {
        let infinity = self.format.infinity();
        let noise = self.subnormal(random);
        let sign = noise & self.format.sign();
        [sign, sign | infinity, sign | self.format.nan(), noise | infinity | 1][random.usize(..4)]
    }

    /// In the top binade, where a sum overflows unless it is taken in a wider type.
    fn huge(&self, random: &mut Rng) -> Bits {
        (self.format.infinity() - self.format.fraction() - 1) | self.subnormal(random)
    }
}
