//! Agreement over the network: a [butterfly](super::butterfly) that compares headers.
//!
//! A [message](super::envelopes) has its sender's header and whether the sender has seen any difference, so its size doesn't grow with
//! the members. The partners don't depend on the call, so ranks in different calls still meet. Short payloads piggyback, and then the
//! agreement is the whole call. Two partners fold the same operands in the same order, so all get the same bits.
//!
//! A member is a rank, or the first rank of a node speaking for all of its ranks.

use std::ops::Range;

use allcomm_reduce::{Stores, copy, fold};
use allcomm_shm::Verdict;
use allcomm_types::Result;

use super::butterfly::{self, Round};
use super::envelopes::Envelopes;
use super::payloads::{Merge, Payloads};
use crate::model::topology::Topology;
use crate::progress::waits::waiter::Waiter;
use crate::transport::comm::Comm;

#[derive(Debug)]
pub(super) struct Agreement {
    /// With ranks for peers, and runs of the ranks' positions.
    rounds: Vec<Round>,
    /// Their outbox has this member's payloads before an exchange, and everyone's after it.
    pub envelopes: Envelopes,
}

impl Agreement {
    fn new(rounds: Vec<Round>) -> Self {
        Self { envelopes: Envelopes::new(rounds.len()), rounds }
    }

    /// Among all ranks.
    pub fn flat(comm: &Comm) -> Self {
        Self::new(butterfly::rounds(comm.rank, comm.size()).collect())
    }

    /// Among the nodes' first ranks.
    pub fn of_leaders(topology: &Topology) -> Self {
        let leaders: Vec<_> = topology.ranks_numbered(0).collect();
        let rounds = butterfly::rounds(topology.node(), leaders.len()).map(|it| Round {
            peer: leaders[it.peer],
            sent: topology.positions(it.sent),
            received: topology.positions(it.received),
        });
        Self::new(rounds.collect())
    }

    /// Compares the header with which the envelopes were opened among the members, and merges their `payloads`. The `verdict` is that
    /// among the ranks that this member speaks for, whose positions are `held`. After an error it must not be used again.
    #[inline]
    pub fn exchange(
        &mut self,
        mut verdict: Verdict,
        (payloads, mut held): (Payloads, Range<usize>),
        waiter: &mut Waiter,
    ) -> Result<Verdict> {
        let comm = waiter.member().comm();
        let Self { rounds, envelopes } = self;
        for (index, Round { peer, sent, received }) in rounds.iter().enumerate() {
            if !sent.is_empty() {
                // SAFETY: the outbox is next touched after `sent`.
                unsafe { envelopes.send(comm, *peer, verdict, payloads.span(sent).len) }?;
            }
            // While the first message is on its way, and before any can be taken in.
            if index == 0 {
                for (each, round) in
                    rounds.iter().enumerate().filter(|it| !it.1.received.is_empty())
                {
                    envelopes.post(comm, round.peer, each)?;
                }
            }
            envelopes.sent(*peer, waiter)?;
            if received.is_empty() {
                continue;
            }
            let theirs = envelopes.received(*peer, index, waiter)?;
            let Some(theirs) = theirs.filter(|_| verdict == Verdict::Agreed) else {
                verdict = Verdict::Differed;
                continue;
            };
            let ours = envelopes.outbox();
            let len = payloads.span(received).len;
            let is_whole = received.len() == comm.size();
            let is_before = received.start < held.start;
            // SAFETY: equal headers mean equal payloads, and all of them together fit in a message.
            unsafe {
                match payloads.merge {
                    _ if len == 0 => {}
                    Merge::Gathered if !is_whole => {
                        let had = payloads.span(&held).len;
                        is_before.then(|| ours.copy_to(ours.add(len), had));
                        copy(
                            theirs,
                            ours.add(if is_before { 0 } else { had }),
                            len,
                            Stores::Cached,
                        );
                    }
                    Merge::Folded(it) if !is_whole => {
                        let operands = if is_before { [theirs, ours] } else { [ours, theirs] };
                        fold(it.partial(), 2, &operands, ours, len, Stores::Cached);
                    }
                    _ => copy(theirs, ours, len, Stores::Cached),
                }
            }
            held = held.start.min(received.start)..held.end.max(received.end);
        }
        Ok(envelopes.close(verdict))
    }
}
