//! Reduction operators, and which element types have them.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use crate::element::ElementType::{self, *};
use crate::error::{Error, Result};

/// How the ranks' elements are combined.
///
/// Integers wrap. `Min` and `Max` propagate NaN and order -0 below +0. `f16` and `bf16` accumulate
/// in `f32` and round once.
///
/// ```
/// # use allcomm_types::Op;
/// assert_eq!("+".parse::<Op>().unwrap(), Op::Sum);
/// assert_eq!("Maximum".parse::<Op>().unwrap(), Op::Max);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The sum. Parses from `+`, `sum` and `add`.
    Sum,
    /// The product. Parses from `*`, `prod`, `product` and `mul`.
    Prod,
    /// The least value; not for complex numbers. Parses from `min` and `minimum`.
    Min,
    /// The greatest value; not for complex numbers. Parses from `max` and `maximum`.
    Max,
    /// The sum divided by the number of ranks; not for integers. Parses from `avg`, `average` and
    /// `mean`.
    Avg,
    /// Bitwise and, for integers and `bool`. Parses from `&`, `bitand` and `band`.
    BitAnd,
    /// Bitwise or, for integers and `bool`. Parses from `|`, `bitor` and `bor`.
    BitOr,
    /// Bitwise exclusive or, for integers and `bool`. Parses from `^`, `bitxor` and `bxor`.
    BitXor,
}

use Op::*;

impl Op {
    /// Every operator.
    pub const ALL: &[Self] = &[Sum, Prod, Min, Max, Avg, BitAnd, BitOr, BitXor];

    /// Whether elements of this type have the operator.
    pub const fn supports(self, element: ElementType) -> bool {
        match self {
            Sum | Prod => true,
            Min | Max => !element.is_complex(),
            Avg => !element.is_integer(),
            BitAnd | BitOr | BitXor => element.is_integer(),
        }
    }

    /// The bits of the operator's identity: the element that leaves others as they are.
    pub(crate) fn identity(self, element: ElementType) -> u128 {
        let bits = 8 * element.size();
        let all_bits = u128::MAX >> (128 - bits);
        let sign_bit = 1 << (bits - 1);
        let is_signed = matches!(element, I8 | I16 | I32 | I64);
        let float = FloatBits::of(element);
        match self {
            Sum | Avg | BitOr | BitXor => 0,
            BitAnd => all_bits,
            Prod => float.map_or(1, |float| float.one),
            Min => match float {
                Some(float) => float.infinity,
                None if is_signed => sign_bit - 1,
                None => all_bits,
            },
            Max => match float {
                Some(float) => sign_bit | float.infinity,
                None if is_signed => sign_bit,
                None => 0,
            },
        }
    }

    /// The spellings that parse; the first is the one printed.
    const fn spellings(self) -> &'static [&'static str] {
        match self {
            Sum => &["sum", "+", "add"],
            Prod => &["prod", "*", "product", "mul"],
            Min => &["min", "minimum"],
            Max => &["max", "maximum"],
            Avg => &["avg", "average", "mean"],
            BitAnd => &["bitand", "&", "band"],
            BitOr => &["bitor", "|", "bor"],
            BitXor => &["bitxor", "^", "bxor"],
        }
    }
}

/// The bits of two values of a floating-point type, or of the real part of a complex one.
struct FloatBits {
    one: u128,
    infinity: u128,
}

impl FloatBits {
    fn of(element: ElementType) -> Option<Self> {
        Some(match element {
            F16 => Self { one: 0x3c00, infinity: 0x7c00 },
            Bf16 => Self { one: 0x3f80, infinity: 0x7f80 },
            F32 | Complex32 => {
                Self { one: 1f32.to_bits().into(), infinity: f32::INFINITY.to_bits().into() }
            }
            F64 | Complex64 => {
                Self { one: 1f64.to_bits().into(), infinity: f64::INFINITY.to_bits().into() }
            }
            I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64 => return None,
        })
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.spellings()[0])
    }
}

impl FromStr for Op {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let spells =
            |op: &&Op| op.spellings().iter().any(|word| word.eq_ignore_ascii_case(text.trim()));
        Self::ALL.iter().find(spells).copied().ok_or_else(|| {
            let known: Vec<_> = Self::ALL.iter().map(|op| op.spellings().join(" ")).collect();
            Error::invalid(format!("{text:?} is not an operator; use one of {}", known.join(", ")))
        })
    }
}

