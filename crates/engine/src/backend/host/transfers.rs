//! The transport's sends and receives, as the algorithms over the network use them.

use allcomm_reduce::{AddressList, Stores, copy, fold};
use allcomm_types::{Reduction, Result};

use crate::backend::pairwise::{ReceiveBuffer, SendBuffer, Wire};
use crate::progress::member::Member;
use crate::progress::waits::clock::Clock;
use crate::progress::waits::waiter::{Awaited, Waiter};
use crate::sys::exit::or_abort;
use crate::transport::comm::tags;
use crate::transport::interface::Transfer;

/// The ranks that take part in an algorithm, which numbers them from 0.
#[derive(Clone, Copy)]
pub(super) enum Among<'a> {
    AllRanks,
    Ranks(&'a [usize]),
}

/// A transfer that has been started.
#[derive(Debug)]
struct StartedTransfer {
    transfer: Transfer,
    peer: usize,
}

/// The lists that [`Transfers`] needs, which are kept between calls so that none allocates.
#[derive(Debug, Default)]
pub(super) struct TransferLists {
    pending: Vec<StartedTransfer>,
    sources: AddressList,
}

/// A [`Wire`] between some of a communicator's ranks, for host memory.
pub(super) struct Transfers<'a, 'w> {
    pub among: Among<'a>,
    pub lists: &'a mut TransferLists,
    pub waiter: &'a mut Waiter<'w>,
}

impl Transfers<'_, '_> {
    /// The communicator's number for a `member`.
    fn rank_of(&self, member: usize) -> usize {
        match self.among {
            Among::AllRanks => member,
            Among::Ranks(ranks) => ranks[member],
        }
    }

    fn members(&self) -> usize {
        match self.among {
            Among::AllRanks => self.waiter.member().comm().size(),
            Among::Ranks(ranks) => ranks.len(),
        }
    }

    /// Sends to `peer` and receives from it, and waits for both. An empty buffer means no message that way.
    ///
    /// # Safety
    /// `sent` can be read and `received` written, and the peer passes the same lengths the other way round.
    pub unsafe fn swap(
        &mut self,
        peer: usize,
        sent: SendBuffer,
        received: ReceiveBuffer,
    ) -> Result<()> {
        if received.len > 0 {
            // SAFETY: the caller vouches for the buffer and its length, and the flush below ends the transfer.
            unsafe { self.receive(peer, received.address, received.len) }?;
        }
        if sent.len > 0 {
            // SAFETY: the caller vouches for the buffer, and the flush below ends the transfer.
            unsafe { self.send(peer, sent.address, sent.len) }?;
        }
        self.flush()
    }
}

impl Wire for Transfers<'_, '_> {
    unsafe fn send(&mut self, to: usize, src: *const u8, bytes: usize) -> Result<()> {
        let peer = self.rank_of(to);
        let comm = self.waiter.member().comm();
        // SAFETY: the caller keeps `src` readable until the flush.
        let transfer = or_abort(unsafe { comm.send(peer, tags::PAIRWISE, src, bytes) });
        self.lists.pending.push(StartedTransfer { transfer, peer });
        Ok(())
    }

    unsafe fn receive(&mut self, from: usize, dst: *mut u8, bytes: usize) -> Result<()> {
        let peer = self.rank_of(from);
        let comm = self.waiter.member().comm();
        // SAFETY: the caller keeps `dst` writable until the flush, and promises that the peer sends this many bytes.
        let transfer = or_abort(unsafe { comm.receive(Some(peer), tags::PAIRWISE, dst, bytes) });
        self.lists.pending.push(StartedTransfer { transfer, peer });
        Ok(())
    }

    /// Waits for all transfers. MPI holds the caller's memory until a transfer ends, so a wait for one of its transfers
    /// can't return an error. Those of other transports can be withdrawn.
    fn flush(&mut self) -> Result<()> {
        for StartedTransfer { mut transfer, peer } in self.lists.pending.drain(..) {
            if transfer.withdraws_on_drop() {
                self.waiter.until(Awaited::Relay(peer), || transfer.test())?;
            } else {
                or_abort(block_on(&mut transfer, self.waiter.member()));
            }
        }
        Ok(())
    }

    unsafe fn copy(&mut self, src: *const u8, dst: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller promises that both have that many bytes, and are equal or disjoint.
        unsafe { copy(src, dst, bytes, Stores::Cached) };
        Ok(())
    }

    unsafe fn fold(
        &mut self,
        reduction: Reduction,
        count: usize,
        first: *const u8,
        stride: usize,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        let members = self.members();
        let addresses = (0..count).map(|index| first.wrapping_add(index * stride));
        let sources = self.lists.sources.of(addresses);
        // SAFETY: the caller promises that each source has that many bytes of elements, and is `dst` or disjoint from it.
        unsafe { fold(reduction, members, sources, dst, bytes, Stores::Cached) };
        Ok(())
    }
}

/// Waits, under the watchdog, for a transfer that can't be withdrawn.
fn block_on(transfer: &mut Transfer, member: &Member) -> Result<()> {
    let mut clock = Clock::default();
    // The watchdog's time starts anew whenever the rank's own program has kept the transfer from moving.
    while !member.comm().heartbeat.blocking(|| block_while_served(transfer, member))? {
        clock.rest();
        clock.tick();
    }
    Ok(())
}

/// Returns true once the `transfer` is complete, or false once this thread is [unserved](Member::is_unserved). While the rank
/// has started calls it keeps those moving, since the peer may first be waiting for one of them.
fn block_while_served(transfer: &mut Transfer, member: &Member) -> Result<bool> {
    while member.job.started.has_any() {
        if transfer.test()? {
            return Ok(true);
        }
        if member.is_unserved() {
            return Ok(false);
        }
        if !member.job.progress() {
            std::thread::yield_now();
        }
    }
    transfer.wait().map(|()| true)
}
