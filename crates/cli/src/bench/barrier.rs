//! The barrier that lines the ranks up, the same for every contender.
//!
//! Ranks leave `MPI_Barrier` a good part of a small call's time apart, and that skew would count as
//! part of the call. So within a node each rank counts its arrivals in a shared cache line of its
//! own, and spins until all the others' counts have caught up. Only between nodes does MPI help.
//! Threads and processes differ only in where the counts are kept, so their times can be compared.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{hint, mem, ptr, slice, thread};

use mpi::ffi;

use crate::job::{self, Job};
use crate::meeting::Meeting;

/// A waiting rank polls this many times before it starts to yield. That takes tens of microseconds,
/// against which the skew that a yield adds is small.
const SPINS: u32 = 1000;

/// The number of times that one rank has arrived. It takes two cache lines, because x86 fetches
/// lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Arrivals(AtomicU64);

pub struct Barrier<'job> {
    counts: Counts<'job>,
    local_rank: usize,
    spans_nodes: bool,
}

/// The `arrivals` of this node's ranks, in an MPI window for processes and on the heap for threads.
enum Counts<'job> {
    Window { arrivals: &'job [Arrivals], node: ffi::MPI_Comm, window: ffi::MPI_Win },
    Heap { arrivals: Arc<Vec<Arrivals>>, meeting: &'job Meeting },
}

impl<'job> Barrier<'job> {
    /// All ranks call this together.
    pub fn new(job: &'job Job<'job>) -> Self {
        match job.meeting() {
            Some(meeting) => Self::of_threads(job, meeting),
            None => Self::of_processes(job),
        }
    }

    fn of_threads(job: &Job, meeting: &'job Meeting) -> Self {
        // Rank 0 makes the counts for all.
        let len = if job.rank == 0 { job.ranks } else { 0 };
        let offered = Vec::from_iter((0..len).map(|_| Arrivals::default()));
        let arrivals = meeting.all_gather(job.rank, job.ranks, offered).swap_remove(0);
        let counts = Counts::Heap { arrivals, meeting };
        Self { counts, local_rank: job.rank, spans_nodes: false }
    }

    fn of_processes(job: &'job Job<'job>) -> Self {
        // SAFETY: a job of processes has MPI running.
        let node = unsafe { job::split_by_node() };
        let mut local_rank = 0;
        let mut local_ranks = 0;
        // SAFETY: `node` is live, and both outputs can be written.
        unsafe {
            ffi::MPI_Comm_rank(node, &mut local_rank);
            ffi::MPI_Comm_size(node, &mut local_ranks);
        }
        let local_rank = local_rank as usize;
        let local_ranks = local_ranks as usize;

        // The node's first rank allocates the counts for all, and a spare slot for their alignment.
        let slots = if local_rank == 0 { local_ranks + 1 } else { 0 };
        let mut bytes = (slots * size_of::<Arrivals>()) as ffi::MPI_Aint;
        let mut unit = 0;
        let mut base = ptr::null_mut::<u8>();
        // SAFETY: `node` is live, zero bits are a valid handle to overwrite, and every output can
        // be written.
        let window = unsafe {
            let mut window = mem::zeroed();
            let info = ffi::RSMPI_INFO_NULL;
            ffi::MPI_Win_allocate_shared(bytes, 1, info, node, (&raw mut base).cast(), &mut window);
            ffi::MPI_Win_shared_query(window, 0, &mut bytes, &mut unit, (&raw mut base).cast());
            window
        };
        // SAFETY: the spare slot leaves room for the alignment, which comes out the same on all
        // ranks because mappings start on a page. Each rank initialises its own count before the
        // barrier. After that the counts are only accessed atomically, and they live until `free`.
        let arrivals = unsafe {
            let first = base.add(base.align_offset(align_of::<Arrivals>())).cast::<Arrivals>();
            first.add(local_rank).write(Arrivals::default());
            ffi::MPI_Barrier(node);
            slice::from_raw_parts(first, local_ranks)
        };
        let counts = Counts::Window { arrivals, node, window };
        Self { counts, local_rank, spans_nodes: local_ranks < job.ranks }
    }

    /// Returns once every rank has called it.
    pub fn wait(&self) {
        if self.spans_nodes {
            // SAFETY: only processes span nodes, and for them MPI is running.
            unsafe { ffi::MPI_Barrier(ffi::RSMPI_COMM_WORLD) };
        }
        self.wait_for_node();
    }

    /// Waits as [`wait`](Self::wait) does, and has the ranks leave as close together as they can:
    /// they reach the second round at nearly the same time, so none is in the middle of a yield when it ends.
    pub fn line_up(&self) {
        self.wait();
        self.wait_for_node();
    }

    fn wait_for_node(&self) {
        let arrivals = match &self.counts {
            Counts::Window { arrivals, .. } => *arrivals,
            Counts::Heap { arrivals, .. } => arrivals,
        };
        let mine = &arrivals[self.local_rank].0;
        let round = mine.load(Relaxed) + 1;
        mine.store(round, Release);
        let mut spins = 0;
        // Counting lets the cache misses overlap, so the ranks leave closer together.
        while arrivals.iter().filter(|theirs| theirs.0.load(Acquire) < round).count() > 0 {
            if spins < SPINS {
                spins += 1;
                hint::spin_loop();
            } else {
                match self.counts {
                    Counts::Window { node, .. } => Self::drive_mpi(node),
                    Counts::Heap { meeting, .. } => meeting.leave_if_aborted(),
                }
                thread::yield_now();
            }
        }
    }

    /// Lets MPI make progress. A rank that is still in an MPI call may need a message that this one has only queued.
    fn drive_mpi(node: ffi::MPI_Comm) {
        let mut found: c_int = 0;
        // SAFETY: the communicator is live, and `found` can be written.
        unsafe {
            let source = ffi::RSMPI_ANY_SOURCE;
            let tag = ffi::RSMPI_ANY_TAG;
            ffi::MPI_Iprobe(source, tag, node, &mut found, ffi::RSMPI_STATUS_IGNORE);
        }
    }

    /// Frees the window. That is collective, which is why it is not a `Drop`.
    pub fn free(self) {
        let Counts::Window { mut node, mut window, .. } = self.counts else { return };
        // SAFETY: both are live, and nothing reads the window again.
        unsafe {
            ffi::MPI_Win_free(&mut window);
            ffi::MPI_Comm_free(&mut node);
        }
    }
}
