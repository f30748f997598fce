//! The protocol of `meet.cuh`, for threads that share one simulated GPU, whose kernels run one at a time.
//!
//! A real meeting spins. This one returns instead, and is run again until it is over.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use allcomm_device::driver::has_reached;
use allcomm_device::kernel::{
    Board, Failure, Guard, MAX_LISTED, Meeting, MeetingHeader, SCRATCH_START, SHORT, Status,
};
use allcomm_reduce::{Stores, fold};
use allcomm_types::{ElementType, Op, Reduction};

use crate::memory::behind;

/// How long the other peers are given, once one is seen to differ, so that the report can list them all.
const STRAGGLERS: Duration = Duration::from_millis(100);

/// The set of no peers.
const NOBODY: u64 = 0;

/// The reduction that a kernel's argument names by numbers.
pub fn reduction_of(element: u32, op: u32) -> Reduction {
    Reduction::new(ElementType::ALL[element as usize], Op::ALL[op as usize]).unwrap()
}

/// Closes `board`, so that no more of its rank's kernels run. The first cause stands.
fn close(board: &mut Board, failure: u32, blamed: u64) {
    if board.failure == 0 {
        board.failure = failure;
        board.blamed = blamed;
    }
}

/// Whether a kernel with this `guard` may run.
///
/// # Safety
/// The guard's board is valid, if it has one, and nothing else is using it.
pub unsafe fn admits(guard: Guard) -> bool {
    // SAFETY: the address is null, or the caller keeps the board for this alone.
    let Some(board) = (unsafe { behind(guard.board).as_mut() }) else { return true };
    let holder = std::mem::replace(&mut board.holder, guard.call);
    if holder != 0 && holder != guard.call {
        close(board, Failure::Overlap as u32, NOBODY);
    }
    board.failure == 0
}

/// Runs a meeting, which `began` to wait at some time or has not yet. It returns whether the meeting is over, or else must
/// be run again.
///
/// # Safety
/// The boards, the status, the ticket's word and the payload's arrays are valid, and no other kernel is running.
pub unsafe fn run(meeting: &Meeting, began: &mut Option<Instant>) -> bool {
    // SAFETY: the caller keeps the status, whose fields are all atomics.
    let status = unsafe { &*meeting.status };
    let attempt = Attempt { meeting, status, rank: meeting.rank as usize };
    if meeting.quits {
        attempt.give_up(Failure::Aborted, NOBODY);
    }
    // SAFETY: the caller keeps the boards, and no other kernel is using them.
    if began.is_none() && unsafe { admits(meeting.guard) } && meeting.arrives {
        attempt.arrive();
    }
    if !meeting.waits {
        return true;
    }
    let waited = began.get_or_insert_with(Instant::now).elapsed();
    let missing = attempt.look_for_peers(waited);
    let has_failed = attempt.with_board(attempt.rank, |own| own.failure != 0);
    status.awaited.store(if has_failed { NOBODY } else { missing }, SeqCst);
    if !has_failed && missing != NOBODY {
        return false;
    }
    status.waits.fetch_add(1, SeqCst);
    if has_failed {
        attempt.report_failure();
        // It holds its stream until the host lets it go.
        if status.aborts.load(SeqCst) == 0 {
            return false;
        }
    } else {
        attempt.receive_payload();
    }
    attempt.finish();
    true
}

/// One run of a meeting. Only [`run`] makes one, so all the meeting's memory is valid, and no other kernel is running.
struct Attempt<'a> {
    meeting: &'a Meeting,
    status: &'a Status,
    rank: usize,
}

