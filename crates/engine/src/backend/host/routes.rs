//! Making a communicator's host route, with every failure known to every rank, and running a call on it.

use allcomm_shm::{AddressSpace, Header, Node, NodeMemory, Tuning, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use super::flat::Flat;
use super::hierarchical::Hierarchical;
use super::network::Network;
use crate::backend::segments::{share_among_threads, share_memory};
use crate::model::call::digest;
use crate::model::mismatch::unlike_calls;
use crate::model::outcome::{Outcome, Stop};
use crate::model::route::{self, Choice, HostFacts, Route};
use crate::model::stages::AREA;
use crate::progress::member::Member;
use crate::progress::team::Team;
use crate::progress::waits::waiter::Waiter;
use crate::sys::output::warn_once;
use crate::transport::comm::Comm;

/// Whether a call compares its header with the other ranks'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Check {
    /// It does, unless the program has turned checks off and the route gains from that.
    AsConfigured,
    /// It does in any case, because the ranks need the answer to choose how to go on.
    Always,
}

#[derive(Debug)]
pub(crate) struct Host {
    /// `None` until the communicator's first call has [set up](Self::set_up) its route.
    choice: Option<Choice>,
    /// Whether headers are compared. If not, every verdict is `Agreed`.
    checks: bool,
    /// They are compared for now, in any case.
    pub insists: bool,
    backend: HostBackend,
}

#[derive(Debug)]
enum HostBackend {
    Shm(Node),
    Flat(Flat),
    Hierarchical(Box<Hierarchical>),
}

impl Host {
    /// Just enough to agree on a first call. It allocates next to nothing.
    pub fn new(comm: &Comm) -> Self {
        Self {
            choice: None,
            checks: true,
            insists: false,
            backend: HostBackend::Flat(Flat::new(comm, None)),
        }
    }

    pub fn set_up(team: Team) -> Outcome<Self> {
        let comm = team.comm();
        let settings = &team.member.settings;
        let topology = &team.member.topology;
        let wanted = settings.host_route;
        let ranks = comm.size();
        let nodes = topology.nodes();
        let mut facts = HostFacts { wanted, ranks, nodes, shm_failure: None };
        let mut node = None;
        if route::for_hosts(&facts).map_err(Stop::Refused)?.route != Route::Mpi {
            match join_node(team) {
                Ok(joined) => node = Some(joined),
                Err(Stop::Refused(error)) => facts.shm_failure = Some(error.to_string()),
                Err(broken) => return Err(broken),
            }
        }
        let choice = route::for_hosts(&facts).map_err(Stop::Refused)?;
        if facts.shm_failure.is_some() && comm.rank == 0 {
            warn_once!("a communicator takes the slower mpi route, because {}", choice.why);
        }
        let network = || team.confirm(Network::new(ranks, settings));
        let backend = match node {
            Some(NodeMemory { node, area: None }) => HostBackend::Shm(node),
            Some(NodeMemory { node, area: Some(area) }) => HostBackend::Hierarchical(Box::new(
                Hierarchical::new(topology.clone(), (node, area), network()?, settings),
            )),
            None => HostBackend::Flat(Flat::new(comm, Some(network()?))),
        };
        // Only MPI has anything to gain from leaving the comparison out.
        let checks = settings.check || choice.route == Route::Shm || comm.ranks_are_threads();
        Ok(Self { choice: Some(choice), checks, insists: false, backend })
    }

    #[inline]
    pub fn choice(&self) -> Option<&Choice> {
        self.choice.as_ref()
    }

    pub fn is_on(&self, route: Route) -> bool {
        self.choice.as_ref().is_some_and(|choice| choice.route == route)
    }

    #[inline]
    pub fn checks(&self) -> bool {
        self.checks || self.insists
    }

    /// All the ranks, if they are on the `shm` route.
    #[inline]
    #[cfg(all(feature = "mpi", feature = "cuda"))]
    pub fn node(&mut self) -> Option<&mut Node> {
        if let HostBackend::Shm(node) = &mut self.backend { Some(node) } else { None }
    }

