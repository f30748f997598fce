//! One end of a connection, as users hold it.

use std::fmt;
use std::sync::Arc;

use allcomm_types::{Error, ErrorKind, Result};

use crate::connection::{Connection, Outgoing};
use crate::driver::Driver;
use crate::wire::Peer;
use crate::worker::Worker;
use crate::{Frame, Ucx};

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
    /// It needs no receive while the peer's unread messages, with this one, are at most 512 and have at most
    /// 4 MiB, a frame counting as at least 128 bytes. Past that, it may wait until the peer receives.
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
        let outcome =
            self.0.until(|connection| connection.take_received(number, &mut buffers)).await;
        waiting.1 = None;
        outcome
    }

    /// Waits until the peer's process has all that was sent, and disconnects. The peer's later sends fail.
    /// At both ends, the messages that have arrived can still be received.
    pub async fn close(&self) -> Result<()> {
        self.transmit(Outgoing::Close).await.map(drop)
    }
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
