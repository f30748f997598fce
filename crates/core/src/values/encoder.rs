//! Writing a value in our [format](super::format).

use std::mem::MaybeUninit;

use serde::ser::{self, Serialize};

use super::format::{Coded, CodingError, LONG, MOST_CONTAINERS, MOST_WRAPPERS, Tag, with_numbers};
use super::reused::Reused;

/// Enough for a short value and its type's name, which then allocate once.
const FIRST_CAPACITY: usize = 256;

/// Where memory is too short for the bytes to double, they grow by one part in this many.
const SLOW_GROWTH: usize = 16;

/// Serde's serializer for one value.
pub struct Encoder {
    bytes: Reused,
    /// How many sequences, maps, structs and variants are open.
    containers: usize,
    /// How many options and newtypes are open.
    wrappers: usize,
}

#[cold]
fn too_deep() -> CodingError {
    CodingError::new(format_args!(
        "it is nested more than {MOST_CONTAINERS} deep; send a list or a tree as a Vec of its nodes"
    ))
}

#[cold]
fn wrong_length() -> CodingError {
    CodingError::new("a sequence or a map has another length than it announced")
}

impl Encoder {
    pub fn new() -> Self {
        let mut bytes = Reused::empty();
        bytes.reserve(FIRST_CAPACITY);
        Self { bytes, containers: 0, wrappers: 0 }
    }

    pub fn into_bytes(self) -> Reused {
        self.bytes
    }

    #[inline]
    fn reserve(&mut self, more: usize) -> Coded<()> {
        if self.bytes.capacity() - self.bytes.len() >= more { Ok(()) } else { self.grow(more) }
    }

    #[cold]
    fn grow(&mut self, more: usize) -> Coded<()> {
        if self.bytes.try_reserve(more).is_ok() {
            return Ok(());
        }
        let more = more.max(self.bytes.len() / SLOW_GROWTH);
        self.bytes.try_reserve_exact(more).map_err(|_| CodingError::out_of_memory(more))
    }

    #[inline]
    fn put(&mut self, bytes: &[u8]) -> Coded<()> {
        self.reserve(bytes.len())?;
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn tag(&mut self, tag: Tag) -> Coded<()> {
        self.put(&[tag as u8])
    }

    #[inline]
    fn length(&mut self, len: usize) -> Coded<()> {
        if len < usize::from(LONG) {
            return self.put(&[len as u8]);
        }
        self.put(&[LONG])?;
        self.put(&(len as u64).to_le_bytes())
    }

    /// Writes a `tag`, and then the `bytes` with their length.
    #[inline]
    fn counted(&mut self, tag: Tag, bytes: &[u8]) -> Coded<()> {
        self.tag(tag)?;
        self.length(bytes.len())?;
        self.put(bytes)
    }

    #[inline]
    pub fn name(&mut self, name: &str) -> Coded<()> {
        self.counted(Tag::Name, name.as_bytes())
    }

    #[inline]
    fn variant(&mut self, tag: Tag, name: &str, variant: &str) -> Coded<()> {
        self.name(name)?;
        self.counted(tag, variant.as_bytes())
    }

    /// Counts one more open container.
    #[inline]
    fn descend(&mut self) -> Coded<()> {
        self.containers += 1;
        if self.containers > MOST_CONTAINERS { Err(too_deep()) } else { Ok(()) }
    }

    /// Writes the `value` inside an option or a newtype.
    #[inline]
    fn wrapped<T: Serialize + ?Sized>(&mut self, value: &T) -> Coded<()> {
        self.wrappers += 1;
        if self.wrappers > MOST_WRAPPERS {
            return Err(too_deep());
        }
        value.serialize(&mut *self)?;
        self.wrappers -= 1;
        Ok(())
    }

    /// Opens a sequence or a map. Its length is written when it ends, and `len` only picks the room for that.
    #[inline]
    fn open(&mut self, tag: Tag, len: Option<usize>) -> Coded<Container<'_>> {
        self.descend()?;
        self.tag(tag)?;
        let length_at = self.bytes.len();
        self.length(len.unwrap_or(usize::MAX))?;
        Ok(Container { encoder: self, length_at, count: 0 })
    }

