//! Enqueuing one call's kernels and meetings among ranks that have slabs.

use std::ptr::null_mut;

use allcomm_device::Launching;
use allcomm_device::driver::Flag;
use allcomm_device::kernel::{Fold, Guard, Header, Kernel, MAX_LISTED, Meeting, Payload, Piece};
use allcomm_types::Result;

use super::backlog::Turn;
use super::rendezvous::Rendezvous;
use super::signals::{Kernels, Signals, members};
use super::slabs::{self, Slabs};
use crate::progress::team::Team;

/// The `unsafe` methods need memory that stays valid, and free of conflicting access, until their work is over.
pub(crate) struct Meetings<'a> {
    pub team: Team<'a>,
    pub slabs: &'a Slabs,
    pub rendezvous: &'a Rendezvous,
    pub turn: &'a mut Turn,
    pub header: Header,
    /// Every thread that is a rank is inside this call, on streams of its own. So nothing that one enqueues can hold back
    /// another's launch.
    pub holds_all_ranks: bool,
}

impl Meetings<'_> {
    pub fn guard(&self) -> Guard {
        match self.slabs.signals {
            Signals::Kernels(_) => {
                Guard { board: self.slabs.board(self.slabs.own), call: self.turn.call }
            }
            Signals::Flags(_) => Guard::NONE,
        }
    }

    pub unsafe fn copy(&self, pieces: impl Iterator<Item = Piece>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { slabs::copy(&self.slabs.device, self.guard(), pieces, self.turn.stream) }
    }

    pub unsafe fn fold(&self, fold: Fold) -> Result<()> {
        let fold = Fold { guard: self.guard(), ..fold };
        // SAFETY: the caller's promise.
        unsafe { self.slabs.device.driver().launch(Kernel::Fold(&fold), self.turn.stream) }
    }

    /// Holds the stream until those of `peers` have come as far.
    pub fn meet(&mut self, peers: u64) -> Result<()> {
        match &self.slabs.signals {
            // SAFETY: there is no payload.
            Signals::Kernels(kernels) => unsafe {
                self.by_kernel(kernels, peers, Payload::NONE, false)
            },
            Signals::Flags(flags) => {
                let mut all = [Flag::Wait(null_mut(), 0); 2 * MAX_LISTED];
                let mut len = 0;
                flags.meeting(peers).for_each(|flag| (all[len], len) = (flag, len + 1));
                // SAFETY: the slabs keep the flags.
                unsafe { self.slabs.device.driver().signal(&all[..len], self.turn.stream) }
            }
        }
    }

    /// Ends the call. Where kernels meet, that takes a last meeting, which may be with nobody and may have a `payload`.
    pub unsafe fn end(&mut self, peers: u64, payload: Payload) -> Result<()> {
        match &self.slabs.signals {
            // SAFETY: the caller's promise.
            Signals::Kernels(kernels) => unsafe { self.by_kernel(kernels, peers, payload, true) },
            Signals::Flags(_) => Ok(()),
        }
    }

    unsafe fn by_kernel(
        &mut self,
        kernels: &Kernels,
        peers: u64,
        payload: Payload,
        ends_call: bool,
    ) -> Result<()> {
        let slabs = self.slabs;
        let header = self.header;
        let (done, ticket) = self.turn.ticket.take_if(|_| ends_call).unwrap_or_default();
        let meeting = Meeting {
            done,
            peers,
            header,
            ticket,
            ends_call,
            payload,
            ..slabs.meeting(kernels, self.turn.call)
        };
        // SAFETY: the caller's promise, and the slabs keep the rest.
        let launch = |meeting: &Meeting| unsafe {
            slabs.device.driver().launch(Kernel::Meeting(meeting), self.turn.stream)
        };
        let meet = || self.rendezvous.meet(self.team, members(peers).map(|peer| slabs.ranks[peer]));
        if peers == 0 || self.turn.capture.is_some() || !self.rendezvous.is_needed() {
            launch(&meeting)
        } else if self.holds_all_ranks {
            let _launching = Launching::begin();
            launch(&meeting).and_then(|()| meet())
        } else {
            // In two halves, no kernel waits for one that has yet to be launched.
            launch(&Meeting { waits: false, ..meeting }).and_then(|()| meet())?;
            launch(&Meeting { arrives: false, ..meeting })
        }
    }
}
