//! Which launcher has started this process, and the first communicator under each.

use std::panic::Location;
use std::sync::Arc;

use allcomm_net::store::STORE_VARIABLE;
use allcomm_types::{Error, Result};

use super::pairing::InitCall;
use super::sockets::listener::Listener;
use super::sockets::process_exit;
use super::sockets::reach::Reach;
use super::stores::launched::{Launched, StoreKind};
use crate::engine::communicator::Communicator;
use crate::model::collective::Collective;
use crate::model::config::Config;
use crate::model::variables::environment;
use crate::sys::launcher::{Launcher, Pmi};

/// `allcomm run` takes these from its ranks. So beside its own they mean that a rank has run `mpirun` or `srun`.
const INNER_LAUNCHERS: [&str; 4] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK", "SLURM_STEP_NUM_TASKS"];

/// A launcher sets one of these if MPI can learn its rank from it. `srun --mpi=none` sets none.
const PMI_VARIABLES: [&str; 5] =
    ["OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID"];

/// The innermost launcher. Under `srun torchrun`, say, every worker inherits srun's variables, but it is torchrun that srun
/// takes for its rank.
#[derive(Clone, Copy, Debug)]
pub enum Launch {
    /// There is none.
    Alone,
    /// It is one that MPI can talk to, or should be able to.
    Mpi(Launcher),
    /// The ranks meet in a key-value store.
    Store(Launched),
}

impl Launch {
    /// Reads the environment.
    pub fn detect() -> Result<Self> {
        Self::described_by(&environment, Launcher::detect())
            .map_err(|error| error.during(Collective::Init))
    }

    /// The launcher's PMI, if we are to speak that ourselves. In a build that has an MPI, the MPI does.
    fn pmi(self) -> Option<Pmi> {
        match self {
            Self::Mpi(launcher) if !cfg!(feature = "mpi") => launcher.pmi(),
            _ => None,
        }
    }

    fn described_by(
        lookup: &dyn Fn(&str) -> Option<String>,
        mpi: Option<Launcher>,
    ) -> Result<Self> {
        let is_set = |name: &str| lookup(name).is_some_and(|text| !text.trim().is_empty());
        let launched = |store| {
            let rank = number(lookup, "RANK")?;
            let size = number(lookup, "WORLD_SIZE")?;
            if rank >= size {
                return Err(Error::invalid(format!("RANK is {rank}, and WORLD_SIZE {size}")));
            }
            Ok(Launched { rank, size, store })
        };
        if is_set("TORCHELASTIC_RUN_ID") {
            let shares_store =
                lookup("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|text| text == "True");
            let store =
                if shares_store { StoreKind::TorchAgent } else { StoreKind::HostedByRankZero };
            return launched(store).map(Self::Store);
        }
        let of_mpi = mpi.map_or(Self::Alone, Self::Mpi);
        if is_set(STORE_VARIABLE) {
            if INNER_LAUNCHERS.into_iter().any(is_set) {
                return Ok(of_mpi);
            }
            return launched(StoreKind::Ours).map(Self::Store);
        }
        let can_use_mpi = cfg!(feature = "mpi") && PMI_VARIABLES.into_iter().any(is_set);
        if !can_use_mpi && is_set("RANK") && is_set("WORLD_SIZE") {
            let launched = launched(StoreKind::HostedByRankZero)?;
            if launched.size > 1 {
                return Ok(Self::Store(launched));
            }
        }
        Ok(of_mpi)
    }
}

fn number(lookup: &dyn Fn(&str) -> Option<String>, variable: &str) -> Result<usize> {
    let text = lookup(variable).unwrap_or_default();
    text.trim()
        .parse()
        .map_err(|_| Error::invalid(format!("{variable} is {text:?}, and not a number")))
}

impl Communicator {
    /// Joins all the ranks that the launcher started, for a call at that `place` in the program. The job ends at exit.
    pub fn init(config: Config, place: &Location) -> Result<Arc<Self>> {
        let launch = Launch::detect()?;
        if let Some(pmi) = launch.pmi() {
            process_exit::end_at_exit().map_err(|error| error.during(Collective::Init))?;
            return InitCall::make(place, |call| pmi.join_for(Some(call), config));
        }
        let launched = match launch {
            Launch::Store(launched) => launched,
            #[cfg(feature = "mpi")]
            Launch::Alone | Launch::Mpi(_) => return Self::init_mpi(config, place),
            #[cfg(not(feature = "mpi"))]
            Launch::Mpi(launcher) if launcher.ranks() != Some(1) => {
                return Err(needs_mpi(launcher));
            }
            #[cfg(not(feature = "mpi"))]
            Launch::Alone | Launch::Mpi(_) => Launched { rank: 0, size: 1, store: StoreKind::Ours },
        };
        process_exit::end_at_exit().map_err(|error| error.during(Collective::Init))?;
        InitCall::make(place, |call| launched.join_for(Some(call), config))
    }

