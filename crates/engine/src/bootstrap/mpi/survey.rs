//! Finding out where the ranks of an MPI communicator are, and whether they have the same build.
//!
//! The two gathers here are the first that ranks send each other, so they have the same form in every build.

use std::sync::{Arc, OnceLock};

use allcomm_types::Result;
use bytemuck::{Pod, Zeroable};

use crate::bootstrap::start::Connected;
use crate::model::placement::{CpuMask, OtherContexts, Placement, cpu_mask, most_sharers};
use crate::model::protocol::{self, PROTOCOL};
use crate::model::settings::Settings;
use crate::model::topology::Topology;
use crate::progress::job::Job;
use crate::transport::comm::Comm;
use crate::transport::interface::Group;
use crate::transport::mpi::handle::Handle;
use crate::transport::mpi::port::MpiTransport;

/// A node's label is the rank of its first process, which takes this many bits.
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

/// What a rank tells the others on its node.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Neighbour {
    cpus: CpuMask,
    rank: u64,
}

/// What a rank tells all others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Whereabouts {
    pub world_rank: u32,
    /// The build's protocol is in the bits above the node's label.
    protocol_and_node: u32,
}

impl Whereabouts {
    /// A label that is equal for the ranks of one node.
    pub fn node(self) -> u32 {
        self.protocol_and_node % (1 << LABEL_BITS)
    }

    fn protocol(self) -> u8 {
        (self.protocol_and_node >> LABEL_BITS) as u8
    }
}

/// Where the ranks of an MPI communicator are.
pub(crate) struct Survey {
    pub ranks: Vec<Whereabouts>,
    /// This rank's number among all of the job's on its node, which chooses its GPU.
    local_rank: usize,
    /// The number of ranks that have a core in common with this one, itself included.
    sharers: usize,
}

impl Survey {
    /// Surveys the ranks of `comm`, which all call it together.
    pub fn of(comm: Handle, job: &Job) -> Result<Self> {
        let cpus = cpu_mask();
        let neighbours = comm.gather_on_node(Neighbour { cpus, rank: comm.rank()? as u64 })?;
        let node = neighbours[0].rank as u32;
        let own = Whereabouts {
            world_rank: job.rank as u32,
            protocol_and_node: u32::from(PROTOCOL) << LABEL_BITS | node,
        };
        let ranks = comm.all_gather(own)?;
        protocol::compare(ranks.iter().map(|rank| rank.protocol()))?;

        if ranks.len() == job.ranks {
            let is_before =
                |other: &&Whereabouts| other.node() == node && other.world_rank < own.world_rank;
            LOCAL_RANK.get_or_init(|| ranks.iter().filter(is_before).count());
        }
        let sharers = most_sharers(&cpus, neighbours.iter().map(|neighbour| &neighbour.cpus));
        Ok(Self { ranks, local_rank: local_rank(job), sharers })
    }

    /// Describes the group of the surveyed ranks at `indices`, which `port` connects, and in which this one is `rank`.
    pub fn connect(
        &self,
        port: MpiTransport,
        rank: usize,
        indices: impl Iterator<Item = usize> + Clone,
        settings: &Settings,
    ) -> Connected {
        let members = indices.map(|index| self.ranks[index]);
        let group = Group::root(rank, members.clone().map(|member| member.world_rank).collect());
        Connected {
            comm: Comm::new(group, Box::new(port), settings.limits),
            topology: Topology::new(rank, members.map(Whereabouts::node)),
            placement: Arc::new(Placement::new(
                self.local_rank,
                self.sharers,
                settings,
                OtherContexts::Warn,
            )),
        }
    }
}

/// This process's number on its node.
///
/// A group can't ask the ranks outside it, so it may have to ask the launcher. The last resort is the rank in the world,
/// which gives the same GPU where nodes are filled one after another.
fn local_rank(job: &Job) -> usize {
    let of_launcher = |name: &&str| std::env::var(name).ok()?.trim().parse().ok();
    let surveyed = LOCAL_RANK.get().copied();
    surveyed.or_else(|| LOCAL_RANK_VARIABLES.iter().find_map(of_launcher)).unwrap_or(job.rank)
}
