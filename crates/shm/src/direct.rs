//! A relay with one copy in place of two: the kernel reads each block from its sender's own buffer.
//!
//! In the first step senders publish where their blocks are. Receivers then read them, and a second
//! step tells the senders that their buffers are free again. That takes the right to trace the
//! sender, which a site may deny, so the second step also says whether every read worked. If one
//! didn't, the ranks start again with an ordinary relay, and never try this again.
//!
//! Nothing is ever written to another process. A sender that gives up is noticed as for [loans](crate::loans).

use std::ffi::c_void;

use allcomm_reduce::{Stores, copy};
use allcomm_types::plan::Plan;
use allcomm_types::{Error, Result};

use crate::{Header, Node, Verdict, Wait};

/// Starts a parcel, which goes on with the address of each block.
#[derive(Clone, Copy)]
#[repr(C)]
struct Sender {
    pid: libc::pid_t,
    /// A pid means another process in another pid namespace. It is the sender if it holds this
    /// random number at this address.
    proof: (u64, *const u8),
}

/// What a rank knows about direct reads on its node.
#[derive(Debug)]
pub(crate) struct Direct {
    pid: libc::pid_t,
    proof: Box<u64>,
    proven: Vec<bool>,
}

impl Direct {
    /// `None` where the addresses of `ranks` blocks would not fit in a parcel.
    pub fn new(ranks: usize) -> Result<Option<Self>> {
        let mut proof = [0; 8];
        rustix::rand::getrandom(&mut proof, rustix::rand::GetRandomFlags::empty())
            .map_err(|error| Error::io("drawing a random number", error))?;
        let (pid, proof) = (std::process::id() as _, Box::new(u64::from_ne_bytes(proof)));
        let fits = parcel_len(ranks) <= Node::MIN_PARCEL;
        Ok(fits.then(|| Self { pid, proof, proven: vec![false; ranks] }))
    }
}

fn parcel_len(blocks: usize) -> usize {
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
        let Some(mut direct) = self.direct.take() else { return Ok(None) };
        let len = parcel_len(plan.outgoing_blocks());
        if plan.sends() {
            let proof = (*direct.proof, (&raw const *direct.proof).cast());
            let parcel = self.outbox(len).cast::<Sender>();
            // SAFETY: the outbox is aligned, and has room for the parcel.
            unsafe {
                parcel.write(Sender { pid: direct.pid, proof });
                for to in 0..plan.outgoing_blocks() {
                    parcel.add(1).cast::<*const u8>().add(to).write(plan.src_at(plan.outgoing(to)));
                }
            }
        }
        self.lend(plan, true);
        if self.step(header, wait)? == Verdict::Differed {
            self.direct = Some(direct);
            return Ok(Some(Verdict::Differed));
        }
        self.take_loans(plan)?;
        let receive = |from: usize| {
            let (span, parcel) = (plan.incoming(from), self.inbox(from, len).cast::<Sender>());
            // SAFETY: equal headers mean that every sender wrote such a parcel, and a block as long
            // as the span, which lies in `dst`.
            unsafe {
                let sender = parcel.read();
                let src =
                    parcel.add(1).cast::<*const u8>().add(plan.outgoing_index(plan.rank)).read();
                let lent =
                    self.loans.source(from).map(|source| source.add(plan.outgoing(plan.rank).at));
                if from == plan.rank || lent.is_some() {
                    copy(lent.unwrap_or(src), plan.dst_at(span), span.len, stores);
                    return true;
                }
                direct.proven[from] = direct.proven[from] || sender.is_who_it_says();
                direct.proven[from] && read(sender.pid, src, plan.dst_at(span), span.len)
            }
        };
        let senders = plan.peers().chain([plan.rank]).filter(|from| plan.senders().contains(from));
        let worked = !plan.receives() || { senders }.all(receive);
        if self.step(&[worked.into(), 0, 0], wait)? == Verdict::Differed || !worked {
            return Ok(None);
        }
        self.settle()?;
        self.direct = Some(direct);
        Ok(Some(Verdict::Agreed))
    }
}

impl Sender {
    fn is_who_it_says(&self) -> bool {
        let (expected, mut found) = (self.proof.0, !self.proof.0);
        // SAFETY: `found` has room for eight bytes.
        unsafe { read(self.pid, self.proof.1, (&raw mut found).cast(), 8) && found == expected }
    }
}

/// Copies from `src` in process `pid`, and says whether that worked.
///
/// # Safety
/// `len` bytes can be written at `dst`.
unsafe fn read(pid: libc::pid_t, src: *const u8, dst: *mut u8, len: usize) -> bool {
    let mut done = 0;
    // One call moves less than 2 GiB.
    while done < len {
        let rest = |start: *const u8| libc::iovec {
            iov_base: start.wrapping_add(done) as *mut c_void,
            iov_len: len - done,
        };
        // SAFETY: the caller's promise; the kernel checks the other process's side.
        match unsafe { libc::process_vm_readv(pid, &rest(dst), 1, &rest(src), 1, 0) } {
            ..=0 => return false,
            moved => done += moved as usize,
        }
    }
    true
}
