//! Our own store, which `allcomm run` has, or else rank 0.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use allcomm_net::store::{Client, Invitation, Server, exited_key};
use allcomm_net::{Secret, link_timeout, make_room_for_sockets, resolve};
use allcomm_types::{Error, ErrorKind, Result, lock};

use super::meeting::Store;
use super::reaching::{ATTEMPT, Place, Presence, reach};

pub(super) struct OurStore {
    client: Client,
    pub place: Place,
}

impl OurStore {
    /// Connects to the store of `allcomm run`.
    pub fn of_launcher(invitation: &Invitation, timeout: Option<Duration>) -> Result<Self> {
        let place =
            Place { host: invitation.address.ip().to_string(), port: invitation.address.port() };
        Self::connect(place, &invitation.secret, Presence::Running, timeout)
    }

    /// Connects to the store that rank 0 runs at that `place`, and starts it first if this is that `rank`, of `size`.
    pub fn of_rank_zero(
        place: Place,
        rank: usize,
        size: usize,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let token = Secret::from_environment();
        let address = resolve((place.host.as_str(), place.port));
        let is_on_loopback = address.as_ref().is_ok_and(|address| address.ip().is_loopback());
        if token.is_none() && !is_on_loopback {
            return Err(Error::invalid(format!(
                "rank 0 is to run the job's store at {}, which other hosts can reach; give \
                 ALLCOMM_TOKEN the same random value on all nodes",
                place.host
            )));
        }
        if rank == 0 {
            make_room_for_sockets(size);
            host(address.map_err(|error| place.lost(error))?, token.clone())?;
        }
        Self::connect(place, &token.unwrap_or_else(Secret::public), Presence::Expected, timeout)
    }

    fn connect(
        place: Place,
        secret: &Secret,
        presence: Presence,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let link_timeout = link_timeout()?;
        let client = reach(&place, presence, timeout, |address| {
            Client::connect(&Invitation { address, secret: secret.clone() }, ATTEMPT, link_timeout)
        })?;
        Ok(Self { client, place })
    }
}

/// Runs a store on the port of `address` for the rest of the process's life, unless it does already.
fn host(mut address: SocketAddr, token: Option<Secret>) -> Result<()> {
    static PORTS: Mutex<Vec<u16>> = Mutex::new(Vec::new());
    let mut ports = lock(&PORTS);
    if ports.contains(&address.port()) {
        return Ok(());
    }
    // A host's name may stand for loopback here, and for another address on the other nodes.
    if token.is_some() {
        let any: IpAddr = if address.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        address.set_ip(any);
    }
    Server::start(address, token.unwrap_or_else(Secret::public), link_timeout()?).map_err(
        |error| Error::io(&format!("starting the job's store at {address} (MASTER_PORT)"), error),
    )?;
    ports.push(address.port());
    Ok(())
}

impl Store for OurStore {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<()> {
        self.client.set(key, value).map_err(|error| self.place.lost(error))
    }

    fn get(&mut self, keys: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
        self.client.get(keys).map_err(|error| self.place.lost(error))
    }

    fn why_absent(&mut self, member: usize) -> Result<Option<Error>> {
        if self.get(&[exited_key(member)])? == [None] {
            return Ok(None);
        }
        let message = format!("rank {member} has exited without calling it");
        Ok(Some(Error::new(ErrorKind::PeerLeft, message).blaming([member])))
    }
}
