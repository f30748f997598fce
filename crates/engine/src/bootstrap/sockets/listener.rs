//! A rank's address, and the start of a job from the addresses of all its ranks.

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, OnceLock};

use allcomm_net::interface::Interface;
use allcomm_net::{NotInherited, make_room_for_sockets};
use allcomm_shm::Offer;
use allcomm_types::trace::Recorder;
use allcomm_types::{Error, Result, lock};

use super::address::{self, Access, Address};
use super::reach::{self, Choice, Entrance, Reach};
use super::running::{self, Connections};
use super::{far, node, ucx};
use crate::bootstrap::pairing::InitCall;
use crate::bootstrap::start::{Bootstrap, Connected, Resolved, start};
use crate::engine::communicator::Communicator;
use crate::model::collective::Collective;
use crate::model::config::Config;
use crate::model::outcome::Outcome;
use crate::model::placement::{OtherContexts, Placement, most_sharers};
use crate::model::settings::Settings;
use crate::model::topology::Topology;
use crate::model::variables::environment;
use crate::progress::job::Job;
use crate::progress::team::Team;
use crate::transport::comm::Comm;
use crate::transport::interface::Group;
use crate::transport::sockets::switch::Switch;
use crate::transport::ucx::lifeline::Lifeline;

/// One rank's sockets, on which it waits for the other ranks of one job.
#[derive(Debug)]
pub struct Listener {
    /// Only the same user's processes can connect to this.
    on_node: Offer,
    /// The job takes this, and closes it once its ranks have connected.
    entrance: Mutex<Option<Entrance>>,
    address: Address,
}

impl Listener {
    /// Starts to listen for ranks within `reach`.
    ///
    /// A failure to listen for other nodes goes in the address, and is an error on all ranks if they turn out to need that.
    pub fn new(reach: Reach) -> Result<Self> {
        running::check_origin()?;
        let on_node = Offer::new()?;
        let entrance = reach::listen(&reach);
        let access = match &entrance {
            Ok(Some(entrance)) => Access::At(entrance.door.address()),
            Ok(None) => Access::OnlyOutward,
            Err(error) => Access::Failed(error.to_string()),
        };
        let address = Address::of_this_process(on_node.name(), access);
        Ok(Self { on_node, entrance: Mutex::new(entrance.unwrap_or(None)), address })
    }

    /// What the other ranks need to know. Whoever has all ranks' addresses has the job's secret too.
    pub fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    /// The ranks among those at `addresses` that are on another node.
    pub fn out_of_reach(&self, addresses: &[Vec<u8>]) -> Result<Vec<usize>> {
        let all = address::parse(addresses)?;
        Ok((0..all.len()).filter(|&rank| all[rank].node != self.address.node).collect())
    }

    /// Joins the ranks that have these `addresses`, this one's among them.
    ///
    /// They may be only some of the launcher's. So errors give their `world_ranks` too, and a rank takes the GPU that it
    /// would have in the world. A listener serves only one such call.
    ///
    /// # Panics
    /// Unless there is a world rank for each address.
    pub fn join_group(
        &self,
        addresses: &[Vec<u8>],
        world_ranks: &[usize],
        config: Config,
    ) -> Result<Arc<Communicator>> {
        self.join_for(None, addresses, world_ranks, config)
    }

    /// [`join_group`](Self::join_group), which also makes sure that a `call` of `init` has met the right ones.
    pub(crate) fn join_for(
        &self,
        call: Option<&InitCall>,
        addresses: &[Vec<u8>],
        world_ranks: &[usize],
        config: Config,
    ) -> Result<Arc<Communicator>> {
        assert_eq!(addresses.len(), world_ranks.len());
        let addresses =
            address::parse(addresses).map_err(|error| error.during(Collective::Init))?;
        let mut bootstrap =
            SocketBootstrap { listener: self, call, addresses, world_ranks, is_first_job: false };
        start(&mut bootstrap, Resolved::from(config))
    }
}

/// The start of a job whose ranks have each other's addresses.
struct SocketBootstrap<'a> {
    listener: &'a Listener,
    call: Option<&'a InitCall>,
    addresses: Vec<Address>,
    /// The launcher's number for each rank.
    world_ranks: &'a [usize],
    /// Whether the process has had no job before, which is known once the ranks are connected.
    is_first_job: bool,
}

