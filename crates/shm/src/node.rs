//! The layout of the slots in a segment, and one step of the protocol on them.
//!
//! The segment holds one *area* for each rank: two slots, each a [`Line`] followed by room for a
//! payload, and then a row of [fastboxes](crate::fastboxes). A payload of up to [`INLINE`] bytes goes in the line
//! itself, so that a small call's flag, header and data cross between cores together.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use allcomm_reduce::AddressList;
use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Error, ErrorKind, Result};

use crate::address_space::AddressSpace;
use crate::arena::{Loan, Loans, process_token};
use crate::eager::state::Eager;
use crate::fastboxes::Fastboxes;
use crate::liveness::Process;
use crate::remote::Remote;
use crate::segment::Segment;
use crate::steps::{Flags, Steps};
use crate::tuning::Tuning;

/// What a rank says about its call. Ranks agree when theirs are equal.
pub type Header = [u64; 3];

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
    /// Called between later polls, `turn` counting from 0 in each wait. An error ends the wait, and
    /// the node must not be used again.
    fn idle(&mut self, turn: u64, node: &Node) -> Result<()>;
}

const INLINE: usize = 32;

/// Aligned to a pair of cache lines, because Intel CPUs fetch lines in pairs.
#[repr(C, align(128))]
struct Line {
    flag: AtomicU64,
    header: Header,
    inline: [u8; INLINE],
    /// Written only in the first step of a long call.
    loan: Loan,
    /// The rest is used in the first slot only. These two name its owner, from before the first step.
    process: Process,
    /// In the second slot it names the node instead.
    token: u64,
    /// The step in which its owner gave up waiting, or 0.
    gave_up_in: AtomicU64,
    /// Its owner's last [chain](Node::chain), once it has signed off, or 0.
    signature: AtomicU64,
}

#[derive(Debug)]
struct Slots {
    segment: Segment,
    area: usize,
    stride: usize,
}

impl Slots {
    #[inline]
    fn line(&self, rank: usize, parity: usize) -> *mut Line {
        self.segment.as_ptr().wrapping_add(rank * self.area + parity * self.stride).cast()
    }

    #[inline]
    fn payload(&self, rank: usize, parity: usize, len: usize) -> *mut u8 {
        let offset =
            if len <= INLINE { std::mem::offset_of!(Line, inline) } else { size_of::<Line>() };
        self.line(rank, parity).cast::<u8>().wrapping_add(offset)
    }

    #[inline]
    fn flag(&self, rank: usize, parity: usize) -> &AtomicU64 {
        // SAFETY: `Node` passes only its ranks, whose lines are mapped; the field is atomic.
        unsafe { &(*self.line(rank, parity)).flag }
    }

    fn gave_up_in(&self, rank: usize) -> &AtomicU64 {
        // SAFETY: `Node` passes only its ranks, whose lines are mapped; the field is atomic.
        unsafe { &(*self.line(rank, 0)).gave_up_in }
    }

    fn signature(&self, rank: usize) -> &AtomicU64 {
        // SAFETY: `Node` passes only its ranks, whose lines are mapped; the field is atomic.
        unsafe { &(*self.line(rank, 0)).signature }
    }
}

impl Flags for Slots {
    #[inline]
    fn load(&self, rank: usize, parity: usize, order: Ordering) -> u64 {
        self.flag(rank, parity).load(order)
    }

    #[inline]
    fn store(&self, rank: usize, parity: usize, value: u64, order: Ordering) {
        self.flag(rank, parity).store(value, order);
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
    pub(crate) sources: AddressList,
    pub(crate) echoes: AddressList,
    pub(crate) fastboxes: Fastboxes,
    /// `None` once a direct read has failed.
    pub(crate) remote: Option<Remote>,
    pub(crate) loans: Loans,
    /// Where the ranks are threads of one process.
    pub(crate) threads: Option<Arc<AddressSpace>>,
}

impl Node {
    /// A payload of this many bytes always fits, whatever the tuning.
    pub const MIN_PAYLOAD: usize = 32 << 10;

