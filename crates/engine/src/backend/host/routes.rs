//! Setting up a communicator's route for host arrays, and running a call on it. Every rank learns of a failure to set up.

use std::task::{Poll, ready};

use allcomm_shm::{AddressSpace, Header, Node, NodeMemory, Tuning, Verdict};
use allcomm_types::Result;
use allcomm_types::plan::Plan;
use bytemuck::Zeroable;

use super::agreement::payloads::Payloads;
use super::flat::Flat;
use super::hierarchical::Hierarchical;
use super::network::Network;
use super::transfers::Among;
use crate::backend::pairwise::Wire;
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

/// One rank's route for the calls of a communicator on host arrays.
#[derive(Debug)]
pub(crate) struct Host {
    /// It is `None` until the communicator's first call has [set up](Self::set_up) the route.
    choice: Option<Choice>,
    /// Whether headers are compared as a rule. If not, every call is taken to agree.
    checks: bool,
    backend: HostBackend,
}

#[derive(Debug)]
enum HostBackend {
    Shm(Node),
    Flat(Flat),
    Hierarchical(Box<Hierarchical>),
}

/// A *short* call that has been begun. Its data travels with the headers, so the comparison is all of it.
pub(crate) struct ShortCall {
    header: Header,
    /// How the data travels over the network. There is nothing to say in shared memory.
    payloads: Payloads,
}

impl Host {
    /// Makes just enough to agree on a first call. It allocates next to nothing.
    pub fn new(comm: &Comm) -> Self {
        let backend = HostBackend::Flat(Flat::new(comm, None));
        Self { choice: None, checks: true, backend }
    }

    /// Picks the route, and makes its memory. It is collective.
    pub fn set_up(team: Team) -> Outcome<Self> {
        Self::set_up_with(team, join_node)
    }

    /// Does what [`set_up`](Self::set_up) does, for ranks of one node that all have this `spare`. It needs no other rank.
    pub fn in_spare(team: Team, spare: SpareMemory) -> Outcome<Self> {
        Self::set_up_with(team, |_| Ok(spare.memory))
    }

    fn set_up_with(
        team: Team,
        join_node: impl FnOnce(Team) -> Outcome<NodeMemory>,
    ) -> Outcome<Self> {
        let comm = team.comm();
        let settings = &team.member.settings;
        let topology = &team.member.topology;
        let mut facts = HostFacts {
            wanted: settings.host_route,
            ranks: comm.size(),
            nodes: topology.nodes(),
            shm_failure: None,
        };
        let mut memory = None;
        if route::for_hosts(&facts).map_err(Stop::Refused)?.route != Route::Mpi {
            match join_node(team) {
                Ok(joined) => memory = Some(joined),
                Err(Stop::Refused(error)) => facts.shm_failure = Some(error.to_string()),
                Err(broken) => return Err(broken),
            }
        }
        let choice = route::for_hosts(&facts).map_err(Stop::Refused)?;
        if facts.shm_failure.is_some() && comm.rank == 0 {
            warn_once!("a communicator takes the slower mpi route, because {}", choice.why);
        }
        let network = || Network::set_up(team);
        let backend = match memory {
            Some(NodeMemory { node, area: None }) => HostBackend::Shm(node),
            Some(NodeMemory { node, area: Some(area) }) => {
                let route = Hierarchical::new(topology.clone(), node, area, network()?, settings);
                HostBackend::Hierarchical(Box::new(route))
            }
            None => HostBackend::Flat(Flat::new(comm, Some(network()?))),
        };
        // Only MPI has anything to gain from leaving the comparison out.
        let checks =
            settings.check || choice.route == Route::Shm || !comm.capabilities.has_collectives;
        Ok(Self { choice: Some(choice), checks, backend })
    }

    /// The route and the reason for it, once it has been set up.
    #[inline]
    pub fn choice(&self) -> Option<&Choice> {
        self.choice.as_ref()
    }

    pub fn is_on(&self, route: Route) -> bool {
        self.choice.as_ref().is_some_and(|choice| choice.route == route)
    }

    /// The node that all the ranks are on, if they take the `shm` route.
    #[inline]
    pub fn node(&mut self) -> Option<&mut Node> {
        if let HostBackend::Shm(node) = &mut self.backend { Some(node) } else { None }
    }

    /// The shared memory of the ranks on this rank's node, if the route has any.
    pub fn own_node(&self) -> Option<&Node> {
        match &self.backend {
            HostBackend::Shm(node) => Some(node),
            HostBackend::Hierarchical(hierarchical) => Some(hierarchical.node()),
            HostBackend::Flat(_) => None,
        }
    }

