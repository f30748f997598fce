//! Joining the MPI that another program has started.

use std::sync::OnceLock;

use allcomm_types::{Error, ErrorKind, Result};

use crate::bootstrap::mpi::process::{self, watched};
use crate::bootstrap::mpi::survey::Survey;
use crate::bootstrap::start::Resolved;
use crate::model::config::Config;
use crate::model::variables::{SWITCH, Variables, environment};
use crate::progress::waits::clock;
use crate::sys::output;
use crate::transport::mpi::handle::Handle;
use crate::transport::mpi::runtime;

/// The variables that the layer itself obeys.
pub struct Switches {
    /// `ALLCOMM_TAKE_OVER`
    pub takes_over: bool,
    /// `ALLCOMM_STATS`
    pub stats: bool,
    /// `ALLCOMM_CUDA_AWARE`
    pub cuda_aware: Option<bool>,
}

/// Our copy of `MPI_COMM_WORLD`, which all interposers share.
pub(super) static WORLD: OnceLock<(Handle, Survey)> = OnceLock::new();

/// Joins the MPI that the program has started.
pub fn attach() -> Result<Switches> {
    clock::serve_mpi_program();
    runtime::vouch_for_this_thread();
    process::attach(None)?;
    let switch = |name| Variables(&environment).choice(name, None, SWITCH);
    Ok(Switches {
        takes_over: switch("TAKE_OVER")?.unwrap_or(true),
        stats: switch("STATS")?.unwrap_or(false),
        cuda_aware: switch("CUDA_AWARE")?,
    })
}

/// Collective over `MPI_COMM_WORLD`, the first time. No communicator is taken over before it, and after it
/// we make none.
pub fn survey_world() -> Result<()> {
    if WORLD.get().is_none() {
        let job = process::attach(None)?;
        let survey =
            || Handle::world().duplicate().and_then(|world| Ok((world, Survey::of(world, &job)?)));
        let _ = WORLD.set(watched(&job, Resolved::from(config()).settings.limits, survey)?);
    }
    Ok(())
}

/// Collective over `MPI_COMM_WORLD`: fails unless all ranks take calls over, or none does.
pub fn compare_switches(takes_over: bool) -> Result<()> {
    let job = process::attach(None)?;
    let limits = Resolved::from(config()).settings.limits;
    let all = watched(&job, limits, || Handle::world().all_gather(u8::from(takes_over)))?;
    match all.iter().position(|&switch| switch != all[0]) {
        None => Ok(()),
        Some(rank) => Err(Error::new(
            ErrorKind::Mismatch,
            format!("ranks 0 and {rank} differ in ALLCOMM_TAKE_OVER; set it alike on all ranks"),
        )),
    }
}

/// The world's ranks on this node, in order, once the world has been [surveyed](survey_world).
pub fn ranks_of_node() -> Option<Vec<i32>> {
    let (world, survey) = WORLD.get()?;
    let own_node = survey.ranks[world.rank().ok()?].node();
    let neighbours = survey.ranks.iter().filter(|other| other.node() == own_node);
    Some(neighbours.map(|neighbour| neighbour.world_rank as i32).collect())
}

/// There is no deadline unless the variable sets one.
pub(super) fn config() -> Config {
    let is_set = environment("ALLCOMM_TIMEOUT").is_some_and(|text| !text.trim().is_empty());
    if is_set { Config::new() } else { Config::new().timeout(None) }
}

/// Prints `text` on standard error, and lets the launcher read it, since an abort may follow.
pub fn report(text: &str) {
    output::warn(text);
    output::drain();
}
