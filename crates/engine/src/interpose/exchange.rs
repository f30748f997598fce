//! Eager gathers, scatters and all-to-alls, in which only its two ends know a block's length.
//!
//! A sender's payload starts with a table, which has an [`BlockEntry`] for each other receiver. The short
//! blocks follow. The long ones go as MPI's messages, which a receiver copies only once.

use allcomm_reduce::{Stores, copy};
use allcomm_shm::Node;
use allcomm_shm::eager::CountRule;
use allcomm_types::plan::{Pattern, Plan, Ranks};
use allcomm_types::units::CACHE_LINE;
use allcomm_types::{Error, Result};

use super::differences::{check_fit, explain};
use super::eager::{EagerCall, MAX_EAGER};
use crate::model::call::Call;
use crate::model::outcome::Moved;
use crate::model::route::Route;
use crate::progress::waits::waiter::{Awaited, Waiter};
use crate::sys::exit::or_abort;
use crate::transport::comm::{Comm, tags};
use crate::transport::interface::Transfer;

/// The most that a block adds to a payload beside its own bytes: its entry, and the gap before it.
const BLOCK_OVERHEAD: usize = size_of::<BlockEntry>() + CACHE_LINE;

/// The longest message, since MPI counts in `int`s.
const MAX_MESSAGE: usize = 1 << 30;

/// The bytes that one rank has for another, or its room for another's.
#[derive(Clone, Copy, Debug)]
pub struct ByteRun {
    /// The address of the first byte.
    pub address: *mut u8,
    /// The number of bytes.
    pub len: usize,
}

/// The length of a block and its offset in the payload, in one word.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct BlockEntry(usize);

impl BlockEntry {
    /// The offset has the low bits. It is 0 for a long block, since the table is there.
    const OFFSET_BITS: u32 = Node::MAX_EAGER.ilog2() + 1;

    #[inline(always)]
    fn new(len: usize, offset: Option<usize>) -> Self {
        Self(len << Self::OFFSET_BITS | offset.unwrap_or(0))
    }

    #[inline(always)]
    fn len(self) -> usize {
        self.0 >> Self::OFFSET_BITS
    }

    /// Returns `None` for a long block.
    #[inline(always)]
    fn offset(self) -> Option<usize> {
        let offset = self.0 % (1 << Self::OFFSET_BITS);
        (offset > 0).then_some(offset)
    }
}

/// The table at the start of each payload of one call.
#[derive(Clone, Copy)]
struct Table {
    receivers: Ranks,
    entries: usize,
}

impl Table {
    #[inline(always)]
    fn new(receivers: Ranks, size: usize) -> Self {
        Self { receivers, entries: if receivers == Ranks::All { size - 1 } else { 1 } }
    }

    #[inline(always)]
    fn bytes(self) -> usize {
        self.entries * size_of::<BlockEntry>()
    }

    /// Returns which entry of rank `from` is for rank `to`. A sender has none for itself.
    #[inline(always)]
    fn index(self, from: usize, to: usize) -> usize {
        if self.receivers == Ranks::All { to - usize::from(to > from) } else { 0 }
    }

    /// Whether a block of `len` bytes goes in the payload, which must have room for one as long for
    /// each entry.
    #[inline(always)]
    fn is_short(self, len: usize) -> bool {
        len <= MAX_EAGER && (len + BLOCK_OVERHEAD).saturating_mul(self.entries) <= Node::MAX_EAGER
    }

    /// Places a block of `len` bytes after the `end` of a payload, and moves that on. Returns the
    /// block's offset, or `None` for a long one.
    #[inline(always)]
    fn place(self, end: &mut usize, len: usize) -> Option<usize> {
        // With no more entries than this, any block of less than a line is short.
        const MAX_ENTRIES_OF_A_LINE: usize = Node::MAX_EAGER / (CACHE_LINE + BLOCK_OVERHEAD);
        // A block that could fill a cache line starts on one. Shorter ones share lines.
        let offset = if len < CACHE_LINE && self.entries <= MAX_ENTRIES_OF_A_LINE {
            *end
        } else if self.is_short(len) {
            end.next_multiple_of(CACHE_LINE)
        } else {
            return None;
        };
        *end = offset + len;
        Some(offset)
    }
}

