//! The non-blocking forms of the collectives that take any value that serde can encode.

use std::panic::{self, AssertUnwindSafe};

use allcomm_engine::raw::{Arguments, Collective, Place, Raw, Receiver, Sent};
use allcomm_types::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::communicator::Communicator;
use crate::request::{Request, ValueCell};
use crate::values::{Encoded, Reused, decode_each, encode};

/// It takes the encoded values of a started call, and leaves what they decode to for the request.
struct ValueReceiver<T> {
    /// This rank's own encoded value, which the call reads.
    _sent: Reused,
    /// It stays `None` on a rank that doesn't receive.
    received: Option<Reused>,
    /// The rank that the first value is from.
    first_sender: usize,
    cell: ValueCell<Option<Vec<T>>>,
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Receiver for ValueReceiver<T> {
    const CAN_FAIL: bool = true;

    fn allocate(&mut self, len: usize) -> Result<*mut u8> {
        Ok(self.received.insert(Reused::at_least(len)?).as_mut_ptr())
    }

    fn finish(self, counts: Vec<usize>) -> Result<()> {
        let Self { received, first_sender, .. } = &self;
        // This may be allcomm's own thread, which has nobody to pass a panic on to.
        let decode = |all: &Reused| {
            panic::catch_unwind(AssertUnwindSafe(|| decode_each(all, &counts, *first_sender)))
                .unwrap_or_else(|_| Err(Error::invalid("deserializing a value panicked")))
        };
        let decoded = received.as_ref().map(decode);
        decoded.transpose().map(|values| self.cell.put(values))
    }
}

/// Non-blocking collectives of values, with the feature `serde-1`. Each encodes its value before it returns, so that is
/// only borrowed. Its request gives what the blocking form returns, which may be decoded on another thread. So a
/// panic in `Deserialize` is an error, on all ranks.
impl Communicator {
    /// Starts a call of this kind, whose request gives the `result` that is made of the values that have come.
    fn start_values<T: Serialize + DeserializeOwned + Send + 'static, R: 'static>(
        &self,
        collective: Collective,
        root: Option<usize>,
        encoded: Result<Reused>,
        result: fn(Option<Vec<T>>) -> R,
    ) -> Request<(), R> {
        let first_sender =
            if collective == Collective::BroadcastValue { root.unwrap_or(0) } else { 0 };
        let start = |(): &mut (), cell| {
            let sent = match encoded {
                Ok(sent) => sent,
                Err(error) => return self.raw.start_refusal(collective, error),
            };
            let raw = Raw::flat(sent.as_ptr(), sent.len(), Place::Host);
            let arguments =
                Arguments { root, ..Arguments::new::<Encoded>(collective, Some(raw), raw) };
            let receiver = ValueReceiver { _sent: sent, received: None, first_sender, cell };
            // SAFETY: the receiver keeps the source and what it allocates, and uses neither until it is finished, by when
            // the call is done with both.
            unsafe { self.raw.start_counted(arguments, Sent::Whole, receiver) }
        };
        Request::with_value((), start, move |(), values| result(values))
    }

    /// The non-blocking form of [`broadcast_value`](Self::broadcast_value).
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let request = world.start_broadcast_value(Some(&String::from("argon")), 0);
    /// assert_eq!(request.wait()?, "argon");
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_broadcast_value<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Request<(), T> {
        let encoded = match value {
            _ if self.rank() != root => Ok(Reused::empty()),
            Some(value) => encode(value),
            None => Err(Error::invalid("the root passed no value")),
        };
        self.start_values(Collective::BroadcastValue, Some(root), encoded, |values| {
            values.and_then(|mut values| values.pop()).expect("all ranks receive the root's")
        })
    }

    /// The non-blocking form of [`gather_value`](Self::gather_value).
    pub fn start_gather_value<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        value: &T,
        root: usize,
    ) -> Request<(), Option<Vec<T>>> {
        self.start_values(Collective::GatherValue, Some(root), encode(value), |values| values)
    }

    /// The non-blocking form of [`all_gather_value`](Self::all_gather_value).
    pub fn start_all_gather_value<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        value: &T,
    ) -> Request<(), Vec<T>> {
        self.start_values(Collective::AllGatherValue, None, encode(value), |values| {
            values.expect("all ranks receive")
        })
    }
}
