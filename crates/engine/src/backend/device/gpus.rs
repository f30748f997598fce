//! Which ranks share a GPU.

use std::collections::HashMap;

use allcomm_device::Device;
use allcomm_types::Result;

use crate::model::topology::Topology;
use crate::progress::team::Team;

/// Collective. The ranks grouped by GPU, as a topology's nodes, and the number of different GPUs. That is less than
/// the number of groups only where containers or namespaces put one GPU on several nodes.
pub(crate) fn survey(team: Team, device: &Device) -> Result<(Topology, usize)> {
    let member = team.member;
    let pretended = member.settings.ranks_per_gpu.map_or(0, |ranks| member.job.rank / ranks.max(1));
    let mut gpus = team.all_gather([u128::from_ne_bytes(device.uuid()), pretended as u128])?;
    let mut firsts = HashMap::new();
    let labels = (0..gpus.len()).map(|rank| {
        *firsts.entry((member.topology.node_of(rank), gpus[rank])).or_insert(rank as u32)
    });
    let groups = Topology::new(team.comm().rank, labels);
    gpus.sort_unstable();
    gpus.dedup();
    Ok((groups, gpus.len()))
}