/// An operator together with an element type that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reduction {
    element: ElementType,
    op: Op,
    index: Option<ElementType>,
}

impl Reduction {
    /// Pairs an element type with an operator, or fails if the type doesn't have that operator.
    #[inline]
    pub fn new(element: ElementType, op: Op) -> Result<Self> {
        if op.supports(element) {
            Ok(Self { element, op, index: None })
        } else {
            Err(undefined(element, op))
        }
    }

    /// Turns a minimum or maximum into MPI's `MINLOC` or `MAXLOC`, on C structs of a value and an `index`. A tie goes to the
    /// lower index. Only the `shm` route runs it.
    #[inline]
    pub fn located(self, index: ElementType) -> Self {
        Self { index: Some(index), ..self }
    }

    /// The type that follows each value, if it is [located](Self::located).
    #[inline]
    pub fn index(self) -> Option<ElementType> {
        self.index
    }

    /// The type of the operands.
    pub fn element(self) -> ElementType {
        self.element
    }

    /// The operator.
    pub fn op(self) -> Op {
        self.op
    }

    /// Whether any order and grouping of the operands gives the same bits.
    pub fn is_order_free(self) -> bool {
        self.element.is_integer() || matches!(self.op, Min | Max)
    }

    /// Whether it accumulates in a wider type, so that a fold can't go on from a stored result.
    pub fn rounds_once(self) -> bool {
        matches!(self.element, F16 | Bf16)
    }

    /// The folds that make a scan of `count` blocks in place. In this order, the fold of each range of blocks replaces the
    /// last of them.
    pub fn prefix_folds(self, count: usize) -> impl Iterator<Item = Range<usize>> {
        (0..count).map(move |step| {
            if self.rounds_once() {
                // Each result is folded from the original blocks, so the last goes first.
                0..count - step
            } else {
                step.saturating_sub(1)..step + 1
            }
        })
    }

    /// What to apply to a subset of the ranks: an average is a sum until all of them are in.
    pub fn partial(self) -> Self {
        if self.op == Avg { Self { op: Sum, ..self } } else { self }
    }
}

#[cold]
fn undefined(element: ElementType, op: Op) -> Error {
    let has: Vec<_> = Op::ALL.iter().filter(|op| op.supports(element)).map(Op::to_string).collect();
    Error::invalid(format!("{op} is not defined for {element}, which has {}", has.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_in_any_letter_case() {
        let table = [
            (Sum, "+ sum add SUM Add"),
            (Prod, "* prod product mul PRODUCT"),
            (Max, "max maximum MaXiMuM"),
            (Min, "min minimum MIN"),
        ];
        for (op, spellings) in table {
            for text in spellings.split(' ') {
                assert_eq!(text.parse::<Op>().unwrap(), op, "{text}");
            }
        }
        for &op in Op::ALL {
            assert_eq!(format!(" {op} ").parse::<Op>().unwrap(), op);
        }
        let error = "total".parse::<Op>().unwrap_err().to_string();
        assert!(error.contains("\"total\"") && error.contains("sum + add"), "{error}");
    }

    #[test]
    fn identities_are_the_ends_of_each_range() {
        let of_min_and_max = |element| [Min, Max].map(|op| op.identity(element));
        assert_eq!(of_min_and_max(I16), [0x7fff, 0x8000]);
        assert_eq!(of_min_and_max(U8), [0xff, 0]);
        assert_eq!(of_min_and_max(F16), [0x7c00, 0xfc00]);
        assert_eq!(of_min_and_max(F32), [0x7f80 << 16, 0xff80 << 16]);
        assert_eq!(Prod.identity(Complex64), 0x3ff0 << 48);
    }

    #[test]
    fn refuses_pairs_that_make_no_sense() {
        for (element, op) in [(Complex64, Min), (I32, Avg), (F64, BitXor), (Complex32, BitOr)] {
            let error = Reduction::new(element, op).unwrap_err().to_string();
            assert!(error.starts_with(&format!("{op} is not defined for {element}")), "{error}");
        }
    }
}
