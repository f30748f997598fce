//! Enqueuing one call's kernels and meetings among ranks that have slabs.

use std::ptr::null_mut;

use allcomm_device::Launching;
use allcomm_device::driver::Flag;
use allcomm_device::kernel::{
    CopyPiece, Fold, Guard, Kernel, MAX_LISTED, Meeting, MeetingHeader, ShortCall,
};
use allcomm_types::Result;

use super::turn::Turn;
use crate::backend::device::shared::copies::copy_guarded;
use crate::backend::device::shared::flags::Flags;
use crate::backend::device::shared::kernel_status::meeting_header;
use crate::backend::device::shared::peer_set::PeerSet;
use crate::backend::device::shared::signals::Signals;
use crate::backend::device::shared::slabs::Slabs;
use crate::model::call::Call;

/// How ranks that are threads launch the kernel of a meeting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MeetingLaunch {
    /// As one kernel that arrives and waits. That is safe only if every thread that is a rank is inside this call, on
    /// streams of its own, so that nothing which one enqueues can hold back another's launch.
    Whole,
    /// As one kernel that arrives and another that waits, with the ranks lined up in between. So no kernel waits for one that
    /// has yet to be launched.
    ArriveThenWait,
}

/// One call's turn, on a route whose ranks have slabs.
pub(crate) struct Meetings<'a, 't> {
    pub turn: &'a mut Turn<'t>,
    pub slabs: &'a Slabs,
    header: MeetingHeader,
    launch: MeetingLaunch,
}

impl<'a, 't> Meetings<'a, 't> {
    /// The kernels will compare `call` with their peers' at each meeting.
    pub fn new(
        turn: &'a mut Turn<'t>,
        slabs: &'a Slabs,
        call: &Call,
        launch: MeetingLaunch,
    ) -> Self {
        let header = meeting_header(call, turn.team.history.number());
        Self { turn, slabs, header, launch }
    }

    /// The guard that makes the call's kernels do nothing once this rank has given up.
    pub fn guard(&self) -> Guard {
        self.slabs.guard(self.turn.call)
    }

    /// Enqueues copies.
    ///
    /// # Safety
    /// Each piece's two ranges stay valid, and free of conflicting access, until the copies are over.
    pub unsafe fn copy(&self, pieces: impl Iterator<Item = CopyPiece>) -> Result<()> {
        // SAFETY: the caller keeps the ranges, the slabs keep the guard's board, and a turn's stream is live.
        unsafe { copy_guarded(self.turn.device, self.guard(), pieces, self.turn.stream) }
    }

    /// Enqueues a fold.
    ///
    /// # Safety
    /// Its sources and destinations stay valid, and free of conflicting access, until it is over.
    pub unsafe fn fold(&self, fold: Fold) -> Result<()> {
        let fold = Fold { guard: self.guard(), ..fold };
        // SAFETY: the caller keeps the operands, the slabs keep the guard's board, and a turn's stream is live.
        unsafe { self.turn.device.driver().launch(Kernel::Fold(&fold), self.turn.stream) }
    }

    /// Holds the stream until those of `peers` have come as far.
    pub fn meet(&mut self, peers: PeerSet) -> Result<()> {
        match &self.slabs.signals {
            Signals::Kernels(status) => {
                let blank = self.slabs.blank_meeting(status, self.turn.call);
                let meeting = Meeting { peers: peers.bits(), header: self.header, ..blank };
                // SAFETY: the meeting is of these slabs, and has no payload.
                unsafe { self.launch_meeting(&meeting) }
            }
            Signals::Flags(flags) => self.meet_by_flags(flags, peers),
        }
    }

    /// Ends the call. Where kernels meet, that takes a last meeting, with `peers` or with nobody.
    pub fn end(&mut self, peers: PeerSet) -> Result<()> {
        // SAFETY: there is no payload.
        unsafe { self.end_with(peers, ShortCall::NONE) }
    }

    /// Does what [`end`](Self::end) does, in a kernel that also runs a short collective. Only kernels can take a `payload`.
    ///
    /// # Safety
    /// The payload's source and destination stay valid, and free of conflicting access, until the kernel is over.
    pub unsafe fn end_with(&mut self, peers: PeerSet, payload: ShortCall) -> Result<()> {
        let Signals::Kernels(status) = &self.slabs.signals else { return Ok(()) };
        let mut meeting = Meeting {
            peers: peers.bits(),
            header: self.header,
            ends_call: true,
            payload,
            ..self.slabs.blank_meeting(status, self.turn.call)
        };
        // The kernel writes the ticket itself, which saves a call of the driver.
        if let Some(ticket) = self.turn.ticket.take() {
            meeting.ticket_word = self.turn.watch.ticket_word();
            meeting.ticket = ticket;
        }
        // SAFETY: the meeting is of these slabs, and the caller keeps the payload's memory.
        unsafe { self.launch_meeting(&meeting) }
    }

    fn meet_by_flags(&self, flags: &Flags, peers: PeerSet) -> Result<()> {
        // There is a write and a wait for each peer.
        let mut operations = [Flag::WaitValue { word: null_mut(), value: 0 }; 2 * MAX_LISTED];
        let mut len = 0;
        for flag in flags.next_meeting(peers) {
            operations[len] = flag;
            len += 1;
        }
        // SAFETY: the slabs keep the flags, and a turn's stream is live.
        unsafe { self.turn.device.driver().signal(&operations[..len], self.turn.stream) }
    }

    /// Launches the kernel of a meeting, whole or in halves.
    ///
    /// # Safety
    /// The meeting was made by these slabs, and its payload's memory stays valid until the kernel is over.
    unsafe fn launch_meeting(&self, meeting: &Meeting) -> Result<()> {
        let turn = &*self.turn;
        // SAFETY: the slabs keep the boards and the status, the caller keeps the payload, and a turn's stream is live.
        let launch = |meeting: &Meeting| unsafe {
            turn.device.driver().launch(Kernel::Meeting(meeting), turn.stream)
        };
        let peers = PeerSet::from_bits(meeting.peers);
        if peers.is_empty() || turn.is_captured || !turn.rendezvous.is_needed() {
            return launch(meeting);
        }
        let ranks = peers.iter().map(|peer| self.slabs.ranks[peer]);
        match self.launch {
            MeetingLaunch::Whole => {
                let _launching = Launching::begin();
                launch(meeting)?;
                turn.line_up(ranks)
            }
            MeetingLaunch::ArriveThenWait => {
                launch(&Meeting { waits: false, ..*meeting })?;
                // The second kernel keeps the deadline, so it must be launched even if a peer's stream is stuck. That peer
                // may return first and drop something, and freeing it would hold back this launch until the stream moves.
                let _launching = Launching::begin();
                turn.line_up(ranks)?;
                launch(&Meeting { arrives: false, ..*meeting })
            }
        }
    }
}
