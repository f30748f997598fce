//! The [agreement](super) by recursive doubling, in which one rank sends all of its member's messages.
//!
//! A member is a rank on the `mpi` route, and a node where that node's leader acts for it. The rank keeps the merged
//! payloads in its outgoing message from round to round, so nothing is copied to send them.

use std::ops::Range;
use std::task::{Poll, ready};

use allcomm_reduce::{Stores, copy, fold};
use allcomm_shm::{Header, Verdict};
use allcomm_types::Result;

use super::envelopes::Envelopes;
use super::payloads::{Merge, Payloads};
use crate::backend::host::butterfly::{self, Swap};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;
use crate::transport::comm::Comm;

/// One rank's state for agreeing in pairs. After an error it must not be used again.
#[derive(Debug)]
pub(crate) struct PairAgreement {
    /// The rounds, whose peers are ranks and whose ranges are of positions.
    swaps: Vec<Swap>,
    /// The positions of the ranks that this one acts for.
    own: Range<usize>,
    envelopes: Envelopes,
    cursor: Cursor,
}

/// How far the exchange of the call in progress has got.
#[derive(Debug)]
struct Cursor {
    round: usize,
    /// Whether the round's transfers have been started.
    is_round_open: bool,
    /// The positions whose merged payloads are in the outgoing message.
    held: Range<usize>,
    /// The verdict among those positions.
    verdict: Verdict,
}

impl Cursor {
    fn at_start(own: &Range<usize>) -> Self {
        Self { round: 0, is_round_open: false, held: own.clone(), verdict: Verdict::Agreed }
    }
}

impl PairAgreement {
    fn new(swaps: Vec<Swap>, own: Range<usize>) -> Self {
        Self { envelopes: Envelopes::new(swaps.len()), cursor: Cursor::at_start(&own), swaps, own }
    }

    /// The agreement of all ranks, each for itself.
    pub fn of_ranks(comm: &Comm) -> Self {
        Self::new(butterfly::swaps(comm.rank, comm.size()).collect(), comm.rank..comm.rank + 1)
    }

    /// The agreement of the nodes' leaders, of which this rank is one.
    pub fn of_leaders(topology: &Topology) -> Self {
        let node = topology.node();
        let leaders: Vec<_> = topology.ranks_numbered(0).collect();
        let swaps = butterfly::swaps(node, topology.nodes()).map(|of_nodes| Swap {
            peer: leaders[of_nodes.peer],
            sent: topology.positions(of_nodes.sent),
            received: topology.positions(of_nodes.received),
        });
        Self::new(swaps.collect(), topology.positions(node..node + 1))
    }

    /// The positions of the ranks that this one acts for.
    pub fn own_positions(&self) -> &Range<usize> {
        &self.own
    }

    /// Starts a call that has this `header`.
    #[inline]
    pub fn begin(&mut self, header: &Header) {
        self.envelopes.begin(header);
        self.cursor = Cursor::at_start(&self.own);
    }

    /// Sets the `verdict` among the ranks that this one acts for. It comes before the exchange.
    #[inline]
    pub fn set_own_verdict(&mut self, verdict: Verdict) {
        self.cursor.verdict = verdict;
    }

    /// The buffer for this member's payloads before the [exchange](Self::poll_exchange), which has all ranks' after it.
    #[inline]
    pub fn buffer(&mut self) -> *mut u8 {
        self.envelopes.outbox()
    }

    /// Compares the header among the members, and merges their `payloads`. If it is pending, the next call must resume it
    /// with the same payloads.
    #[inline]
    pub fn poll_exchange(
        &mut self,
        payloads: Payloads,
        waiter: &mut Waiter,
    ) -> Poll<Result<Verdict>> {
        let comm = waiter.member().comm();
        while self.cursor.round < self.swaps.len() {
            if !self.cursor.is_round_open {
                self.open_round(comm, payloads)?;
                self.cursor.is_round_open = true;
            }
            ready!(self.poll_round(payloads, waiter))?;
            self.cursor.round += 1;
            self.cursor.is_round_open = false;
        }
        self.envelopes.end(self.cursor.verdict);
        Poll::Ready(Ok(self.cursor.verdict))
    }

    /// Starts the transfers of the cursor's round.
    #[inline]
    fn open_round(&mut self, comm: &Comm, payloads: Payloads) -> Result<()> {
        let Self { swaps, envelopes, cursor, .. } = self;
        let Swap { peer, sent, .. } = &swaps[cursor.round];
        if !sent.is_empty() {
            // SAFETY: the outbox is next touched once `poll_sent` is ready.
            unsafe { envelopes.send(comm, *peer, cursor.verdict, payloads.span(sent).len) }?;
        }
        // The receives of all rounds are posted while the first message is on its way, and before MPI can take any in.
        if cursor.round == 0 {
            for (round, swap) in swaps.iter().enumerate() {
                if !swap.received.is_empty() {
                    envelopes.post_receive(comm, swap.peer, round)?;
                }
            }
        }
        Ok(())
    }

    /// Is ready once the transfers of the cursor's round are complete, and what has come has been merged.
    #[inline]
    fn poll_round(&mut self, payloads: Payloads, waiter: &mut Waiter) -> Poll<Result<()>> {
        let Self { swaps, envelopes, cursor, .. } = self;
        let Swap { peer, received, .. } = &swaps[cursor.round];
        ready!(envelopes.poll_sent(*peer, waiter))?;
        if received.is_empty() {
            return Poll::Ready(Ok(()));
        }
        match ready!(envelopes.poll_received(*peer, cursor.round, waiter))? {
            Some(theirs) if cursor.verdict == Verdict::Agreed => {
                let ours = envelopes.outbox();
                if received.len() == waiter.member().comm().size() {
                    // A proxy has handed the whole back.
                    // SAFETY: equal headers mean equal payloads, and the whole fits in a message.
                    unsafe { copy(theirs, ours, payloads.span(received).len, Stores::Cached) };
                } else {
                    // SAFETY: equal headers mean equal payloads, and the whole fits in a message.
                    unsafe { merge_in_place(payloads, ours, &cursor.held, theirs, received) };
                }
                cursor.held = butterfly::joined(&cursor.held, received);
            }
            _ => cursor.verdict = Verdict::Differed,
        }
        Poll::Ready(Ok(()))
    }
}

/// Merges the payloads of the positions `received`, at `theirs`, into those of the neighbouring positions `held`, at `ours`.
///
/// # Safety
/// Each of the two separate buffers starts with the merged payloads of its positions, and `ours` has room for both.
#[inline]
unsafe fn merge_in_place(
    payloads: Payloads,
    ours: *mut u8,
    held: &Range<usize>,
    theirs: *const u8,
    received: &Range<usize>,
) {
    let their_len = payloads.span(received).len;
    if their_len == 0 {
        return;
    }
    let our_len = payloads.span(held).len;
    let theirs_come_first = received.start < held.start;
    // SAFETY: the caller promises that these lengths can be read, and that `ours` has room for their sum.
    unsafe {
        match payloads.merge {
            Merge::Gathered if theirs_come_first => {
                ours.copy_to(ours.add(their_len), our_len);
                copy(theirs, ours, their_len, Stores::Cached);
            }
            Merge::Gathered => copy(theirs, ours.add(our_len), their_len, Stores::Cached),
            Merge::OfRoot { .. } => copy(theirs, ours, their_len, Stores::Cached),
            Merge::Folded(reduction) => {
                let operands = if theirs_come_first { [theirs, ours] } else { [ours, theirs] };
                fold(reduction.partial(), 2, &operands, ours, their_len, Stores::Cached);
            }
        }
    }
}
