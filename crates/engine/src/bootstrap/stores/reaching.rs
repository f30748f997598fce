//! Connecting to a store, which may not be listening yet.

use std::io;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use allcomm_net::interface::source_for;
use allcomm_net::resolve;
use allcomm_types::{Error, ErrorKind, Result};

use crate::progress::waits::clock::Clock;

/// The longest that one attempt blocks, and so hides a Ctrl-C.
pub(super) const ATTEMPT: Duration = Duration::from_secs(5);

/// How long a store that must be there already gets to answer.
const WHEN_RUNNING: Duration = Duration::from_secs(30);

const PAUSE: Duration = Duration::from_millis(20);

/// Where a store is.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub host: String,
    pub port: u16,
}

/// Whether a store was started before the ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Presence {
    Running,
    /// Its host may not even have a name yet.
    Expected,
}

/// Repeats an `attempt` to connect to the store at that `place`, for as long as another could succeed.
pub(super) fn reach<T>(
    place: &Place,
    presence: Presence,
    timeout: Option<Duration>,
    attempt: impl Fn(SocketAddr) -> io::Result<T>,
) -> Result<T> {
    let mut limit = timeout.unwrap_or(Duration::MAX);
    if presence == Presence::Running {
        limit = limit.min(WHEN_RUNNING);
    }
    let mut clock = Clock::default();
    let start = std::time::Instant::now();
    loop {
        let error = match resolve((place.host.as_str(), place.port)).and_then(&attempt) {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        let is_final = match error.kind() {
            io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidData => true,
            io::ErrorKind::ConnectionRefused => presence == Presence::Running,
            _ => false,
        };
        if is_final || start.elapsed() > limit {
            return Err(place.unreachable(&error));
        }
        clock.tick();
        clock.check_signals()?;
        thread::sleep(PAUSE);
    }
}

impl Place {
    fn unreachable(&self, error: &io::Error) -> Error {
        let Self { host, port } = self;
        let source = resolve((host.as_str(), *port)).and_then(|address| source_for(address.ip()));
        let source = source.map_or("this host".into(), |source| source.to_string());
        let message = format!(
            "can't connect from {source} to the job's store at {host}, port {port}: {error}"
        );
        Error::new(ErrorKind::Unavailable, message)
    }

    /// The error of a request that has failed.
    pub fn lost(&self, error: io::Error) -> Error {
        Error::io(&format!("using the job's store at {}, port {}", self.host, self.port), error)
    }
}
