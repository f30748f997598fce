//! Joining the MPI that another program has started.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use allcomm_types::Result;

use crate::model::config::Config;
use crate::model::variables::{SWITCH, Variables, environment};
use crate::raw::join::resolve;
use crate::raw::processes::{self, IS_INTERPOSED, Survey, watched};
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
    IS_INTERPOSED.store(true, Relaxed);
    runtime::vouch_for_this_thread();
    processes::attach(None)?;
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
        let job = processes::attach(None)?;
        let survey =
            || Handle::world().duplicate().and_then(|world| Ok((world, Survey::of(world, &job)?)));
        let _ = WORLD.set(watched(&job, resolve(config()).0.limits, survey)?);
    }
    Ok(())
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
