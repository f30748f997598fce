//! One halo's exchanges over the host's lanes: beginning them, and waiting for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Error, Reduction, Result};

use super::cells::Edge;
use super::lane::Header;
use super::neighbours::Fields;
use crate::p2p::messages::Messages;
use crate::progress::leaving::peers::Waiting;
use crate::progress::link::{LinkGuard, Sources};
use crate::progress::member::Member;
use crate::progress::waits::clock::Clock;
use crate::progress::waits::label::{Flow, Label};
use crate::progress::waits::message_wait;

/// What errors and the timeline call an exchange.
#[inline]
pub(crate) fn verb(folds: bool) -> &'static str {
    if folds { "halo accumulation" } else { "halo exchange" }
}

/// The `unsafe` methods need fields that have the edges' cells, are as many as the header says, can be read, and
/// unless only started can be written. Nothing else uses them during the call.
pub(crate) struct Exchanges {
    pub member: Arc<Member>,
    pub edges: Arc<[Edge]>,
    slot: usize,
}

/// An exchange that another thread will make. Until then, later ones on the communicator wait.
pub(crate) struct Deferred(Arc<Exchanges>);

impl Exchanges {
    /// For cells of that `size`, along `edges` that all have lanes.
    pub fn new(member: Arc<Member>, edges: Arc<[Edge]>, size: usize) -> Result<Self> {
        let slot = member.link().messages.halos.add(edges.clone(), size)?;
        Ok(Self { member, edges, slot })
    }

    #[inline]
    pub unsafe fn exchange(
        &self,
        header: Header,
        fields: Fields,
        reduction: Option<Reduction>,
    ) -> Result<()> {
        self.await_deferred();
        // SAFETY: the caller's promise.
        unsafe { self.complete(self.begin(header, fields, true)?, fields, reduction, true) }
    }

    /// Compares headers with the neighbours, and moves no cells.
    pub fn greet(&self, header: Header) -> Result<()> {
        self.await_deferred();
        let none = Fields::Whole(&[]);
        // SAFETY: a greeting uses no field.
        let link = unsafe { self.begin(header.as_greeting(), none, true) }?;
        self.member.hand_over(self.wait(link, header.folds(), [Some(none); 2])?);
        Ok(())
    }

    pub unsafe fn start(&self, header: Header, fields: Fields) -> Result<()> {
        self.await_deferred();
        // SAFETY: the caller's promise.
        self.member.hand_over(unsafe { self.begin(header, fields, false) }?);
        Ok(())
    }

    pub unsafe fn finish(&self, fields: Fields, reduction: Option<Reduction>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.complete(self.member.link(), fields, reduction, false) }
    }

    /// Takes the next place in the order of exchanges. Those that are deferred are made in their own order.
    pub fn defer(self: &Arc<Self>) -> Deferred {
        self.member.deferred_exchanges.fetch_add(1, Relaxed);
        Deferred(self.clone())
    }

    /// They keep the deadline themselves.
    #[inline]
    fn await_deferred(&self) {
        let mut clock = None::<Clock>;
        while self.member.deferred_exchanges.load(Acquire) > 0 {
            clock.get_or_insert_default().rest();
            clock.get_or_insert_default().tick();
        }
    }

    #[inline]
    unsafe fn begin(&self, header: Header, fields: Fields, stays: bool) -> Result<LinkGuard<'_>> {
        let mut link = self.member.link();
        if link.open()?.halos.is_moving(self.slot) {
            // The last exchange was never finished, and still has the buffers.
            link = self.wait(link, header.folds(), [None; 2])?;
        }
        let Messages { halos, outbox, traffic, .. } = link.open()?;
        // SAFETY: the callers' promise.
        unsafe { halos.begin((self.slot, header), fields, stays, &outbox.comm, traffic) }?;
        Ok(link)
    }

    #[inline]
    unsafe fn complete(
        &self,
        mut link: LinkGuard,
        fields: Fields,
        reduction: Option<Reduction>,
        has_stayed: bool,
    ) -> Result<()> {
        let start = self.member.settings.stats.then(Instant::now);
        // A GPU folds for itself.
        let folds = match fields {
            Fields::Whole(addresses) => reduction.map(|reduction| (addresses, reduction)),
            Fields::Packed { .. } => None,
        };
        link.open()?;
        let attended = [has_stayed.then_some(fields), folds.is_none().then_some(fields)];
        let mut link = self.wait(link, reduction.is_some(), attended)?;
        if let Some((addresses, reduction)) = folds {
            // SAFETY: it is over, and the callers vouch for the fields.
            unsafe { link.messages.halos.accumulate(self.slot, addresses, reduction) };
        }
        start.inspect(|start| link.messages.traffic.add_wait(false, start.elapsed()));
        self.member.hand_over(link);
        Ok(())
    }

    /// Attends the exchange with the `fields` of the call in progress, or none.
    #[inline]
    fn wait<'a>(
        &'a self,
        link: LinkGuard<'a>,
        folds: bool,
        fields: [Option<Fields>; 2],
    ) -> Result<LinkGuard<'a>> {
        let slot = self.slot;
        let verb = verb(folds);
        let _timer = Timer::of(Phase::Waiting);
        let label = |messages: &Messages| Label {
            verb,
            flow: Flow::Exchange,
            peer: messages.halos.awaited(slot),
            tag: None,
        };
        let attend = |Messages { halos, outbox, activity, .. }: &mut Messages| {
            // SAFETY: the fields are borrowed until the call returns, and its caller vouches for them.
            unsafe { halos.attend(slot, fields, &outbox.comm, activity) }
                .map(|is_over| is_over.then_some(()))
                .transpose()
        };
        let (link, outcome) = message_wait::until_with(
            &self.member,
            link,
            Sources::Rings,
            Waiting::InCollective,
            label,
            attend,
        );
        outcome.flatten().map(|()| link)
    }

    /// Ends the communicator after an `error` in an exchange.
    #[cold]
    pub fn give_up(&self, error: &Error) {
        let mut link = self.member.link();
        link.messages.halos.fail(error);
        self.member.note_death(&link, error);
        self.member.give_up(&mut link, error);
    }
}

impl Drop for Exchanges {
    fn drop(&mut self) {
        if !self.member.job.origin.is_inherited() {
            self.member.link().messages.halos.remove(self.slot);
        }
    }
}

impl Deferred {
    /// As [`Exchanges::exchange`].
    pub unsafe fn exchange(
        &self,
        header: Header,
        fields: Fields,
        reduction: Option<Reduction>,
    ) -> Result<()> {
        let lanes = &*self.0;
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            lanes
                .begin(header, fields, true)
                .and_then(|link| lanes.complete(link, fields, reduction, true))
        };
        outcome
            .map_err(|error| error.during(verb(header.folds())))
            .inspect_err(|error| lanes.give_up(error))
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        self.0.member.deferred_exchanges.fetch_sub(1, Release);
    }
}
