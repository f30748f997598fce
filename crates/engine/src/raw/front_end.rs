//! What a front end needs if it does part of a call's work itself, as the Python package does.

use std::time::Duration;

use allcomm_types::Result;

use crate::bootstrap::start::Resolved;
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, digest};
use crate::model::collective::Collective;
use crate::model::config::Config;

/// The timeout that a communicator made with `config` will have, for the waits that come before it.
///
/// If a setting is bad this is the default, since the rank must still meet the others to tell them.
pub fn timeout_of(config: Config) -> Option<Duration> {
    Resolved::from(config).settings.limits.timeout
}

/// Ends all of the process's communicators, and tells the other ranks that this one `failed` in that way. It ends an MPI job.
pub fn fail_all(failed: &str) {
    crate::bootstrap::sockets::running::fail(failed);
    #[cfg(feature = "mpi")]
    crate::bootstrap::mpi::process::fail(failed);
}

impl Communicator {
    /// Fails with `Mismatch` on every rank unless all are in this `collective` and pass the same `terms`.
    ///
    /// The terms are lines of `name=value`, and the error quotes the first line that differs.
    pub fn agree_on(&self, collective: Collective, terms: &str) -> Result<()> {
        let call = Call { digest: digest(terms) as u32, ..Call::bare(collective) };
        self.perform(&call, |engine| engine.agree(&call, Ok(()), &terms))
    }
}