    /// That memory, for steps that all ranks of the node take between the route's own calls.
    pub fn own_node_mut(&mut self) -> Option<&mut Node> {
        match &mut self.backend {
            HostBackend::Shm(node) => Some(node),
            HostBackend::Hierarchical(hierarchical) => Some(hierarchical.node_mut()),
            HostBackend::Flat(_) => None,
        }
    }

    /// Lets `transfer` send and receive among all ranks, inside a call on which they have agreed. The route has been set up, and
    /// is not `shm`.
    pub fn with_wire(
        &mut self,
        waiter: &mut Waiter,
        transfer: impl FnOnce(&mut dyn Wire) -> Result<()>,
    ) -> Result<()> {
        let network = match &mut self.backend {
            HostBackend::Shm(_) => None,
            HostBackend::Flat(flat) => flat.network.as_mut(),
            HostBackend::Hierarchical(hierarchical) => Some(&mut hierarchical.network),
        };
        transfer(&mut network.expect("the route has a network").transfers(Among::AllRanks, waiter))
    }

    /// Whether the route can take the scan of `plan` in place.
    pub fn can_scan_in_place(&self, plan: &Plan) -> bool {
        matches!(&self.backend, HostBackend::Shm(node) if node.can_scan_in_place(plan))
    }

    /// Ends the use of a route that has never failed, and keeps its shared memory for a later communicator.
    pub fn retire(&mut self, member: &Member) {
        let retired = std::mem::replace(self, Self::new(member.comm()));
        let memory = match retired.backend {
            HostBackend::Shm(node) => NodeMemory { node, area: None },
            HostBackend::Hierarchical(hierarchical) => hierarchical.into_memory(),
            HostBackend::Flat(_) => return,
        };
        let has_made_eager_calls = memory.node.chain() != 0;
        if let Some(other) = memory.node.sign_off() {
            member.job.fail(&unlike_calls(member.comm().rank, other));
        } else if !has_made_eager_calls {
            member.job.spares.keep(spare_key(member), memory);
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        match &self.backend {
            HostBackend::Shm(node) => node.scratch_bytes(),
            HostBackend::Flat(flat) => flat.scratch_bytes(),
            HostBackend::Hierarchical(hierarchical) => hierarchical.scratch_bytes(),
        }
    }

    /// Compares `header` with the other ranks', if that is the rule. If all are equal, runs `plan` and returns its route.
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
        // SAFETY: the caller's plan is valid, is empty before set-up, and matches the others'.
        unsafe { self.run_with(Check::AsConfigured, header, plan, waiter) }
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
        let if_agreed = |verdict, route| (verdict == Verdict::Agreed).then_some(route);
        // SAFETY: the caller's plan is valid, and matches those of ranks with the same header. Where headers are not
        // compared, the program has promised through `Config::unchecked` that all ranks' calls match.
        unsafe {
            match &mut self.backend {
                HostBackend::Shm(node) => {
                    Ok(if_agreed(node.run(header, plan, waiter)?, Route::Shm))
                }
                HostBackend::Flat(flat) => {
                    Ok(if_agreed(flat.run(compared, plan, waiter)?, Route::Mpi))
                }
                HostBackend::Hierarchical(hierarchical) => hierarchical.run(compared, plan, waiter),
            }
        }
    }

    /// Begins a call, if it is short and the route is set up. It waits for nothing. Other ranks may [`run`](Self::run) the
    /// same call.
    ///
    /// # Safety
    /// `plan` is valid. If the call is begun, the route is used for nothing else until it has been [ready](Self::poll_short).
    #[inline]
    pub unsafe fn begin_short(
        &mut self,
        header: Header,
        plan: &Plan,
        reproducible: bool,
    ) -> Option<ShortCall> {
        if self.choice.is_none() || !self.checks {
            return None;
        }
        let mut call = ShortCall { header, payloads: Payloads::NONE };
        // SAFETY: the caller's plan is valid, each route has found it short, and the caller leaves the route to the call.
        unsafe {
            match &mut self.backend {
                HostBackend::Shm(node) if node.takes_one_step(plan) => {
                    node.publish_call(&header, plan);
                    node.prefetch_step();
                }
                HostBackend::Shm(_) => return None,
                HostBackend::Flat(flat) => {
                    call.payloads = Flat::payloads(plan, reproducible)?;
                    flat.begin_short(&header, plan, call.payloads);
                }
                HostBackend::Hierarchical(hierarchical) => {
                    call.payloads = hierarchical.payloads(plan, reproducible)?;
                    hierarchical.begin_agreement(&header, plan, Some(call.payloads));
                }
            }
        }
        Some(call)
    }

