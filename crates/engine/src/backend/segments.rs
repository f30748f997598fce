//! Giving the ranks of each node memory in common. All of it is collective, and a failure on any rank is a
//! refusal on all.

use std::hash::Hash;
use std::sync::Arc;

use allcomm_shm::{Claim, Mesh, Offer, Segment, Share, SocketName, process_token};
use allcomm_types::process::node_memory;
use allcomm_types::{Error, ErrorKind, Result};

use crate::model::call::digest;
use crate::model::outcome::{Outcome, Stop};
use crate::progress::team::Team;
use crate::sys::output::warn_once;
use crate::transport::rings::Rings;

/// One value for each node, if the ranks are threads. A communicator asks once for each `purpose`.
pub(crate) fn share_among_threads<T: Send + Sync + 'static>(
    team: Team,
    purpose: &str,
    make: impl FnOnce() -> T,
) -> Result<Option<Arc<T>>> {
    share_among_all_threads(team, (team.member.topology.node(), purpose), make)
}

/// One value for all ranks that give the same `purpose`, if they are threads.
pub(crate) fn share_among_all_threads<T: Send + Sync + 'static>(
    team: Team,
    purpose: impl Hash,
    make: impl FnOnce() -> T,
) -> Result<Option<Arc<T>>> {
    let Some(process) = team.comm().shared_process() else { return Ok(None) };
    let key = digest((team.comm().context, team.history.number(), purpose));
    let value = process.share(key, make);
    let all_have_it = team.barrier();
    process.forget(key);
    all_have_it.map(|()| Some(value))
}

/// Passes the node's segment of `size` bytes to `finish`. Threads have one mapping of it.
pub(crate) fn share_memory<T>(
    team: Team,
    purpose: &str,
    size: usize,
    finish: impl FnOnce(Segment) -> Result<T>,
) -> Outcome<T> {
    match share_among_threads(team, purpose, || Segment::private(size))?.as_deref() {
        Some(segment) => team
            .confirm(segment.as_ref().map(Segment::alias).map_err(Error::clone).and_then(finish)),
        None => share_file(team, size, finish),
    }
}

/// [`share_memory`], with a mapping for each rank.
pub(crate) fn share_file<T>(
    team: Team,
    size: usize,
    finish: impl FnOnce(Segment) -> Result<T>,
) -> Outcome<T> {
    let create = || Ok((Segment::create(size)?, Offer::new()?));
    let owner = team.confirm((team.member.topology.local_rank() == 0).then(create).transpose())?;
    let name =
        team.of_leader(owner.as_ref().map_or(SocketName::default(), |(_, offer)| offer.name()))?;
    // A socket queues only so many claims, so a large node takes several rounds. Each serves at least one rank.
    let mut taken = None;
    for _ in 0..team.comm().size() {
        let must_claim = owner.is_none() && taken.is_none();
        let claim = team.confirm(if must_claim { Claim::new(name) } else { Ok(None) })?;
        team.confirm(owner.as_ref().map_or(Ok(()), |(segment, offer)| offer.serve(segment)))?;
        let was_turned_away = must_claim && claim.is_none();
        if let Some(claim) = claim {
            taken = Some(claim.take());
        }
        if team.first(was_turned_away.then_some(0u8))?.is_none() {
            break;
        }
    }
    let segment = match (owner, taken) {
        (Some((segment, _)), _) => Ok(segment),
        (None, Some(taken)) => taken,
        (None, None) => {
            Err(Error::new(ErrorKind::Io, "other processes keep the socket for shared memory busy"))
        }
    };
    team.confirm(segment.and_then(finish))
}

/// Lets the messages of the communicator and its groups go through rings, if the memory can be had.
pub(crate) fn set_up_rings(team: Team) -> Outcome<()> {
    let topology = &team.member.topology;
    let size = topology.node_ranks().len();
    match share_memory(team, "rings", Mesh::extent(size), |segment| Mesh::new(segment, topology.local_rank(), size)) {
        Ok(mesh) => team.member.use_rings(Arc::new(Rings::new(mesh, topology.clone()))),
        Err(Stop::Refused(_)) if team.comm().rank > 0 => {}
        Err(Stop::Refused(error)) => {
            warn_once!("messages inside a node take the slower way through MPI: {error}");
        }
        Err(broken) => return Err(broken),
    }
    Ok(())
}

/// Who maps the memory of a shared array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MappedBy {
    /// Every rank of the node maps it.
    Node,
    /// Only its own process maps it, since the others have no use for a mapping.
    Owner,
}

pub(crate) fn allocate_share(team: Team, bytes: usize, is_shared: bool) -> Outcome<Share> {
    allocate_array(team, bytes, if is_shared { MappedBy::Node } else { MappedBy::Owner })
}

/// Allocates `bytes` of zeros for this rank's shared array.
pub(crate) fn allocate_array(team: Team, bytes: usize, mapped_by: MappedBy) -> Outcome<Share> {
    let wishes = team.all_gather([bytes as u64, process_token()])?;
    let topology = &team.member.topology;
    let (sizes, members): (Vec<_>, _) = topology
        .node_ranks()
        .iter()
        .map(|&rank| (wishes[rank][0] as usize, wishes[rank][1]))
        .unzip();
    let size = team.confirm(within_memory(Share::extent(&sizes)))?;
    if mapped_by == MappedBy::Owner {
        return team.confirm(Share::private(bytes));
    }
    let share = share_file(team, size, |segment| {
        Share::new(segment, &sizes, topology.local_rank(), members)
    })?;
    share.publish();
    // No rank may lend its array, on any communicator, before all can find it.
    team.confirm(Ok(share))
}

/// The kernel would not refuse more shared memory than it has, but kill a process once it ran out.
fn within_memory(size: Option<usize>) -> Result<usize> {
    let memory = node_memory();
    size.filter(|&size| size < memory).ok_or_else(|| {
        let message =
            format!("the ranks of this node ask for more than its {memory} bytes of memory");
        Error::new(ErrorKind::OutOfMemory, message)
    })
}
