//! The arithmetic that results are held to: a serial left fold, which shares no code with the
//! library's, and how far another order of evaluation may stray from it.

use allcomm::{ElementType, Op};

use super::number::{Bits, Format, integer, mask};

/// Combines `column`, which has an operand for each rank, from left to right.
pub fn fold(element: ElementType, op: Op, column: &[Bits]) -> Bits {
    let Some(format) = Format::of(element) else {
        let values = column.iter().map(|&bits| integer(element, bits));
        let total = values.reduce(|a, b| combine_integers(op, a, b)).expect("there is a rank");
        return total as Bits & mask(element);
    };
    // An `f64` has over twice the digits of an `f32`, so rounding twice is the same as once.
    let round = |x: f64| if format == Format::F64 { x } else { f64::from(x as f32) };
    let combine = |[a, b]: [f64; 2], [c, d]: [f64; 2]| match op {
        Op::Sum | Op::Avg => [round(a + c), round(b + d)],
        Op::Prod if element.is_complex() => {
            [round(round(a * c) - round(b * d)), round(round(a * d) + round(b * c))]
        }
        Op::Prod => [round(a * c), 0.0],
        Op::Min | Op::Max if a.is_nan() || c.is_nan() => [f64::NAN, 0.0],
        Op::Min => [std::cmp::min_by(a, c, f64::total_cmp), 0.0],
        Op::Max => [std::cmp::max_by(a, c, f64::total_cmp), 0.0],
        _ => unreachable!("{element} has no {op}"),
    };
    let total = column.iter().map(|&bits| format.parts(bits)).reduce(combine);
    let finish = |x: f64| format.encode(if op == Op::Avg { x / column.len() as f64 } else { x });
    let [re, im] = total.expect("there is a rank").map(finish);
    (re | im << format.width()) & mask(element)
}

/// The fold of no operands.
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
pub struct Slack([f64; 2]);

impl Slack {
    /// The most by which two orders of evaluation can differ, if neither overflows and each step
    /// rounds to `format`.
    ///
    /// After `k` roundings of relative error `u`, each is within `(1 + u)^k - 1` of the exact result,
    /// relative to the sum or the product of the operands' magnitudes. An underflow adds up to half
    /// of the least subnormal, which later factors enlarge.
    pub fn of(format: Format, complex: bool, op: Op, column: &[Bits]) -> Self {
        let ranks = column.len() as f64;
        let least = format.decode(1);
        let twice = |roundings: f64| 2.0 * (roundings * format.roundoff().ln_1p()).exp_m1();
        let operands = || column.iter().map(|&bits| format.parts(bits));
        // Each count of roundings has one to spare, for the evaluation of the bound itself.
        Self([0, 1].map(|part| {
            if operands().all(|operand| operand[part] == 0.0) {
                return 0.0;
            }
            let total = || operands().map(|operand| operand[part].abs()).sum::<f64>();
            match op {
                Op::Sum => twice(ranks) * total(),
                // NCCL scales each term by a rounded reciprocal.
                Op::Avg => twice(ranks + 2.0) * (total() / ranks) + (ranks + 1.0) * least,
                _ => {
                    let sizes = || operands().map(|[re, im]| re.hypot(im));
                    let growth: f64 = sizes().map(|size| size.max(1.0)).product();
                    // A complex product errs by less than three roundings, in its modulus.
                    let roundings = if complex { 3.0 * ranks } else { ranks };
                    twice(roundings) * sizes().product::<f64>() + 2.0 * roundings * growth * least
                }
            }
        }))
    }

    /// Whether `found` is near enough. Infinities, and zeros made of zeros, must match exactly.
    /// Which NaN comes out is up to the library that did the arithmetic.
    pub fn allows(self, format: Format, expected: Bits, found: Bits) -> bool {
        let expected = format.parts(expected);
        let found = format.parts(found);
        (0..2).all(|part| match (expected[part], found[part], self.0[part]) {
            (expected, found, _) if expected.is_nan() => found.is_nan(),
            (expected, found, slack) if expected.is_infinite() || slack == 0.0 => {
                expected.to_bits() == found.to_bits()
            }
            (expected, found, slack) => (expected - found).abs() <= slack,
        })
    }
}

#[cfg(test)]
mod tests {
    use ElementType::*;

    use super::*;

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
            let slack = Slack::of(format, false, op, &column);
            let verdict = slack.allows(format, fold(F32, op, &column), format.encode(found));
            assert_eq!(verdict, allowed, "{found} as the {op} of {operands:?}");
        }
    }

    #[test]
    fn the_inputs_show_another_order_and_slack_allows_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for element in [F32, F64, Complex32, Complex64] {
            let format = Format::of(element).unwrap();
            for (op, ranks) in [Op::Sum, Op::Prod, Op::Avg].into_iter().zip([3, 5, 64]) {
                let mut column = vec![0; ranks];
                let mut differences = 0;
                for _ in 0..2000 {
                    super::super::inputs::fill(&mut column, element, op, true, &mut random);
                    let expected = fold(element, op, &column);
                    let slack = Slack::of(format, element.is_complex(), op, &column);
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
