//! What a rank tells the others before they connect.

use std::fs;
use std::net::SocketAddr;

use allcomm_net::{Secret, frame, random_bytes};
use allcomm_shm::SocketName;
use allcomm_types::{Error, ErrorKind, Result};

use crate::model::call::digest;
use crate::model::placement::{CpuMask, cpu_mask};
use crate::model::protocol::{self, PROTOCOL};

/// How the ranks of other nodes can connect to one.
#[derive(Clone, Debug)]
pub(super) enum Access {
    /// It listens at this address.
    At(SocketAddr),
    /// It knows no address of its own but loopback, so it must be the one to connect.
    OnlyOutward,
    /// It has failed to listen, for this reason.
    Failed(String),
}

#[derive(Clone, Debug)]
pub(super) struct Address {
    /// A hash of the kernel's boot and of the network namespace, in which a Unix socket's name holds.
    pub node: u64,
    pub name: SocketName,
    pub cpus: CpuMask,
    pub access: Access,
    /// The rank's share of the job's secret.
    share: [u8; 16],
}

impl Address {
    pub fn of_this_process(name: SocketName, access: Access) -> Self {
        let boot = fs::read("/proc/sys/kernel/random/boot_id").ok();
        let namespace = fs::read_link("/proc/self/ns/net").ok();
        Self {
            node: digest((boot, namespace)),
            name,
            cpus: cpu_mask(),
            access,
            share: random_bytes(),
        }
    }

    /// The build's [`PROTOCOL`] is the first byte, here as in every other build.
    pub fn encode(&self) -> Vec<u8> {
        let (socket, failure) = match &self.access {
            Access::At(socket) => (socket.to_string(), ""),
            Access::OnlyOutward => (String::new(), ""),
            Access::Failed(why) => (String::new(), why.as_str()),
        };
        let fields = frame::pack(&[
            self.node.to_le_bytes().as_slice(),
            &self.name,
            bytemuck::bytes_of(&self.cpus),
            &self.share,
            socket.as_bytes(),
            failure.as_bytes(),
        ]);
        [vec![PROTOCOL], fields].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let [node, name, cpus, share, socket, failure] =
            frame::unpack(bytes.get(1..)?)?.try_into().ok()?;
        let access = if !failure.is_empty() {
            Access::Failed(String::from_utf8(failure).ok()?)
        } else if socket.is_empty() {
            Access::OnlyOutward
        } else {
            Access::At(str::from_utf8(&socket).ok()?.parse().ok()?)
        };
        Some(Self {
            node: u64::from_le_bytes(node.try_into().ok()?),
            name: name.try_into().ok()?,
            cpus: bytemuck::try_pod_read_unaligned(&cpus).ok()?,
            access,
            share: share.try_into().ok()?,
        })
    }
}

/// Decodes the address of every rank.
pub(super) fn parse(addresses: &[Vec<u8>]) -> Result<Vec<Address>> {
    protocol::compare(addresses.iter().map(|bytes| bytes.first().copied().unwrap_or(0)))?;
    let mut parsed = Vec::new();
    for (rank, bytes) in addresses.iter().enumerate() {
        let Some(address) = Address::decode(bytes) else {
            let message = format!("what rank {rank} has given is not an address of allcomm's");
            return Err(Error::new(ErrorKind::Mismatch, message).blaming([rank]));
        };
        parsed.push(address);
    }
    Ok(parsed)
}

/// The secret of the job whose ranks have these `addresses`. It takes having read all of those, and the user's token if
/// there is one.
pub(super) fn secret_of(addresses: &[Address]) -> Secret {
    let shares = Vec::from_iter(addresses.iter().map(|address| address.share.as_slice()));
    Secret::from_environment().unwrap_or_else(Secret::public).derive(&shares)
}