impl Attempt<'_> {
    fn with_board<T>(&self, rank: usize, body: impl FnOnce(&mut Board) -> T) -> T {
        // SAFETY: the caller of `run` keeps the boards for this kernel alone, and no `body` here uses a second one.
        body(unsafe { &mut *behind(self.meeting.boards[rank]) })
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        (0..MAX_LISTED).filter(|peer| self.meeting.peers >> peer & 1 == 1)
    }

    fn give_up(&self, failure: Failure, blamed: u64) {
        self.with_board(self.rank, |own| close(own, failure as u32, blamed));
    }

    /// Where `rank` puts its payload. A board is followed by two such places, which meetings with data use in turn.
    fn payload_of(&self, rank: usize) -> *mut u8 {
        let parity = self.with_board(self.rank, |own| own.short_calls as usize % 2);
        behind(self.meeting.boards[rank])
            .cast::<u8>()
            .wrapping_add(SCRATCH_START - 2 * SHORT + parity * SHORT)
    }

    /// Publishes this rank's payload, and writes its header and its count to each peer's board.
    fn arrive(&self) {
        let payload = self.meeting.payload;
        if payload.sent > 0 {
            // SAFETY: the caller of `run` keeps the source and the board, whose place has room for any payload.
            unsafe {
                behind(payload.src).copy_to(self.payload_of(self.rank), payload.sent as usize);
            }
        }
        for peer in self.peers() {
            let count = self.with_board(self.rank, |own| {
                own.met[peer] = own.met[peer].wrapping_add(1);
                own.met[peer]
            });
            self.with_board(peer, |theirs| {
                theirs.headers[self.rank][count as usize % 2] = self.meeting.header;
                theirs.arrived[self.rank] = count;
            });
        }
    }

    /// The header of `peer`, if it has arrived.
    fn header_of(&self, peer: usize) -> Option<MeetingHeader> {
        self.with_board(self.rank, |own| {
            let count = own.met[peer];
            has_reached(own.arrived[peer], count).then_some(own.headers[peer][count as usize % 2])
        })
    }

    /// Returns the peers that have yet to arrive. It gives up if one differs, if the host says so, or at the deadline.
    fn look_for_peers(&self, waited: Duration) -> u64 {
        let status = self.status;
        let mut missing = NOBODY;
        let mut differing = NOBODY;
        for peer in self.peers() {
            match self.header_of(peer) {
                None => missing |= 1 << peer,
                Some(theirs) if theirs != self.meeting.header => differing |= 1 << peer,
                Some(_) => {}
            }
        }
        let has_seen_enough = missing == NOBODY || waited > STRAGGLERS;
        if differing != NOBODY && has_seen_enough && status.failure.load(SeqCst) == 0 {
            for peer in self.peers() {
                if let Some(theirs) = self.header_of(peer) {
                    store_header(&status.headers[peer], theirs);
                }
            }
            status.compared.store(self.meeting.peers & !missing, SeqCst);
            self.give_up(Failure::Mismatch, differing);
        } else if missing != NOBODY && status.aborts.load(SeqCst) != 0 {
            self.give_up(Failure::Aborted, NOBODY);
        } else if missing != NOBODY && waited > Duration::from_nanos(self.meeting.timeout_ns) {
            self.give_up(Failure::Timeout, missing);
        }
        missing
    }

    /// Tells the host of this rank's failure, once. On one GPU it closes the other ranks' boards too.
    fn report_failure(&self) {
        let status = self.status;
        if status.failure.load(SeqCst) != 0 {
            return;
        }
        let failure = self.with_board(self.rank, |own| own.failure);
        let blamed = self.with_board(self.rank, |own| own.blamed);
        if self.meeting.shares_gpu {
            for peer in 0..self.meeting.size as usize {
                self.with_board(peer, |theirs| close(theirs, failure, blamed));
            }
        }
        store_header(&status.header, self.meeting.header);
        status.blamed.store(blamed, SeqCst);
        status.failure.store(failure, SeqCst);
    }

    /// Copies or folds this rank's block of each sender's payload.
    fn receive_payload(&self) {
        let payload = self.meeting.payload;
        let dst = behind(payload.dst);
        let block = payload.block as usize;
        let senders = payload.first_sender..payload.first_sender + payload.senders;
        let sources = senders.map(|sender| {
            self.payload_of(sender as usize).wrapping_add(payload.skip as usize).cast_const()
        });
        if !payload.folds {
            for (index, source) in sources.enumerate() {
                // SAFETY: the caller of `run` keeps the boards, and a destination with a block for each sender.
                unsafe { source.copy_to(dst.add(index * block), block) };
            }
        } else if payload.senders > 0 {
            let sources = Vec::from_iter(sources);
            let reduction = reduction_of(payload.element, payload.op);
            // SAFETY: the caller of `run` keeps the boards, and a destination of one block.
            unsafe { fold(reduction, sources.len(), &sources, dst, block, Stores::Cached) };
        }
    }

    /// Counts the meeting's payload, and writes the ticket if this is the call's last kernel.
    fn finish(&self) {
        let meeting = self.meeting;
        self.with_board(self.rank, |own| own.short_calls += u32::from(meeting.payload.is_present));
        if !meeting.ends_call {
            return;
        }
        self.with_board(self.rank, |own| own.holder = 0);
        if !meeting.ticket_word.is_null() {
            // SAFETY: the caller of `run` keeps the word, which is only ever used as an atomic.
            unsafe { AtomicU32::from_ptr(meeting.ticket_word) }.store(meeting.ticket, SeqCst);
        }
    }
}

fn store_header(words: &[AtomicU64], header: MeetingHeader) {
    for (word, value) in words.iter().zip(header) {
        word.store(value, SeqCst);
    }
}
