//! A value as a message, and the check that what is decoded is what was sent.
//!
//! A message is the name of the sender's type, and then the value. Where the receiver has the same type and the decoder has
//! no [`Doubt`], that is all. Otherwise the receiver encodes what it has decoded, and compares the two.

use std::any::type_name;

use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::decoder::Decoder;
use super::doubts::Doubt;
use super::encoder::Encoder;
use super::fingerprint::{Likeness, fingerprint};
use super::format::{Coded, CodingError, Reader, Tag, malformed};
use super::reused::Reused;

/// A byte of an encoded value, so that ranks can tell one from an array of bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Encoded(u8);

impl Encoded {
    /// The `bytes` of a message, as the array that is sent.
    pub fn array(bytes: &[u8]) -> &[Self] {
        bytemuck::cast_slice(bytes)
    }
}

/// The first byte of a message that has its sender's error in place of a value. It is no [`Tag`].
const FAILED: u8 = u8::MAX;

/// The most bytes of such an error that are sent, which are few enough to need no receive.
const MOST_REPORTED: usize = 1024;

/// The name under which a `T` is sent. A reference encodes as what it refers to.
fn name_of<T: ?Sized>() -> &'static str {
    type_name::<T>().trim_start_matches('&')
}

/// The message for a `value`.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Reused> {
    let mut encoder = Encoder::new();
    match encoder.name(name_of::<T>()).and_then(|()| value.serialize(&mut encoder)) {
        Ok(()) => Ok(encoder.into_bytes()),
        Err(failure) => {
            let what = format_args!("a {} can't be encoded", name_of::<T>());
            Err(failure.into_error(ErrorKind::InvalidArgument, what))
        }
    }
}

/// The message that gives a receiver this `error` of its sender's.
pub fn encode_failure(error: &Error) -> Vec<Encoded> {
    let text = error.to_string();
    [FAILED].into_iter().chain(text.bytes().take(MOST_REPORTED)).map(Encoded).collect()
}

/// The value in a message from that `sender`, unless it would not be the value that was sent.
pub fn decode<T: Serialize + DeserializeOwned>(bytes: &[u8], sender: usize) -> Result<T> {
    if let [FAILED, why @ ..] = bytes {
        let message = format!("rank {sender} failed: {}", String::from_utf8_lossy(why));
        return Err(Error::new(ErrorKind::PeerFailed, message).blaming([sender]));
    }
    let explain = |failure: CodingError, sent_as: Option<&str>| {
        let mut what = format!("rank {sender}'s value can't be decoded as a {}", name_of::<T>());
        if let Some(other) = sent_as
            && other != name_of::<T>()
        {
            what += &format!(", having been sent as a {other}");
        }
        let error = failure.into_error(ErrorKind::Mismatch, what);
        // A lack of memory is not the sender's fault.
        if error.kind() == ErrorKind::Mismatch { error.blaming([sender]) } else { error }
    };
    let mut input = Reader::new(bytes);
    let sent_as = read_name(&mut input).map_err(|failure| explain(failure, None))?;
    decode_exactly(input, sent_as == name_of::<T>())
        .map_err(|failure| explain(failure, Some(sent_as)))
}

/// Decodes the values that lie one after another at the start of `all`, from the ranks that follow from `first_sender` on.
pub fn decode_each<T: Serialize + DeserializeOwned>(
    mut all: &[u8],
    counts: &[usize],
    first_sender: usize,
) -> Result<Vec<T>> {
    let mut values = Vec::with_capacity(counts.len());
    for (index, &count) in counts.iter().enumerate() {
        let encoded = all.split_off(..count).expect("the counts add up");
        values.push(decode(encoded, first_sender + index)?);
    }
    Ok(values)
}

fn read_name<'a>(input: &mut Reader<'a>) -> Coded<&'a str> {
    if input.tag()? == Tag::Name { input.text() } else { Err(malformed()) }
}

/// Decodes the value that was `sent`, and unless it is beyond doubt, checks that it encodes as the same again.
fn decode_exactly<T: Serialize + DeserializeOwned>(sent: Reader, is_same_type: bool) -> Coded<T> {
    let mut decoder = Decoder::new(sent);
    let value = T::deserialize(&mut decoder)?;
    if !decoder.input.rest.is_empty() {
        return Err(CodingError::new("part of it would be left over"));
    }
    let likeness = match decoder.doubts.worst {
        Doubt::None if is_same_type => return Ok(value),
        Doubt::None | Doubt::Data if !is_same_type => Likeness::Data,
        // Where the type is the sender's, or its names are in doubt, the types must arrive unchanged too.
        _ => Likeness::Types,
    };
    let mut encoder = Encoder::new();
    value.serialize(&mut encoder)?;
    let arrived = encoder.into_bytes();
    let hash = |bytes| fingerprint(&mut Reader::new(bytes), likeness);
    if *arrived == sent.rest || hash(&arrived)? == hash(sent.rest)? {
        return Ok(value);
    }
    Err(CodingError::new(
        "it would arrive changed, as when a number is rounded, a field is left out or filled in, a \
         struct or an enum has another name, or an untagged enum takes another variant; receive the \
         type that was sent, and give enums a tag",
    ))
}
