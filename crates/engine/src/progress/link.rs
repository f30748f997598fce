//! The part of a communicator that outlives it, until the other ranks have left too.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use allcomm_types::{Error, lock};

use super::control::Control;
use crate::model::settings::Settings;
use crate::p2p::messages::Messages;
use crate::sys::cleanup::Cleanup;
use crate::transport::channel::{Inbox, Outbox};
use crate::transport::comm::Comm;

pub(crate) type Guard<'a> = MutexGuard<'a, Control>;

#[derive(Debug)]
pub(crate) struct Link {
    /// Freed by the job, once nothing more can arrive on it.
    pub comm: Arc<Comm>,
    control: Mutex<Control>,
    /// What ended the communicator, if that happened outside a collective.
    pub gave_up: Arc<OnceLock<Error>>,
}

impl Link {
    pub fn new(comm: Comm, settings: &Settings, cleanup: Arc<Cleanup>) -> Self {
        let (comm, gave_up) = (Arc::new(comm), Arc::<OnceLock<_>>::default());
        let messages = Messages::new(Outbox::new(comm.clone()), settings, cleanup);
        let control = Control::new(Inbox::new(comm.clone()), messages, gave_up.clone());
        Self { comm, control: Mutex::new(control), gave_up }
    }

    #[inline]
    pub fn control(&self) -> Guard<'_> {
        lock(&self.control)
    }

    /// `None` if another thread has it, and so might be polling.
    pub fn try_control(&self) -> Option<Guard<'_>> {
        self.control.try_lock().ok()
    }
}
