//! What the environment says of the MPI launcher that started this process.
//!
//! An MPI that can't talk to the launcher makes every rank a world of one and reports no error, and so would a build
//! with no MPI. Both must refuse to start instead.

use std::fmt;

use allcomm_types::{Error, ErrorKind, Result};

/// An environment variable, and the launcher that sets it.
#[derive(Clone, Copy)]
struct Sign {
    variable: &'static str,
    launcher: &'static str,
}

/// The variables with the number of ranks, of the launchers that are often run inside another's job.
const INNER_SIZES: [Sign; 2] = [
    Sign { variable: "OMPI_COMM_WORLD_SIZE", launcher: "Open MPI's mpirun" },
    Sign { variable: "PMI_SIZE", launcher: "a PMI launcher, such as MPICH's mpiexec" },
];

const SLURM_SIZE: Sign = Sign { variable: "SLURM_STEP_NUM_TASKS", launcher: "srun" };

/// The variables with this process's rank, of the launchers that may not give the number of ranks.
const RANKS: [Sign; 4] = [
    Sign { variable: "PALS_RANKID", launcher: "the mpiexec of PALS" },
    Sign { variable: "PMIX_RANK", launcher: "a PMIx launcher" },
    Sign { variable: "PMI_RANK", launcher: "a PMI launcher" },
    Sign { variable: "PMI_ID", launcher: "a PMI launcher" },
];

/// The number of ranks on this node.
const PALS_LOCAL_SIZE: Sign = Sign { variable: "PALS_LOCAL_SIZE", launcher: "the mpiexec of PALS" };

/// How many ranks a launcher has started, as far as its variables tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Size {
    Exactly(usize),
    Several,
    /// This is rank 0, and there may be others.
    Unknown,
}

/// The MPI launcher that started this process, or one of its ancestors.
#[derive(Clone, Copy, Debug)]
pub struct Launcher {
    variable: &'static str,
    name: &'static str,
    size: Size,
}

impl Launcher {
    /// The innermost one, if there is any.
    pub fn detect() -> Option<Self> {
        Self::described_by(|name| std::env::var(name).ok())
    }

    fn described_by(lookup: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |variable| lookup(variable)?.trim().parse::<usize>().ok();
        let counted = |Sign { variable, launcher: name }| {
            let size = Size::Exactly(number(variable)?);
            Some(Self { variable, name, size })
        };
        let at_least = |least: usize, size, Sign { variable, launcher: name }| {
            let is_enough = number(variable)? >= least;
            is_enough.then_some(Self { variable, name, size })
        };
        let slurm = counted(SLURM_SIZE);
        let inner = INNER_SIZES.into_iter().find_map(counted);
        // A step of one task may be the shell in which another launcher was run.
        inner
            .or(slurm.filter(|slurm| slurm.size != Size::Exactly(1)))
            .or_else(|| RANKS.into_iter().find_map(|rank| at_least(1, Size::Several, rank)))
            .or_else(|| at_least(2, Size::Several, PALS_LOCAL_SIZE))
            .or(slurm)
            .or_else(|| RANKS.into_iter().find_map(|rank| at_least(0, Size::Unknown, rank)))
    }

    /// The number of ranks that it has started, if it says.
    pub fn ranks(&self) -> Option<usize> {
        match self.size {
            Size::Exactly(ranks) => Some(ranks),
            Size::Several | Size::Unknown => None,
        }
    }

    /// Refuses the world of one that `library` has made, unless that is all that was launched.
    fn check_lone_rank(&self, library: &str, has_client: impl FnOnce() -> bool) -> Result<()> {
        let started = match self.size {
            Size::Exactly(..=1) => return Ok(()),
            Size::Unknown if has_client() => return Ok(()),
            Size::Exactly(ranks) => format!("{ranks} ranks"),
            Size::Several => "several ranks".into(),
            Size::Unknown => "a job".into(),
        };
        let Self { variable, name, .. } = self;
        let message = format!(
            "{name} started {started} ({variable}), but this program's MPI, {library}, sees only one \
             rank; use that MPI's own launcher, choose its interface with srun --mpi= (see srun --mpi=list), \
             or rebuild against the launcher's MPI. To run each process as one rank on purpose, unset {variable}"
        );
        Err(Error::new(ErrorKind::Mpi, message))
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} is set)", self.name, self.variable)
    }
}

/// Whether a library is loaded through which MPI could have asked PALS or PMIx for the number of ranks.
fn has_client_library() -> bool {
    let Ok(mappings) = std::fs::read_to_string("/proc/self/maps") else { return true };
    let is_client =
        |file: &str| ["libpmi", "libpals", "mca_pmix"].iter().any(|name| file.starts_with(name));
    mappings.lines().filter_map(|line| line.rsplit('/').next()).any(is_client)
}

/// Refuses an MPI `library` whose world, of so many `ranks`, is not the launcher's.
#[cfg_attr(not(feature = "mpi"), expect(dead_code))]
pub(crate) fn check(ranks: usize, library: &str) -> Result<()> {
    match Launcher::detect() {
        Some(launcher) if ranks == 1 => launcher.check_lone_rank(library, has_client_library),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launcher(variables: &str) -> Option<Launcher> {
        Launcher::described_by(|name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn the_innermost_launcher_gives_the_size() {
        for (variables, size) in [
            ("SLURM_NTASKS=8", None),
            ("PMI_SIZE=4 PMI_RANK=0", Some(Size::Exactly(4))),
            ("OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 SLURM_STEP_NUM_TASKS=8", Some(Size::Exactly(1))),
            ("SLURM_STEP_NUM_TASKS=8 PMIX_RANK=3", Some(Size::Exactly(8))),
            ("SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0", Some(Size::Exactly(1))),
            ("SLURM_STEP_NUM_TASKS=1 PMIX_RANK=3", Some(Size::Several)),
            ("PALS_RANKID=2", Some(Size::Several)),
            ("PALS_RANKID=0 PALS_LOCAL_SIZE=4", Some(Size::Several)),
            ("PALS_RANKID=0 PALS_LOCAL_SIZE=1", Some(Size::Unknown)),
            ("PMIX_RANK=0", Some(Size::Unknown)),
        ] {
            assert_eq!(launcher(variables).map(|found| found.size), size, "{variables}");
        }
    }

    #[test]
    fn a_world_of_one_is_refused_unless_the_launcher_started_only_one() {
        for (variables, has_client, is_accepted) in [
            ("PMI_SIZE=1", false, true),
            ("PMI_SIZE=4", true, false),
            ("PMIX_RANK=1", true, false),
            ("PMIX_RANK=0", true, true),
            ("PMIX_RANK=0", false, false),
        ] {
            let outcome = launcher(variables).unwrap().check_lone_rank("MPI", || has_client);
            assert_eq!(outcome.is_ok(), is_accepted, "{variables}");
        }
    }
}
