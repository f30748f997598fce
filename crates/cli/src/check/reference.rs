//! The arithmetic that results are held to: a serial left fold, which shares no code with the
//! library's, and how far another order of evaluation may stray from it.

use std::cmp;

use allcomm::{ElementType, Op};
use num_complex::Complex64;

use super::number::{Bits, Format, integer, mask};

/// The order in which a route may evaluate a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Evaluation {
    /// The result must have the bits of the serial fold.
    RankOrder,
    /// MPI or NCCL may do the rounding, so the result gets some [`Slack`].
    AnyOrder,
}

/// Combines `column`, which has an operand for each rank, from left to right.
pub fn fold(element: ElementType, op: Op, column: &[Bits]) -> Bits {
    let Some(format) = Format::of(element) else {
        let values = column.iter().map(|&bits| integer(element, bits));
        let total = values.reduce(|a, b| combine_integers(op, a, b)).expect("there is a rank");
        return total as Bits & mask(element);
    };
    // An `f64` has over twice the digits of an `f32`, so rounding twice is the same as once.
    let round = |x: f64| if format == Format::F64 { x } else { f64::from(x as f32) };
    // A real number has no imaginary part to multiply or compare.
    let real = |re: f64| Complex64::new(re, 0.0);
    let combine = |a: Complex64, b: Complex64| match op {
        Op::Sum | Op::Avg => Complex64::new(round(a.re + b.re), round(a.im + b.im)),
        Op::Prod if element.is_complex() => Complex64::new(
            round(round(a.re * b.re) - round(a.im * b.im)),
            round(round(a.re * b.im) + round(a.im * b.re)),
        ),
        Op::Prod => real(round(a.re * b.re)),
        Op::Min | Op::Max if a.re.is_nan() || b.re.is_nan() => real(f64::NAN),
        Op::Min => real(cmp::min_by(a.re, b.re, f64::total_cmp)),
        Op::Max => real(cmp::max_by(a.re, b.re, f64::total_cmp)),
        _ => unreachable!("{element} has no {op}"),
    };
    let operands = column.iter().map(|&bits| format.decode_complex(bits));
    let total = operands.reduce(combine).expect("there is a rank");
    let divisor = if op == Op::Avg { column.len() as f64 } else { 1.0 };
    let re = format.encode(total.re / divisor);
    let im = format.encode(total.im / divisor);
    (re | im << format.width()) & mask(element)
}

/// Returns the fold of no operands.
pub fn identity(element: ElementType, op: Op) -> Bits {
    let all = mask(element);
    let format = Format::of(element);
    let is_signed = integer(element, all) < 0;
    match (op, format) {
        (Op::Prod, Some(format)) => format.encode(1.0),
        (Op::Min, Some(format)) => format.encode(f64::INFINITY),
        (Op::Max, Some(format)) => format.encode(f64::NEG_INFINITY),
        (Op::Prod, None) => 1,
        (Op::Min, None) if is_signed => all / 2,
        (Op::Max, None) if is_signed => all / 2 + 1,
        (Op::Min | Op::BitAnd, None) => all,
        _ => 0,
    }
}

fn combine_integers(op: Op, a: i128, b: i128) -> i128 {
    match op {
        Op::Sum => a.wrapping_add(b),
        Op::Prod => a.wrapping_mul(b),
        Op::Min => a.min(b),
        Op::Max => a.max(b),
        Op::BitAnd => a & b,
        Op::BitOr => a | b,
        Op::BitXor => a ^ b,
        _ => unreachable!("integers have no {op}"),
    }
}

/// How far each part of a result may lie from the serial fold's.
#[derive(Clone, Copy, Debug)]
pub struct Slack {
    re: f64,
    im: f64,
}

impl Slack {
    /// Returns the most by which two orders of evaluation can differ, if neither overflows and each
    /// step rounds to the element's format. Integers have no slack.
    ///
    /// After `k` roundings of relative error `u`, each is within `(1 + u)^k - 1` of the exact result,
    /// relative to the sum or the product of the operands' magnitudes. An underflow adds up to half
    /// of the least subnormal, which later factors enlarge.
    pub fn of(element: ElementType, op: Op, column: &[Bits]) -> Option<Self> {
        let format = Format::of(element)?;
        let ranks = column.len() as f64;
        let least_subnormal = format.decode(1);
        // Each count of roundings below has one to spare, for the evaluation of the bound itself.
        let relative_gap = |roundings: f64| 2.0 * (roundings * format.roundoff().ln_1p()).exp_m1();
        let operands = || column.iter().map(|&bits| format.decode_complex(bits));
        let slack_of = |part: fn(Complex64) -> f64| {
            if operands().all(|operand| part(operand) == 0.0) {
                return 0.0;
            }
            let magnitude = || operands().map(|operand| part(operand).abs()).sum::<f64>();
            match op {
                Op::Sum => relative_gap(ranks) * magnitude(),
                // NCCL scales each term by a rounded reciprocal.
                Op::Avg => {
                    let underflow = (ranks + 1.0) * least_subnormal;
                    relative_gap(ranks + 2.0) * (magnitude() / ranks) + underflow
                }
                _ => {
                    let moduli = || operands().map(|operand| operand.re.hypot(operand.im));
                    let growth: f64 = moduli().map(|modulus| modulus.max(1.0)).product();
                    // A complex product errs by less than three roundings, in its modulus.
                    let roundings = if element.is_complex() { 3.0 * ranks } else { ranks };
                    let underflow = 2.0 * roundings * growth * least_subnormal;
                    relative_gap(roundings) * moduli().product::<f64>() + underflow
                }
            }
        };
        Some(Self { re: slack_of(|operand| operand.re), im: slack_of(|operand| operand.im) })
    }

