//! Choosing the interface on which a rank listens for those of other nodes.

use std::net::SocketAddr;

use allcomm_net::interface::{INTERFACE_VARIABLE, Interface};
use allcomm_net::{Door, resolve};
use allcomm_types::{Error, Result};

use crate::model::variables::environment;

/// Where the other ranks may be.
#[derive(Clone, Debug)]
pub enum Reach {
    /// They are all on this node.
    ThisNode,
    /// They have reached a store on the host of this name or address, as this rank has.
    Toward(String),
    /// Nothing is known.
    Anywhere,
}

/// The interface that a rank uses.
#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub interface: Interface,
    /// The reason, to follow the interface and a comma.
    pub why: &'static str,
}

/// Where a rank listens for those of other nodes.
#[derive(Debug)]
pub(super) struct Entrance {
    pub door: Door,
    pub choice: Choice,
}

/// Starts to listen, unless the only address that this rank knows is loopback.
///
/// That is so on the store's own node, if its name stands for loopback there. The rank then connects to the others, and the
/// routes to them give its interface.
pub(super) fn listen(reach: &Reach) -> Result<Option<Entrance>> {
    let named = environment(INTERFACE_VARIABLE).filter(|text| !text.trim().is_empty());
    let choice = match (reach, named) {
        (Reach::ThisNode, _) => return Ok(None),
        (_, Some(text)) => {
            Choice { interface: Interface::named(&text)?, why: "from ALLCOMM_INTERFACE" }
        }
        (Reach::Toward(host), None) => {
            let store = resolve((host.as_str(), 0)).map_err(|error| {
                Error::io(&format!("looking up the store's host, {host}"), error)
            })?;
            Choice { interface: Interface::toward(store.ip())?, why: "on the route to the store" }
        }
        (Reach::Anywhere, None) => {
            Choice { interface: Interface::usual()?, why: "this host's usual one" }
        }
    };
    let interface = &choice.interface;
    if interface.address.is_loopback() {
        return Ok(None);
    }
    let door = Door::open(SocketAddr::new(interface.address, 0))
        .map_err(|error| Error::io(&format!("listening on {interface}"), error))?;
    Ok(Some(Entrance { door, choice }))
}