    /// Writes `len` numbers of one type, in a loop that is as fast as a copy.
    #[inline]
    fn numbers<const WIDTH: usize>(
        &mut self,
        tag: Tag,
        len: usize,
        mut numbers: impl Iterator<Item = [u8; WIDTH]>,
    ) -> Coded<()> {
        self.put(&[Tag::Numbers as u8, tag as u8])?;
        self.length(len)?;
        self.reserve(len.saturating_mul(WIDTH))?;
        let start = self.bytes.len();
        // The places are not zeroed first, which would be a second pass over them.
        let (places, _) = self.bytes.spare_capacity_mut()[..len * WIDTH].as_chunks_mut::<WIDTH>();
        let mut written = 0;
        for (place, number) in places.iter_mut().zip(&mut numbers) {
            *place = number.map(MaybeUninit::new);
            written += 1;
        }
        // SAFETY: so many places have just been written, at the start of the spare capacity.
        unsafe { self.bytes.set_len(start + written * WIDTH) };
        if written == len && numbers.next().is_none() { Ok(()) } else { Err(wrong_length()) }
    }
}

macro_rules! serialize_numbers {
    ($($type:ident $tag:ident $serialize:ident $deserialize:ident $visit:ident),*) => {
        $(
            #[inline]
            fn $serialize(self, value: $type) -> Coded<()> {
                let mut tagged = [Tag::$tag as u8; 1 + size_of::<$type>()];
                tagged[1..].copy_from_slice(&value.to_le_bytes());
                self.put(&tagged)
            }
        )*

        /// Slices and the standard collections come here, with references to their elements.
        #[inline]
        fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Coded<()> {
            let items = items.into_iter();
            let (least, most) = items.size_hint();
            let len = (most == Some(least)).then_some(least);
            $(
                if let Some(len) = len && typeid::of::<I::Item>() == typeid::of::<&$type>() {
                    let bytes_of = |item: I::Item| {
                        // SAFETY: the two types differ at most in their lifetime, and the reference is read while `item` lives.
                        let number = unsafe { std::mem::transmute_copy::<I::Item, &$type>(&item) };
                        number.to_le_bytes()
                    };
                    return self.numbers(Tag::$tag, len, items.map(bytes_of));
                }
            )*
            let mut container = self.open(Tag::Seq, len)?;
            for item in items {
                container.item(&item)?;
            }
            container.close()
        }
    };
}

impl<'a> ser::Serializer for &'a mut Encoder {
    type Ok = ();
    type Error = CodingError;
    type SerializeSeq = Container<'a>;
    type SerializeTuple = Container<'a>;
    type SerializeTupleStruct = Container<'a>;
    type SerializeTupleVariant = Container<'a>;
    type SerializeMap = Container<'a>;
    type SerializeStruct = Container<'a>;
    type SerializeStructVariant = Container<'a>;

    with_numbers!(serialize_numbers);

    fn is_human_readable(&self) -> bool {
        false
    }

    #[inline]
    fn serialize_bool(self, value: bool) -> Coded<()> {
        self.tag(if value { Tag::True } else { Tag::False })
    }

