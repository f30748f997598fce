//! Making the halo of a mesh whose cells have any distinct ids.

use allcomm_types::trace::{Phase, Timer};
use allcomm_types::{Datatype, Order, Result};

use super::handle::{Halo, Interior};
use super::plans::field_layout;
use super::{directory, owners};
use crate::engine::communicator::Communicator;
use crate::model::call::Call;
use crate::model::collective::Collective;

impl Communicator {
    /// Makes the halo of a rank that owns the cells with `owned_ids`, and needs ghosts of those with `ghost_ids`.
    pub fn halo_by_ids(
        &self,
        element: Datatype,
        owned_ids: &[u64],
        ghost_ids: &[u64],
    ) -> Result<Halo> {
        let call = Call { element: Some(element), ..Call::bare(Collective::HaloByIds) };
        let owned_count = owned_ids.len();
        let layout = field_layout(&[owned_count + ghost_ids.len()], Order::C, element);
        self.perform(&call, |engine| {
            let _timer = Timer::of(Phase::SetUp);
            let layout = engine.agree(&call, layout, &"")?;
            let ghost_numbers = directory::ghost_numbers(engine, owned_ids, ghost_ids)?;
            let shared = owners::shared_cells(engine, element.size(), owned_count, &ghost_numbers)?;
            self.finish_halo(engine, element, layout, Interior::ByIds(owned_count), shared)
        })
    }
}
