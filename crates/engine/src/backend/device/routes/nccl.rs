//! The `nccl` route, for ranks that have a GPU each. Every call is enqueued, and a blocking one then waits.

use allcomm_device::Device;
use allcomm_types::Result;

use super::interface::{DeviceBackend, DeviceCall, Replays, StreamCall};
use crate::backend::device::nccl::collectives;
use crate::backend::device::nccl::handle::NcclRank;
use crate::backend::device::nccl::wire::Nccl;
use crate::backend::device::pairs::PairPath;
use crate::backend::device::streams::turn::Turn;
use crate::backend::host::routes::Host;
use crate::model::outcome::Outcome;
use crate::progress::team::Team;

#[derive(Debug)]
pub(super) struct NcclRoute {
    nccl: Nccl,
}

impl NcclRoute {
    /// Collective.
    pub fn set_up(team: Team, device: &Device) -> Outcome<Self> {
        let place = NcclRank { rank: team.comm().rank, size: team.comm().size() };
        let nccl = Nccl::set_up(team, device, Some(place))?.expect("it has a place");
        Ok(Self { nccl })
    }
}

impl DeviceBackend for NcclRoute {
    fn make_ready(&mut self, team: Team, _device: &Device, call: &DeviceCall) -> Outcome<()> {
        if collectives::lacks_scratch(&self.nccl, call.plan) {
            Nccl::make_scratch(Some(&self.nccl), team)?;
        }
        Ok(())
    }

    unsafe fn enqueue(
        &mut self,
        turn: &mut Turn,
        _host: &mut Host,
        work: &StreamCall,
    ) -> Result<()> {
        turn.launch_in_step(0..work.plan.size, |stream| {
            // SAFETY: the caller keeps the arrays and has matching plans, and a turn's stream is live.
            unsafe { collectives::enqueue(&self.nccl, turn.team, work.plan, stream) }
        })
    }

    fn replays(&self) -> Replays {
        Replays::Always
    }

    fn pair_path(&self) -> PairPath<'_> {
        PairPath::Nccl(&self.nccl)
    }

    fn nccl(&self) -> Option<&Nccl> {
        Some(&self.nccl)
    }
}
