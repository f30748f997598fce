//! The [agreement](super) by recursive doubling, in which one rank sends all of its member's messages.
//!
//! A member is a rank on the `mpi` route, and a node where that node's leader acts for it. The rank keeps the merged
//! payloads in its outgoing message from round to round, so nothing is copied to send them.

use std::ops::Range;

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
}

impl PairAgreement {
    fn new(swaps: Vec<Swap>, own: Range<usize>) -> Self {
        Self { envelopes: Envelopes::new(swaps.len()), swaps, own }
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
    }

    /// The buffer for this member's payloads before the [exchange](Self::exchange), which has all ranks' after it.
    #[inline]
    pub fn buffer(&mut self) -> *mut u8 {
        self.envelopes.outbox()
    }

    /// Compares the header among the members, and merges their `payloads`. The `verdict` is that among the ranks that this
    /// one acts for.
    #[inline]
    pub fn exchange(
        &mut self,
        mut verdict: Verdict,
        payloads: Payloads,
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let comm = waiter.member().comm();
        let Self { swaps, envelopes, own } = self;
        let mut held = own.clone();
        for (round, Swap { peer, sent, received }) in swaps.iter().enumerate() {
            if !sent.is_empty() {
                // SAFETY: the outbox is next touched after `wait_until_sent`.
                unsafe { envelopes.send(comm, *peer, verdict, payloads.span(sent).len) }?;
            }
            // The receives of all rounds are posted while the first message is on its way, and before MPI can take any in.
            if round == 0 {
                for (round, swap) in swaps.iter().enumerate() {
                    if !swap.received.is_empty() {
                        envelopes.post_receive(comm, swap.peer, round)?;
                    }
                }
            }
            envelopes.wait_until_sent(*peer, waiter)?;
            if received.is_empty() {
                continue;
            }
            match envelopes.receive(*peer, round, waiter)? {
                Some(theirs) if verdict == Verdict::Agreed => {
                    let ours = envelopes.outbox();
                    if received.len() == comm.size() {
                        // A proxy has handed the whole back.
                        // SAFETY: equal headers mean equal payloads, and the whole fits in a message.
                        unsafe { copy(theirs, ours, payloads.span(received).len, Stores::Cached) };
                    } else {
                        // SAFETY: equal headers mean equal payloads, and the whole fits in a message.
                        unsafe { merge_in_place(payloads, ours, &held, theirs, received) };
                    }
                    held = butterfly::joined(&held, received);
                }
                _ => verdict = Verdict::Differed,
            }
        }
        envelopes.end(verdict);
        Ok(verdict)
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
