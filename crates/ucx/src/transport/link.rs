//! The owner of all that joins two ends: a UCX worker, its one endpoint, and the lifeline.
//!
//! Each connection has a worker of its own, so that no peer can reach another's messages.

use std::sync::Arc;
use std::time::Duration;

use allcomm_types::Result;
use allcomm_ucx_sys::{Callers, Connections, Endpoint, Worker};

use crate::sys::sleep::Sleep;
use crate::transport::channel::Channel;
use crate::transport::lifeline::Lifeline;

/// Its [`Channel`] may be used only for as long as this lives. The channel's GPU must be current in all that calls UCX.
pub(crate) struct Link {
    worker: Worker,
    /// This is `None` before the link is connected, and once it is closed.
    endpoint: Option<Endpoint>,
    pub lifeline: Lifeline,
    pub channel: Arc<Channel>,
}

impl Link {
    /// The `channel` must be that of the `worker`.
    pub fn new(worker: Worker, channel: Channel, lifeline: Lifeline) -> Self {
        Self { worker, endpoint: None, lifeline, channel: Arc::new(channel) }
    }

    /// Returns what the peer needs to connect.
    pub fn address(&mut self) -> Result<Vec<u8>> {
        self.worker.address()
    }

    /// Makes the endpoint, through which the channel then sends.
    ///
    /// # Safety
    /// `address` is what the peer's [`address`](Self::address) has returned.
    pub unsafe fn connect(&mut self, address: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches that this is a worker's address.
        let endpoint = unsafe { self.worker.connect(address, Some(self.channel.health.clone())) }?;
        self.channel.send_through(&endpoint);
        self.endpoint = Some(endpoint);
        Ok(())
    }

    /// Has UCX ignore whoever else comes to the worker's ports, once a message has gone each way.
    pub fn seal(&mut self) -> Result<()> {
        self.worker.seal();
        if let Some(endpoint) = &mut self.endpoint {
            self.worker.find_sockets(endpoint, &Connections::list()?, Callers::All);
        }
        Ok(())
    }

    /// Closes the endpoint if the channel has ended, which ends its transfers with errors, and tells the peer.
    pub fn close_if_ended(&mut self) {
        if self.channel.ended.get().is_some() {
            self.close();
        }
    }

    fn close(&mut self) {
        let Some(endpoint) = self.endpoint.take() else { return };
        self.lifeline.say_farewell();
        // SAFETY: `connect` made the endpoint on this worker, with a health. The channel has ended, or is used no more.
        unsafe { self.worker.close(endpoint) };
    }

    /// Lets UCX work, and returns whether anything happened.
    pub fn progress(&mut self) -> bool {
        if self.channel.is_halted() {
            return false;
        }
        self.close_if_ended();
        self.worker.progress() || self.channel.halt_if_over()
    }

    /// Fails once the peer is gone. Call it only when [`progress`](Self::progress) has found nothing to do.
    pub fn check_peer(&mut self) -> Result<()> {
        self.channel.check_health()?;
        self.lifeline.check()
    }

    pub fn plan_sleep(&mut self, sleep: &mut Sleep) {
        if self.channel.is_halted() {
            return;
        }
        match self.worker.arm() {
            Some(descriptor) => sleep.watch(descriptor),
            None => sleep.at_most(Duration::ZERO),
        }
        if self.channel.ended.get().is_none() {
            self.lifeline.plan_sleep(sleep);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}
