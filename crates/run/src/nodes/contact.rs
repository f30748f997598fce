//! Opening the store on node 0, and reaching it from each node.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::thread;
use std::time::{Duration, Instant};

use allcomm_net::interface::source_for;
use allcomm_net::store::{Client, Invitation, Server};
use allcomm_net::{TOKEN_VARIABLE, resolve};
use allcomm_types::{Error, Result};

use crate::event::say;
use crate::job::Cluster;

const DEFAULT_JOIN_TIMEOUT: Duration = Duration::from_secs(300);

/// A launcher that has waited this long says what it is waiting for.
const TIME_TO_EXPLAIN: Duration = Duration::from_secs(2);

/// The least and the most time that one attempt to connect gets.
const ATTEMPT_TIMES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];

/// The time between two attempts.
const RETRY_PERIOD: Duration = Duration::from_millis(50);

/// The time that the launchers have to meet.
pub(super) struct JoinTime {
    start: Instant,
    pub limit: Duration,
    /// The limit while node 0's host can't be found or doesn't answer. That is most often a wrong address, so it is short
    /// unless the user has asked to wait.
    limit_out_of_reach: Duration,
}

impl JoinTime {
    pub fn start(cluster: &Cluster) -> Self {
        let limit = cluster.join_timeout.unwrap_or(DEFAULT_JOIN_TIMEOUT);
        let limit_out_of_reach = cluster.join_timeout.or(cluster.link_timeout).unwrap_or(limit);
        Self { start: Instant::now(), limit, limit_out_of_reach }
    }

    pub fn is_over(&self) -> bool {
        self.start.elapsed() >= self.limit
    }

    /// Whether the user would by now like to know what is being waited for.
    pub fn is_long(&self) -> bool {
        self.start.elapsed() >= TIME_TO_EXPLAIN
    }

    /// The time that is left for a host which has been out of reach `since` then.
    fn left_out_of_reach(&self, since: Instant) -> Duration {
        self.limit_out_of_reach.saturating_sub(since.elapsed())
    }
}

/// Looks up node 0. A name may be unknown for a while, as a container's is when that has just started.
fn look_up(cluster: &Cluster, time: &JoinTime) -> Result<SocketAddr> {
    const LOOKUP_PERIOD: Duration = Duration::from_millis(500);
    let host = cluster.address.host.as_str();
    loop {
        match resolve((host, cluster.address.port)) {
            Ok(address) => return Ok(address),
            Err(error) if time.left_out_of_reach(time.start).is_zero() => {
                return Err(Error::io(&format!("looking up {host}, from --address"), error));
            }
            Err(_) => thread::sleep(LOOKUP_PERIOD),
        }
    }
}

/// Starts the store, and returns the address on which it listens.
pub(super) fn host_store(cluster: &Cluster, time: &JoinTime) -> Result<IpAddr> {
    let found = look_up(cluster, time)?;
    let given = &cluster.address;
    if !is_own(found.ip()) {
        return Err(Error::invalid(format!(
            "--node-rank 0 is for the host of --address {given}, but {} is not an address of this host",
            found.ip()
        )));
    }
    // Other nodes may know a name by another address: Debian gives a host's own name 127.0.1.1.
    let is_exact = given.host == "localhost" || given.host.parse::<IpAddr>().is_ok();
    let listening = match found.ip() {
        exact if is_exact => exact,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let address = SocketAddr::new(listening, given.port);
    match Server::start(address, cluster.secret.clone(), cluster.link_timeout) {
        Ok(_) => Ok(listening),
        Err(error) if error.kind() == ErrorKind::AddrInUse => Err(Error::invalid(format!(
            "the port of --address {given} is in use, by another program or by another launcher \
             with --node-rank 0"
        ))),
        Err(error) => Err(Error::io(&format!("listening at {given}"), error)),
    }
}

fn is_own(address: IpAddr) -> bool {
    !TcpListener::bind((address, 0)).is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable)
}

/// Connects to the store, which may not have started yet, and returns its address too.
pub(super) fn connect(cluster: &Cluster, time: &JoinTime) -> Result<(Client, SocketAddr)> {
    let address = look_up(cluster, time)?;
    let invitation = Invitation { address, secret: cluster.secret.clone() };
    let path = describe_path(cluster, address);
    let failed = |why: String| {
        let message = format!("could not join node 0's launcher {path}: {why}");
        Error::new(allcomm_types::ErrorKind::Unavailable, message)
    };
    let mut has_explained = false;
    let mut last_answer = time.start;
    loop {
        let [least, most] = ATTEMPT_TIMES;
        let limit = time.left_out_of_reach(last_answer).clamp(least, most);
        let error = match Client::connect(&invitation, limit, cluster.link_timeout) {
            Ok(client) => return Ok((client, address)),
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::PermissionDenied if error.raw_os_error().is_none() => {
                return Err(failed(format!("its {TOKEN_VARIABLE} is not the same as this node's")));
            }
            ErrorKind::InvalidData => return Err(failed(error.to_string())),
            // The host is there, but its launcher isn't yet.
            ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::UnexpectedEof => {
                last_answer = Instant::now();
                if time.is_over() {
                    return Err(failed(format!(
                        "none has listened there in {:?}; --join-timeout sets that time",
                        time.limit
                    )));
                }
            }
            _ if time.is_over() || time.left_out_of_reach(last_answer).is_zero() => {
                return Err(failed(format!(
                    "{error}; check the address and any firewall, or wait longer with --join-timeout"
                )));
            }
            _ => {}
        }
        if time.is_long() && !has_explained {
            say(format_args!("waiting for node 0's launcher {path}"));
            has_explained = true;
        }
        thread::sleep(RETRY_PERIOD);
    }
}

/// Names both ends of the connection to the store, as in "at node0:29400 (10.0.0.1) from 10.0.0.2".
pub(super) fn describe_path(cluster: &Cluster, store: SocketAddr) -> String {
    let mut path = format!("at {}", cluster.address);
    if cluster.address.host.parse() != Ok(store.ip()) {
        path += &format!(" ({})", store.ip());
    }
    match source_for(store.ip()) {
        Ok(source) => format!("{path} from {source}"),
        Err(_) => format!("{path}, to which this host has no route"),
    }
}
