//! Values as JSON, which must read back as they were.
//!
//! JSON writes `null` for a float that is not finite, and for a `Some` that holds a `None` or a unit. Those would arrive as `None`, so a
//! walk over the value refuses them first.

use serde::Serialize;
use serde::ser::{self, Error as _};
use serde_json::{Error, Result};

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    value.serialize(Walk)?;
    serde_json::to_vec(value)
}

/// How JSON writes a value.
#[derive(PartialEq)]
enum Written {
    AsNull,
    Otherwise,
}

/// A serializer that writes nothing, and fails for a value that JSON would change.
struct Walk;

fn check_float(value: f64) -> Result<Written> {
    if value.is_finite() {
        Ok(Written::Otherwise)
    } else {
        Err(Error::custom(format!("JSON has no {value}; send such floats in a frame of their own")))
    }
}

macro_rules! always_exact {
    ($($method:ident($($argument:ty),*);)*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<Written> {
            Ok(Written::Otherwise)
        }
    )*};
}

macro_rules! starts_compound {
    ($($method:ident($($argument:ty),*);)*) => {$(
        fn $method(self, $(_: $argument),*) -> Result<Self> {
            Ok(self)
        }
    )*};
}

impl ser::Serializer for Walk {
    type Ok = Written;
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    always_exact! {
        serialize_bool(bool);
        serialize_i8(i8);
        serialize_i16(i16);
        serialize_i32(i32);
        serialize_i64(i64);
        serialize_i128(i128);
        serialize_u8(u8);
        serialize_u16(u16);
        serialize_u32(u32);
        serialize_u64(u64);
        serialize_u128(u128);
        serialize_char(char);
        serialize_str(&str);
        serialize_bytes(&[u8]);
        serialize_unit_variant(&'static str, u32, &'static str);
    }

    starts_compound! {
        serialize_seq(Option<usize>);
        serialize_tuple(usize);
        serialize_tuple_struct(&'static str, usize);
        serialize_tuple_variant(&'static str, u32, &'static str, usize);
        serialize_map(Option<usize>);
        serialize_struct(&'static str, usize);
        serialize_struct_variant(&'static str, u32, &'static str, usize);
    }

    fn serialize_f32(self, value: f32) -> Result<Written> {
        check_float(value.into())
    }

    fn serialize_f64(self, value: f64) -> Result<Written> {
        check_float(value)
    }

    fn serialize_none(self) -> Result<Written> {
        Ok(Written::AsNull)
    }

    fn serialize_unit(self) -> Result<Written> {
        Ok(Written::AsNull)
    }

    fn serialize_unit_struct(self, _: &'static str) -> Result<Written> {
        Ok(Written::AsNull)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Written> {
        if value.serialize(self)? == Written::AsNull {
            return Err(Error::custom(
                "JSON can't tell Some(None) or Some(()) from None; use an enum",
            ));
        }
        Ok(Written::Otherwise)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Result<Written> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        value: &T,
    ) -> Result<Written> {
        value.serialize(self).map(|_| Written::Otherwise)
    }
}

/// Implements each trait of a compound value. A row has its methods that take a part, and what those take before the part.
macro_rules! walks_parts {
    ($($compound:ident { $($method:ident($($name:ty)?)),* })*) => {$(
        impl ser::$compound for Walk {
            type Ok = Written;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? part: &T) -> Result<()> {
                part.serialize(Walk).map(drop)
            })*

            fn end(self) -> Result<Written> {
                Ok(Written::Otherwise)
            }
        }
    )*};
}

walks_parts! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(&'static str) }
    SerializeStructVariant { serialize_field(&'static str) }
}
