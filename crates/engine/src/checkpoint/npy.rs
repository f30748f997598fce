//! The header of a `.npy` file, which names the type, the shape and the order of the data that follow it.

use std::fs::File;
use std::io::{self, Read};
use std::panic::catch_unwind;

use allcomm_types::{Datatype, ElementType, Error, ErrorKind, Order, Result};
use npyz::{DType, Endianness, NpyHeader, TypeStr, WriteOptions, WriterBuilder};

use super::field::Field;

/// A header may have this many bytes, which is all that version 1.0 allows. NumPy's have 128, unless the type is a struct.
const MAX_HEADER_BYTES: u64 = (1 << 16) + 10;

/// A header may open this many brackets, where a field's has two. Each level of nesting doubles the parser's time.
const MAX_BRACKETS: usize = 12;

/// How a file holds the array that was expected.
#[derive(Clone, Copy, Hash)]
pub(super) struct Storage {
    /// The offset of the data.
    pub start: u64,
    pub order: Order,
    /// Whether its byte order is not this machine's.
    pub is_swapped: bool,
}

/// A field's type and shape, as NumPy has them. A cell's axes are among those.
pub(super) struct Description {
    scalar: TypeStr,
    shape: Vec<u64>,
}

impl Description {
    /// Fails if NumPy has no name for the field's type.
    pub fn of(field: &Field) -> Result<Self> {
        let scalar = field.cell.scalar;
        let Some(kind) = kind_of(scalar) else {
            return Err(Error::invalid(format!(
                "a .npy file can't hold {scalar}; store integers, f16, f32, f64, complex numbers or bool"
            )));
        };
        let size = scalar.size();
        let byte_order = if size == 1 { Endianness::Irrelevant } else { Endianness::of_machine() };
        let axes = match field.cell.order {
            Order::C => Vec::from_iter(field.whole.shape().iter().chain(&field.cell.shape)),
            Order::Fortran => {
                Vec::from_iter(field.cell.shape.iter().rev().chain(field.whole.shape()))
            }
        };
        Ok(Self {
            scalar: format!("{byte_order}{kind}{size}").parse().expect("NumPy has this type"),
            shape: axes.into_iter().map(|&len| len as u64).collect(),
        })
    }

    /// The header of a file in that `order`.
    pub fn header(&self, order: Order) -> Result<Vec<u8>> {
        let order = match order {
            Order::C => npyz::Order::C,
            Order::Fortran => npyz::Order::Fortran,
        };
        let options = WriteOptions::new_header_only().dtype(DType::Plain(self.scalar.clone()));
        Ok(options.shape(&self.shape).order(order).writer(Vec::new()).write_header_only()?)
    }

    /// Reads the header of a `file` that has just been opened, and fails unless the file has this type and shape.
    pub fn find_in(&self, file: &File) -> Result<Storage> {
        let (header, start) = read_header(file).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                Error::new(ErrorKind::Io, format!("it has no valid .npy header: {error}"))
            }
            _ => error.into(),
        })?;
        let is_ours = |scalar: &TypeStr| {
            scalar.type_char() == self.scalar.type_char()
                && scalar.size_field() == self.scalar.size_field()
        };
        let scalar = match header.dtype() {
            DType::Plain(scalar) if is_ours(&scalar) && header.shape() == self.shape => scalar,
            other => {
                return Err(Error::invalid(format!(
                    "the file holds {} in the shape {:?}, but the field is {} in the shape {:?}",
                    name_of(&other),
                    header.shape(),
                    name_of(&DType::Plain(self.scalar.clone())),
                    self.shape
                )));
            }
        };
        let order = match header.order() {
            npyz::Order::C => Order::C,
            npyz::Order::Fortran => Order::Fortran,
        };
        let is_native =
            [Endianness::of_machine(), Endianness::Irrelevant].contains(&scalar.endianness());
        Ok(Storage { start, order, is_swapped: !is_native })
    }
}

/// Parses the header, once it is known to be small and simple enough for the parser. Returns the offset of the data too.
fn read_header(file: &File) -> io::Result<(NpyHeader, u64)> {
    let mut bytes = Vec::new();
    file.take(MAX_HEADER_BYTES).read_to_end(&mut bytes)?;
    let (start, len) = match bytes[..] {
        [0x93, b'N', b'U', b'M', b'P', b'Y', 1, _, low, high, ..] => {
            (10, u16::from_le_bytes([low, high]).into())
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', _, _, a, b, c, d, ..] => {
            (12, u32::from_le_bytes([a, b, c, d]))
        }
        _ => return Err(invalid_data("it does not begin as one")),
    };
    let end = start + len as usize;
    let text = bytes.get(start..end).ok_or_else(|| invalid_data("it is cut short, or too long"))?;
    if text.iter().filter(|byte| b"([{".contains(byte)).count() > MAX_BRACKETS {
        return Err(invalid_data("it has too many brackets, as a struct with many fields has"));
    }
    // The parser multiplies the shape out, which panics if that overflows in a build that checks.
    let header = catch_unwind(|| NpyHeader::from_reader(&bytes[..end]))
        .unwrap_or_else(|_| Err(invalid_data("its shape is too large")))?;
    Ok((header, end as u64))
}

fn invalid_data(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

/// NumPy's letter for the kind of a `scalar`, if it has that type.
fn kind_of(scalar: Datatype) -> Option<char> {
    use ElementType::*;
    match scalar {
        Datatype::Number(I8 | I16 | I32 | I64) => Some('i'),
        Datatype::Number(U8 | U16 | U32 | U64) => Some('u'),
        Datatype::Number(F16 | F32 | F64) => Some('f'),
        Datatype::Number(Complex32 | Complex64) => Some('c'),
        other => (other == Datatype::of::<bool>()).then_some('b'),
    }
}

/// A type as NumPy names it, such as `float64`. One that is not a number or `bool` is given as in the header.
fn name_of(dtype: &DType) -> String {
    let DType::Plain(scalar) = dtype else { return dtype.descr() };
    let kind = match scalar.type_char().to_str() {
        "b" => return "bool".into(),
        "i" => "int",
        "u" => "uint",
        "f" => "float",
        "c" => "complex",
        _ => return dtype.descr(),
    };
    format!("{kind}{}", 8 * scalar.size_field())
}
