//! The communicator, and what it knows without asking the other ranks.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use allcomm_device::Device;
use allcomm_types::{Error, Result};

use crate::engine::calls::Engine;
use crate::engine::instance::Instance;
use crate::model::call::Call;
use crate::model::outcome::Outcome;
use crate::model::route::Route;
use crate::model::stats::Stats;
use crate::progress::member::Member;

/// One rank's handle on a group of ranks. One thread at a time uses it.
pub struct Communicator {
    pub(super) instance: Arc<Instance>,
    not_sync: PhantomData<Cell<()>>,
}

impl Communicator {
    pub(super) fn new(member: Member) -> Self {
        Self { instance: Instance::new(member), not_sync: PhantomData }
    }

    /// Another handle on the same communicator, which stays open until all are dropped.
    pub fn share(&self) -> Self {
        Self { instance: self.instance.clone(), not_sync: PhantomData }
    }

    #[inline]
    pub(super) fn member(&self) -> &Member {
        &self.instance.member
    }

    #[inline(always)]
    pub(super) fn perform<T>(
        &self,
        call: &Call,
        body: impl FnOnce(&mut Engine) -> Outcome<T>,
    ) -> Result<T> {
        self.instance.engine()?.perform(call, body)
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.member().comm().rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.member().comm().size()
    }

    /// This rank's number on its node.
    pub fn local_rank(&self) -> usize {
        self.member().topology.local_rank()
    }

    /// The ranks on this rank's node.
    pub fn node_ranks(&self) -> &[usize] {
        self.member().topology.node_ranks()
    }

    /// The number of nodes.
    pub fn node_count(&self) -> usize {
        self.member().topology.nodes()
    }

    /// This rank's GPU.
    pub fn device(&self) -> Result<Device> {
        self.instance.enter()?;
        self.member().placement.device().cloned()
    }

    /// Makes GPU `ordinal` this rank's, unless it has one.
    pub fn settle_on(&self, ordinal: usize) {
        self.member().placement.settle_on(ordinal);
    }

    /// Whether its device route is set up, and has the ranks meet in their streams at no cost. It waits for started calls.
    pub fn prefers_enqueued(&self) -> Result<bool> {
        let mut engine = self.instance.engine()?;
        Ok(engine
            .devices()
            .is_some_and(|it| matches!(it.1.choice.route, Route::Nccl | Route::Peer)))
    }

    /// Ends the communicator, and tells the other ranks that this one has failed with `error`.
    pub fn give_up(&self, error: &Error) {
        if self.instance.enter().is_ok() {
            self.member().give_up_for_program(error);
        }
    }

    /// Replaces the timeout of this rank's later collectives. `None` brings back that of the settings.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.member().comm().heartbeat.set_timeout(timeout);
    }

    /// If the ranks are threads: how many transfers this one has sent where MPI would carry them, and their bytes.
    pub fn transfers(&self) -> Option<[u64; 2]> {
        Some(self.member().comm().fabric()?.sent_by(self.member().job.rank))
    }

    /// This rank's calls so far.
    pub fn stats(&self) -> Stats {
        self.instance.stats()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {})", self.rank(), self.size())
    }
}
