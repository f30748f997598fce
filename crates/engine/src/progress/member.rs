//! What never changes about one rank's membership of a communicator.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use allcomm_types::Error;

use super::control::Control;
use super::job::Job;
use super::link::{Guard, Link};
use super::notice::Notice;
use crate::model::placement::Placement;
use crate::model::settings::Settings;
use crate::model::topology::Topology;
use crate::p2p::messages::Messages;
use crate::transport::channel::Outbox;
use crate::transport::comm::Comm;
use crate::transport::rings::Rings;

#[derive(Debug)]
pub(crate) struct Member {
    pub job: Arc<Job>,
    pub link: Arc<Link>,
    pub settings: Arc<Settings>,
    pub topology: Arc<Topology>,
    pub placement: Arc<Placement>,
    rings: OnceLock<Arc<Rings>>,
    /// The halo exchanges that another thread has yet to make.
    pub(super) deferred_exchanges: AtomicUsize,
    /// The halos' accumulations that have been started, and neither finished nor given up.
    pub accumulations: AtomicUsize,
    /// How many waits of the program's for a started collective have a deadline of their own, which replaces ours.
    pub patience: Arc<AtomicUsize>,
}

impl Member {
    pub fn new(
        job: Arc<Job>,
        comm: Comm,
        settings: Arc<Settings>,
        topology: Arc<Topology>,
        placement: Arc<Placement>,
    ) -> Self {
        let outbox = Outbox::new(Arc::new(comm));
        let messages = Messages::new(outbox, &settings, job.cleanup.clone(), job.losses.clone());
        Self {
            link: Arc::new(Link::new(messages, job.alarm.clone())),
            job,
            settings,
            topology,
            placement,
            rings: OnceLock::new(),
            deferred_exchanges: AtomicUsize::new(0),
            accumulations: AtomicUsize::new(0),
            patience: Arc::default(),
        }
    }

    /// This rank's membership of the group of `members`, whose `comm` that is.
    pub fn of_group(&self, comm: Comm, members: &[usize]) -> Self {
        let nodes = members.iter().map(|&member| self.topology.node_of(member) as u32);
        let is_same = members.iter().copied().eq(0..self.comm().size());
        let topology =
            if is_same { self.topology.clone() } else { Arc::new(Topology::new(comm.rank, nodes)) };
        let group = Self::new(
            self.job.clone(),
            comm,
            self.settings.clone(),
            topology.clone(),
            self.placement.clone(),
        );
        if let Some(rings) = self.rings.get() {
            group.use_rings(if is_same {
                rings.clone()
            } else {
                Arc::new(rings.of_group(members, topology))
            });
        }
        group
    }

    /// Comes before the first message, if at all.
    pub fn use_rings(&self, rings: Arc<Rings>) {
        let rings = self.rings.get_or_init(|| rings);
        let mut control = self.link.control();
        control.inbox.use_rings(rings.clone());
        control.messages.outbox.use_rings(rings.clone());
    }

    /// Not zero, and different for each that is alive.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub fn rings(&self) -> Option<&Rings> {
        self.rings.get().map(Arc::as_ref)
    }

    pub fn has_rings(&self) -> bool {
        self.rings.get().is_some()
    }

    #[inline]
    pub fn comm(&self) -> &Comm {
        &self.link.comm
    }

    /// Whether a wait must yield at once, because the peer may need this core.
    #[inline]
    pub fn shares_core(&self) -> bool {
        self.placement.cores == 0
    }

    /// Has whatever is still under way kept moving after the call returns.
    #[inline]
    pub fn hand_over(&self, mut control: Guard) {
        if control.needs_polling() {
            self.job.register(&self.link, &mut control);
            drop(control);
            self.job.alarm.ring();
        }
    }

    /// Tells the others that this rank makes no more calls. Never waits.
    pub fn leave(&self, notice: Notice) {
        let mut control = self.link.control();
        control.leave(notice);
        self.job.register(&self.link, &mut control);
    }

    /// [`leave`](Self::leave), because of an `error` in the middle of a collective.
    #[cold]
    pub fn fail(&self, error: &Error) {
        self.leave(Notice::failing(self.comm().rank, self.comm().heartbeat.number(), error));
    }

    /// Ends the communicator because of an `error` outside a collective.
    #[cold]
    pub fn give_up(&self, control: &mut Control, error: &Error) {
        control.give_up(error);
        self.job.register(&self.link, control);
        self.job.alarm.ring();
    }

    /// What this rank and `ranks` are in the world, if that differs, to go at the end of a report.
    pub fn legend(&self, ranks: &[usize]) -> String {
        self.comm().legend(ranks)
    }

    /// Whether the program has been told that the communicator has ended.
    pub fn has_told(&self) -> bool {
        self.link.has_told.load(Relaxed)
    }

    /// Notes an `error` that the program gets.
    #[cold]
    pub fn tell(&self, error: &Error, is_refusal: bool) {
        self.job.note(error, is_refusal);
        self.link.has_told.fetch_or(self.link.gave_up.get().is_some(), Relaxed);
    }

    /// Ends the communicator because of an `error` that is the program's own, and so needs no report.
    #[cold]
    pub fn give_up_for_program(&self, error: &Error) {
        self.link.has_told.store(true, Relaxed);
        self.give_up(&mut self.link.control(), error);
    }

    /// Records that an accumulation will never be finished.
    #[cold]
    pub fn lose_accumulation(&self) {
        // An error that has ended the communicator speaks for itself.
        if !self.job.origin.is_inherited() && self.link.gave_up.get().is_none() {
            self.job.losses.add(Error::invalid(
                "a halo's accumulation was started and never finished, so the neighbours' ghosts were not added",
            ));
        }
    }

    /// Fails the job if the `error` that the program is about to get comes of a rank's death.
    #[cold]
    pub fn note_death(&self, control: &Control, error: &Error) {
        if error.ranks().iter().any(|&rank| control.has_lost(rank)) {
            self.job.fail(error);
        }
    }

    /// An error as the program gets it.
    #[cold]
    pub fn present(&self, error: Error, is_refusal: bool) -> Error {
        self.tell(&error, is_refusal);
        if error.ranks().is_empty() {
            return error;
        }
        let message = format!("{error}{}", self.legend(error.ranks()));
        Error::new(error.kind(), message).blaming(error.ranks().iter().copied())
    }
}