/// What this rank sends in one call.
#[derive(Clone, Copy)]
struct Outgoing<'a> {
    rank: usize,
    table: Table,
    /// There is a block for each rank from `first_receiver` on, or none if this rank doesn't send.
    blocks: &'a [ByteRun],
    first_receiver: usize,
}

/// The sizes of what a rank sends.
#[derive(Default)]
struct Sizes {
    payload: usize,
    /// The bytes of all its blocks, the one for itself included.
    total: usize,
    has_long_blocks: bool,
}

impl Outgoing<'_> {
    #[inline(always)]
    fn measure(self) -> Sizes {
        let mut sizes = Sizes::default();
        let mut end = self.table.bytes();
        for (to, block) in (self.first_receiver..).zip(self.blocks) {
            sizes.total += block.len;
            if to != self.rank {
                sizes.has_long_blocks |= self.table.place(&mut end, block.len).is_none();
                sizes.payload = end;
            }
        }
        sizes
    }

    /// Writes the table and the short blocks.
    ///
    /// # Safety
    /// The blocks can be read. `payload` is aligned for a word, and as long as [measured](Self::measure).
    #[inline(always)]
    unsafe fn write(self, payload: *mut u8) {
        let mut end = self.table.bytes();
        for (to, block) in (self.first_receiver..).zip(self.blocks) {
            if to == self.rank {
                continue;
            }
            let offset = self.table.place(&mut end, block.len);
            let entry = payload.cast::<BlockEntry>().wrapping_add(self.table.index(self.rank, to));
            // SAFETY: the caller's payload is aligned, and its measure includes the table.
            unsafe { entry.write(BlockEntry::new(block.len, offset)) };
            if let Some(offset) = offset {
                // SAFETY: the caller's block can be read, and the measure placed it in the same way.
                unsafe { copy(block.address, payload.add(offset), block.len, Stores::Cached) };
            }
        }
    }
}

impl EagerCall<'_> {
    /// Moves blocks in a `pattern` that folds nothing.
    ///
    /// A sender has an `outgoing` run for each receiver, and a receiver an `incoming` one for each
    /// sender. The incoming ones get the lengths that came.
    ///
    /// # Safety
    /// The outgoing runs can be read and the incoming ones written. None overlaps an incoming one,
    /// except that the two of this rank's block for itself may be the same.
    #[inline(always)]
    pub unsafe fn exchange(
        self,
        call: &Call,
        pattern: Pattern,
        outgoing: &[ByteRun],
        incoming: &mut [ByteRun],
    ) -> Result<()> {
        let mut waiter = self.team.waiter();
        let rank = self.node.rank();
        let plan = Plan { pattern, ..Plan::empty(rank, self.node.size()) };
        let table = Table::new(pattern.to, plan.size);
        let first_receiver = plan.receivers().start;
        let own = Outgoing { rank, table, blocks: outgoing, first_receiver };
        let sizes = own.measure();
        let fill = |payload| {
            // SAFETY: the caller's runs can be read, and the node gives an aligned payload of this size.
            unsafe { own.write(payload) };
            Ok(())
        };
        self.node
            .publish(&call.header(), CountRule::MayDiffer, sizes.payload, fill, &mut waiter)
            .map_err(|halt| explain(halt, rank))?;

        let mut long = LongBlocks { comm: self.team.comm(), transfers: Vec::new() };
        if sizes.has_long_blocks {
            // SAFETY: the caller's runs can be read until this returns, and `long` is finished first.
            unsafe { long.send(own) };
        }
        let senders = incoming.len();
        if senders > 2 {
            for from in plan.senders() {
                self.node.expect_from(from);
            }
        }
        let mut received = 0;
        // Each rank starts with another peer, and a rank that is a sender ends with itself.
        let mut index = if senders > 1 { rank } else { 0 };
        for _ in 0..senders {
            index = if index + 1 < senders { index + 1 } else { 0 };
            let from = plan.senders().start + index;
            let (len, src) = if from == rank {
                let block = outgoing[rank - first_receiver];
                (block.len, Some(block.address.cast_const()))
            } else {
                let record = self.node.receive_from(from, &mut waiter);
                let payload = record.map_err(|halt| long.fail(explain(halt, rank)))?.payload;
                // SAFETY: the sender is in the same call, so its table has an entry for this rank.
                let entry =
                    unsafe { payload.cast::<BlockEntry>().add(table.index(from, rank)).read() };
                (entry.len(), entry.offset().map(|offset| payload.wrapping_add(offset)))
            };
            let room = &mut incoming[index];
            check_fit(len, room.len, from, rank).map_err(|error| long.fail(error))?;
            room.len = len;
            received += len;
            match src {
                // SAFETY: the block fits the caller's run, which is either the block itself or apart from it.
                Some(src) => unsafe { copy(src, room.address, len, Stores::Cached) },
                // SAFETY: the caller's run can be written until this returns, and `long` is finished first.
                None => unsafe { long.receive(from, *room) },
            }
        }
        if !long.transfers.is_empty() {
            long.finish(&mut waiter);
        }
        *self.moved = Some(Moved { route: Route::Shm, bytes: sizes.total.max(received) });
        Ok(())
    }
}

