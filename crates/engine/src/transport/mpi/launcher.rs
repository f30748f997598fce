//! Noticing that another MPI's launcher started the program, which silently makes every rank a
//! world of one.

use allcomm_types::{Error, ErrorKind, Result};

/// The variables in which launchers give the number of ranks.
const LAUNCHERS: [(&str, &str); 3] = [
    ("OMPI_COMM_WORLD_SIZE", "Open MPI's mpirun"),
    ("PMI_SIZE", "a PMI launcher, such as MPICH's mpiexec,"),
    ("SLURM_STEP_NUM_TASKS", "srun"),
];

pub(super) fn check(
    ranks: usize,
    library: &str,
    lookup: impl Fn(&str) -> Option<String>,
) -> Result<()> {
    // The first is the innermost: an mpirun may itself run under srun.
    let found = LAUNCHERS
        .iter()
        .find_map(|(name, who)| Some((name, who, lookup(name)?.parse::<usize>().ok()?)));
    match found {
        Some((name, who, started @ 2..)) if ranks == 1 => Err(Error::new(
            ErrorKind::Mpi,
            format!(
                "{who} started {started} ranks ({name}), but this program's MPI, {library}, sees only \
                 one; use that MPI's own launcher, choose its interface with srun --mpi= (see srun --mpi=list), \
                 or rebuild against the launcher's MPI. To run each process as one rank on purpose, unset {name}"
            ),
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_world_of_one_under_a_larger_launch_is_refused() {
        let accepts = |ranks, set: &[(&str, &str)]| {
            check(ranks, "MPI", |name| {
                set.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
            })
            .is_ok()
        };
        assert!(accepts(1, &[]));
        assert!(accepts(4, &[("PMI_SIZE", "4")]));
        assert!(accepts(1, &[("OMPI_COMM_WORLD_SIZE", "1"), ("SLURM_STEP_NUM_TASKS", "8")]));
        assert!(!accepts(1, &[("PMI_SIZE", "4")]));
        assert!(!accepts(1, &[("SLURM_STEP_NUM_TASKS", "8")]));
    }
}
