//! What the launcher's variables say of the job, for use before the ranks have met.

use std::env;
use std::time::Duration;

use allcomm::Config;
use allcomm_engine::raw::Launch;

/// The names of the variables in which an MPI's launcher gives the number of ranks, and this one's rank.
struct Variables {
    size: &'static str,
    rank: &'static str,
}

/// These are Open MPI's, MPICH's and Slurm's. The first that are set count, because an mpirun may
/// itself run under srun.
const MPI_LAUNCHERS: [Variables; 3] = [
    Variables { size: "OMPI_COMM_WORLD_SIZE", rank: "OMPI_COMM_WORLD_RANK" },
    Variables { size: "PMI_SIZE", rank: "PMI_RANK" },
    Variables { size: "SLURM_STEP_NUM_TASKS", rank: "SLURM_PROCID" },
];

/// A rank with a bad command line waits this long for the others, which may have a good one.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(10);

fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.parse().ok()
}

/// Returns this process's rank, if it is one of several.
pub fn rank() -> Option<usize> {
    if let Ok(Launch::Store(launched)) = Launch::detect() {
        return if launched.size > 1 { Some(launched.rank) } else { None };
    }
    for variables in MPI_LAUNCHERS {
        if let Some(size) = number(variables.size)
            && let Some(rank) = number(variables.rank)
        {
            return if size > 1 { Some(rank) } else { None };
        }
    }
    None
}

/// Tells whether this process is rank 0, or alone.
pub fn is_first() -> bool {
    rank().is_none_or(|rank| rank == 0)
}

/// Returns the number of ranks on this node, or 1 if the launcher doesn't say.
pub fn local_ranks() -> usize {
    let names: &[&str] = match Launch::detect() {
        Ok(Launch::Store(_)) => &["LOCAL_WORLD_SIZE"],
        _ => &["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"],
    };
    names.iter().copied().find_map(number).unwrap_or(1).max(1)
}

/// Calls `print` on rank 0, and on any rank whose `complaint` is not rank 0's.
///
/// A launcher ends the job at the first failing exit, so no rank returns before rank 0 has printed.
/// That takes a communicator, which rank 0 makes only afterwards, in case it can't.
pub fn refuse_once(complaint: &str, print: impl Fn()) {
    if is_first() {
        print();
    }
    let Some(rank) = rank() else { return };
    let mut first_complaint = complaint.as_bytes().to_vec();
    let broadcast = allcomm::init_with(Config::new().timeout(REFUSAL_TIMEOUT))
        .and_then(|world| world.broadcast(&mut first_complaint, 0));
    let is_same_as_first = broadcast.is_ok() && first_complaint == complaint.as_bytes();
    if rank != 0 && !is_same_as_first {
        print();
    }
}
