//! The program's hold on a started collective.

use std::sync::Arc;

use allcomm_types::Result;

use super::communicator::Communicator;
use crate::progress::member::Member;
use crate::sys::cleanup::Orphan;

/// The request for a call in a queue. It gives the call's outcome once, and keeps the communicator open until it is dropped.
pub(crate) struct QueuedRequest {
    world: Arc<Communicator>,
    number: u64,
    /// Whether the outcome has been taken, or left to the queue.
    is_settled: bool,
}

impl QueuedRequest {
    /// The request for the call with this `number` in the queue of `world`.
    #[inline]
    pub fn new(world: &Communicator, number: u64) -> Self {
        Self { world: world.share(), number, is_settled: false }
    }

    pub fn member(&self) -> &Arc<Member> {
        &self.world.member
    }

    /// Waits until the call is over, and takes its outcome.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        self.expect_thread();
        let outcome = self.world.started_calls().wait(&self.world.member, self.number);
        self.is_settled = true;
        outcome
    }

    /// Takes the outcome, if the call is over.
    #[inline]
    pub fn test(&mut self) -> Option<Result<()>> {
        self.expect_thread();
        let outcome = self.world.started_calls().test(&self.world.member, self.number)?;
        self.is_settled = true;
        Some(outcome)
    }

    /// Lets the call go on unattended, and keeps its `buffers` until it is over.
    pub fn abandon(&mut self, buffers: Orphan) {
        self.is_settled = true;
        self.world.started_calls().abandon(&self.world.member, self.number, buffers);
    }

    /// Panics on a thread that may not call MPI, since an error would mean that the buffers are free.
    #[inline]
    fn expect_thread(&self) {
        self.world.member.comm().check_thread().expect("a request was moved to another thread");
    }
}

impl Drop for QueuedRequest {
    #[inline]
    fn drop(&mut self) {
        if !self.is_settled && !self.world.member.job.origin.is_inherited() {
            self.abandon(Box::new(()));
        }
    }
}
