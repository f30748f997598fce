//! Elements as bits, so that one copy of the code serves every type.

use allcomm::ElementType;
use half::{bf16, f16};
use num_complex::Complex64;

/// An element is kept in the low bits of this. A complex number's real part is the lower half.
pub type Bits = u128;

const _: () =
    assert!(cfg!(target_endian = "little"), "`load` and `append` take the low bytes first");

pub fn load(bytes: &[u8]) -> Bits {
    let mut all = [0; size_of::<Bits>()];
    all[..bytes.len()].copy_from_slice(bytes);
    Bits::from_le_bytes(all)
}

pub fn append(element: ElementType, value: Bits, bytes: &mut Vec<u8>) {
    bytes.extend_from_slice(&value.to_le_bytes()[..element.size()]);
}

/// Returns all the bits of an element.
pub fn mask(element: ElementType) -> Bits {
    Bits::MAX >> (Bits::BITS as usize - 8 * element.size())
}

/// Returns the value of an integer.
pub fn integer(element: ElementType, bits: Bits) -> i128 {
    use ElementType::*;
    let is_negative = matches!(element, I8 | I16 | I32 | I64) && bits > mask(element) / 2;
    let sign_extended = if is_negative { bits | !mask(element) } else { bits };
    sign_extended as i128
}

/// The format of a float, or of the parts of a complex number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F16,
    Bf16,
    F32,
    F64,
}

impl Format {
    /// Returns `None` for integers.
    pub fn of(element: ElementType) -> Option<Self> {
        match element {
            ElementType::F16 => Some(Self::F16),
            ElementType::Bf16 => Some(Self::Bf16),
            ElementType::F32 | ElementType::Complex32 => Some(Self::F32),
            ElementType::F64 | ElementType::Complex64 => Some(Self::F64),
            _ => None,
        }
    }

    /// Returns the number of bits.
    pub fn width(self) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    fn fraction_width(self) -> u32 {
        match self {
            Self::F16 => 10,
            Self::Bf16 => 7,
            Self::F32 => 23,
            Self::F64 => 52,
        }
    }

    /// Returns the mask of the sign bit.
    pub fn sign(self) -> Bits {
        1 << (self.width() - 1)
    }

    /// Returns the mask of the fraction.
    pub fn fraction(self) -> Bits {
        (1 << self.fraction_width()) - 1
    }

    pub fn infinity(self) -> Bits {
        self.sign() - 1 - self.fraction()
    }

    /// Returns the canonical NaN, which is positive and quiet, and has no payload.
    pub fn nan(self) -> Bits {
        self.infinity() | 1 << (self.fraction_width() - 1)
    }

    /// Returns the largest relative error of one rounding.
    pub fn roundoff(self) -> f64 {
        0.5 / (1u64 << self.fraction_width()) as f64
    }

    /// Returns the float in the low bits.
    pub fn decode(self, bits: Bits) -> f64 {
        match self {
            Self::F16 => f16::from_bits(bits as u16).to_f64(),
            Self::Bf16 => bf16::from_bits(bits as u16).to_f64(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits as u64),
        }
    }

    /// Rounds to the format, by way of `f32` for the short ones, and makes a NaN canonical.
    pub fn encode(self, value: f64) -> Bits {
        match self {
            _ if value.is_nan() => self.nan(),
            Self::F16 => f16::from_f32(value as f32).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            Self::F32 => (value as f32).to_bits().into(),
            Self::F64 => value.to_bits().into(),
        }
    }

    /// Returns the complex number in the low bits. A real number's imaginary part is zero.
    pub fn decode_complex(self, bits: Bits) -> Complex64 {
        Complex64::new(self.decode(bits), self.decode(bits >> self.width()))
    }
}

/// Formats an element's value and its bits, for a message.
pub fn show(element: ElementType, bits: Bits) -> String {
    let value = match Format::of(element).map(|format| format.decode_complex(bits)) {
        None => integer(element, bits).to_string(),
        Some(Complex64 { re, im }) if element.is_complex() => format!("{re:?}{im:+?}i"),
        Some(Complex64 { re, .. }) => format!("{re:?}"),
    };
    let width = "0x".len() + 2 * element.size();
    format!("{value} ({bits:#0width$x})")
}
