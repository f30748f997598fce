//! The barrier that lines the ranks up, the same for every contender.
//!
//! Ranks leave `MPI_Barrier` a good part of a small call's time apart, and that skew would count as
//! part of the call. So within a node each rank counts its arrivals in a shared cache line of its
//! own, and spins until all the others' counts have caught up. That is the same for every kind of
//! rank, so their times can be compared. Only between nodes does MPI help, or with no MPI the library.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{env, hint, io, ptr, slice, thread};

use allcomm::{Communicator, Result};

use crate::job::Job;
use crate::{error, output};

/// A waiting rank polls this many times before it starts to yield. That takes tens of microseconds,
/// against which the skew that a yield adds is small.
const SPINS: u32 = 1000;

/// The number of times that one rank has arrived. It takes two cache lines, because x86 fetches
/// lines in pairs.
#[repr(align(128))]
struct Arrivals(AtomicU64);

pub struct Barrier<'job> {
    job: &'job Job<'job>,
    /// There are none if the ranks of some node can't share a file, as those in separate containers can't.
    counts: Option<Counts>,
    local_rank: usize,
    between_nodes: BetweenNodes,
}

/// How the nodes wait for each other. With no counts, all ranks wait in this way.
enum BetweenNodes {
    OnlyOne,
    Mpi,
    /// This is a duplicate of the communicator that is timed, whose statistics it leaves alone. Its
    /// nodes all exchange messages at once, as MPI's do. The job's own barrier would release them in turn.
    Library(Communicator),
}

impl<'job> Barrier<'job> {
    /// All ranks call this together.
    pub fn new(job: &'job Job<'job>, world: &Communicator) -> Result<Self> {
        let neighbours = job.all_gather_in_node(job.rank);
        let local_rank = neighbours.partition_point(|&rank| rank < job.rank);
        let counts = Counts::share(job, local_rank, neighbours.len());
        if let Err(error) = &counts
            && job.rank == 0
        {
            output::complain(format_args!(
                "warning: the ranks start each call further apart than usual, which adds to the \
                 times of short calls, since they have no file in common ({error})"
            ));
        }
        let counts = counts.ok();
        let between_nodes = if counts.is_some() && neighbours.len() == job.ranks {
            BetweenNodes::OnlyOne
        } else if job.has_mpi() {
            BetweenNodes::Mpi
        } else {
            BetweenNodes::Library(world.duplicate()?)
        };
        Ok(Self { job, counts, local_rank, between_nodes })
    }

    /// Returns once every rank has called it.
    pub fn wait(&self) {
        match &self.between_nodes {
            BetweenNodes::OnlyOne => {}
            BetweenNodes::Mpi => self.job.barrier(),
            BetweenNodes::Library(comm) => {
                if let Err(error) = comm.barrier() {
                    self.job.abort(&error);
                }
            }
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
        let Some(counts) = &self.counts else { return };
        let arrivals = counts.as_slice();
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
                self.job.keep_moving();
                thread::yield_now();
            }
        }
    }
}

/// The [`Arrivals`] of this node's ranks, in a file that they have all mapped.
struct Counts {
    first: *mut Arrivals,
    len: usize,
}

impl Counts {
    /// All ranks call this together, with their place among the `local_ranks` of their node.
    fn share(job: &Job, local_rank: usize, local_ranks: usize) -> Result<Self> {
        let id = job.all_gather_in_node(fastrand::u128(..))[0];
        let path = folder_in_memory().join(format!("allcomm-bench-{id:x}"));
        let failed = |error| error::io(&format!("sharing {}", path.display()), error);
        let mut options = File::options();
        options.read(true).write(true).mode(0o600);

        let makes_it = local_rank == 0;
        let bytes = local_ranks * size_of::<Arrivals>();
        let mut made = Ok(());
        if makes_it {
            let file = options.clone().create_new(true).open(&path);
            made = file.and_then(|file| file.set_len(bytes as u64));
        }
        let counts = job.together(made.map_err(failed)).and_then(|()| {
            let mapped = options.open(&path).and_then(|file| Self::map(&file, local_ranks));
            job.together(mapped.map_err(failed))
        });
        if makes_it {
            // A file that could not be made has been reported above.
            let _ = fs::remove_file(&path);
        }
        counts
    }

    fn map(file: &File, len: usize) -> io::Result<Self> {
        let bytes = len * size_of::<Arrivals>();
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks the address, so no other memory is touched.
        let address = unsafe {
            libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { first: address.cast(), len })
    }

    fn as_slice(&self) -> &[Arrivals] {
        // SAFETY: the mapping starts on a page, has room for that many counts, and lasts as long as
        // `self`. The file began as zeros, and every rank only accesses it atomically.
        unsafe { slice::from_raw_parts(self.first, self.len) }
    }
}

impl Drop for Counts {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no slice of it outlives `self`.
        unsafe { libc::munmap(self.first.cast(), self.len * size_of::<Arrivals>()) };
    }
}

fn folder_in_memory() -> PathBuf {
    let usual = Path::new("/dev/shm");
    if usual.is_dir() { usual.into() } else { env::temp_dir() }
}
