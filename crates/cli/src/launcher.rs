//! What the launcher's variables say of the job, for use before MPI has started.

use std::env;
use std::time::Duration;

use allcomm::Config;

/// For Open MPI, MPICH and Slurm: the variables with the number of ranks, and with this one's. The
/// first that is set counts, because an mpirun may itself run under srun.
const VARIABLES: [[&str; 2]; 3] = [
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    ["PMI_SIZE", "PMI_RANK"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
];

/// How long a rank with a bad command line waits for the others, which may have a good one.
const PATIENCE: Duration = Duration::from_secs(10);

fn number(name: &str) -> Option<usize> {
    env::var(name).ok()?.parse().ok()
}

/// This process's rank, if it is one of several.
pub fn rank() -> Option<usize> {
    let (size, rank) = VARIABLES.iter().find_map(|[size, rank]| number(size).zip(number(rank)))?;
    (size > 1).then_some(rank)
}

/// Whether this process is rank 0, or alone.
pub fn is_first() -> bool {
    rank().is_none_or(|rank| rank == 0)
}

/// The ranks on this node, or 1 if the launcher doesn't say.
pub fn local_ranks() -> usize {
    let names = ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
    names.into_iter().find_map(number).unwrap_or(1).max(1)
}

/// Calls `print` on rank 0, and on any rank whose `complaint` is not rank 0's.
///
/// A launcher ends the job at the first failing exit, so no rank returns before rank 0 has printed.
/// That takes MPI, which rank 0 starts only afterwards, in case it can't.
pub fn refuse_once(complaint: &str, print: impl Fn()) {
    if is_first() {
        print();
    }
    let Some(rank) = rank() else { return };
    let mut first = complaint.as_bytes().to_vec();
    let heard = allcomm::init_with(Config::new().timeout(PATIENCE))
        .and_then(|world| world.broadcast(&mut first, 0));
    if rank != 0 && (heard.is_err() || first != complaint.as_bytes()) {
        print();
    }
}
