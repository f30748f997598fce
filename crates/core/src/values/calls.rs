//! The calls that take any value that serde can encode.

use allcomm_engine::raw::{Arguments, Collective, Message, Place, Raw, Sent};
use allcomm_types::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::checked::{Encoded, decode, decode_each, encode, encode_failure};
use super::reused::Reused;
use crate::communicator::Communicator;
use crate::wildcards::Source;

/// Calls for any value that serde can encode, with the feature `serde-1`. [`Plain`](crate::Plain) data is much faster as an array.
///
/// A value arrives as it was sent, or gives a [`Mismatch`](crate::ErrorKind::Mismatch). The receiver's type need not be the
/// sender's if it holds the same data: a `String` takes a `&str`, a `Vec` a slice, a `u32` any integer that fits, and a
/// `serde_json::Value` a struct. Structs and enums must have the same names, which `#[serde(rename)]` can give them.
///
/// Only what a type's `Serialize` writes can arrive. So a `#[serde(skip)]` field gets its default, and of two variants of an
/// untagged enum that write the same data, the first arrives. Serde writes a list and a set alike, so a set takes a list
/// that has no repeats, and its order is lost.
///
/// In a collective, a value that any rank fails to encode or decode is an error on all, and the communicator goes on. Values
/// nest up to 256 deep. Decoding needs room in the address space for four times a collection's elements, or gives
/// [`OutOfMemory`](crate::ErrorKind::OutOfMemory). A thread keeps up to 32 MiB for the bytes of its next values.
impl Communicator {
    /// Runs a `collective` on this rank's `encoded` value. A rank that receives gets the values of all that send.
    fn exchange_values<T: Serialize + DeserializeOwned>(
        &self,
        collective: Collective,
        root: Option<usize>,
        encoded: Result<Reused>,
    ) -> Result<Option<Vec<T>>> {
        let encoded = encoded.map_err(|error| self.raw.refuse(collective, error))?;
        let first_sender = match root {
            Some(root) if collective == Collective::BroadcastValue => root,
            _ => 0,
        };
        let raw = Raw::flat(encoded.as_ptr(), encoded.len(), Place::Host);
        let arguments = Arguments { root, ..Arguments::new::<Encoded>(collective, Some(raw), raw) };
        let mut received = None;
        let mut allocate = |len| Ok(received.insert(Reused::at_least(len)?).as_mut_ptr());
        // SAFETY: both vectors outlive the call, nothing else uses them meanwhile, and any bits are bytes.
        let counts =
            unsafe { self.raw.counted_before_all_ok(arguments, Sent::Whole, &mut allocate) }?;
        // A doubtful value is encoded again, which can then use this memory.
        drop(encoded);
        let decoded = counts.and_then(|counts| {
            received.map(|all| decode_each(&all, &counts, first_sender)).transpose()
        });
        self.raw.all_ok(collective, decoded)
    }

    /// Gives every rank a copy of `root`'s `value`. The other ranks' is not looked at, and may be `None`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let input = (world.rank() == 0).then(|| (String::from("argon"), vec![0.5, 1.5]));
    /// let (name, _steps) = world.broadcast_value(input.as_ref(), 0)?;
    /// assert_eq!(name, "argon");
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Result<T> {
        let encoded = match value {
            _ if self.rank() != root => Ok(Reused::empty()),
            Some(value) => encode(value),
            None => Err(Error::invalid("the root passed no value")),
        };
        let values = self.exchange_values(Collective::BroadcastValue, Some(root), encoded)?;
        Ok(values.and_then(|mut values| values.pop()).expect("all ranks receive the root's"))
    }

    /// Gives `root` every rank's `value`, in rank order. The other ranks get `None`.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// if let Some(logs) = world.gather_value(&format!("rank {} is done", world.rank()), 0)? {
    ///     assert_eq!(logs[0], "rank 0 is done");
    /// }
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn gather_value<T: Serialize + DeserializeOwned>(
        &self,
        value: &T,
        root: usize,
    ) -> Result<Option<Vec<T>>> {
        self.exchange_values(Collective::GatherValue, Some(root), encode(value))
    }

    /// Gives every rank all the ranks' `value`s, in rank order.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.all_gather_value(&Some(world.rank()))?[0], Some(0));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let values = self.exchange_values(Collective::AllGatherValue, None, encode(value))?;
        Ok(values.expect("all ranks receive"))
    }

    /// A [`send`](Self::send) of one value. If that fails to encode, its receive gets the error too.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// world.send_value(&("relax", 300), world.rank(), 1)?;
    /// let ((task, _steps), _message) = world.receive_value::<(String, u32)>(world.rank(), Some(1))?;
    /// assert_eq!(task, "relax");
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn send_value<T: Serialize + ?Sized>(
        &self,
        value: &T,
        to: impl Into<Option<usize>>,
        tag: u32,
    ) -> Result<()> {
        match encode(value) {
            Ok(encoded) => self.send(Encoded::array(&encoded), to, tag),
            Err(error) => {
                let error = error.during("send_value");
                self.send(&encode_failure(&error), to, tag)?;
                Err(error)
            }
        }
    }

    /// Receives what [`send_value`](Self::send_value) sent, as [`receive_any`](Self::receive_any) does. A
    /// value that fails to decode is a [`Mismatch`](crate::ErrorKind::Mismatch), and is discarded. If there is no memory
    /// to receive its bytes, the message stays. `T` is `Serialize` so that a doubtful value can be compared with what was sent.
    pub fn receive_value<T: Serialize + DeserializeOwned>(
        &self,
        from: impl Into<Source>,
        tag: Option<u32>,
    ) -> Result<(T, Message)> {
        let (message, len) = self.probe_for::<Encoded>(from.into(), tag)?;
        let mut room = Reused::at_least(len)?;
        let encoded: &mut [Encoded] = bytemuck::cast_slice_mut(&mut room[..len]);
        self.receive(encoded, message.source(), message.tag())?;
        let value = decode(&room[..len], message.source())
            .map_err(|error| error.during(format_args!("receive_value (tag {})", message.tag())))?;
        Ok((value, message))
    }
}
