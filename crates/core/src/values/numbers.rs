//! Decoding numbers, alone and as a sequence of one type.

use serde::de::{DeserializeSeed, Deserializer, SeqAccess, Visitor};

use super::budget::Budget;
use super::format::{Coded, Failure, Number, Numbers, Tag, malformed, with_numbers};

macro_rules! deserialize_numbers {
    ($($type:ident $tag:ident $serialize:ident $deserialize:ident $visit:ident),*) => {
        fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
            match self.tag {
                $(Tag::$tag => visitor.$visit($type::from_le_bytes(self.array()?)),)*
                _ => Err(malformed()),
            }
        }

        $(
            #[inline]
            fn $deserialize<V: Visitor<'de>>(self, visitor: V) -> Coded<V::Value> {
                match self.tag {
                    Tag::$tag => visitor.$visit($type::from_le_bytes(self.array()?)),
                    _ => self.deserialize_any(visitor),
                }
            }
        )*
    };
}

impl<'de> Deserializer<'de> for Number<'de> {
    type Error = Failure;

    with_numbers!(deserialize_numbers);

    serde::forward_to_deserialize_any! {
        bool char str string bytes byte_buf option unit unit_struct newtype_struct seq tuple tuple_struct map struct enum
        identifier ignored_any
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The elements of a sequence of numbers.
pub struct NumberItems<'a, 'de> {
    pub numbers: Numbers<'de>,
    /// Until the first element has shown the type that they become.
    budget: Option<&'a mut Budget>,
}

impl<'a, 'de> NumberItems<'a, 'de> {
    #[inline]
    pub fn new(numbers: Numbers<'de>, budget: &'a mut Budget) -> Self {
        Self { numbers, budget: Some(budget) }
    }
}

impl<'de> SeqAccess<'de> for NumberItems<'_, 'de> {
    type Error = Failure;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Coded<Option<S::Value>> {
        if let Some(budget) = self.budget.take() {
            budget.promise::<S::Value>(self.numbers.len())?;
        }
        self.numbers.next().map(|number| seed.deserialize(number)).transpose()
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.numbers.len())
    }
}