    /// Goes on with a short `call`. It gives the route if all headers were equal, and `plan` has then been run.
    ///
    /// # Safety
    /// The call was [begun](Self::begin_short) with this `plan`, and has not yet been ready. The plan is still valid, and
    /// matches those of ranks with the same header.
    #[inline]
    pub unsafe fn poll_short(
        &mut self,
        call: &ShortCall,
        plan: &Plan,
        waiter: &mut Waiter,
    ) -> Poll<Result<Option<Route>>> {
        // SAFETY: the caller has begun the call on this route, with this plan, which is valid and matches the others'.
        let verdict = unsafe {
            match &mut self.backend {
                HostBackend::Shm(node) => {
                    ready!(waiter.poll_step(node));
                    node.complete_call(&call.header, plan, waiter)?
                }
                HostBackend::Flat(flat) => ready!(flat.poll_short(plan, call.payloads, waiter))?,
                HostBackend::Hierarchical(hierarchical) => {
                    ready!(hierarchical.poll_agreement(plan, Some(call.payloads), waiter))?
                }
            }
        };
        let choice = self.choice.as_ref().filter(|_| verdict == Verdict::Agreed);
        Poll::Ready(Ok(choice.map(|choice| choice.route)))
    }
}

/// A hash of what spare memory must have in common with the memory that `member` needs.
fn spare_key(member: &Member) -> u64 {
    let Member { topology, settings, .. } = member;
    let world_ranks = topology.node_ranks().iter().map(|&rank| member.comm().world_ranks[rank]);
    let has_area = topology.nodes() > 1;
    digest((Vec::from_iter(world_ranks), settings.chunk_size, has_area))
}

/// The name that a rank gives if it has no spare.
pub(crate) const NO_SPARE: u64 = 0;

/// The shared memory of a closed communicator, which a rank offers for a new one.
pub(crate) struct SpareMemory {
    /// It is the same on the ranks that have the same memory, in the same state.
    pub name: u64,
    memory: NodeMemory,
}

impl SpareMemory {
    /// Takes memory that `member` could use, if its rank has any.
    pub fn take(member: &Member) -> Option<Self> {
        let memory = member.job.spares.take(spare_key(member))?;
        Some(Self { name: memory.node.sign_on(), memory })
    }
}

/// Takes the memory of a closed communicator, if the ranks of each node all have the same. It is collective.
fn reuse_spare(team: Team) -> Result<Option<NodeMemory>> {
    let topology = &team.member.topology;
    let spare = SpareMemory::take(team.member);
    let names = team.all_gather(spare.as_ref().map_or(NO_SPARE, |spare| spare.name))?;
    let mut name_of_node = vec![None; topology.nodes()];
    for (rank, &name) in names.iter().enumerate() {
        let first_on_node = *name_of_node[topology.node_of(rank)].get_or_insert(name);
        if name == NO_SPARE || name != first_on_node {
            return Ok(None);
        }
    }
    Ok(spare.map(|spare| spare.memory))
}

/// Gives the ranks of each node their shared memory. It is collective.
fn join_node(team: Team) -> Outcome<NodeMemory> {
    if let Some(spare) = reuse_spare(team)? {
        return Ok(spare);
    }
    let topology = &team.member.topology;
    let rank = topology.local_rank();
    let size = topology.node_ranks().len();
    // All use the tuning of the node's first rank, because the cores of one node may differ.
    let own_tuning = match team.member.settings.chunk_size {
        _ if rank != 0 => Tuning::zeroed(),
        Some(chunk) => Tuning::scaled(chunk),
        None => Tuning::detect(size),
    };
    let tuning = team.of_leader(own_tuning)?;
    let threads = share_among_threads(team, "address space", || AddressSpace::new(size))?;
    let node = share_memory(team, "slots", Node::extent(size, tuning), |segment| {
        Node::new(segment, rank, size, tuning, threads)
    })?;
    if topology.nodes() == 1 {
        return Ok(NodeMemory { node, area: None });
    }
    let area = share_memory(team, "area", AREA, |mut area| {
        area.close_file();
        Ok(area)
    })?;
    Ok(NodeMemory { node, area: Some(area) })
}