    /// Tells whether `found` is near enough to the `expected` element.
    pub fn allows(self, format: Format, expected: Bits, found: Bits) -> bool {
        let expected = format.decode_complex(expected);
        let found = format.decode_complex(found);
        is_near(expected.re, found.re, self.re) && is_near(expected.im, found.im, self.im)
    }
}

/// Infinities, and zeros made of zeros, must match exactly. Which NaN comes out is up to the library
/// that did the arithmetic.
fn is_near(expected: f64, found: f64, slack: f64) -> bool {
    if expected.is_nan() {
        found.is_nan()
    } else if expected.is_infinite() || slack == 0.0 {
        expected.to_bits() == found.to_bits()
    } else {
        (expected - found).abs() <= slack
    }
}

#[cfg(test)]
mod tests {
    use ElementType::{Bf16, Complex32, Complex64, F16, F32, F64, I16, I32, U8, U32};

    use super::*;
    use crate::check::inputs;

    fn floats(format: Format, values: &[f64]) -> Vec<Bits> {
        values.iter().map(|&value| format.encode(value)).collect()
    }

    #[test]
    fn the_fold_keeps_to_the_rules() {
        assert_eq!(fold(U8, Op::Sum, &[200, 100]), 44);
        assert_eq!(fold(I16, Op::Sum, &[0x7fff, 1]), 0x8000);
        assert_eq!(fold(U32, Op::Min, &[0x8000_0000, 1]), 1);
        assert_eq!(fold(I32, Op::Min, &[0x8000_0000, 1]), 0x8000_0000);
        assert_eq!(fold(F32, Op::Max, &[0, 0xffc0_0001, 0]), 0x7fc0_0000);
        let table: [(_, _, &[f64], _); 6] = [
            (F64, Op::Min, &[0.0, -0.0], -0.0),
            (F64, Op::Max, &[-0.0, 0.0], 0.0),
            (F32, Op::Sum, &[1e8, 1.0, -1e8], 0.0),
            (F16, Op::Sum, &[2048.0, 1.0, 1.0], 2050.0),
            (F16, Op::Avg, &[60000.0, 60000.0], 60000.0),
            (Bf16, Op::Sum, &[256.0, 1.0, 1.0], 258.0),
        ];
        for (element, op, operands, expected) in table {
            let format = Format::of(element).unwrap();
            let found = fold(element, op, &floats(format, operands));
            assert_eq!(found, format.encode(expected), "{op} of {operands:?} as {element}");
        }
        let complex = |re, im| Format::F32.encode(re) | Format::F32.encode(im) << 32;
        let product = fold(Complex32, Op::Prod, &[complex(1.0, 2.0), complex(3.0, 4.0)]);
        assert_eq!(product, complex(-5.0, 10.0));
    }

    #[test]
    fn slack_allows_rounding_and_nothing_else() {
        let table: [(_, &[f64], _, _); 10] = [
            (Op::Sum, &[1.0, 2.0], 3.0000002, true),
            (Op::Sum, &[1.0, 2.0], 3.000002, false),
            (Op::Sum, &[1.0, 2.0], f64::NAN, false),
            (Op::Sum, &[-0.0, -0.0], 0.0, false),
            (Op::Sum, &[1e-44, 1e-44], 0.0, false),
            (Op::Sum, &[1.0, f64::INFINITY], 1e38, false),
            (Op::Sum, &[1.0, f64::NAN], 1.0, false),
            (Op::Avg, &[1.0, 2.0], 3.0, false),
            (Op::Prod, &[1.5, 2.0], 3.0000002, true),
            (Op::Prod, &[1.5, 2.0], 3.000002, false),
        ];
        for (op, operands, found, allowed) in table {
            let format = Format::F32;
            let column = floats(Format::F32, operands);
            let slack = Slack::of(F32, op, &column).unwrap();
            let verdict = slack.allows(format, fold(F32, op, &column), format.encode(found));
            assert_eq!(verdict, allowed, "{found} as the {op} of {operands:?}");
        }
    }

    #[test]
    fn the_inputs_show_another_order_and_slack_allows_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for element in [F32, F64, Complex32, Complex64] {
            let format = Format::of(element).unwrap();
            for (op, ranks) in [(Op::Sum, 3), (Op::Prod, 5), (Op::Avg, 64)] {
                let mut column = vec![0; ranks];
                let mut differences = 0;
                for _ in 0..2000 {
                    inputs::fill(&mut column, element, op, Evaluation::AnyOrder, &mut random);
                    let expected = fold(element, op, &column);
                    let slack = Slack::of(element, op, &column).unwrap();
                    column.reverse();
                    let found = fold(element, op, &column);
                    assert!(slack.allows(format, expected, found), "{op} of {column:x?}");
                    differences += usize::from(found != expected);
                }
                assert!(differences > 200, "{element} {op}: {differences}");
            }
        }
    }
}
