//! For a front end that does part of a call's work itself, as the Python package does.

use std::time::Duration;

use allcomm_types::Result;

use super::communicator::Communicator;
use super::join::resolve;
use crate::model::call::{Call, Collective, digest};
use crate::model::config::Config;

/// The timeout that a communicator made with `config` will have, for the waits that come before it.
///
/// If a setting is bad this is the default, since the rank must still meet the others to tell them.
pub fn timeout_of(config: Config) -> Option<Duration> {
    let (settings, _) = resolve(config);
    settings.limits.timeout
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
