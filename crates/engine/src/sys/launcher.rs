//! What the environment says of the MPI launcher that started this process.
//!
//! An MPI that can't talk to the launcher makes every rank a world of one and reports no error, and so would a build
//! with no MPI. Both must refuse to start instead.

use std::fmt;
use std::os::fd::RawFd;

use allcomm_types::{Error, ErrorKind, Result};

/// An environment variable, and the launcher that sets it.
#[derive(Clone, Copy)]
struct Sign {
    variable: &'static str,
    launcher: &'static str,
}

/// The variables with the number of ranks, of the launchers that are often run inside another's job.
const INNER_SIZES: [Sign; 5] = [
    Sign { variable: "OMPI_COMM_WORLD_SIZE", launcher: "Open MPI's mpirun" },
    PMI_SIZE,
    Sign { variable: "MV2_COMM_WORLD_SIZE", launcher: "MVAPICH's mpirun_rsh" },
    Sign { variable: "FLUX_JOB_SIZE", launcher: "Flux" },
    Sign { variable: "JSM_NAMESPACE_SIZE", launcher: "LSF's jsrun" },
];

const PMI_SIZE: Sign =
    Sign { variable: "PMI_SIZE", launcher: "a PMI launcher, such as mpiexec or srun --mpi=pmi2" };

/// Only `srun` sets this. A batch script, which has `SLURM_NTASKS`, is rightly one rank.
const SLURM_SIZE: Sign = Sign { variable: "SLURM_STEP_NUM_TASKS", launcher: "srun" };

/// The variables with this process's rank, of the launchers that may not give the number of ranks.
const RANKS: [Sign; 5] = [
    Sign { variable: "ALPS_APP_PE", launcher: "Cray's aprun" },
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

/// A rank's place in the job of a launcher that serves PMI on a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pmi {
    pub(crate) descriptor: RawFd,
    /// This is below the size.
    pub(crate) rank: usize,
    pub(crate) size: usize,
}

/// Reads a variable.
type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn from_environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn number_in(lookup: Lookup, variable: &str) -> Option<usize> {
    lookup(variable)?.trim().parse().ok()
}

/// Whether the PMI variables are those of an outer step, such as the shell from which `srun` has been run with another plugin.
fn is_pmi_stale(lookup: Lookup) -> bool {
    let is_of_other_step = || {
        let of_pmi = lookup("PMI_JOBID")?;
        let (job, step) = of_pmi.split_once('.')?;
        Some(job == lookup("SLURM_JOB_ID")? && step != lookup("SLURM_STEP_ID")?)
    };
    // MPICH's launcher starts its proxies as a step, and leaves `PMI_JOBID` as it is.
    lookup("MPI_LOCALNRANKS").is_none() && is_of_other_step() == Some(true)
}

impl Launcher {
    /// The innermost one, if there is any.
    pub fn detect() -> Option<Self> {
        Self::described_by(&from_environment)
    }

    fn described_by(lookup: Lookup) -> Option<Self> {
        let is_pmi_stale = is_pmi_stale(lookup);
        let number = |variable: &str| {
            number_in(lookup, variable).filter(|_| !(is_pmi_stale && variable.starts_with("PMI_")))
        };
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

    /// This rank's way to the others, if the launcher has given it a socket for PMI.
    pub fn pmi(&self) -> Option<Pmi> {
        self.pmi_in(&from_environment)
    }

    fn pmi_in(&self, lookup: Lookup) -> Option<Pmi> {
        let size = self.ranks().filter(|_| self.variable == PMI_SIZE.variable)?;
        let rank = number_in(lookup, "PMI_RANK").filter(|&rank| rank < size)?;
        let descriptor = number_in(lookup, "PMI_FD")?.try_into().ok()?;
        Some(Pmi { descriptor, rank, size })
    }

    /// Whether it says that all its ranks are on one node. Every rank gets the same answer.
    fn has_one_node(&self, lookup: Lookup) -> bool {
        let Some(ranks) = self.ranks() else { return false };
        let number = |variable| number_in(lookup, variable);
        let on_this_node = number("OMPI_COMM_WORLD_LOCAL_SIZE").or(number("MPI_LOCALNRANKS"));
        if let Some(on_this_node) = on_this_node {
            return on_this_node == ranks;
        }
        let is_step = number(SLURM_SIZE.variable) == Some(ranks);
        ranks == 1 || (is_step && number("SLURM_STEP_NUM_NODES") == Some(1))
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

/// Whether the job is known to be on one node, as it is with no launcher.
pub(crate) fn is_on_one_node() -> bool {
    Launcher::detect().is_none_or(|launcher| launcher.has_one_node(&from_environment))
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

    fn lookup(variables: &str) -> impl Fn(&str) -> Option<String> {
        move |name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        }
    }

    fn launcher(variables: &str) -> Option<Launcher> {
        Launcher::described_by(&lookup(variables))
    }

    #[test]
    fn the_pmi_of_an_outer_step_is_ignored() {
        let outer = "PMI_SIZE=1 PMI_RANK=0 PMI_JOBID=7.0 SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=4";
        for (inner, ranks) in [
            ("SLURM_STEP_ID=0", 1),
            ("SLURM_STEP_ID=1", 4),
            ("SLURM_STEP_ID=1 MPI_LOCALNRANKS=1", 1),
        ] {
            let found = launcher(&format!("{outer} {inner}")).unwrap();
            assert_eq!(found.ranks(), Some(ranks), "{inner}");
        }
    }

    #[test]
    fn only_the_innermost_launcher_is_asked_for_pmi() {
        let pmi = |variables| launcher(variables).unwrap().pmi_in(&lookup(variables));
        let expected = Pmi { descriptor: 9, rank: 1, size: 2 };
        assert_eq!(pmi("PMI_SIZE=2 PMI_RANK=1 PMI_FD=9"), Some(expected));
        assert_eq!(pmi("PMI_SIZE=2 PMI_RANK=1 PMI_FD=9 OMPI_COMM_WORLD_SIZE=2"), None);
        assert_eq!(pmi("PMI_SIZE=2 PMI_RANK=1 PMI_PORT=host:1"), None);
        assert_eq!(pmi("PMI_SIZE=2 PMI_RANK=2 PMI_FD=9"), None);
    }

    #[test]
    fn a_job_has_one_node_only_if_its_launcher_says_so() {
        let step = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1";
        for (variables, expected) in [
            ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", true),
            (&format!("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 {step}"), false),
            ("PMI_SIZE=4 MPI_LOCALNRANKS=4", true),
            ("PMI_SIZE=4", false),
            (step, true),
            ("SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2", false),
            ("PMIX_RANK=0", false),
        ] {
            let found = launcher(variables).unwrap();
            assert_eq!(found.has_one_node(&lookup(variables)), expected, "{variables}");
        }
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
            ("FLUX_JOB_SIZE=2 SLURM_STEP_NUM_TASKS=8", Some(Size::Exactly(2))),
            ("JSM_NAMESPACE_SIZE=6 PMIX_RANK=0", Some(Size::Exactly(6))),
            ("MV2_COMM_WORLD_SIZE=3", Some(Size::Exactly(3))),
            ("ALPS_APP_PE=0", Some(Size::Unknown)),
            ("ALPS_APP_PE=5", Some(Size::Several)),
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