/// The messages of a call's long blocks. MPI holds the program's memory for them and can't be made to
/// let go, so while there are any an error ends the job.
struct LongBlocks<'a> {
    comm: &'a Comm,
    transfers: Vec<Transfer>,
}

impl LongBlocks<'_> {
    /// Starts sending those of the blocks that are long.
    ///
    /// # Safety
    /// The blocks can be read until this has [finished](Self::finish), or the job has ended.
    #[inline(never)]
    unsafe fn send(&mut self, outgoing: Outgoing) {
        for (to, &block) in (outgoing.first_receiver..).zip(outgoing.blocks) {
            if to == outgoing.rank || outgoing.table.is_short(block.len) {
                continue;
            }
            for ByteRun { address, len } in messages(block) {
                // SAFETY: the caller keeps the block, which the message is a piece of, for the whole transfer.
                let transfer = unsafe { self.comm.send(to, tags::PAIRWISE, address, len) };
                self.transfers.push(or_abort(transfer));
            }
        }
    }

    /// Starts receiving a long block from rank `from`.
    ///
    /// # Safety
    /// The `room` can be written until this has [finished](Self::finish), or the job has ended.
    #[inline(never)]
    unsafe fn receive(&mut self, from: usize, room: ByteRun) {
        for ByteRun { address, len } in messages(room) {
            // SAFETY: the caller lends the room, which the message is a piece of, for the whole transfer.
            let transfer = unsafe { self.comm.receive(Some(from), tags::PAIRWISE, address, len) };
            self.transfers.push(or_abort(transfer));
        }
    }

    /// Returns `error`, or ends the job with it if any transfer has started.
    #[cold]
    fn fail(&self, error: Error) -> Error {
        if self.transfers.is_empty() { error } else { or_abort(Err(error)) }
    }

    #[inline(never)]
    fn finish(self, waiter: &mut Waiter) {
        for mut transfer in self.transfers {
            or_abort(waiter.until(Awaited::Unknown, || transfer.test()));
        }
    }
}

/// Cuts a long block into messages.
fn messages(block: ByteRun) -> impl Iterator<Item = ByteRun> {
    (0..block.len).step_by(MAX_MESSAGE).map(move |at| ByteRun {
        address: block.address.wrapping_add(at),
        len: MAX_MESSAGE.min(block.len - at),
    })
}
