//! One end of a connection, as users hold it.

use std::fmt;
use std::sync::Arc;

use allcomm_types::Result;

use crate::model::frame::Frame;
use crate::model::options::Options;
use crate::progress::Progress;
use crate::protocol::connection::{Connection, Outgoing};
use crate::transport::link::Link;

/// One end of a connection. Tasks may share it, and messages go in the order of the sends.
///
/// Dropping a future never leaves half a message. A send that has begun goes on, and one that has not is
/// withdrawn. A message that a dropped receive had begun goes to the next receive.
///
/// If the peer dies or its host is out of reach, what is pending fails with
/// [`PeerLeft`](crate::ErrorKind::PeerLeft). Dropping the endpoint
/// closes it in the background, for up to 5 s, which the process's exit waits for. In a forked child every call
/// fails, and a drop does nothing.
pub struct Endpoint {
    progress: Arc<Progress<Connection>>,
}

/// Tells the connection if a call's future is dropped before its end.
struct CancelOnDrop<'a> {
    progress: &'a Arc<Progress<Connection>>,
    /// The id of the call, until it has ended.
    unfinished: Option<u64>,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(id) = self.unfinished {
            self.progress.update_and_wake(|connection| connection.cancel(id));
        }
    }
}

impl Endpoint {
    pub(crate) fn start(link: Link, options: &Arc<Options>) -> Result<Self> {
        Ok(Self { progress: Progress::start(Connection::new(link, options))? })
    }

    /// Registers a call with `begin`, which returns its id, and waits until `test` has its outcome.
    async fn complete<T>(
        &self,
        begin: impl FnOnce(&mut Connection) -> u64,
        mut test: impl FnMut(&mut Connection, u64) -> Option<Result<T>>,
    ) -> Result<T> {
        let id = self.progress.update(begin)?;
        let mut guard = CancelOnDrop { progress: &self.progress, unfinished: Some(id) };
        let outcome = self.progress.until(|connection| test(connection, id)).await;
        guard.unfinished = None;
        outcome
    }

    async fn transmit(&self, outgoing: Outgoing) -> Result<Vec<Frame>> {
        self.complete(|connection| connection.enqueue(outgoing), Connection::take_sent).await
    }

    /// Sends a message, and gives its frames back. A device frame goes after its stream's earlier work.
    ///
    /// It needs no receive while the peer's unread messages, with this one, are at most 512 and have at most
    /// 4 MiB, a frame counting as at least 128 bytes. Past that, it may wait until the peer receives.
    pub async fn send(&self, frames: impl Into<Vec<Frame>>) -> Result<Vec<Frame>> {
        self.transmit(Outgoing::Message(frames.into())).await
    }

    /// Receives the next message, in frames from the [allocators](crate::Options::host_allocator). Returns `None`
    /// once either side has closed, and every message that arrived has been read.
    ///
    /// # Errors
    /// A message that can't be given memory is discarded, and the endpoint still works. One that passes a
    /// limit of the [`Options`] is a `PeerFailed`, and ends the endpoint.
    pub async fn receive(&self) -> Result<Option<Vec<Frame>>> {
        self.next(None).await
    }

    /// [Receives](Self::receive) into `buffers`, on the host or a GPU whatever the peer's were on.
    ///
    /// # Errors
    /// `Mismatch` unless each is exactly as long as its frame. The message then stays for the next receive.
    pub async fn receive_into(&self, buffers: impl Into<Vec<Frame>>) -> Result<Option<Vec<Frame>>> {
        self.next(Some(buffers.into())).await
    }

    async fn next(&self, mut buffers: Option<Vec<Frame>>) -> Result<Option<Vec<Frame>>> {
        let test = |connection: &mut Connection, id| connection.take_received(id, &mut buffers);
        self.complete(Connection::begin_receive, test).await
    }

    /// Waits until the peer's process has all that was sent, and disconnects. The peer's later sends fail.
    /// At both ends, the messages that have arrived can still be received.
    pub async fn close(&self) -> Result<()> {
        self.transmit(Outgoing::Close).await.map(drop)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.progress.update_and_wake(Connection::linger);
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}
