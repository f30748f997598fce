//! Making the host route, with every failure known to every rank.

use std::sync::Arc;

use allcomm_reduce::Sources;
use allcomm_shm::{Claim, Node, Offer, Segment, SocketName, Tuning};
use allcomm_types::Result;

use super::{Flat, Host, HostEngine, Network, TwoLevel};
use crate::config::Settings;
use crate::engine::{Outcome, Stop, confirm};
use crate::mpi::{Collectives, Comm, OwnedComm};
use crate::route::{self, HostFacts, Route};
use crate::topology::Topology;

impl Host {
    /// Collective over `comm`, once its ranks are known to be in the same call.
    pub fn set_up(
        &mut self,
        comm: &Comm,
        topology: &Arc<Topology>,
        settings: &Settings,
    ) -> Outcome<()> {
        let (wanted, ranks, nodes) = (settings.host_route, comm.size(), topology.nodes());
        let mut facts = HostFacts { wanted, ranks, nodes, shm_failure: None };
        let mut node = None;
        if route::for_hosts(&facts).map_err(Stop::Refused)?.route != Route::Mpi {
            match join_node(comm, topology, settings.chunk_size) {
                Ok(joined) => node = Some(joined),
                Err(Stop::Refused(error)) => facts.shm_failure = Some(error.to_string()),
                Err(broken) => return Err(broken),
            }
        }
        let choice = route::for_hosts(&facts).map_err(Stop::Refused)?;
        let mpi =
            || confirm(comm, Collectives::new(ranks, settings.reproducible, settings.chunk_size));
        self.engine = match node {
            Some(node) if nodes == 1 => HostEngine::Shm(node),
            Some(node) => HostEngine::TwoLevel(Box::new(TwoLevel::new(
                comm,
                topology.clone(),
                node,
                mpi()?,
                settings,
            )?)),
            None => {
                let (network, sources) = (Network::flat(comm), Sources::default());
                HostEngine::Flat(Flat {
                    network,
                    mpi: Some(mpi()?),
                    sources,
                    checks: settings.check,
                })
            }
        };
        self.choice = Some(choice);
        Ok(())
    }
}

/// The ranks of this rank's node, or `None` where those are all of `comm`. Collective over `comm`.
pub(crate) fn split_off_node(comm: &Comm, topology: &Topology) -> Result<Option<OwnedComm>> {
    if topology.nodes() > 1 { comm.split(Some(topology.node()), 0) } else { Ok(None) }
}

fn join_node(comm: &Comm, topology: &Topology, chunk: Option<usize>) -> Outcome<Node> {
    let split = split_off_node(comm, topology)?;
    let node = split.as_deref().unwrap_or(comm);
    // The first rank's, because the cores of one node may differ.
    let Tuning { chunk, streaming_from, one_step_extra, direct_from, loans_from } =
        chunk.map_or_else(|| Tuning::detect(node.size()), Tuning::scaled);
    let [chunk, streaming_from, one_step_extra, direct_from, loans_from] =
        node.broadcast([chunk, streaming_from, one_step_extra, direct_from, loans_from], 0)?;
    let tuning = Tuning { chunk, streaming_from, one_step_extra, direct_from, loans_from };
    let size = node.size() * Node::area(node.size(), tuning);
    share_segment(comm, node, size, |segment| {
        Node::new(segment, (node.rank(), node.size()), tuning, None)
    })
}

/// Gives the ranks of each `node` a segment of `size` bytes, and passes it to `finish`. Collective
/// over `comm`: a failure on any of its ranks is a failure on all.
pub(crate) fn share_segment<T>(
    comm: &Comm,
    node: &Comm,
    size: usize,
    finish: impl FnOnce(Segment) -> Result<T>,
) -> Outcome<T> {
    let create = || Ok((Segment::create(size)?, Offer::new()?));
    let owner = confirm(comm, (node.rank() == 0).then(create).transpose())?;
    let ticket =
        node.broadcast(owner.as_ref().map_or(SocketName::default(), |(_, offer)| offer.name()), 0)?;
    let claim = confirm(comm, owner.is_none().then(|| Claim::new(ticket)).transpose())?;
    let own = confirm(
        comm,
        owner.map(|(segment, offer)| offer.serve(&segment).map(|()| segment)).transpose(),
    )?;
    let segment = own.map_or_else(|| claim.expect("a rank owns or claims").take(), Ok);
    confirm(comm, segment.and_then(finish))
}
