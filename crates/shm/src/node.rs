//! One rank's handle on the shared memory of its node, and one [step](crate::steps) of the protocol on it.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use allcomm_reduce::{AddressList, prefetch};
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Error, ErrorKind, Result};

use crate::arena::process_token;
use crate::eager::state::Eager;
use crate::fastboxes::Fastboxes;
use crate::peer_memory::gate::AddressSpace;
use crate::peer_memory::{Access, Loan, PeerKind, PeerMemory};
use crate::segment::Segment;
pub use crate::slots::Header;
use crate::slots::{self, AreaSizes, Slots};
use crate::steps::{Flags, Steps};
use crate::tuning::Tuning;

/// The outcome of comparing headers, which is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Verdict {
    /// All headers were equal.
    Agreed,
    /// Some header differed.
    Differed,
}

/// What a rank does when its peers keep it waiting.
pub trait Wait {
    /// How many times to poll before the first [`idle`](Self::idle).
    fn spins(&self) -> u32;
    /// Runs between later polls, with `pauses` counting from 0 in each wait. An error ends the wait, and the node must not
    /// be used again.
    fn idle(&mut self, pauses: u64, node: &Node) -> Result<()>;
}

/// The sources that ranks have lent for the call in progress.
#[derive(Debug, Default)]
pub(crate) struct BorrowedSources {
    /// It is empty for a call that takes no loans.
    pub by_rank: Vec<Option<Access>>,
}

impl BorrowedSources {
    /// The address of this rank's block in the source of `rank`, if that has lent it.
    #[inline]
    pub fn block_from(&self, rank: usize) -> Option<*const u8> {
        self.by_rank.get(rank)?.as_ref()?.in_place()
    }

    /// How many ranks have lent theirs.
    pub fn count(&self) -> usize {
        self.by_rank.iter().flatten().count()
    }
}

/// One rank's handle on the ranks of its node. Ranks are numbered within the node.
#[derive(Debug)]
pub struct Node {
    slots: Slots,
    steps: Steps,
    rank: usize,
    size: usize,
    pub(crate) tuning: Tuning,
    pub(crate) eager: Eager,
    /// Room for the addresses of a fold's operands.
    pub(crate) sources: AddressList,
    /// Room for the addresses to which a fold copies its result.
    pub(crate) echoes: AddressList,
    pub(crate) fastboxes: Fastboxes,
    /// Only long calls use it, so it is kept out of the cache lines that short ones read.
    pub(crate) peers: Box<PeerMemory>,
    pub(crate) borrowed: BorrowedSources,
    /// Whether each rank has lent its sources, in the latest call on pieces.
    pub(crate) is_lender: Vec<bool>,
    /// Whether the kernel has denied any rank a direct read.
    pub(crate) was_denied_a_read: bool,
    /// The ranks' gates, if they are threads of one process.
    pub(crate) threads: Option<Arc<AddressSpace>>,
}

impl Node {
    /// A payload of this many bytes always fits, whatever the tuning.
    pub const MIN_PAYLOAD: usize = slots::MIN_PAYLOAD;

    /// The size of the segment for `size` ranks. The room for eager calls has no pages until it is used.
    pub fn extent(size: usize, tuning: Tuning) -> usize {
        size * (AreaSizes::new(size, tuning).total + Eager::AREA)
    }