    fn serialize_char(self, value: char) -> Coded<()> {
        self.counted(Tag::Char, value.encode_utf8(&mut [0; 4]).as_bytes())
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Coded<()> {
        self.counted(Tag::Str, value.as_bytes())
    }

    fn serialize_bytes(self, value: &[u8]) -> Coded<()> {
        self.counted(Tag::Bytes, value)
    }

    #[inline]
    fn serialize_none(self) -> Coded<()> {
        self.tag(Tag::None)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Coded<()> {
        self.tag(Tag::Some)?;
        self.wrapped(value)
    }

    fn serialize_unit(self) -> Coded<()> {
        self.tag(Tag::Unit)
    }

    fn serialize_unit_struct(self, name: &str) -> Coded<()> {
        self.name(name)?;
        self.tag(Tag::Unit)
    }

    fn serialize_unit_variant(self, name: &str, _index: u32, variant: &str) -> Coded<()> {
        self.variant(Tag::UnitVariant, name, variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Coded<()> {
        self.name(name)?;
        self.wrapped(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &str,
        _index: u32,
        variant: &str,
        value: &T,
    ) -> Coded<()> {
        self.variant(Tag::Variant, name, variant)?;
        self.descend()?;
        value.serialize(&mut *self)?;
        self.containers -= 1;
        Ok(())
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Coded<Container<'a>> {
        self.open(Tag::Seq, len)
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Coded<Container<'a>> {
        self.open(Tag::Seq, Some(len))
    }

    #[inline]
    fn serialize_tuple_struct(self, name: &str, len: usize) -> Coded<Container<'a>> {
        self.name(name)?;
        self.open(Tag::Seq, Some(len))
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        _index: u32,
        variant: &str,
        len: usize,
    ) -> Coded<Container<'a>> {
        self.variant(Tag::Variant, name, variant)?;
        self.open(Tag::Seq, Some(len))
    }

    fn serialize_map(self, len: Option<usize>) -> Coded<Container<'a>> {
        self.open(Tag::Map, len)
    }

    #[inline]
    fn serialize_struct(self, name: &str, len: usize) -> Coded<Container<'a>> {
        self.name(name)?;
        self.open(Tag::Map, Some(len))
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        _index: u32,
        variant: &str,
        len: usize,
    ) -> Coded<Container<'a>> {
        self.variant(Tag::Variant, name, variant)?;
        self.open(Tag::Map, Some(len))
    }
}

/// A sequence or a map that is being written.
pub struct Container<'a> {
    encoder: &'a mut Encoder,
    /// The index of the bytes that are to hold its length.
    length_at: usize,
    /// The number of its elements or keys so far.
    count: usize,
}

impl Container<'_> {
    #[inline]
    fn item<T: Serialize + ?Sized>(&mut self, item: &T) -> Coded<()> {
        self.count += 1;
        item.serialize(&mut *self.encoder)
    }

    #[inline]
    fn close(self) -> Coded<()> {
        self.encoder.containers -= 1;
        match &mut self.encoder.bytes[self.length_at..] {
            [LONG, long @ ..] => {
                long[..size_of::<u64>()].copy_from_slice(&(self.count as u64).to_le_bytes());
            }
            [short, ..] if self.count < usize::from(LONG) => *short = self.count as u8,
            _ => return Err(wrong_length()),
        }
        Ok(())
    }
}

macro_rules! sequences {
    ($($trait:ident $method:ident),*) => {$(
        impl ser::$trait for Container<'_> {
            type Ok = ();
            type Error = CodingError;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Coded<()> {
                self.item(value)
            }

            #[inline]
            fn end(self) -> Coded<()> {
                self.close()
            }
        }
    )*};
}

sequences! {
    SerializeSeq serialize_element,
    SerializeTuple serialize_element,
    SerializeTupleStruct serialize_field,
    SerializeTupleVariant serialize_field
}

macro_rules! structs {
    ($($trait:ident),*) => {$(
        impl ser::$trait for Container<'_> {
            type Ok = ();
            type Error = CodingError;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, key: &str, value: &T) -> Coded<()> {
                self.item(key)?;
                value.serialize(&mut *self.encoder)
            }

            #[inline]
            fn end(self) -> Coded<()> {
                self.close()
            }
        }
    )*};
}

structs!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Container<'_> {
    type Ok = ();
    type Error = CodingError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Coded<()> {
        self.item(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Coded<()> {
        value.serialize(&mut *self.encoder)
    }

    fn end(self) -> Coded<()> {
        self.close()
    }
}
