//! A rank's address, and the start of a job from the addresses of all its ranks.

use std::fs;
use std::sync::Arc;

use allcomm_shm::{Offer, SocketName};
use allcomm_types::trace::Recorder;
use allcomm_types::{Error, ErrorKind, Result};
use bytemuck::{Pod, Zeroable};

use super::connect::connect_all;
use super::running;
use crate::bootstrap::start::{Bootstrap, Connected, Resolved, start};
use crate::engine::communicator::Communicator;
use crate::model::call::digest;
use crate::model::collective::Collective;
use crate::model::config::Config;
use crate::model::placement::{CpuMask, OtherContexts, Placement, cpu_mask, most_sharers};
use crate::model::protocol::{self, PROTOCOL};
use crate::model::settings::Settings;
use crate::model::topology::Topology;
use crate::progress::job::Job;
use crate::transport::comm::Comm;
use crate::transport::interface::Group;
use crate::transport::sockets::switch::Switch;
use crate::transport::sockets::transport::SocketTransport;

/// What a rank tells the others before they connect.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Address {
    /// The build's [`PROTOCOL`] is the first byte, here as in every other build.
    protocol: [u8; 8],
    /// A hash of the kernel's boot and of the network namespace, in which a socket's name holds.
    node: u64,
    name: SocketName,
    cpus: CpuMask,
}

/// One rank's socket, to which only the same user's processes can connect.
#[derive(Debug)]
pub struct Listener(Offer);

impl Listener {
    /// Starts to listen.
    pub fn new() -> Result<Self> {
        running::check_origin()?;
        Offer::new().map(Self)
    }

    fn own_address(&self) -> Address {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
        let namespace = fs::read_link("/proc/self/ns/net").ok();
        Address {
            protocol: [PROTOCOL; 8],
            node: digest((boot, namespace)),
            name: self.0.name(),
            cpus: cpu_mask(),
        }
    }

    /// What the other ranks need to know.
    pub fn address(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.own_address()).into()
    }

    /// The ranks among those at `addresses` that are on another node.
    pub fn out_of_reach(&self, addresses: &[Vec<u8>]) -> Result<Vec<usize>> {
        let all = parse(addresses)?;
        let node = self.own_address().node;
        Ok((0..all.len()).filter(|&rank| all[rank].node != node).collect())
    }

    /// Joins the ranks that have these `addresses`, this one's among them.
    ///
    /// They may be only some of the launcher's. So errors give their `world_ranks` too, and a rank takes the GPU that it
    /// would have in the world.
    ///
    /// # Panics
    /// Unless there is a world rank for each address.
    pub fn join_group(
        &self,
        addresses: &[Vec<u8>],
        world_ranks: &[usize],
        config: Config,
    ) -> Result<Arc<Communicator>> {
        assert_eq!(addresses.len(), world_ranks.len());
        let addresses = parse(addresses).map_err(|error| error.during(Collective::Init))?;
        let mut bootstrap =
            SocketBootstrap { listener: &self.0, addresses, world_ranks, is_first_job: false };
        start(&mut bootstrap, Resolved::from(config))
    }
}

fn parse(addresses: &[Vec<u8>]) -> Result<Vec<Address>> {
    protocol::compare(addresses.iter().map(|bytes| bytes.first().copied().unwrap_or(0)))?;
    let mut parsed = Vec::new();
    for (rank, bytes) in addresses.iter().enumerate() {
        let Ok(address) = bytemuck::try_pod_read_unaligned(bytes) else {
            let message = format!("what rank {rank} has given is not an address of allcomm's");
            return Err(Error::new(ErrorKind::Mismatch, message).blaming([rank]));
        };
        parsed.push(address);
    }
    Ok(parsed)
}

/// The start of a job whose ranks have each other's addresses.
struct SocketBootstrap<'a> {
    listener: &'a Offer,
    addresses: Vec<Address>,
    /// The launcher's number for each rank.
    world_ranks: &'a [usize],
    /// Whether the process has had no job before, which is known once the ranks are connected.
    is_first_job: bool,
}

impl Bootstrap for SocketBootstrap<'_> {
    fn job(&self, _settings: &Settings) -> Result<Arc<Job>> {
        let own_name = self.listener.name();
        let Some(rank) = self.addresses.iter().position(|address| address.name == own_name) else {
            return Err(Error::invalid("another process has been given this one's rank"));
        };
        Ok(Job::new(rank, self.addresses.len(), Recorder::of_process(), Arc::default()))
    }

    fn connect(&mut self, job: &Arc<Job>, settings: &Settings) -> Result<Connected> {
        let names = Vec::from_iter(self.addresses.iter().map(|address| address.name));
        let streams = connect_all(self.listener, job.rank, &names, settings.limits.timeout)?;
        let switch = Switch::start(streams)?;

        let masks = self.addresses.iter().map(|address| &address.cpus);
        let sharers = most_sharers(&self.addresses[job.rank].cpus, masks);
        let local_rank = self.world_ranks[job.rank];
        let placement =
            Arc::new(Placement::new(local_rank, sharers, settings, OtherContexts::Expect));

        let group = Group::root(job.rank, (0..job.ranks as u32).collect());
        let transport = SocketTransport::boxed(&switch, &group);
        let mut comm = Comm::new(group, transport, settings.limits);
        comm.launched_ranks = Some(self.world_ranks.into());
        let topology = Topology::new(job.rank, names.iter().map(|_| 0));

        self.is_first_job = running::take_first_turn();
        running::watch(job.clone(), switch, placement.clone(), settings.limits)?;
        Ok(Connected { comm, topology, placement })
    }

    /// A process has one timeline, which its first job writes.
    fn writes_timeline(&self) -> bool {
        self.is_first_job
    }
}
