//! Decoding a `Vec` of numbers in one copy.
//!
//! Serde hands a sequence over one element at a time, and a `Vec` pushes each. Where the visitor is known to be serde's own
//! for a `Vec` of the numbers that were sent, the result is known too, and is made here instead.

use std::any::TypeId;
use std::fmt::{self, Display};
use std::mem::{ManuallyDrop, transmute_copy};

use serde::de::{self, Deserialize, Deserializer, Visitor};

use super::budget::Budget;
use super::format::{Coded, CodingError, Reader, Tag, with_numbers};

/// Reads the sequence of numbers that comes next in `input`, if all that a `V` would do is to put them in a `Vec`.
#[inline]
pub fn read_vector<'de, V: Visitor<'de>>(
    input: &mut Reader,
    budget: &mut Budget,
) -> Coded<Option<V::Value>> {
    macro_rules! vectors {
        ($($type:ident $tag:ident $serialize:ident $deserialize:ident $visit:ident),*) => {$(
            if typeid::of::<V::Value>() == TypeId::of::<Vec<$type>>()
                && visitor_of::<Vec<$type>>() == Some(typeid::of::<V>())
                && let Some(bytes) = input.numbers_of(Tag::$tag)?
            {
                let vector = ManuallyDrop::new(collect(bytes, $type::from_le_bytes, budget)?);
                // SAFETY: the ids are equal and a `Vec` of numbers has no lifetime, so the types are one. The original is
                // not dropped.
                return Ok(Some(unsafe { transmute_copy::<Vec<$type>, V::Value>(&vector) }));
            }
        )*};
    }
    with_numbers!(vectors);
    Ok(None)
}

/// The numbers that lie in `bytes`.
#[inline]
fn collect<T, const WIDTH: usize>(
    bytes: &[u8],
    convert: impl Fn([u8; WIDTH]) -> T,
    budget: &mut Budget,
) -> Coded<Vec<T>> {
    let (numbers, _) = bytes.as_chunks::<WIDTH>();
    let mut vector = Vec::new();
    vector.try_reserve_exact(numbers.len()).map_err(|_| CodingError::out_of_memory(bytes.len()))?;
    budget.note_allocated(bytes.len());
    vector.extend(numbers.iter().map(|&number| convert(number)));
    Ok(vector)
}

/// The type of the visitor with which a `T` deserializes itself. Serde gives those of its collections no public name.
#[inline]
fn visitor_of<T: Deserialize<'static>>() -> Option<TypeId> {
    T::deserialize(VisitorProbe).err()?.0
}

/// A deserializer that fails at once, with the type of the visitor that it was given.
struct VisitorProbe;

#[derive(Debug)]
struct Probed(Option<TypeId>);

impl<'de> Deserializer<'de> for VisitorProbe {
    type Error = Probed;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Probed> {
        Err(Probed(Some(typeid::of::<V>())))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

impl Display for Probed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a probe has no data")
    }
}

impl std::error::Error for Probed {}

impl de::Error for Probed {
    fn custom<T: Display>(_why: T) -> Self {
        Self(None)
    }
}
