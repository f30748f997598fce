//! What only an interposer asks of a communicator's engine.

use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::eager::EagerCall;
use crate::engine::calls::Engine;
use crate::model::call::Call;
use crate::model::outcome::Moved;
use crate::progress::team::Team;

impl Engine {
    pub(super) fn has_ended(&self) -> bool {
        self.ended.is_some() || self.member.comm().failure.get().is_some()
    }

    /// Compares `call` with the other ranks', and returns whether all are equal. If so, any `plan` has
    /// run. A difference is not yet an error. The host's route must be set up.
    #[inline]
    pub(super) fn run_if_agreed(&mut self, call: &Call, plan: Option<Plan>) -> Result<bool> {
        let empty = Plan::empty(self.comm().rank, self.comm().size());
        let Some(route) = self.compare(call, plan.as_ref().unwrap_or(&empty))? else {
            return Ok(false);
        };
        self.moved = plan.map(|plan| Moved { route, bytes: plan.bytes() });
        Ok(true)
    }

    /// Returns what an eager call runs on, if all ranks share memory.
    #[inline]
    pub(super) fn eager(&mut self) -> Option<EagerCall<'_>> {
        Some(EagerCall {
            node: self.host.node()?,
            team: Team { member: &self.member, history: &self.history },
            sources: &mut self.tables.sources,
            moved: &mut self.moved,
        })
    }

    /// Returns a hash of the eager calls so far, or 0 if there have been none.
    #[inline]
    pub(super) fn eager_chain(&mut self) -> u64 {
        self.host.node().map_or(0, |node| node.chain())
    }
}
