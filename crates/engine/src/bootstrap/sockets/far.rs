//! Connecting every pair of ranks on different nodes by TCP. Both ends prove the job's secret first.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use allcomm_net::interface::source_for;
use allcomm_net::{Dial, Door, NotInherited, Secret, Visitor, keep_alive, link_timeout};
use allcomm_types::{Error, ErrorKind, Result};

use super::address::{Access, Address};
use super::wait::Wait;
use crate::model::mismatch::RankList;

const ADVICE: &str = "set ALLCOMM_INTERFACE to an interface on which all nodes reach each other";

/// The sockets to the ranks of other nodes, while they are being made.
struct Connecting<'a> {
    addresses: &'a [Address],
    secret: &'a Secret,
    link_timeout: Option<Duration>,
    /// One for each rank of the job.
    streams: Vec<Option<NotInherited<TcpStream>>>,
    dials: Vec<Outgoing>,
    /// The ranks that have yet to connect to this one.
    expected: Vec<usize>,
}

struct Outgoing {
    dial: Dial,
    to: usize,
    address: SocketAddr,
}

/// A socket for each of the ranks at those `addresses` that is on another node than `rank`, whose `door` this is.
pub(super) fn connect(
    mut door: Option<Door>,
    rank: usize,
    addresses: &[Address],
    secret: &Secret,
    timeout: Option<Duration>,
) -> Result<Vec<Option<NotInherited<TcpStream>>>> {
    check_access(addresses)?;
    let mut connecting = Connecting::start(rank, addresses, secret)?;
    let mut wait = Wait::between_nodes(timeout);
    loop {
        connecting.advance_dials()?;
        if let Some(door) = &mut door {
            connecting.admit(door)?;
        }
        let absent = connecting.absent();
        if absent.is_empty() {
            return Ok(connecting.streams);
        }
        wait.pause_for(&absent, || connecting.name(&absent, rank))?;
    }
}

/// Fails, on all ranks alike, if some pair has no way to connect.
fn check_access(addresses: &[Address]) -> Result<()> {
    let mut first_outward: Option<usize> = None;
    for (rank, address) in addresses.iter().enumerate() {
        match &address.access {
            Access::At(_) => {}
            Access::Failed(why) => {
                let message = format!("rank {rank} can't listen for other nodes: {why}");
                return Err(Error::new(ErrorKind::Unavailable, message).blaming([rank]));
            }
            Access::OnlyOutward => {
                let first = *first_outward.get_or_insert(rank);
                if addresses[first].node != address.node {
                    let message = format!(
                        "ranks {first} and {rank} are on different nodes, but both have only a loopback \
                         address, such as 127.0.0.1; {ADVICE}"
                    );
                    return Err(Error::new(ErrorKind::Unavailable, message).blaming([first, rank]));
                }
            }
        }
    }
    Ok(())
}

impl<'a> Connecting<'a> {
    /// Dials the ranks that it is for `rank` to dial. Of two that listen, that is the later one.
    fn start(rank: usize, addresses: &'a [Address], secret: &'a Secret) -> Result<Self> {
        let mut connecting = Self {
            addresses,
            secret,
            link_timeout: link_timeout()?,
            streams: addresses.iter().map(|_| None).collect(),
            dials: Vec::new(),
            expected: Vec::new(),
        };
        let own = &addresses[rank];
        let listens = matches!(own.access, Access::At(_));
        for (other, theirs) in
            addresses.iter().enumerate().filter(|(_, theirs)| theirs.node != own.node)
        {
            match theirs.access {
                Access::At(address) if other < rank || !listens => {
                    let dial = connecting
                        .dial(address, rank)
                        .map_err(|error| unreachable(other, address, &error))?;
                    connecting.dials.push(Outgoing { dial, to: other, address });
                }
                _ => connecting.expected.push(other),
            }
        }
        Ok(connecting)
    }

    fn dial(&self, address: SocketAddr, own_rank: usize) -> io::Result<Dial> {
        let dial = Dial::start(address, own_rank as u64)?;
        // The limit also holds for making the connection.
        if let Some(limit) = self.link_timeout {
            keep_alive(&dial, limit)?;
        }
        Ok(dial)
    }

    fn advance_dials(&mut self) -> Result<()> {
        for index in (0..self.dials.len()).rev() {
            let Outgoing { dial, to, address } = &mut self.dials[index];
            if dial.advance(self.secret).map_err(|error| unreachable(*to, *address, &error))? {
                let Outgoing { dial, to, .. } = self.dials.swap_remove(index);
                self.streams[to] = Some(dial.into_stream());
            }
        }
        Ok(())
    }

    fn admit(&mut self, door: &mut Door) -> Result<()> {
        let failed = |error| Error::io("accepting a rank of another node", error);
        while let Some(Visitor { stream, id }) = door.admit(self.secret).map_err(failed)? {
            let Ok(index) = self.expected.binary_search(&(id as usize)) else {
                return Err(Error::invalid("two processes have been given the same rank"));
            };
            if let Some(limit) = self.link_timeout {
                keep_alive(&stream, limit).map_err(failed)?;
            }
            self.streams[self.expected.remove(index)] = Some(stream);
        }
        Ok(())
    }

    fn absent(&self) -> Vec<usize> {
        let mut absent = self.expected.clone();
        absent.extend(self.dials.iter().map(|outgoing| outgoing.to));
        absent.sort_unstable();
        absent
    }

    /// The `absent` ranks, with the addresses of the first and of this `rank`, for a timeout's message.
    fn name(&self, absent: &[usize], rank: usize) -> String {
        let place = |rank: usize| match &self.addresses[rank].access {
            Access::At(address) => format!("rank {rank} is at {address}"),
            _ => format!("rank {rank} is on the store's node"),
        };
        format!("{} ({}, and {})", RankList(absent), place(absent[0]), place(rank))
    }
}

/// The error of a dial to the `rank` at `address`.
fn unreachable(rank: usize, address: SocketAddr, error: &io::Error) -> Error {
    let source = source_for(address.ip()).map_or("this host".into(), |source| source.to_string());
    let advice = if error.kind() == io::ErrorKind::PermissionDenied {
        "give ALLCOMM_TOKEN the same value on all nodes"
    } else {
        ADVICE
    };
    let message =
        format!("can't connect from {source} to rank {rank} at {address}: {error}; {advice}");
    Error::new(ErrorKind::Unavailable, message).blaming([rank])
}
