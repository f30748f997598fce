//! A relay with one copy in place of two: the kernel reads each block from its sender's own buffer.
//!
//! In the first step senders publish where their blocks are. Receivers then read them, and a second
//! step tells the senders that their buffers are free again. That takes the right to trace the
//! sender, which a site may deny, so the second step also says whether every read worked. If one
//! didn't, the ranks start again with an ordinary relay, and never try this again.
//!
//! Nothing is ever written to another process. A sender that gives up is noticed as for [loans](crate::loans).

use allcomm_reduce::{Stores, copy};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::node::{Header, Node, Verdict, Wait};
use crate::remote::Sender;

/// A payload is a [`Sender`], and then the address of each block.
fn payload_len(blocks: usize) -> usize {
    size_of::<Sender>() + blocks * size_of::<usize>()
}

impl Node {
    /// Returns `None`, on all ranks, if the plan has yet to be run some other way.
    ///
    /// # Safety
    /// As for `run`, and the plan doesn't fold.
    pub(crate) unsafe fn relay_directly(
        &mut self,
        header: &Header,
        plan: &Plan,
        stores: Stores,
        wait: &mut impl Wait,
    ) -> Result<Option<Verdict>> {
        let len = payload_len(plan.outgoing_blocks());
        let Some(remote) = self.remote.take_if(|_| len <= Self::MIN_PAYLOAD) else {
            return Ok(None);
        };
        if plan.sends() {
            let payload = self.outbox(len).cast::<Sender>();
            // SAFETY: the outbox is aligned, and has room for the payload.
            unsafe {
                payload.write(remote.sender());
                for to in 0..plan.outgoing_blocks() {
                    payload
                        .add(1)
                        .cast::<*const u8>()
                        .add(to)
                        .write(plan.src_at(plan.outgoing(to)));
                }
            }
        }
        self.lend(plan, true);
        if self.step(header, wait)? == Verdict::Differed {
            self.remote = Some(remote);
            return Ok(Some(Verdict::Differed));
        }
        self.take_loans(plan)?;
        let receive = |from: usize| {
            let span = plan.incoming(from);
            let payload = self.inbox(from, len).cast::<Sender>();
            // SAFETY: equal headers mean that every sender wrote such a payload, and a block as long
            // as the span, which lies in `dst`.
            unsafe {
                let sender = payload.read();
                let src =
                    payload.add(1).cast::<*const u8>().add(plan.outgoing_index(plan.rank)).read();
                let lent =
                    self.loans.source(from).map(|source| source.add(plan.outgoing(plan.rank).at));
                if from == plan.rank || lent.is_some() || self.threads.is_some() {
                    copy(lent.unwrap_or(src), plan.dst_at(span), span.len, stores);
                    return true;
                }
                remote.read((from, sender), src, plan.dst_at(span), span.len)
            }
        };
        let senders = plan.peers().chain([plan.rank]).filter(|from| plan.senders().contains(from));
        let worked = !plan.receives() || { senders }.all(receive);
        if self.step(&[worked.into(), 0, 0], wait)? == Verdict::Differed || !worked {
            return Ok(None);
        }
        self.settle()?;
        self.remote = Some(remote);
        Ok(Some(Verdict::Agreed))
    }
}
