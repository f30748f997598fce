//! The tests of doors, frames, interfaces and the store, all on loopback.

mod door;
mod frame;
mod interface;
mod store;

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// No step of a test takes this long.
const LIMIT: Duration = Duration::from_secs(30);
