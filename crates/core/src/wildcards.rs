//! Probes, and receives that don't know the sender, the tag or the length.

use std::time::Duration;

use allcomm_engine::raw::{Message, MessageEnd, Place, Raw, Role};
use allcomm_types::{Plain, Result, vec_with_room};

use crate::buffer::{BufferMut, Owned};
use crate::communicator::Communicator;
use crate::request::Request;

/// Whom a receive is from. A `usize` converts to it. An `Option` doesn't, since `None` is nobody to
/// [`receive`](Communicator::receive) and in a [`Grid`](crate::Grid)'s neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Any rank.
    Any,
    /// The rank with this number.
    Rank(usize),
}

impl From<usize> for Source {
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

impl Source {
    /// The rank, or `None` for any.
    fn rank(self) -> Option<usize> {
        match self {
            Self::Any => None,
            Self::Rank(rank) => Some(rank),
        }
    }
}

/// Messages from anybody. A tag of `None` matches any, as does a probe's rank, and the oldest such message is meant.
///
/// Waiting for any rank gives an error once for each rank that has failed or died, after which the communicator goes on, and for
/// good when all have left.
impl Communicator {
    /// Waits for a message that no receive has taken, and describes it. The next receive from its source with its tag gets it.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// world.send(&[0.5; 12], world.rank(), 3)?;
    /// let message = world.probe(None, None)?;
    /// let mut values = vec![0.0; message.len()];
    /// world.receive(&mut values, message.source(), message.tag())?;
    /// assert_eq!(values, [0.5; 12]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn probe(&self, from: Option<usize>, tag: Option<u32>) -> Result<Message> {
        self.raw.probe("probe", from, tag)
    }

    /// A [`probe`](Self::probe) that doesn't wait.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.try_probe(None, Some(99))?, None);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn try_probe(&self, from: Option<usize>, tag: Option<u32>) -> Result<Option<Message>> {
        self.probe_timeout(from, tag, Duration::ZERO)
    }

    /// A [`probe`](Self::probe) that gives `None` after `timeout`, and the communicator goes on. `ALLCOMM_TIMEOUT` and its warning
    /// don't apply, so it may be longer than those.
    pub fn probe_timeout(
        &self,
        from: Option<usize>,
        tag: Option<u32>,
        timeout: Duration,
    ) -> Result<Option<Message>> {
        self.raw.probe_timeout(from, tag, timeout)
    }

    /// A [`receive`](Self::receive) that says what it took.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// # world.send(&[2.5], world.rank(), 4)?;
    /// let mut result = [0.0];
    /// let message = world.receive_any(&mut result, allcomm::Source::Any, None)?;
    /// assert_eq!(message.source(), world.rank());
    /// assert_eq!(message.tag(), 4);
    /// assert_eq!(message.len(), 1);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn receive_any<T: Plain>(
        &self,
        dst: &mut (impl BufferMut<T> + ?Sized),
        from: impl Into<Source>,
        tag: Option<u32>,
    ) -> Result<Message> {
        let message = self.raw.probe("receive", from.into().rank(), tag)?;
        self.receive(dst, message.source(), message.tag())?;
        Ok(message)
    }

    /// [`receive_any`](Self::receive_any) into a new `Vec` of the message's length. If there is no memory for that, the message stays.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// # world.send(&[1u8, 2, 3], world.rank(), 0)?;
    /// let (bytes, _message) = world.receive_vec::<u8>(world.rank(), Some(0))?;
    /// assert_eq!(bytes, [1, 2, 3]);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn receive_vec<T: Plain>(
        &self,
        from: impl Into<Source>,
        tag: Option<u32>,
    ) -> Result<(Vec<T>, Message)> {
        let (message, len) = self.probe_for::<T>(from.into(), tag)?;
        let mut values = vec_with_room::<T>(len)?;
        let room = Raw::flat(values.as_mut_ptr(), len, Place::Host);
        let side = MessageEnd::new::<T>(Role::Receive, room, message.source(), message.tag());
        // SAFETY: the vector has that room, which a receive only writes, and it returns how many values it has put there.
        unsafe {
            let received = self.raw.transfer(side)?;
            values.set_len(received);
        }
        Ok((values, message))
    }

    /// Waits for a message, and returns it with the number of `T`s that its receive needs room for.
    pub(crate) fn probe_for<T: Plain>(
        &self,
        from: Source,
        tag: Option<u32>,
    ) -> Result<(Message, usize)> {
        let message = self.raw.probe("receive", from.rank(), tag)?;
        // The receive refuses a message of another type, which then needs no room.
        let len = if message.holds::<T>() { message.len() } else { 0 };
        Ok((message, len))
    }

    /// Waits for a message as [`receive_any`](Self::receive_any) does, and throws it away, whatever its type and length. Its send
    /// succeeds.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// # world.send(&[1u8, 2, 3], world.rank(), 9)?;
    /// assert_eq!(world.discard(allcomm::Source::Any, Some(9))?.len(), 3);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn discard(&self, from: impl Into<Source>, tag: Option<u32>) -> Result<Message> {
        self.raw.discard(from.into().rank(), tag)
    }

    /// Says that the messages that this rank has not received when it leaves this communicator are of no use, as when a search
    /// has found its answer. Their sends succeed, and so do all later ones. Without this call, one that is left behind
    /// makes the job fail.
    pub fn discard_rest(&self) {
        self.raw.discard_rest();
    }

    /// Starts a [`receive_any`](Self::receive_any). [`Request::message`] says what it took. A message goes to the oldest
    /// started receive that matches it, of this kind or any other.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// let mut request = world.start_receive_any(vec![0; 8], allcomm::Source::Any, None);
    /// world.send(&[1, 2], world.rank(), 5)?;
    /// assert_eq!(request.finish()?, 2);
    /// assert_eq!(request.message().map(|message| message.tag()), Some(5));
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn start_receive_any<T: Plain, B: Owned<T> + BufferMut<T>>(
        &self,
        dst: B,
        from: impl Into<Source>,
        tag: Option<u32>,
    ) -> Request<B> {
        Request::new(dst, |dst| {
            let side = MessageEnd::wildcard::<T>(dst.raw_mut(), from.into().rank(), tag);
            // SAFETY: the buffer describes itself, and the request owns it until the operation is over or takes it along.
            unsafe { self.raw.start_transfer(side) }
        })
    }
}
