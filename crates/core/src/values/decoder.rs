//! Reading a value in our [format](super::format).
//!
//! The decoder refuses anything that is left over. Where a type takes something other than it asked for, or asks for
//! anything, the decoder can't tell what becomes of the data, and notes a [`Doubt`]. It can't refuse such a value itself,
//! since a type may well write one thing and read another, as with `#[serde(try_from)]`.

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, Visitor};

use super::budget::Budget;
use super::doubts::{Doubt, Doubts};
use super::format::{Coded, CodingError, Numbers, Reader, Tag, malformed, with_numbers};
use super::numbers::{NumberItems, visit_number};
use super::vectors::read_vector;

/// Serde's deserializer for one value.
pub struct Decoder<'de> {
    pub input: Reader<'de>,
    pub doubts: Doubts,
    budget: Budget,
}

/// The failure of a type that has taken all but `left` of a collection's `len` elements.
#[cold]
fn left_over(left: usize, len: usize) -> CodingError {
    CodingError::new(format_args!("it has {len} elements where {} are expected", len - left))
}

impl<'de> Decoder<'de> {
    pub fn new(input: Reader<'de>) -> Self {
        Self { input, doubts: Doubts::default(), budget: Budget::new() }
    }

    /// Gives the `visitor` whatever comes next. Names are passed over, and a variant is a string or a map of one entry.
    fn visit<V: Visitor<'de>>(&mut self, visitor: V) -> Coded<V::Value> {
        let tag = self.input.tag_after_names()?;
        match tag {
            Tag::Unit => visitor.visit_unit(),
            Tag::False | Tag::True => visitor.visit_bool(tag == Tag::True),
            Tag::None => visitor.visit_none(),
            Tag::Some => visitor.visit_some(self),
            Tag::Char => visitor.visit_char(self.input.text()?.parse().map_err(|_| malformed())?),
            Tag::Str | Tag::UnitVariant => {
                let text = self.input.text()?;
                self.budget.spend(text.len())?;
                visitor.visit_borrowed_str(text)
            }
            Tag::Bytes => {
                let bytes = self.input.bytes()?;
                self.budget.spend(bytes.len())?;
                visitor.visit_borrowed_bytes(bytes)
            }
            Tag::Variant => {
                let name = Some(self.input.text()?);
                visitor.visit_map(VariantAsMap { name, decoder: self })
            }
            Tag::Seq => self.visit_items(|items| visitor.visit_seq(items)),
            Tag::Map => self.visit_items(|items| visitor.visit_map(items)),
            Tag::Numbers => {
                let numbers = self.input.numbers()?;
                self.visit_numbers(numbers, visitor)
            }
            _ => visit_number(self.input.number(tag)?, visitor),
        }
    }

    /// Runs `visit` on the items of the sequence or the map whose tag has just been read. It must take them all.
    #[inline]
    fn visit_items<T>(&mut self, visit: impl FnOnce(&mut Items<'_, 'de>) -> Coded<T>) -> Coded<T> {
        // The collection may be put in a box.
        self.budget.spend(size_of::<T>())?;
        let len = self.input.length()?;
        let promised = self.budget.promised;
        let mut items = Items { decoder: self, len, left: len };
        let value = visit(&mut items)?;
        items.decoder.budget.promised = promised;
        if items.left == 0 { Ok(value) } else { Err(left_over(items.left, len)) }
    }

    #[inline]
    fn visit_numbers<V: Visitor<'de>>(
        &mut self,
        numbers: Numbers<'de>,
        visitor: V,
    ) -> Coded<V::Value> {
        let len = numbers.len();
        let promised = self.budget.promised;
        let mut items = NumberItems::new(numbers, &mut self.budget, &mut self.doubts);
        let value = visitor.visit_seq(&mut items)?;
        let left = items.numbers.len();
        self.budget.promised = promised;
        if left == 0 { Ok(value) } else { Err(left_over(left, len)) }
    }

    /// Serves a type that asks for a value with no name and one of the `usual` tags. Any other value raises a doubt.
    #[inline]
    fn unnamed<V: Visitor<'de>>(&mut self, usual: &[Tag], visitor: V) -> Coded<V::Value> {
        match self.input.peek()? {
            tag if usual.contains(&tag) => self.visit(visitor),
            Tag::Name | Tag::None | Tag::Some => self.unexpected(visitor),
            _ => {
                self.doubts.note(Doubt::Data);
                self.visit(visitor)
            }
        }
    }

    /// Reads the `name` that a type asks for, if that comes next.
    #[inline]
    fn takes_name(&mut self, name: &str) -> Coded<bool> {
        let mut ahead = self.input;
        let is_next = ahead.tag()? == Tag::Name && ahead.bytes()? == name.as_bytes();
        if is_next {
            self.input = ahead;
        }
        Ok(is_next)
    }

    /// Visits a value that is of another type than the `visitor` asked for.
    #[cold]
    fn unexpected<V: Visitor<'de>>(&mut self, visitor: V) -> Coded<V::Value> {
        self.doubts.note(Doubt::Types);
        self.visit(visitor)
    }

    /// Runs `visit` inside an option or a newtype that the sender didn't write.
    fn assume_wrapper<T>(&mut self, visit: impl FnOnce(&mut Self) -> Coded<T>) -> Coded<T> {
        self.doubts.assume_wrapper()?;
        let value = visit(self);
        self.doubts.close_wrapper();
        value
    }

    /// Visits the map of a struct that has these `fields`.
    #[inline]
    fn fields<V: Visitor<'de>>(&mut self, fields: &[&str], visitor: V) -> Coded<V::Value> {
        let mut ahead = self.input;
        if ahead.tag()? != Tag::Map || ahead.length()? != fields.len() {
            self.doubts.note(Doubt::Data);
        }
        self.unnamed(&[Tag::Map], visitor)
    }
}

