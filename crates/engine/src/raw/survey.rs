//! Finding out where the ranks of an MPI communicator are, and whether they have the same build.
//!
//! The two gathers here are the first that ranks send each other, so they have the same form in every build.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use allcomm_types::Result;

use crate::model::placement::{Placement, cpu_mask, sharers};
use crate::model::protocol::{self, PROTOCOL};
use crate::model::settings::Settings;
use crate::model::topology::Topology;
use crate::progress::job::Job;
use crate::progress::member::Member;
use crate::transport::comm::{Carrier, Comm};
use crate::transport::mpi::handle::Handle;
use crate::transport::mpi::port::Port;

/// The words of a CPU mask.
const MASK: usize = 16;

/// A node's label is the rank of its first, which takes this many bits. The protocol has the rest of the word.
const LABEL_BITS: u32 = 24;

/// Where launchers put a process's number on its node. Slurm's is last, as under `mpirun` it is that of a daemon.
const LOCAL_RANK_VARIABLES: [&str; 5] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
];

/// This process's number on its node, once a communicator of all the job's ranks has shown it.
static LOCAL_RANK: OnceLock<usize> = OnceLock::new();

/// The most ranks that any communicator has had on this process's cores. They are there for a smaller one too.
static SHARERS: AtomicUsize = AtomicUsize::new(0);

/// Where the ranks of an MPI communicator are.
pub(super) struct Survey {
    /// Each rank's number in the world, and a label for its node.
    pub ranks: Vec<[u32; 2]>,
    /// This rank's number among all of the job's on its node, which chooses its GPU.
    local_rank: usize,
    /// The ranks that have a core in common with this one, itself included.
    sharers: usize,
}

impl Survey {
    /// Collective.
    pub fn of(comm: Handle, job: &Job) -> Result<Self> {
        let (rank, size) = comm.place()?;
        let mask = cpu_mask();
        let mut mask_and_rank = [rank as u64; MASK + 1];
        mask_and_rank[..MASK].copy_from_slice(&mask);
        let node = comm.gather_on_node(mask_and_rank)?;
        let label = node[0][MASK] as u32;
        let own = [job.rank as u32, u32::from(PROTOCOL) << LABEL_BITS | label];
        let mut ranks = comm.all_gather(own)?;
        protocol::compare(ranks.iter().map(|[_, word]| (word >> LABEL_BITS) as u8))?;
        ranks.iter_mut().for_each(|[_, word]| *word %= 1 << LABEL_BITS);

        if size == job.ranks {
            let is_before = |&&[other, node]: &&[u32; 2]| node == label && other < own[0];
            LOCAL_RANK.get_or_init(|| ranks.iter().filter(is_before).count());
        }
        let found = sharers(&mask, node.iter().map(|other| &other[..MASK]));
        let sharers = SHARERS.fetch_max(found, Relaxed).max(found);
        Ok(Self { ranks, local_rank: local_rank(job), sharers })
    }

    /// The membership of the surveyed ranks at `indices`, among which this one is `rank`.
    pub fn member(
        &self,
        job: Arc<Job>,
        (port, rank): (Port, usize),
        indices: impl Iterator<Item = usize> + Clone,
        settings: Settings,
    ) -> Member {
        let column = |column: usize| indices.clone().map(move |index| self.ranks[index][column]);
        let comm = Comm::new(Carrier::Mpi(port), rank, column(0).collect(), settings.limits);
        let placement = Placement::new(self.local_rank, self.sharers, &settings, true);
        Member::new(
            job,
            comm,
            Arc::new(settings),
            Arc::new(Topology::new(rank, column(1))),
            Arc::new(placement),
        )
    }
}

/// A group can't ask the ranks outside it, so it may have to ask the launcher. The last resort is the rank in the world,
/// which gives the same GPU where nodes are filled one after another.
fn local_rank(job: &Job) -> usize {
    let of_launcher = |name: &&str| std::env::var(name).ok()?.trim().parse().ok();
    let surveyed = LOCAL_RANK.get().copied();
    surveyed.or_else(|| LOCAL_RANK_VARIABLES.iter().find_map(of_launcher)).unwrap_or(job.rank)
}
