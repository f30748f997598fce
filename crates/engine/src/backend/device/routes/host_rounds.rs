//! The host's collectives, as the device routes use them inside one call.

use allcomm_fallback::HostCollectives;
use allcomm_shm::Header;
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::backend::host::routes::Host;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Waiter;

/// Runs plans on host memory. Each *round* is a whole host call, headers and all, so that its waits notice a rank whose GPU
/// has failed.
pub(super) struct HostRounds<'a, 'w> {
    host: &'a mut Host,
    pub waiter: Waiter<'w>,
}

impl<'a, 'w> HostRounds<'a, 'w> {
    pub fn new(team: Team<'w>, host: &'a mut Host) -> Self {
        Self { host, waiter: team.waiter() }
    }

    pub fn host(&self) -> &Host {
        self.host
    }
}

impl HostCollectives for HostRounds<'_, '_> {
    unsafe fn run(&mut self, plan: &Plan) -> Result<()> {
        // SAFETY: the trait's caller has a valid plan that matches the other ranks'. That has been agreed for the call as a
        // whole, so an empty header serves.
        unsafe { self.host.run(&Header::default(), plan, &mut self.waiter) }?;
        Ok(())
    }
}