macro_rules! deserialize_numbers {
    ($($type:ident $tag:ident $serialize:ident $deserialize:ident $visit:ident),*) => {$(
        #[inline]
        fn $deserialize<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
            let mut ahead = self.input;
            if ahead.tag()? != Tag::$tag {
                return self.unnamed(&[], visitor);
            }
            let number = ahead.number(Tag::$tag)?;
            self.input = ahead;
            visitor.$visit($type::from_le_bytes(number.array()?))
        }
    )*};
}

macro_rules! deserialize_unnamed {
    ($($method:ident => $($tag:ident)|*,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
            self.unnamed(&[$(Tag::$tag),*], visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Decoder<'de> {
    type Error = CodingError;

    with_numbers!(deserialize_numbers);

    deserialize_unnamed! {
        deserialize_bool => False | True,
        deserialize_char => Char,
        deserialize_str => Str,
        deserialize_string => Str,
        deserialize_bytes => Bytes,
        deserialize_byte_buf => Bytes,
        deserialize_unit => Unit,
        deserialize_map => Map,
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.doubts.note_any::<V::Value>();
        self.visit(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.deserialize_any(visitor)
    }

    #[inline]
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        let mut ahead = self.input;
        if ahead.tag()? != Tag::Str {
            return self.deserialize_any(visitor);
        }
        let name = ahead.text()?;
        self.input = ahead;
        visitor.visit_borrowed_str(name)
    }

    #[inline]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        if matches!(self.input.peek()?, Tag::None | Tag::Some) {
            return self.visit(visitor);
        }
        let mut ahead = self.input;
        match ahead.tag_after_names()? {
            Tag::None | Tag::Some | Tag::Unit => self.unexpected(visitor),
            _ => self.assume_wrapper(|decoder| visitor.visit_some(decoder)),
        }
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        if let Some(vector) = read_vector::<V>(&mut self.input, &mut self.budget)? {
            return Ok(vector);
        }
        if self.input.peek()? != Tag::Bytes {
            return self.unnamed(&[Tag::Seq, Tag::Numbers], visitor);
        }
        self.doubts.note(Doubt::Data);
        self.input.tag()?;
        let numbers = Numbers::of_bytes(self.input.bytes()?);
        self.visit_numbers(numbers, visitor)
    }

    #[inline]
    fn deserialize_tuple<V: Visitor<'de>>(self, _len: usize, visitor: V) -> Coded<V::Value> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Coded<V::Value> {
        if self.takes_name(name)? {
            self.deserialize_unit(visitor)
        } else {
            self.unexpected(visitor)
        }
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Coded<V::Value> {
        if self.takes_name(name)? {
            visitor.visit_newtype_struct(self)
        } else {
            self.assume_wrapper(|decoder| visitor.visit_newtype_struct(decoder))
        }
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: &str,
        _len: usize,
        visitor: V,
    ) -> Coded<V::Value> {
        if self.takes_name(name)? {
            self.deserialize_seq(visitor)
        } else {
            self.unexpected(visitor)
        }
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        fields: &[&str],
        visitor: V,
    ) -> Coded<V::Value> {
        if self.takes_name(name)? { self.fields(fields, visitor) } else { self.unexpected(visitor) }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Coded<V::Value> {
        let is_as_asked =
            self.takes_name(name)? && matches!(self.input.peek()?, Tag::UnitVariant | Tag::Variant);
        if !is_as_asked {
            self.doubts.note(Doubt::Types);
        }
        let mut ahead = self.input;
        let has_value = match ahead.tag_after_names()? {
            Tag::Variant => true,
            Tag::UnitVariant | Tag::Str => false,
            _ => return self.unexpected(visitor),
        };
        self.input = ahead;
        visitor.visit_enum(Variant { decoder: self, has_value })
    }
}

/// The elements of a sequence, or the entries of a map.
struct Items<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    len: usize,
    left: usize,
}

impl<'de> Items<'_, 'de> {
    #[inline]
    fn next<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<Option<S::Value>> {
        if self.left == 0 {
            return Ok(None);
        }
        if self.left == self.len {
            self.decoder.budget.promise::<S::Value>(self.len)?;
        }
        self.left -= 1;
        seed.deserialize(&mut *self.decoder).map(Some)
    }
}

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = CodingError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<Option<S::Value>> {
        self.next(seed)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de> de::MapAccess<'de> for Items<'_, 'de> {
    type Error = CodingError;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<Option<S::Value>> {
        self.next(seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<S::Value> {
        if self.left + 1 == self.len {
            self.decoder.budget.promise::<S::Value>(self.len)?;
        }
        seed.deserialize(&mut *self.decoder)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

/// An enum's variant, whose name comes next.
struct Variant<'a, 'de> {
    decoder: &'a mut Decoder<'de>,
    has_value: bool,
}

impl<'a, 'de> Variant<'a, 'de> {
    fn value(self) -> Coded<&'a mut Decoder<'de>> {
        if self.has_value {
            Ok(self.decoder)
        } else {
            Err(CodingError::new("a variant that should hold a value has none"))
        }
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_, 'de> {
    type Error = CodingError;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Coded<(S::Value, Self)> {
        let name = BorrowedStrDeserializer::<CodingError>::new(self.decoder.input.text()?);
        Ok((seed.deserialize(name)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_, 'de> {
    type Error = CodingError;

    fn unit_variant(self) -> Coded<()> {
        if self.has_value {
            Err(CodingError::new("a variant that should hold nothing has a value"))
        } else {
            Ok(())
        }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Coded<S::Value> {
        seed.deserialize(self.value()?)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _len: usize, visitor: V) -> Coded<V::Value> {
        self.value()?.deserialize_seq(visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &[&str], visitor: V) -> Coded<V::Value> {
        self.value()?.fields(fields, visitor)
    }
}

/// A variant that holds a value, for a type that asked for anything.
struct VariantAsMap<'a, 'de> {
    /// The variant's name, until it has been read.
    name: Option<&'de str>,
    decoder: &'a mut Decoder<'de>,
}

impl<'de> de::MapAccess<'de> for VariantAsMap<'_, 'de> {
    type Error = CodingError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<Option<S::Value>> {
        let key = self.name.take().map(BorrowedStrDeserializer::new);
        key.map(|key| seed.deserialize(key)).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<S::Value> {
        seed.deserialize(&mut *self.decoder)
    }
}
