//! A hash of an encoded value, to compare two whose bytes differ.
//!
//! It ignores the order of a collection's elements, since two equal hash maps or sets list theirs differently.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use super::format::{Coded, Number, Numbers, Reader, Tag};

/// What two values must have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Likeness {
    /// The data, as JSON would hold it. Names of types, widths of numbers and a `Some` around a value don't count, and
    /// bytes are a sequence of numbers.
    Data,
    /// The data, and all their types.
    Types,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// Reads the value that comes next in `input`, and returns its hash.
pub fn fingerprint(input: &mut Reader, likeness: Likeness) -> Coded<u64> {
    let ignores_types = likeness == Likeness::Data;
    let tag = input.tag()?;
    Ok(match tag {
        Tag::None if ignores_types => hash(Tag::Unit),
        Tag::Unit | Tag::False | Tag::True | Tag::None => hash(tag),
        Tag::Some => {
            let inner = fingerprint(input, likeness)?;
            // Around nothing it always counts, or `Some(None)` would pass for `None`.
            if ignores_types && inner != hash(Tag::Unit) { inner } else { hash((tag, inner)) }
        }
        Tag::Char | Tag::UnitVariant if ignores_types => hash((Tag::Str, input.bytes()?)),
        Tag::Bytes if ignores_types => of_numbers(Numbers::of_bytes(input.bytes()?), likeness)?,
        Tag::Char | Tag::UnitVariant | Tag::Str | Tag::Bytes => hash((tag, input.bytes()?)),
        Tag::Name => {
            let name = input.bytes()?;
            let inner = fingerprint(input, likeness)?;
            if ignores_types { inner } else { hash((tag, name, inner)) }
        }
        Tag::Variant => {
            let name = hash((Tag::Str, input.bytes()?));
            let entry = hash((name, fingerprint(input, likeness)?));
            hash((if ignores_types { Tag::Map } else { tag }, entry))
        }
        Tag::Seq | Tag::Map => {
            let mut sum = 0u64;
            for _ in 0..input.length()? {
                let mut item = fingerprint(input, likeness)?;
                if tag == Tag::Map {
                    item = hash((item, fingerprint(input, likeness)?));
                }
                sum = sum.wrapping_add(item);
            }
            hash((tag, sum))
        }
        Tag::Numbers => of_numbers(input.numbers()?, likeness)?,
        _ => of_number(input.number(tag)?, likeness)?,
    })
}

/// The hash of a sequence of `numbers`, which is that of the same numbers with a tag each.
fn of_numbers(numbers: Numbers, likeness: Likeness) -> Coded<u64> {
    let mut sum = 0u64;
    for number in numbers {
        sum = sum.wrapping_add(of_number(number, likeness)?);
    }
    Ok(hash((Tag::Seq, sum)))
}

/// The hash of a `number`. Where only the data counts, it is first widened, so that equal values hash alike.
fn of_number(number: Number, likeness: Likeness) -> Coded<u64> {
    Ok(match number.tag {
        tag if likeness == Likeness::Types => hash((tag, number.bytes)),
        Tag::F32 => hash((Tag::F64, f64::from(f32::from_le_bytes(number.array()?)).to_bits())),
        Tag::F64 => hash((Tag::F64, u64::from_le_bytes(number.array()?))),
        tag => {
            let is_signed = matches!(tag, Tag::I8 | Tag::I16 | Tag::I32 | Tag::I64 | Tag::I128);
            let is_negative = is_signed && number.bytes.last().is_some_and(|&top| (top as i8) < 0);
            let mut wide = [if is_negative { u8::MAX } else { 0 }; size_of::<i128>()];
            wide[..number.bytes.len()].copy_from_slice(number.bytes);
            hash((Tag::I128, is_negative, wide))
        }
    })
}
