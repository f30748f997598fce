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

use crate::job::Job;
use crate::meeting::Meeting;

/// Polls before a waiting rank starts to yield: tens of microseconds, against which the skew that a
/// yield adds is small.
const SPINS: u32 = 1000;

/// Two cache lines wide, because x86 fetches lines in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Arrivals(AtomicU64);

pub struct Barrier<'job> {
    counts: Counts<'job>,
    local_rank: usize,
    spans_nodes: bool,
}

/// Where the `arrivals` are, one for each rank of this node.
enum Counts<'job> {
    Window { arrivals: &'job [Arrivals], node: ffi::MPI_Comm, window: ffi::MPI_Win },
    Heap { arrivals: Arc<Vec<Arrivals>>, meeting: &'job Meeting },
}

impl<'job> Barrier<'job> {
    /// Collective.
    pub fn new(job: &'job Job<'job>) -> Self {
        let Some(meeting) = job.meeting() else { return Self::of_processes(job) };
        let len = if job.rank == 0 { job.ranks } else { 0 };
        let mine = Vec::from_iter((0..len).map(|_| Arrivals::default()));
        let arrivals = meeting.all_gather(job.rank, job.ranks, mine).swap_remove(0);
        Self {
            counts: Counts::Heap { arrivals, meeting },
            local_rank: job.rank,
            spans_nodes: false,
        }
    }

    fn of_processes(job: &'job Job<'job>) -> Self {
        let mut rank = 0;
        let mut ranks = 0;
        let mut unit = 0;
        let mut base = ptr::null_mut::<u8>();
        // SAFETY: MPI is running, zero bits are a valid handle to overwrite, and every output can be
        // written. The window has a spare slot for alignment, which comes out the same on all ranks
        // because mappings start on a page. It is only accessed atomically, and lives until `free`.
        unsafe {
            let world = ffi::RSMPI_COMM_WORLD;
            let info = ffi::RSMPI_INFO_NULL;
            let mut node = mem::zeroed();
            let mut window = mem::zeroed();
            ffi::MPI_Comm_split_type(world, ffi::RSMPI_COMM_TYPE_SHARED, 0, info, &mut node);
            ffi::MPI_Comm_rank(node, &mut rank);
            ffi::MPI_Comm_size(node, &mut ranks);
            let local_rank = rank as usize;
            let ranks = ranks as usize;

            let slots = if local_rank == 0 { ranks + 1 } else { 0 };
            let mut bytes = (slots * size_of::<Arrivals>()) as ffi::MPI_Aint;
            ffi::MPI_Win_allocate_shared(bytes, 1, info, node, (&raw mut base).cast(), &mut window);
            ffi::MPI_Win_shared_query(window, 0, &mut bytes, &mut unit, (&raw mut base).cast());
            let first = base.add(base.align_offset(align_of::<Arrivals>())).cast::<Arrivals>();
            first.add(local_rank).write(Arrivals::default());
            ffi::MPI_Barrier(node);

            let arrivals = slice::from_raw_parts(first, ranks);
            let counts = Counts::Window { arrivals, node, window };
            Self { counts, local_rank, spans_nodes: ranks < job.ranks }
        }
    }

    /// Returns once every rank has called it.
    pub fn wait(&self) {
        if self.spans_nodes {
            // SAFETY: MPI is running.
            unsafe { ffi::MPI_Barrier(ffi::RSMPI_COMM_WORLD) };
        }
        self.wait_for_node();
    }

    /// [`wait`](Self::wait), with the ranks leaving as close together as they can: they reach the
    /// second round at nearly the same time, so none is in the middle of a yield when it ends.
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
                    Counts::Heap { meeting, .. } => meeting.leave_if_adjourned(),
                }
                thread::yield_now();
            }
        }
    }

    /// A rank that is still in an MPI call may need a message that this one has only queued.
    fn drive_mpi(node: ffi::MPI_Comm) {
        let mut found: c_int = 0;
        // SAFETY: the communicator is live, and `found` can be written.
        unsafe {
            let source = ffi::RSMPI_ANY_SOURCE;
            let tag = ffi::RSMPI_ANY_TAG;
            ffi::MPI_Iprobe(source, tag, node, &mut found, ffi::RSMPI_STATUS_IGNORE);
        }
    }

    /// Collective, which is why it is not a `Drop`.
    pub fn free(self) {
        let Counts::Window { mut node, mut window, .. } = self.counts else { return };
        // SAFETY: both are live, and nothing reads the window again.
        unsafe {
            ffi::MPI_Win_free(&mut window);
            ffi::MPI_Comm_free(&mut node);
        }
    }
}
