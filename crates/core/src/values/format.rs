//! The bytes of a value: a [`Tag`], and then what that calls for.
//!
//! Numbers are little-endian, at their full width. A *length* is one byte, or [`LONG`] and a `u64`. A *text* is a length and
//! so many bytes of UTF-8. A struct is a name, and a map from the texts of its fields.

use std::fmt::{self, Display};

use allcomm_types::{Error, ErrorKind};
use bytemuck::CheckedBitPattern;

/// The first byte of a value, which says what it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, CheckedBitPattern)]
#[repr(u8)]
pub enum Tag {
    Unit,
    False,
    True,
    None,
    /// A value follows.
    Some,
    /// A text of one character follows.
    Char,
    /// A text follows.
    Str,
    /// A length and so many bytes follow.
    Bytes,
    /// The text of a struct's or an enum's name follows, and then its value.
    Name,
    /// The text of its name follows.
    UnitVariant,
    /// The text of its name follows, and then its value.
    Variant,
    /// A length and so many values follow. Tuples and arrays are sequences too.
    Seq,
    /// A length and so many pairs of values follow.
    Map,
    /// A sequence of numbers of one type: their tag follows, a length, and so many with no tags.
    Numbers,
    I8,
    I16,
    I32,
    I64,
    I128,
    U8,
    U16,
    U32,
    U64,
    U128,
    F32,
    F64,
}

/// The first byte of a length that needs more than one.
pub const LONG: u8 = u8::MAX;

/// How deep sequences, maps, structs and variants may nest. Every level takes stack, at the sender and at the receiver.
pub const MOST_CONTAINERS: usize = 256;

/// How deep options and newtypes may nest. A level of a list or a tree often has two of those.
pub const MOST_WRAPPERS: usize = 2 * MOST_CONTAINERS;

/// Calls a macro with each number's type and tag, and serde's three methods for it.
macro_rules! with_numbers {
    ($macro:ident) => {
        $macro! {
            i8 I8 serialize_i8 deserialize_i8 visit_i8,
            i16 I16 serialize_i16 deserialize_i16 visit_i16,
            i32 I32 serialize_i32 deserialize_i32 visit_i32,
            i64 I64 serialize_i64 deserialize_i64 visit_i64,
            i128 I128 serialize_i128 deserialize_i128 visit_i128,
            u8 U8 serialize_u8 deserialize_u8 visit_u8,
            u16 U16 serialize_u16 deserialize_u16 visit_u16,
            u32 U32 serialize_u32 deserialize_u32 visit_u32,
            u64 U64 serialize_u64 deserialize_u64 visit_u64,
            u128 U128 serialize_u128 deserialize_u128 visit_u128,
            f32 F32 serialize_f32 deserialize_f32 visit_f32,
            f64 F64 serialize_f64 deserialize_f64 visit_f64
        }
    };
}
pub(super) use with_numbers;

/// Why a value can't be encoded or decoded, as the error type that serde asks for.
#[derive(Debug)]
pub struct CodingError(Error);

/// The result of a step of encoding or decoding.
pub type Coded<T> = Result<T, CodingError>;

impl CodingError {
    #[cold]
    pub fn new(why: impl Display) -> Self {
        Self(Error::invalid(why.to_string()))
    }

    #[cold]
    pub fn out_of_memory(bytes: usize) -> Self {
        let why = format!("there is no memory for {bytes} more bytes");
        Self(Error::new(ErrorKind::OutOfMemory, why))
    }

    /// The error that says `what` failed, and why. It is of the `usual` kind unless memory ran out.
    pub fn into_error(self, usual: ErrorKind, what: impl Display) -> Error {
        let kind = if self.0.kind() == ErrorKind::OutOfMemory { self.0.kind() } else { usual };
        Error::new(kind, format!("{what}: {self}"))
    }
}

impl Display for CodingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for CodingError {}

impl serde::ser::Error for CodingError {
    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}

impl serde::de::Error for CodingError {
    fn custom<T: Display>(why: T) -> Self {
        Self::new(why)
    }
}

/// The failure for bytes that no encoder of ours has written.
#[cold]
pub fn malformed() -> CodingError {
    CodingError::new("its bytes are not an encoded value")
}