    /// The size of the segment for so many ranks. The room for eager calls has no pages until it is used.
    pub fn extent(size: usize, tuning: Tuning) -> usize {
        size * (Self::area(size, tuning) + Eager::AREA)
    }

    fn area(size: usize, tuning: Tuning) -> usize {
        2 * Self::slot(size, tuning) + Fastboxes::row(size, tuning.share(size))
    }

    fn slot(size: usize, tuning: Tuning) -> usize {
        (size_of::<Line>() + tuning.chunk(size).max(Self::MIN_PAYLOAD)).next_multiple_of(4096)
    }

    /// Joins the others on a fresh segment of that [extent](Self::extent). All ranks pass the same
    /// `size` and `tuning`, and none takes a step before all have joined. Ranks that are `threads` pass one
    /// address space, and their [`Wait`] fails on all of them once it has on one.
    pub fn new(
        mut segment: Segment,
        (rank, size): (usize, usize),
        tuning: Tuning,
        threads: Option<Arc<AddressSpace>>,
    ) -> Result<Self> {
        let area = Self::area(size, tuning);
        if rank >= size || segment.size() != Self::extent(size, tuning) {
            return Err(Error::new(ErrorKind::Io, "the shared memory is not of the agreed size"));
        }
        segment.reserve(rank * area..(rank + 1) * area)?;
        segment.close_file();
        let slots = Slots { segment, area, stride: Self::slot(size, tuning) };
        let first_row = slots.segment.as_ptr().wrapping_add(2 * slots.stride);
        let fastboxes = Fastboxes::new(first_row, area, tuning.share(size), rank);
        // SAFETY: the line is this rank's, and nobody reads it before all have joined.
        unsafe {
            (*slots.line(rank, 0)).process = Process::this();
            (*slots.line(rank, 0)).token = process_token();
            (*slots.line(rank, 1)).token = RandomState::new().hash_one(process_token());
        }
        let steps = Steps::new(rank, size);
        let sources = AddressList::default();
        Ok(Self {
            slots,
            steps,
            rank,
            size,
            tuning,
            eager: Eager::new(size * area),
            sources,
            echoes: AddressList::default(),
            fastboxes,
            remote: Some(Remote::new(size)?),
            loans: Loans::default(),
            threads,
        })
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The bytes of shared memory that this rank contributes.
    pub fn scratch_bytes(&self) -> usize {
        self.slots.area
    }

    /// Where to write a payload of `len` bytes for the coming step.
    #[inline]
    pub fn outbox(&self, len: usize) -> *mut u8 {
        assert!(len <= self.slots.stride - size_of::<Line>());
        self.slots.payload(self.rank, self.steps.writing(), len)
    }

    /// Where to read, until the next step, the payload of `len` bytes that `rank` sent in the last.
    #[inline]
    pub fn inbox(&self, rank: usize, len: usize) -> *const u8 {
        self.slots.payload(rank, self.steps.reading(), len)
    }

    /// Publishes the outbox under `header`, waits for every rank's, and compares the headers.
    #[inline]
    pub fn step(&mut self, header: &Header, wait: &mut impl Wait) -> Result<Verdict> {
        // SAFETY: the protocol lets this rank write its slot of this parity.
        unsafe { (*self.slots.line(self.rank, self.steps.writing())).header = *header };
        self.steps.publish(&self.slots);
        let _timer = Timer::of(Phase::Waiting);
        let mut spins = wait.spins();
        let mut turn = 0;
        while self.steps.absent(&self.slots) != 0 {
            if spins > 0 {
                spins -= 1;
                std::hint::spin_loop();
            } else {
                wait.idle(turn, self).inspect_err(|_| self.give_up())?;
                turn += 1;
            }
        }
        let parity = self.steps.reading();
        // SAFETY: nobody is absent, so the protocol lets this rank read all slots of this parity.
        let agrees = |rank| unsafe { (*self.slots.line(rank, parity)).header == *header };
        let agreed = (0..self.size).all(|rank| rank == self.rank || agrees(rank));
        Ok(if agreed { Verdict::Agreed } else { Verdict::Differed })
    }

    #[inline]
    pub(crate) fn segment(&self) -> &Segment {
        &self.slots.segment
    }

    /// The header of `rank`, if it is waiting in the step that this rank has yet to take.
    pub(crate) fn next_header(&self, rank: usize) -> Option<Header> {
        let parity = self.steps.writing();
        (self.slots.load(rank, parity, Ordering::Acquire) == self.steps.number() + 1)
            // SAFETY: it can't write that slot again before this rank has taken the step.
            .then(|| unsafe { (*self.slots.line(rank, parity)).header })
    }

    /// Says that this rank makes no more calls. Returns a rank that has said so after other eager calls than this one's.
    pub fn sign_off(&self) -> Option<usize> {
        let own = self.chain() | 1;
        self.slots.signature(self.rank).store(own, Ordering::SeqCst);
        (0..self.size)
            .find(|&rank| ![0, own].contains(&self.slots.signature(rank).load(Ordering::SeqCst)))
    }

    /// Takes that back, before the ranks agree to use the node again. Returns a number that is the same on ranks that have
    /// taken the same steps on the same node.
    pub fn sign_on(&self) -> u64 {
        self.slots.signature(self.rank).store(0, Ordering::SeqCst);
        // SAFETY: all have joined, and it is never written again.
        unsafe { (*self.slots.line(0, 1)).token }.wrapping_add(self.steps.number())
    }

    #[cold]
    fn give_up(&self) {
        self.slots.gave_up_in(self.rank).store(self.steps.number(), Ordering::Relaxed);
        // Pairs with the fence in `has_aborted_peer`: whoever sees a later write to an array sees this too.
        fence(Ordering::Release);
    }

    /// Whether a rank gave up before the end of the last step.
    pub(crate) fn has_aborted_peer(&self) -> bool {
        fence(Ordering::Acquire);
        let step = |rank| self.slots.gave_up_in(rank).load(Ordering::Relaxed);
        (0..self.size).any(|rank| (1..=self.steps.number()).contains(&step(rank)))
    }

    pub(crate) fn token(&self, rank: usize) -> u64 {
        // SAFETY: all have joined, and it is never written again.
        unsafe { (*self.slots.line(rank, 0)).token }
    }

    /// Sets the loan of the coming step.
    pub(crate) fn set_loan(&mut self, loan: Loan) {
        // SAFETY: the protocol lets this rank write its slot of this parity.
        unsafe { (*self.slots.line(self.rank, self.steps.writing())).loan = loan };
    }

    /// The loan that `rank` set for the last step.
    pub(crate) fn loan(&self, rank: usize) -> Loan {
        // SAFETY: the protocol lets this rank read all slots of this parity.
        unsafe { (*self.slots.line(rank, self.steps.reading())).loan }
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

    /// A rank that this one is waiting for, and whose process has died. It costs a few system calls for
    /// each absent rank.
    pub fn lost(&self) -> Option<usize> {
        // SAFETY: all have joined, and it is never written again.
        let process = |rank| unsafe { (*self.slots.line(rank, 0)).process };
        self.absent().find(|&rank| {
            process(self.rank).outlives(process(rank))
                // It may have taken its step between the first look and its end.
                && self.is_absent(rank)
        })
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

impl From<(Node, Option<Segment>)> for NodeMemory {
    fn from((node, area): (Node, Option<Segment>)) -> Self {
        Self { node, area }
    }
}

impl From<NodeMemory> for (Node, Option<Segment>) {
    fn from(memory: NodeMemory) -> Self {
        (memory.node, memory.area)
    }
}