impl SocketBootstrap<'_> {
    fn topology(&self, rank: usize, settings: &Settings) -> Topology {
        let mut labels = HashMap::new();
        let label_of = |(other, address): (usize, &Address)| {
            let pretended = settings.ranks_per_node.map(|ranks| other / ranks.max(1));
            let unused = labels.len() as u32;
            *labels.entry((address.node, pretended)).or_insert(unused)
        };
        Topology::new(rank, self.addresses.iter().enumerate().map(label_of))
    }

    /// Gives this `rank` a lifeline to each other, of which it has those on its node already, and starts UCX over them.
    fn connect_nodes(
        &self,
        rank: usize,
        near: Vec<Option<UnixStream>>,
        settings: &Settings,
    ) -> Result<Connections> {
        let timeout = settings.limits.timeout;
        let secret = address::secret_of(&self.addresses);
        let entrance = lock(&self.listener.entrance).take();
        let choice = entrance.as_ref().map(|entrance| entrance.choice.clone());
        let door = entrance.map(|entrance| entrance.door);
        let far = far::connect(door, rank, &self.addresses, &secret, timeout)?;
        let choice = match choice {
            Some(choice) => choice,
            None => choice_from(&far)?,
        };
        let mut lifelines = Vec::new();
        for sockets in near.into_iter().zip(far) {
            lifelines.push(match sockets {
                (Some(stream), _) => Some(Lifeline::near(stream)?),
                (None, Some(stream)) => Some(Lifeline::far(stream)?),
                (None, None) => None,
            });
        }
        ucx::connect(rank, lifelines, secret.number("tags"), &choice, timeout).map(Connections::Ucx)
    }

    /// This process's number on its node among all the launcher's ranks, which chooses its GPU.
    fn local_rank(&self, rank: usize, topology: &Topology) -> usize {
        /// The number, once a job of ranks from 0 on has shown it.
        static SEEN: OnceLock<usize> = OnceLock::new();
        let is_world = self.world_ranks.len() > 1
            && self.world_ranks.iter().copied().eq(0..self.world_ranks.len());
        if is_world {
            SEEN.get_or_init(|| topology.local_rank());
            return topology.local_rank();
        }
        // The last resort gives the same GPU where nodes are filled one after another.
        let of_launcher = || environment("LOCAL_RANK")?.trim().parse().ok();
        SEEN.get().copied().or_else(of_launcher).unwrap_or(self.world_ranks[rank])
    }
}

impl Bootstrap for SocketBootstrap<'_> {
    fn job(&self, _settings: &Settings) -> Result<Arc<Job>> {
        let own_name = self.listener.address.name;
        let Some(rank) = self.addresses.iter().position(|address| address.name == own_name) else {
            return Err(Error::invalid("another process has been given this one's rank"));
        };
        Ok(Job::new(rank, self.addresses.len(), Recorder::of_process(), Arc::default()))
    }

    fn connect(&mut self, job: &Arc<Job>, settings: &Settings) -> Result<Connected> {
        // A rank has a lifeline to each other, and UCX's connection, of which it has two for a moment.
        make_room_for_sockets(3 * (job.ranks - 1));
        let topology = self.topology(job.rank, settings);
        let near = node::connect(
            &self.listener.on_node,
            job.rank,
            &self.addresses,
            settings.limits.timeout,
        )?;
        let connections = if topology.nodes() == 1 {
            lock(&self.listener.entrance).take();
            Connections::Sockets(Switch::start(near)?)
        } else {
            self.connect_nodes(job.rank, near, settings)?
        };

        let own = &self.addresses[job.rank];
        let on_node = self.addresses.iter().filter(|address| address.node == own.node);
        let sharers = most_sharers(&own.cpus, on_node.map(|address| &address.cpus));
        let local_rank = self.local_rank(job.rank, &topology);
        let placement =
            Arc::new(Placement::new(local_rank, sharers, settings, OtherContexts::Expect));

        let group = Group::root(job.rank, (0..job.ranks as u32).collect());
        let transport = connections.transport(&group);
        let mut comm = Comm::new(group, transport, settings.limits);
        comm.launched_ranks = Some(self.world_ranks.into());

        self.is_first_job = running::take_first_turn();
        running::watch(job.clone(), connections, placement.clone(), settings.limits)?;
        Ok(Connected { comm, topology, placement })
    }

    fn check_pairing(&self, team: Team) -> Outcome<()> {
        self.call.map_or(Ok(()), |call| call.check(team))
    }

    /// A process has one timeline, which its first job writes.
    fn writes_timeline(&self) -> bool {
        self.is_first_job
    }
}

/// The interface of a rank that has not listened, from the sockets by which it has connected to the `far` ranks.
fn choice_from(far: &[Option<NotInherited<TcpStream>>]) -> Result<Choice> {
    let address = match far.iter().flatten().next() {
        Some(stream) => stream.local_addr()?.ip(),
        None => Ipv4Addr::LOCALHOST.into(),
    };
    Ok(Choice {
        interface: Interface::with_address(address)?,
        why: "on the route to the other nodes",
    })
}