impl Tag {
    /// How many bytes a number with this tag has. Any other tag is malformed where a number is due.
    #[inline]
    pub fn width(self) -> Coded<usize> {
        macro_rules! widths {
            ($($type:ident $tag:ident $serialize:ident $deserialize:ident $visit:ident),*) => {
                match self {
                    $(Self::$tag => Ok(size_of::<$type>()),)*
                    _ => Err(malformed()),
                }
            };
        }
        with_numbers!(widths)
    }
}

/// A number of any type, which has as many bytes as its tag calls for.
#[derive(Clone, Copy)]
pub struct Number<'a> {
    pub tag: Tag,
    pub bytes: &'a [u8],
}

impl Number<'_> {
    #[inline]
    pub fn array<const WIDTH: usize>(self) -> Coded<[u8; WIDTH]> {
        self.bytes.try_into().map_err(|_| malformed())
    }
}

/// The numbers that follow a [`Tag::Numbers`].
pub struct Numbers<'a> {
    tag: Tag,
    chunks: std::slice::ChunksExact<'a, u8>,
}

impl<'a> Numbers<'a> {
    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self { tag: Tag::U8, chunks: bytes.chunks_exact(1) }
    }
}

impl<'a> Iterator for Numbers<'a> {
    type Item = Number<'a>;

    #[inline]
    fn next(&mut self) -> Option<Number<'a>> {
        Some(Number { tag: self.tag, bytes: self.chunks.next()? })
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.chunks.size_hint()
    }
}

impl ExactSizeIterator for Numbers<'_> {}

/// A place in an encoded value. A copy of it looks ahead.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    /// The bytes that are yet to be read.
    pub rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes }
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Coded<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(malformed)
    }

    #[inline]
    pub fn peek(mut self) -> Coded<Tag> {
        self.tag()
    }

    #[inline]
    pub fn tag(&mut self) -> Coded<Tag> {
        bytemuck::checked::try_cast(self.take(1)?[0]).map_err(|_| malformed())
    }

    #[inline]
    pub fn length(&mut self) -> Coded<usize> {
        match self.take(1)?[0] {
            LONG => Ok(u64::from_le_bytes(self.number(Tag::U64)?.array()?) as usize),
            short => Ok(short.into()),
        }
    }

    #[inline]
    pub fn bytes(&mut self) -> Coded<&'a [u8]> {
        let len = self.length()?;
        self.take(len)
    }

    #[inline]
    pub fn text(&mut self) -> Coded<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| malformed())
    }

    /// Passes over the names of types, and reads the tag of the value that they stand before.
    #[inline]
    pub fn tag_after_names(&mut self) -> Coded<Tag> {
        let mut tag = self.tag()?;
        while tag == Tag::Name {
            self.bytes()?;
            tag = self.tag()?;
        }
        Ok(tag)
    }

    /// The number whose `tag` has just been read.
    #[inline]
    pub fn number(&mut self, tag: Tag) -> Coded<Number<'a>> {
        Ok(Number { tag, bytes: self.take(tag.width()?)? })
    }

    #[inline]
    pub fn numbers(&mut self) -> Coded<Numbers<'a>> {
        let tag = self.tag()?;
        Ok(Numbers { tag, chunks: self.bytes_of_numbers(tag)?.chunks_exact(tag.width()?) })
    }

    /// Reads the bytes of a sequence of numbers that have this `tag`, if one comes next.
    #[inline]
    pub fn numbers_of(&mut self, tag: Tag) -> Coded<Option<&'a [u8]>> {
        let Some(rest) = self.rest.strip_prefix(&[Tag::Numbers as u8, tag as u8]) else {
            return Ok(None);
        };
        self.rest = rest;
        self.bytes_of_numbers(tag).map(Some)
    }

    /// Reads a length, and so many numbers of the type whose `tag` has just been read.
    #[inline]
    fn bytes_of_numbers(&mut self, tag: Tag) -> Coded<&'a [u8]> {
        let len = self.length()?;
        self.take(len.saturating_mul(tag.width()?))
    }
}