    /// Joins the other ranks on a fresh segment of that [extent](Self::extent).
    ///
    /// All ranks pass the same `size` and `tuning`, and none makes any call on the node before all have joined, since a call
    /// may read its peers' identities before its first step. Ranks that are `threads` pass one address space, and their
    /// [`Wait`] fails on all of them once it has failed on one.
    pub fn new(
        mut segment: Segment,
        rank: usize,
        size: usize,
        tuning: Tuning,
        threads: Option<Arc<AddressSpace>>,
    ) -> Result<Self> {
        if rank >= size || segment.size() != Self::extent(size, tuning) {
            return Err(Error::new(ErrorKind::Io, "the shared memory is not of the agreed size"));
        }
        let sizes = AreaSizes::new(size, tuning);
        segment.reserve(rank * sizes.total..(rank + 1) * sizes.total)?;
        segment.close_file();
        let slots = Slots { segment, sizes };
        let name = RandomState::new().hash_one(process_token());
        slots.status(rank).name.store(name, Ordering::Relaxed);
        let peers = if threads.is_some() { PeerKind::Threads } else { PeerKind::Processes };
        // SAFETY: each rank's status has a place for its identity, and no rank makes any call before all have joined.
        let peers =
            unsafe { PeerMemory::join(&slots.segment, slots.identities(), rank, size, peers) }?;
        Ok(Self {
            fastboxes: slots.fastboxes(rank),
            slots,
            steps: Steps::new(rank, size),
            rank,
            size,
            tuning,
            eager: Eager::new(size * sizes.total),
            sources: AddressList::default(),
            echoes: AddressList::default(),
            peers: Box::new(peers),
            borrowed: BorrowedSources::default(),
            is_lender: Vec::new(),
            was_denied_a_read: false,
            threads,
        })
    }

    /// This rank's number within the node.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes of shared memory that this rank contributes.
    pub fn scratch_bytes(&self) -> usize {
        self.slots.sizes.total
    }

    #[inline]
    pub(crate) fn segment(&self) -> &Segment {
        &self.slots.segment
    }

    /// Where to write a payload of `len` bytes for the coming step.
    #[inline]
    pub fn outbox(&self, len: usize) -> *mut u8 {
        assert!(len <= self.slots.max_payload());
        self.slots.payload(self.rank, self.steps.writing(), len)
    }

    /// Where to read, until the next step, the payload of `len` bytes that `rank` sent in the last.
    #[inline]
    pub fn inbox(&self, rank: usize, len: usize) -> *const u8 {
        self.slots.payload(rank, self.steps.reading(), len)
    }

    /// Sets the loan that the coming step publishes.
    pub(crate) fn set_loan(&mut self, loan: Loan) {
        // SAFETY: the protocol lets this rank write its slot of this parity.
        unsafe { (*self.slots.head(self.rank, self.steps.writing())).loan = loan };
    }

    /// The loan that `rank` published in the last step.
    pub(crate) fn loan(&self, rank: usize) -> Loan {
        // SAFETY: the protocol lets this rank read all slots of this parity.
        unsafe { (*self.slots.head(rank, self.steps.reading())).loan }
    }

    /// Publishes the outbox under `header`, waits for every rank's, and compares the headers.
    #[inline]
    pub fn step(&mut self, header: &Header, wait: &mut impl Wait) -> Result<Verdict> {
        // SAFETY: the step is completed at once.
        unsafe { self.publish_step(header) };
        self.complete_step(header, wait)
    }

    /// Takes the first half of a [step](Self::step), which waits for nothing.
    ///
    /// # Safety
    /// The step is [completed](Self::complete_step) before the next is begun, and before any inbox is read.
    #[inline]
    pub unsafe fn publish_step(&mut self, header: &Header) {
        // SAFETY: the last step is complete, so the protocol lets this rank write its slot of this parity.
        unsafe { (*self.slots.head(self.rank, self.steps.writing())).header = *header };
        self.steps.publish(&self.slots);
    }

    /// Starts to fetch the others' slots of the step that this rank has just published. A started call unlocks before it looks
    /// at them, and that waits for its own slot to cross between cores. The two crossings then overlap.
    #[inline]
    pub fn prefetch_step(&self) {
        for rank in (0..self.size).filter(|&rank| rank != self.rank) {
            prefetch(self.slots.head(rank, self.steps.reading()).cast());
        }
    }

    /// Whether every rank has published the step that this one published last.
    #[inline]
    pub fn have_all_published(&self) -> bool {
        self.steps.absent(&self.slots) == 0
    }