    /// Ends the use of a route that has never failed, and keeps its shared memory for a later communicator.
    pub fn retire(&mut self, member: &Member) {
        let NodeMemory { node, area } =
            match std::mem::replace(self, Self::new(member.comm())).backend {
                HostBackend::Shm(node) => NodeMemory { node, area: None },
                HostBackend::Hierarchical(hierarchical) => hierarchical.into_memory(),
                HostBackend::Flat(_) => return,
            };
        match node.sign_off() {
            Some(other) => member.job.fail(&unlike_calls(member.comm().rank, other)),
            None if node.chain() == 0 => {
                member.job.spares.keep(node_key(member), NodeMemory { node, area }.into())
            }
            None => {}
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        match &self.backend {
            HostBackend::Shm(node) => node.scratch_bytes(),
            HostBackend::Flat(flat) => flat.network.as_ref().map_or(0, Network::scratch_bytes),
            HostBackend::Hierarchical(hierarchical) => hierarchical.scratch_bytes(),
        }
    }

    /// Compares `header` with the other ranks'. If all are equal, runs `plan` and returns its route.
    ///
    /// # Safety
    /// `plan` is valid, is empty before set-up, and matches those of ranks with the same header.
    #[inline]
    pub unsafe fn run(
        &mut self,
        header: &Header,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Option<Route>> {
        let check = if self.insists { Check::Always } else { Check::AsConfigured };
        // SAFETY: the caller's plan is valid, is empty before set-up, and matches the others'.
        unsafe { self.run_with(check, header, plan, waiter) }
    }

    /// Whether a call with this `check` compares headers.
    #[inline]
    pub fn compares(&self, check: Check) -> bool {
        self.checks || check == Check::Always
    }

    /// Compares `header` with the other ranks' if `check` says so. If all are equal, runs `plan` and returns its route.
    ///
    /// # Safety
    /// `plan` is valid, is empty before set-up, and matches those of ranks with the same header.
    #[inline]
    pub unsafe fn run_with(
        &mut self,
        check: Check,
        header: &Header,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Result<Option<Route>> {
        let compared = self.compares(check).then_some(header);
        // SAFETY: the caller's promise.
        let (verdict, route) = unsafe {
            match &mut self.backend {
                HostBackend::Shm(node) => (node.run(header, plan, waiter)?, Route::Shm),
                HostBackend::Flat(flat) => (flat.run(compared, plan, waiter)?, Route::Mpi),
                HostBackend::Hierarchical(hierarchical) => {
                    hierarchical.run(compared, plan, waiter)?
                }
            }
        };
        Ok((verdict == Verdict::Agreed).then_some(route))
    }
}

/// What a spare node must have in common with the one that `member` needs.
fn node_key(member: &Member) -> u64 {
    let Member { topology, settings, .. } = member;
    let ranks = topology.node_ranks().iter().map(|&rank| member.comm().world_ranks[rank]);
    digest((Vec::from_iter(ranks), settings.chunk_size, topology.nodes() > 1))
}

fn join_node(team: Team) -> Outcome<NodeMemory> {
    let topology = &team.member.topology;
    let chunk = team.member.settings.chunk_size;
    let rank = topology.local_rank();
    let size = topology.node_ranks().len();
    let spare = team.member.job.spares.take(node_key(team.member)).map(NodeMemory::from);
    let names = team.all_gather(spare.as_ref().map_or(0, |spare| spare.node.sign_on()))?;
    let mut of_node = vec![None; topology.nodes()];
    let is_common = |(rank, &name): (usize, &u64)| {
        name != 0 && *of_node[topology.node_of(rank)].get_or_insert(name) == name
    };
    if let Some(spare) = spare.filter(|_| names.iter().enumerate().all(is_common)) {
        return Ok(spare);
    }
    // The first rank's, because the cores of one node may differ.
    let own = (rank == 0).then(|| chunk.map_or_else(|| Tuning::detect(size), Tuning::scaled));
    let tuning = team.of_leader(own.unwrap_or(Tuning::scaled(0)))?;
    let threads = share_among_threads(team, "address space", || AddressSpace::new(size))?;
    let node = share_memory(team, "slots", Node::extent(size, tuning), |segment| {
        Node::new(segment, rank, size, tuning, threads)
    })?;
    let area = || share_memory(team, "area", AREA, |mut area| Ok((area.close_file(), area).1));
    Ok(NodeMemory { node, area: (topology.nodes() > 1).then(area).transpose()? })
}
