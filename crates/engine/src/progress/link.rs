//! The part of a communicator that outlives it, until the other ranks have left too.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use allcomm_types::{Error, lock};

use super::alarm::Alarm;
use super::control::Control;
use crate::p2p::messages::Messages;
use crate::transport::channel::Inbox;
use crate::transport::comm::Comm;

pub(crate) type Guard<'a> = MutexGuard<'a, Control>;

#[derive(Debug)]
pub(crate) struct Link {
    /// Freed by the job, once nothing more can arrive on it.
    pub comm: Arc<Comm>,
    control: Mutex<Control>,
    /// What ended the communicator, if that happened outside a collective.
    pub gave_up: Arc<OnceLock<Error>>,
    /// The program has had an error from a call since then.
    pub(super) has_told: AtomicBool,
}

impl Link {
    pub fn new(messages: Messages, alarm: Arc<Alarm>) -> Self {
        let comm = messages.outbox.comm.clone();
        let gave_up = Arc::<OnceLock<_>>::default();
        let control = Control::new(Inbox::new(comm.clone()), messages, gave_up.clone(), alarm);
        Self { comm, control: Mutex::new(control), gave_up, has_told: AtomicBool::new(false) }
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