    /// Takes the second half of the [step](Self::step) that was published under `header`.
    #[inline]
    pub fn complete_step(&mut self, header: &Header, wait: &mut impl Wait) -> Result<Verdict> {
        let _timer = Timer::of(Phase::Waiting);
        let mut spins = wait.spins();
        let mut pauses = 0;
        while !self.have_all_published() {
            if spins > 0 {
                spins -= 1;
                std::hint::spin_loop();
                continue;
            }
            if let Err(error) = wait.idle(pauses, self) {
                self.give_up();
                return Err(error);
            }
            pauses += 1;
        }
        let parity = self.steps.reading();
        // SAFETY: no rank is absent, so the protocol lets this rank read all slots of this parity.
        let agrees = |rank| unsafe { (*self.slots.head(rank, parity)).header == *header };
        let agreed = (0..self.size).all(|rank| rank == self.rank || agrees(rank));
        Ok(if agreed { Verdict::Agreed } else { Verdict::Differed })
    }

    /// The header of `rank`, if it is waiting in the step that this rank has yet to take.
    pub(crate) fn next_header(&self, rank: usize) -> Option<Header> {
        let parity = self.steps.writing();
        if self.slots.load(rank, parity, Ordering::Acquire) != self.steps.number() + 1 {
            return None;
        }
        // SAFETY: the rank has published that slot, and can't write it again before this rank has taken the step.
        Some(unsafe { (*self.slots.head(rank, parity)).header })
    }

    /// Revokes this rank's loan to other processes, by marking the step in which it stops waiting for them.
    #[cold]
    fn give_up(&self) {
        self.slots.status(self.rank).gave_up_in.store(self.steps.number(), Ordering::Relaxed);
        // This pairs with the fence in `has_a_rank_given_up`: whoever sees a later write to an array sees the mark too.
        fence(Ordering::Release);
    }

    /// Whether a rank gave up before the end of the last step.
    pub(crate) fn has_a_rank_given_up(&self) -> bool {
        fence(Ordering::Acquire);
        let steps_so_far = 1..=self.steps.number();
        let gave_up_in = |rank| self.slots.status(rank).gave_up_in.load(Ordering::Relaxed);
        (0..self.size).any(|rank| steps_so_far.contains(&gave_up_in(rank)))
    }

    /// Says that this rank makes no more calls. Returns a rank that has said so too, but made different eager calls.
    pub fn sign_off(&self) -> Option<usize> {
        // The lowest bit keeps it from being 0, which stands for a rank that has not signed off.
        let ours = self.chain() | 1;
        self.slots.status(self.rank).final_chain.store(ours, Ordering::SeqCst);
        (0..self.size).find(|&rank| {
            let theirs = self.slots.status(rank).final_chain.load(Ordering::SeqCst);
            theirs != 0 && theirs != ours
        })
    }

    /// Undoes [`sign_off`](Self::sign_off), before the ranks agree to use the node again. Returns a number that is the
    /// same on ranks that have taken the same steps on the same node.
    pub fn sign_on(&self) -> u64 {
        self.slots.status(self.rank).final_chain.store(0, Ordering::SeqCst);
        let name = self.slots.status(0).name.load(Ordering::Relaxed);
        name.wrapping_add(self.steps.number())
    }

    /// The ranks that this one is waiting for.
    pub fn absent(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| self.is_absent(rank))
    }

    fn is_absent(&self, rank: usize) -> bool {
        if self.is_in_eager_wait() {
            self.awaits_record_of(rank)
        } else {
            self.steps.is_absent(&self.slots, rank)
        }
    }

    /// A rank that this one is waiting for, and whose process has died. It costs a few system calls for each absent rank.
    pub fn lost(&self) -> Option<usize> {
        // The second look is for a rank that took its step between the first look and its death.
        self.absent().find(|&rank| self.peers.has_died(rank) && self.is_absent(rank))
    }
}

/// The memory that the ranks of one node share for a communicator's collectives.
#[derive(Debug)]
pub struct NodeMemory {
    /// The slots through which they take steps.
    pub node: Node,
    /// The area in which they collect data for other nodes, if there are other nodes.
    pub area: Option<Segment>,
}
