//! The protocol of `meet.cuh`, for threads that share one simulated GPU, whose kernels run one at a time.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use allcomm_device::driver::has_reached;
use allcomm_device::kernel::{BOARD, Board, Failure, Guard, MAX_LISTED, Meeting, SHORT};
use allcomm_reduce::Stores;
use allcomm_types::{ElementType, Op, Reduction};

use crate::memory::behind;

const STRAGGLERS: Duration = Duration::from_millis(100);

fn close(board: &mut Board, failure: u32, blamed: u64) {
    if board.failure == 0 {
        board.failure = failure;
        board.blamed = blamed;
    }
}

/// Whether a kernel may run.
///
/// # Safety
/// Its board is valid, if it has one.
pub unsafe fn admits(guard: Guard) -> bool {
    // SAFETY: the caller's promise.
    let Some(board) = (unsafe { behind(guard.board).as_mut() }) else { return true };
    if ![0, guard.call].contains(&std::mem::replace(&mut board.holder, guard.call)) {
        close(board, Failure::Overlap as u32, 0);
    }
    board.failure == 0
}

/// Returns whether it is over, or else must be run again.
///
/// # Safety
/// Its memory is valid.
pub unsafe fn run(meeting: &Meeting, began: &mut Option<Instant>) -> bool {
    let rank = meeting.rank as usize;
    let payload = meeting.payload;
    let peers = || (0..MAX_LISTED).filter(|peer| meeting.peers >> peer & 1 == 1);
    let set = |test: &dyn Fn(usize) -> bool| {
        peers().filter(|&peer| test(peer)).map(|peer| 1 << peer).sum::<u64>()
    };
    // SAFETY: the caller's promise. No reference to a board outlives the next use of that board.
    unsafe {
        let board = |rank: usize| &mut *behind(meeting.boards[rank]);
        let status = &*meeting.status;
        let half = BOARD - 2 * SHORT + board(rank).shorts as usize % 2 * SHORT;
        let data = |rank: usize| behind(meeting.boards[rank]).cast::<u8>().add(half);
        meeting.quits.then(|| close(board(rank), Failure::Aborted as u32, 0));
        if began.is_none() && admits(meeting.guard) && meeting.arrives {
            (payload.sent > 0)
                .then(|| behind(payload.src).copy_to(data(rank), payload.sent as usize));
            for peer in peers() {
                let count = board(rank).met[peer].wrapping_add(1);
                board(peer).headers[rank][count as usize % 2] = meeting.header;
                board(peer).arrived[rank] = count;
                board(rank).met[peer] = count;
            }
        }
        if !meeting.waits {
            return true;
        }
        let began = *began.get_or_insert_with(Instant::now);
        let header = |peer: usize| {
            let own = board(rank);
            has_reached(own.arrived[peer], own.met[peer])
                .then(|| own.headers[peer][own.met[peer] as usize % 2])
        };
        let missing = set(&|peer| header(peer).is_none());
        let odd = set(&|peer| header(peer).is_some_and(|theirs| theirs != meeting.header));
        if odd != 0
            && (missing == 0 || began.elapsed() > STRAGGLERS)
            && status.failure.load(SeqCst) == 0
        {
            for (peer, theirs) in peers().filter_map(|peer| Some((peer, header(peer)?))) {
                status.headers[peer]
                    .iter()
                    .zip(theirs)
                    .for_each(|(word, value)| word.store(value, SeqCst));
            }
            status.compared.store(meeting.peers & !missing, SeqCst);
            close(board(rank), Failure::Mismatch as u32, odd);
        } else if missing != 0 && status.aborts.load(SeqCst) != 0 {
            close(board(rank), Failure::Aborted as u32, 0);
        } else if missing != 0 && began.elapsed() > Duration::from_nanos(meeting.timeout_ns) {
            close(board(rank), Failure::Timeout as u32, missing);
        }
        let failure = board(rank).failure;
        let blamed = board(rank).blamed;
        status.awaited.store(if failure == 0 { missing } else { 0 }, SeqCst);
        if failure == 0 && missing != 0 {
            return false;
        }
        status.waits.fetch_add(1, SeqCst);
        let source =
            |index: u32| data((payload.first_sender + index) as usize).add(payload.skip as usize);
        let dst = behind(payload.dst);
        let block = payload.block as usize;
        if failure != 0 && status.failure.load(SeqCst) == 0 {
            (0..meeting.size as usize)
                .filter(|_| meeting.shares_gpu)
                .for_each(|peer| close(board(peer), failure, blamed));
            status
                .header
                .iter()
                .zip(meeting.header)
                .for_each(|(word, value)| word.store(value, SeqCst));
            status.blamed.store(blamed, SeqCst);
            status.failure.store(failure, SeqCst);
        } else if failure == 0 && !payload.folds {
            (0..payload.senders)
                .for_each(|index| source(index).copy_to(dst.add(index as usize * block), block));
        } else if failure == 0 && payload.senders > 0 {
            let sources =
                Vec::from_iter((0..payload.senders).map(|index| source(index).cast_const()));
            let reduction = Reduction::new(
                ElementType::ALL[payload.element as usize],
                Op::ALL[payload.op as usize],
            );
            allcomm_reduce::fold(
                reduction.unwrap(),
                sources.len(),
                &sources,
                dst,
                block,
                Stores::Cached,
            );
        }
        if failure != 0 && status.aborts.load(SeqCst) == 0 {
            // It holds its stream until the host lets it go.
            return false;
        }
        board(rank).shorts += u32::from(payload.is_present);
        if meeting.ends_call {
            board(rank).holder = 0;
            (!meeting.done.is_null())
                .then(|| AtomicU32::from_ptr(meeting.done).store(meeting.ticket, SeqCst));
        }
    }
    true
}
