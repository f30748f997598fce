//! Choosing the network interface on which other nodes can reach this one.
//!
//! A host's name often stands for a loopback address, and its first interface is often Docker's bridge. So the choice follows
//! the kernel's route to something that all nodes are known to reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::{fmt, io};

use allcomm_types::{Error, ErrorKind, Result};

/// The variable that names the interface to use.
pub const INTERFACE_VARIABLE: &str = "ALLCOMM_INTERFACE";

/// Addresses that are reserved for documentation, so only a default route leads to them.
const FAR_AWAY: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];

/// One address of one of this host's interfaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The name of its device, such as `eth0`.
    pub name: String,
    /// The address, of which an interface may have several.
    pub address: IpAddr,
}

impl Interface {
    /// The interface that has this `address`.
    pub fn with_address(address: IpAddr) -> Result<Self> {
        let address = address.to_canonical();
        // All of 127.0.0.0/8 belongs to the loopback interface, which lists only one of those addresses.
        let has_it = |own: &Self| {
            own.address == address || (own.address.is_loopback() && address.is_loopback())
        };
        let found = all()?.into_iter().find(has_it);
        let missing = || format!("no running interface of this host has the address {address}");
        found.ok_or_else(|| Error::new(ErrorKind::Unavailable, missing()))
    }

    /// The interface that a user's `text` names, by its name or by one of its addresses.
    pub fn named(text: &str) -> Result<Self> {
        let text = text.trim();
        let all = all()?;
        let is_meant =
            |own: &&Self| own.name.eq_ignore_ascii_case(text) || text.parse() == Ok(own.address);
        if let Some(found) = all.iter().find(is_meant) {
            return Ok(found.clone());
        }
        let list = Vec::from_iter(all.iter().map(Self::to_string)).join(", ");
        Err(Error::invalid(format!(
            "{INTERFACE_VARIABLE} is {text:?}, but accepts the name or the address of one of this \
             host's interfaces: {list}"
        )))
    }

    /// The interface through which this host reaches `destination`.
    pub fn toward(destination: IpAddr) -> Result<Self> {
        let source = source_for(destination)
            .map_err(|error| Error::io(&format!("finding a route to {destination}"), error))?;
        Self::with_address(source)
    }

    /// The interface of the default route. Without such a route it is the first one, and loopback only if there is no other.
    pub fn usual() -> Result<Self> {
        if let Some(source) = FAR_AWAY.into_iter().find_map(|far| source_for(far).ok()) {
            return Self::with_address(source);
        }
        let first = all()?.into_iter().min_by_key(|own| own.address.is_loopback());
        first
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, "this host has no network interface"))
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.address)
    }
}

/// The address from which this host would reach `destination`. Finding that out sends nothing.
pub fn source_for(destination: IpAddr) -> io::Result<IpAddr> {
    const ANY_PORT: u16 = 9;
    let unspecified: IpAddr = match destination {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((unspecified, 0))?;
    socket.connect((destination, ANY_PORT))?;
    Ok(socket.local_addr()?.ip())
}

/// The addresses of the interfaces that are up, with those of IPv4 first.
fn all() -> Result<Vec<Interface>> {
    let listed = if_addrs::get_if_addrs()
        .map_err(|error| Error::io("listing the network interfaces", error))?;
    let mut all = Vec::new();
    for entry in listed.iter().filter(|entry| entry.is_oper_up() || entry.is_loopback()) {
        // A second address has a label such as `eth0:1`, which is no device's name.
        let (name, _) = entry.name.split_once(':').unwrap_or((&entry.name, ""));
        all.push(Interface { name: name.into(), address: entry.ip() });
    }
    all.sort_by_key(|own| own.address.is_ipv6());
    Ok(all)
}
