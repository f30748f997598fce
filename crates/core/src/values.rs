//! Any value that serde can encode, as CBOR.
//!
//! That format describes itself, so it takes all that serde's attributes can ask for, and a value of another type fails to
//! decode where one that doesn't would give nonsense.

use allcomm_engine::raw::{Collective, Message, Sent};
use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::communicator::Communicator;
use crate::wildcards::Source;

/// A byte of an encoded value, so that ranks can tell one from an array of bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Encoded(u8);

/// It begins a message that has its sender's error in place of a value. No value of CBOR begins with it.
const FAILED: u8 = 0xff;

fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<Encoded>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(|error| {
        let why = match error {
            ciborium::ser::Error::Value(why) => why,
            other => other.to_string(),
        };
        Error::invalid(format!("a {} can't be encoded: {why}", std::any::type_name::<T>()))
    })?;
    Ok(bytemuck::cast_vec(bytes))
}

fn decode<T: DeserializeOwned>(encoded: &[Encoded], sender: usize) -> Result<T> {
    let (kind, what) = match bytemuck::cast_slice::<_, u8>(encoded) {
        [FAILED, why @ ..] => (
            ErrorKind::PeerFailed,
            format!("rank {sender} failed: {}", String::from_utf8_lossy(why)),
        ),
        bytes => {
            let why = match ciborium::from_reader(bytes) {
                Ok(value) => return Ok(value),
                Err(ciborium::de::Error::Semantic(_, why)) => why,
                Err(ciborium::de::Error::RecursionLimitExceeded) => {
                    "it is nested more than 256 deep".into()
                }
                Err(other) => other.to_string(),
            };
            (
                ErrorKind::Mismatch,
                format!(
                    "rank {sender}'s value can't be decoded as a {}: {why}",
                    std::any::type_name::<T>()
                ),
            )
        }
    };
    Err(Error::new(kind, what).blaming([sender]))
}

/// Calls for any value that serde can encode, with the feature `serde-1`. [`Plain`](crate::Plain) data is much faster as an array.
///
/// In a collective, a value that any rank fails to encode or decode is an error on all, and the communicator goes on. Values
/// nest up to 256 deep. As in JSON, `Some(None)` and `Some(())` arrive as `None`.
impl Communicator {
    /// The values of the ranks that send, on a rank that receives.
    fn values<T: DeserializeOwned>(
        &self,
        call: (Collective, Option<usize>),
        encoded: Result<Vec<Encoded>>,
    ) -> Result<Option<Vec<T>>> {
        let encoded = encoded.map_err(|error| self.raw.refuse(call.0, error))?;
        let first = call.1.filter(|_| call.0 == Collective::BroadcastValue).unwrap_or(0);
        let decoded = self.counted(call, &encoded, Sent::Whole)?.map(|(all, counts)| {
            let mut rest = &all[..];
            let parts =
                counts.into_iter().map(|count| rest.split_off(..count).expect("the counts add up"));
            parts.zip(first..).map(|(part, sender)| decode(part, sender)).collect()
        });
        self.raw.confirm(call.0, decoded.transpose())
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
        let encoded = match self.rank() == root {
            true => {
                value.ok_or_else(|| Error::invalid("the root passed no value")).and_then(encode)
            }
            false => Ok(Vec::new()),
        };
        let values = self.values((Collective::BroadcastValue, Some(root)), encoded)?;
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
        self.values((Collective::GatherValue, Some(root)), encode(value))
    }

    /// Gives every rank all the ranks' `value`s, in rank order.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.all_gather_value(&Some(world.rank()))?[0], Some(0));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        Ok(self
            .values((Collective::AllGatherValue, None), encode(value))?
            .expect("all ranks receive"))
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
        let error = match encode(value) {
            Ok(encoded) => return self.send(&encoded, to, tag),
            Err(error) => error.during("send_value"),
        };
        // Short enough to need no receive.
        let notice = Vec::from_iter(
            [FAILED].into_iter().chain(error.to_string().bytes().take(1024)).map(Encoded),
        );
        self.send(&notice, to, tag).and(Err(error))
    }

    /// Receives what [`send_value`](Self::send_value) sent, as [`receive_any`](Self::receive_any) does. A
    /// value that fails to decode is a [`Mismatch`](ErrorKind::Mismatch), and is discarded.
    pub fn receive_value<T: DeserializeOwned>(
        &self,
        from: impl Into<Source>,
        tag: Option<u32>,
    ) -> Result<(T, Message)> {
        let (encoded, message) = self.receive_vec(from, tag)?;
        let value = decode(&encoded, message.source());
        Ok((
            value.map_err(|error| {
                error.during(format_args!("receive_value (tag {})", message.tag()))
            })?,
            message,
        ))
    }
}
