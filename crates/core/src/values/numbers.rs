//! Decoding numbers, alone and as a sequence of one type.

use serde::de::{DeserializeSeed, Deserializer, SeqAccess, Visitor};

use super::budget::Budget;
use super::doubts::{Doubt, Doubts};
use super::format::{Coded, CodingError, Number, Numbers, Tag, malformed, with_numbers};

/// Gives the `visitor` a `number` in the type that it was sent as.
pub fn visit_number<'de, V: Visitor<'de>>(number: Number, visitor: V) -> Coded<V::Value> {
    macro_rules! visits {
        ($($type:ident $tag:ident $serialize:ident $deserialize:ident $visit:ident),*) => {
            match number.tag {
                $(Tag::$tag => visitor.$visit($type::from_le_bytes(number.array()?)),)*
                _ => Err(malformed()),
            }
        };
    }
    with_numbers!(visits)
}

/// One element of a sequence of numbers.
struct Element<'a> {
    number: Number<'a>,
    doubts: &'a mut Doubts,
}

impl Element<'_> {
    /// Runs `visit` inside an option or a newtype that the sender didn't write.
    fn assume_wrapper<T>(self, visit: impl FnOnce(Element) -> Coded<T>) -> Coded<T> {
        self.doubts.assume_wrapper()?;
        let value = visit(Element { number: self.number, doubts: &mut *self.doubts });
        self.doubts.close_wrapper();
        value
    }
}

macro_rules! deserialize_numbers {
    ($($type:ident $tag:ident $serialize:ident $deserialize:ident $visit:ident),*) => {$(
        #[inline]
        fn $deserialize<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
            match self.number.tag {
                Tag::$tag => visitor.$visit($type::from_le_bytes(self.number.array()?)),
                _ => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'de> Deserializer<'de> for Element<'_> {
    type Error = CodingError;

    with_numbers!(deserialize_numbers);

    serde::forward_to_deserialize_any! {
        bool char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.doubts.note(Doubt::Data);
        visit_number(self.number, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
        self.assume_wrapper(|element| visitor.visit_some(element))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Coded<V::Value> {
        self.assume_wrapper(|element| visitor.visit_newtype_struct(element))
    }
}

/// The elements of a sequence of numbers.
pub struct NumberItems<'a, 'de> {
    pub numbers: Numbers<'de>,
    /// The budget is held until the first element has shown the type that they all become.
    budget: Option<&'a mut Budget>,
    doubts: &'a mut Doubts,
}

impl<'a, 'de> NumberItems<'a, 'de> {
    #[inline]
    pub fn new(numbers: Numbers<'de>, budget: &'a mut Budget, doubts: &'a mut Doubts) -> Self {
        Self { numbers, budget: Some(budget), doubts }
    }
}

impl<'de> SeqAccess<'de> for NumberItems<'_, 'de> {
    type Error = CodingError;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<Option<S::Value>> {
        if let Some(budget) = self.budget.take() {
            budget.promise::<S::Value>(self.numbers.len())?;
        }
        let Some(number) = self.numbers.next() else { return Ok(None) };
        seed.deserialize(Element { number, doubts: self.doubts }).map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.numbers.len())
    }
}
