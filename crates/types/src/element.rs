//! The element types, as Rust types and as run-time values.

use std::alloc::{Layout, alloc_zeroed};
use std::fmt;
use std::ptr::NonNull;

use crate::error::{Error, Result};

/// The type of an array's elements, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// `i8`
    I8,
    /// `i16`
    I16,
    /// `i32`
    I32,
    /// `i64`
    I64,
    /// `u8`
    U8,
    /// `u16`
    U16,
    /// `u32`
    U32,
    /// `u64`, and `usize` on a 64-bit machine
    U64,
    /// IEEE 754 half precision
    F16,
    /// bfloat16
    Bf16,
    /// `f32`
    F32,
    /// `f64`
    F64,
    /// A complex number made of two `f32`
    Complex32,
    /// A complex number made of two `f64`
    Complex64,
}

use ElementType::*;

impl ElementType {
    /// Every element type.
    pub const ALL: &[Self] =
        &[I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64, Complex32, Complex64];

    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            I8 | U8 => 1,
            I16 | U16 | F16 | Bf16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | Complex32 => 8,
            Complex64 => 16,
        }
    }

    /// Whether this is a signed or unsigned integer.
    pub const fn is_integer(self) -> bool {
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    /// Whether this is a complex number.
    pub const fn is_complex(self) -> bool {
        matches!(self, Complex32 | Complex64)
    }

    /// The name used in messages: `f64`, `bf16`, `complex32`.
    pub const fn name(self) -> &'static str {
        match self {
            I8 => "i8",
            I16 => "i16",
            I32 => "i32",
            I64 => "i64",
            U8 => "u8",
            U16 => "u16",
            U32 => "u32",
            U64 => "u64",
            F16 => "f16",
            Bf16 => "bf16",
            F32 => "f32",
            F64 => "f64",
            Complex32 => "complex32",
            Complex64 => "complex64",
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A type that arrays can hold: 8- to 64-bit integers, `usize`, `f16`, `bf16`, `f32`, `f64`,
/// `Complex32` and `Complex64`. Sealed: each is free of padding, and any bits are a value of it.
pub trait Element: sealed::Sealed + Copy + Default + fmt::Debug + Send + Sync + 'static {
    /// This type as a value.
    const TYPE: ElementType;
}

/// `len` zeros, or an error where `vec!` would abort. Large ones cost nothing until they are touched.
pub fn zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    let refused = || {
        let doing = format!("allocating {len} x {} on the host", T::TYPE);
        Error::io(&doing, std::io::ErrorKind::OutOfMemory)
    };
    let layout = Layout::array::<T>(len).map_err(|_| refused())?;
    if len == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the layout is not empty, and is a `Vec`'s; zero bits are a value of any element.
    unsafe {
        let address = NonNull::new(alloc_zeroed(layout)).ok_or_else(refused)?;
        Ok(Vec::from_raw_parts(address.as_ptr().cast(), len, len))
    }
}

macro_rules! elements {
    ($($rust:ty => $value:expr),* $(,)?) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const TYPE: ElementType = $value;
        }
        const _: () = assert!(size_of::<$rust>() == <$rust as Element>::TYPE.size());
    )*};
}

elements! {
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64, usize => U64,
    f32 => F32, f64 => F64,
}
#[cfg(feature = "half-2")]
elements!(half::f16 => F16, half::bf16 => Bf16);
#[cfg(feature = "num-complex-04")]
elements!(num_complex::Complex32 => Complex32, num_complex::Complex64 => Complex64);
