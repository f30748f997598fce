//! One end of a connection, as users hold it.

use std::fmt;
use std::sync::Arc;

use allcomm_types::{Error, ErrorKind, Result};

use crate::connection::{Connection, Outgoing};
use crate::driver::Driver;
use crate::reader::{self, Arrival};
use crate::wire::Peer;
use crate::worker::Worker;
use crate::{Frame, Ucx, lock};

/// One end of a connection. Tasks may share it, and messages go in the order of the sends.
///
/// Dropping a future never leaves half a message. A send that has begun goes on, and one that has not is
/// withdrawn. A message that a dropped receive had begun goes to the next receive.
///
/// If the peer dies, what is pending fails with [`PeerLeft`](ErrorKind::PeerLeft). Dropping the endpoint
/// closes it in the background, for up to 5 s or until the process ends. In a forked child every call
/// fails, and a drop does nothing.
pub struct Endpoint(Arc<Driver<Connection>>);

/// Tells the connection if a future is dropped before its end.
struct Waiting<'a>(&'a Arc<Driver<Connection>>, Option<u64>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        if let Some(number) = self.1 {
            self.0.hand_over(|connection| connection.abandon(number));
        }
    }
}

impl Endpoint {
    pub(crate) fn new(ucx: &Ucx, worker: Worker, peer: Peer) -> Result<Self> {
        Driver::start(Connection::new(ucx, worker, peer)?).map(Self)
    }

    pub(crate) async fn connected(&self) -> Result<()> {
        let nobody = |error: Error| match error.kind() {
            ErrorKind::Timeout => error,
            _ => Error::new(ErrorKind::Unavailable, format!("no listener took the call ({error})")),
        };
        self.transmit(Outgoing::Connect).await.map(drop).map_err(nobody)
    }

    async fn transmit(&self, outgoing: Outgoing) -> Result<Vec<Frame>> {
        let number = self.0.with(|connection| connection.enqueue(outgoing))?;
        let mut waiting = Waiting(&self.0, Some(number));
        let outcome = self.0.until(|connection| connection.take_sent(number)).await;
        waiting.1 = None;
        outcome
    }

    /// Sends a message, and gives its frames back. A device frame goes after its stream's earlier work.
    ///
    /// It waits while the peer is more than 4 MiB, or 512 messages, behind. UCX also makes a long frame wait
    /// for its receive.
    pub async fn send(&self, frames: impl Into<Vec<Frame>>) -> Result<Vec<Frame>> {
        self.transmit(Outgoing::Message(frames.into())).await
    }

    /// The next message, in frames from the [allocators](crate::Options::host_allocator). `None` once either
    /// side has closed, and every message that arrived has been read.
    ///
    /// # Errors
    /// A message that can't be given memory is discarded, and the endpoint still works. One that passes a
    /// limit of the [`Options`](crate::Options) is a `PeerFailed`, and ends the endpoint.
    pub async fn receive(&self) -> Result<Option<Vec<Frame>>> {
        self.next(None).await
    }

    /// [`receive`](Self::receive) into `buffers`, on the host or a GPU whatever the peer's were on.
    ///
    /// # Errors
    /// `Mismatch` unless each is exactly as long as its frame. The message then stays for the next receive.
    pub async fn receive_into(&self, buffers: impl Into<Vec<Frame>>) -> Result<Option<Vec<Frame>>> {
        self.next(Some(buffers.into())).await
    }

    async fn next(&self, mut buffers: Option<Vec<Frame>>) -> Result<Option<Vec<Frame>>> {
        let number = self.0.with(Connection::begin_receive)?;
        let mut waiting = Waiting(&self.0, Some(number));
        let outcome = self.0.until(|connection| {
            let (arrival, offer) = (connection.take_arrival(number), connection.offer.clone());
            let mut offer = lock(&offer);
            let Some(arrival) = arrival else {
                offer.get_or_insert_with(|| (number, buffers.take()));
                return None;
            };
            let unused =
                offer.take_if(|(whose, _)| *whose == number).and_then(|(_, buffers)| buffers);
            Some(match (arrival, buffers.take().or(unused)) {
                (Err(error) | Ok(Arrival::Misfit(error, _)), _) => Err(error),
                (Ok(Arrival::Skipped(error)), _) => Err(error.during("a message was discarded")),
                (Ok(Arrival::Closing), _) => Ok(None),
                (Ok(Arrival::Message(frames, _)), None) => Ok(Some(frames)),
                (Ok(Arrival::Message(frames, _)), Some(buffers)) => {
                    copy(&frames, buffers).map(Some).inspect_err(|_| connection.put_back(frames))
                }
            })
        });
        let outcome = outcome.await;
        waiting.1 = None;
        outcome
    }

    /// Waits until the peer's process has all that was sent, and disconnects. The peer's later sends fail.
    /// At both ends, the messages that have arrived can still be received.
    pub async fn close(&self) -> Result<()> {
        self.transmit(Outgoing::Close).await.map(drop)
    }
}

/// For a message that was read for a receive that has since been dropped.
fn copy(frames: &[Frame], mut buffers: Vec<Frame>) -> Result<Vec<Frame>> {
    reader::expect_fit(&buffers, frames.iter().map(Frame::len))?;
    buffers
        .iter_mut()
        .zip(frames)
        .try_for_each(|(buffer, frame)| buffer.copy_from(frame))
        .map(|()| buffers)
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.0.hand_over(Connection::linger);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}
