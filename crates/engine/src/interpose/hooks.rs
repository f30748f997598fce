//! What only an interposer asks of a communicator's engine.

use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::eager::Eager;
use crate::engine::calls::Engine;
use crate::model::call::Call;
use crate::progress::team::Team;

impl Engine {
    pub(super) fn has_ended(&self) -> bool {
        self.ended.is_some() || self.member.comm().failure.get().is_some()
    }

    /// For an interposer, to which a difference is not yet an error. The host's route is set up.
    #[inline]
    pub(super) fn run_if_agreed(&mut self, call: &Call, plan: Option<Plan>) -> Result<bool> {
        let empty = Plan::empty(self.comm().rank, self.comm().size());
        let route = self.compare(call, plan.as_ref().unwrap_or(&empty))?;
        self.moved = route.zip(plan.map(|plan| plan.bytes()));
        Ok(route.is_some())
    }

    /// What an interposer's eager call runs on, if all ranks share memory.
    #[inline]
    pub(super) fn eager(&mut self) -> Option<Eager<'_>> {
        let team = Team { member: &self.member, history: &self.history };
        Some(Eager::new(self.host.node()?, team, (&mut self.tables.sources, &mut self.moved)))
    }
}
