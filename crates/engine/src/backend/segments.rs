//! Giving the ranks of each node memory in common. All of it is collective, and a failure on any rank is a
//! refusal on all.

use std::hash::Hash;
use std::sync::Arc;

use allcomm_shm::{Claim, Offer, RingPool, Segment, Share, SocketName, process_token};
use allcomm_types::process::node_memory;
use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};

use crate::model::call::digest;
use crate::model::outcome::{Outcome, Stop};
use crate::progress::team::Team;
use crate::sys::output::warn_once;
use crate::transport::rings::Rings;

/// Gives the ranks of each node one value in common, which one of them makes, if the ranks are threads.
///
/// The `purpose` only keeps apart the values that one call asks for.
pub(crate) fn share_among_threads<T: Send + Sync + 'static>(
    team: Team,
    purpose: &str,
    make: impl FnOnce() -> T,
) -> Result<Option<Arc<T>>> {
    share_among_all_threads(team, (team.member.topology.node(), purpose), make)
}

/// Gives all ranks that pass the same `purpose` one value in common, which one of them makes, if the ranks are threads.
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
    all_have_it?;
    Ok(Some(value))
}

/// Makes a segment of `size` bytes for each node, and passes it to `finish` on each rank. Threads have one mapping of it.
pub(crate) fn share_memory<T>(
    team: Team,
    purpose: &str,
    size: usize,
    finish: impl FnOnce(Segment) -> Result<T>,
) -> Outcome<T> {
    let of_threads = share_among_threads(team, purpose, || Segment::private(size))?;
    match of_threads.as_deref() {
        Some(Ok(segment)) => team.all_ok(finish(segment.alias())),
        Some(Err(error)) => team.all_ok(Err(error.clone())),
        None => share_file(team, size, finish),
    }
}

/// The segment of a node on its first rank, and the socket at which the others claim it.
struct Offered {
    segment: Segment,
    offer: Offer,
}

/// Makes a segment of `size` bytes for each node, and passes `finish` a mapping of it that is each rank's own.
pub(crate) fn share_file<T>(
    team: Team,
    size: usize,
    finish: impl FnOnce(Segment) -> Result<T>,
) -> Outcome<T> {
    let offer_if_first = || {
        if team.member.topology.local_rank() != 0 {
            return Ok(None);
        }
        Ok(Some(Offered { segment: Segment::create(size)?, offer: Offer::new()? }))
    };
    let offered = team.all_ok(offer_if_first())?;
    let own_name = offered.as_ref().map_or(SocketName::default(), |offered| offered.offer.name());
    let name = team.of_leader(own_name)?;
    // A socket queues only so many claims, so a large node takes several rounds. Each serves at least one rank.
    let mut taken = None;
    for _ in 0..team.comm().size() {
        let must_claim = offered.is_none() && taken.is_none();
        let claim = team.all_ok(if must_claim { Claim::new(name) } else { Ok(None) })?;
        let served = match &offered {
            Some(Offered { segment, offer }) => offer.serve(segment),
            None => Ok(()),
        };
        team.all_ok(served)?;
        let was_turned_away = must_claim && claim.is_none();
        if let Some(claim) = claim {
            taken = Some(claim.take());
        }
        if team.first_where(was_turned_away)?.is_none() {
            break;
        }
    }
    let busy =
        || Error::new(ErrorKind::Io, "other processes keep the socket for shared memory busy");
    let segment = match offered {
        Some(Offered { segment, .. }) => Ok(segment),
        None => taken.unwrap_or_else(|| Err(busy())),
    };
    team.all_ok(segment.and_then(finish))
}

/// Lets the messages of the communicator and its groups go through rings, if the memory can be had.
pub(crate) fn set_up_rings(team: Team) -> Outcome<()> {
    let topology = &team.member.topology;
    let size = topology.node_ranks().len();
    let join = |segment| RingPool::new(segment, topology.local_rank(), size);
    match share_memory(team, "rings", RingPool::extent(size), join) {
        Ok(pool) => team.member.use_rings(Arc::new(Rings::new(pool, topology.clone()))),
        Err(Stop::Refused(error)) if team.comm().rank == 0 => {
            warn_once!("messages inside a node take the slower way through MPI: {error}");
        }
        Err(Stop::Refused(_)) => {}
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

/// What a rank tells the others when they allocate their shared arrays.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ArrayRequest {
    bytes: u64,
    process_token: u64,
}

/// Allocates `bytes` of zeros for this rank's shared array.
pub(crate) fn allocate_array(team: Team, bytes: usize, mapped_by: MappedBy) -> Outcome<Share> {
    let own = ArrayRequest { bytes: bytes as u64, process_token: process_token() };
    let requests = team.all_gather(own)?;
    let topology = &team.member.topology;
    let of_node = || topology.node_ranks().iter().map(|&rank| requests[rank]);
    let sizes = Vec::from_iter(of_node().map(|request| request.bytes as usize));
    let members = Vec::from_iter(of_node().map(|request| request.process_token));
    let size = team.all_ok(within_memory(Share::extent(&sizes)))?;
    if mapped_by == MappedBy::Owner {
        return team.all_ok(Share::private(bytes));
    }
    let share = share_file(team, size, |segment| {
        Share::new(segment, &sizes, topology.local_rank(), members)
    })?;
    share.publish();
    // No rank may lend its array, on any communicator, before all can find it.
    team.all_ok(Ok(share))
}

/// Refuses a `size` that overflowed, or that the node has no memory for. The kernel would not refuse it, but would kill a
/// process once the memory ran out.
fn within_memory(size: Option<usize>) -> Result<usize> {
    let memory = node_memory();
    match size {
        Some(size) if size < memory => Ok(size),
        _ => Err(Error::new(
            ErrorKind::OutOfMemory,
            format!("the ranks of this node ask for more than its {memory} bytes of memory"),
        )),
    }
}