    /// Joins so many ranks, as the one numbered `rank`. `all_gather` takes this rank's address, and returns all ranks' in
    /// their order. The caller must see to it that [`wind_down`](process_exit::wind_down) is called at exit.
    pub fn join(
        rank: usize,
        size: usize,
        config: Config,
        all_gather: impl FnOnce(Vec<u8>) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Arc<Self>> {
        let invalid = |message: String| Error::invalid(message).during("join");
        if rank >= size {
            return Err(invalid(format!("there is no rank {rank} among {size}")));
        }
        let listener = Listener::new(if size == 1 { Reach::ThisNode } else { Reach::Anywhere })?;
        let addresses = all_gather(listener.address())?;
        if addresses.len() != size {
            let count = addresses.len();
            return Err(invalid(format!(
                "all_gather has returned {count} values for {size} ranks"
            )));
        }
        if addresses[rank] != listener.address() {
            return Err(invalid(format!(
                "all_gather must return every rank's bytes in rank order, but value {rank} is not what \
                 rank {rank} has passed"
            )));
        }
        listener.join_group(&addresses, &Vec::from_iter(0..size), config)
    }
}

#[cfg(not(feature = "mpi"))]
fn needs_mpi(launcher: Launcher) -> Error {
    let message = format!(
        "{launcher} has started this process, but this build of allcomm has no MPI; start it with \
         `allcomm run`, `srun --mpi=pmi2` or MPICH's mpiexec, or build it with the feature `mpi`. To \
         run each process as one rank on purpose, unset that variable"
    );
    Error::new(allcomm_types::ErrorKind::Unavailable, message).during(Collective::Init)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The store that these `variables` lead to, if any.
    fn store(variables: &str) -> Result<Option<StoreKind>> {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(found, _)| *found == name).map(|(_, value)| value.into())
        };
        match Launch::described_by(&lookup, None)? {
            Launch::Store(launched) => Ok(Some(launched.store)),
            Launch::Alone | Launch::Mpi(_) => Ok(None),
        }
    }

    #[test]
    fn the_innermost_launcher_wins() {
        use StoreKind::*;
        let under_mpirun = if cfg!(feature = "mpi") { None } else { Some(HostedByRankZero) };
        for (others, expected) in [
            ("", Some(HostedByRankZero)),
            ("SLURM_STEP_NUM_TASKS=2", Some(HostedByRankZero)),
            ("PMIX_RANK=1", under_mpirun),
            ("ALLCOMM_STORE=x SLURM_NTASKS=2", Some(Ours)),
            ("ALLCOMM_STORE=x PMIX_RANK=0", None),
            ("ALLCOMM_STORE=x SLURM_STEP_NUM_TASKS=2", None),
            ("ALLCOMM_STORE=x OMPI_COMM_WORLD_SIZE=2", None),
            ("TORCHELASTIC_RUN_ID=a TORCHELASTIC_USE_AGENT_STORE=False", Some(HostedByRankZero)),
            (
                "TORCHELASTIC_RUN_ID=a TORCHELASTIC_USE_AGENT_STORE=True ALLCOMM_STORE=x PMI_SIZE=2",
                Some(TorchAgent),
            ),
        ] {
            assert_eq!(
                store(&format!("RANK=1 WORLD_SIZE=2 {others}")).unwrap(),
                expected,
                "{others}"
            );
        }
        assert_eq!(store("RANK=0 WORLD_SIZE=1").unwrap(), None);
    }

    #[test]
    fn a_bad_rank_is_named() {
        for (variables, cause) in [
            ("RANK=2 WORLD_SIZE=2", "RANK is 2, and WORLD_SIZE 2"),
            ("RANK=x WORLD_SIZE=2", "RANK is \"x\""),
            ("ALLCOMM_STORE=x RANK=0", "WORLD_SIZE is \"\""),
        ] {
            assert!(store(variables).unwrap_err().to_string().contains(cause), "{variables}");
        }
    }
}
