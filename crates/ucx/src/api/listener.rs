//! Accepting connections.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allcomm_net::{Door, Secret, TOKEN_VARIABLE, Visitor};
use allcomm_types::{Error, Result};

use crate::api::endpoint::Endpoint;
use crate::progress::{Progress, StateMachine};
use crate::protocol::handshake::{Handshake, Setup, turn_away};
use crate::sys::sleep::Sleep;

/// Clients beyond this many that have yet to be accepted are turned away.
const BACKLOG: usize = 128;

/// How soon the door is tried again, if it has run out of descriptors or may be crowded.
const RETRY: Duration = Duration::from_secs(1);

/// Takes connections on one address. Dropping it stops that, and leaves accepted endpoints as they are.
pub struct Listener {
    progress: Arc<Progress<Acceptor>>,
    address: SocketAddr,
}

/// Makes endpoints for the clients that prove the secret, and keeps them until the user accepts them.
struct Acceptor {
    setup: Arc<Setup>,
    secret: Secret,
    /// This is `None` once the listener has been dropped.
    door: Option<Door>,
    /// When the door last failed, until it works again.
    failed_at: Option<Instant>,
    handshakes: Vec<Handshake>,
    waiting: VecDeque<Result<Endpoint>>,
}

impl Acceptor {
    /// Returns how much longer a door that has failed is left alone.
    fn rest_left(&self) -> Option<Duration> {
        RETRY.checked_sub(self.failed_at?.elapsed())
    }

    /// Takes in the next client that has proved the secret, and returns whether anything happened.
    fn admit(&mut self) -> bool {
        if self.rest_left().is_some() {
            return false;
        }
        let Some(door) = &mut self.door else { return false };
        match door.admit(&self.secret) {
            Ok(visitor) => {
                self.failed_at = None;
                let Some(visitor) = visitor else { return false };
                self.answer(visitor);
            }
            Err(error) => {
                // The user hears once of a failure that lasts.
                if self.failed_at.replace(Instant::now()).is_none() {
                    self.waiting.push_back(Err(Error::io("accepting a connection", error)));
                }
            }
        }
        true
    }

    fn answer(&mut self, visitor: Visitor) {
        if self.handshakes.len() + self.waiting.len() >= BACKLOG {
            return turn_away(&visitor, &format!("it has yet to accept {BACKLOG} earlier clients"));
        }
        match Handshake::answer(self.setup.clone(), visitor) {
            Ok(handshake) => self.handshakes.push(handshake),
            Err(error) => self.waiting.push_back(Err(error)),
        }
    }

    /// Returns whether a handshake has ended.
    fn advance_handshakes(&mut self) -> bool {
        let before = self.handshakes.len();
        self.handshakes.retain_mut(|handshake| match handshake.advance() {
            Ok(None) => true,
            Ok(Some(link)) => {
                self.waiting.push_back(Endpoint::start(link, &self.setup.options));
                false
            }
            // A client that gives up, or can't connect, is no failure of the listener's.
            Err(_) => false,
        });
        self.handshakes.len() < before
    }

    fn close(&mut self) {
        self.door = None;
        self.handshakes.clear();
        self.waiting.clear();
    }
}

impl StateMachine for Acceptor {
    fn advance(&mut self) -> bool {
        self.admit() | self.advance_handshakes()
    }

    fn is_finished(&self) -> bool {
        self.door.is_none()
    }

    fn plan_sleep(&mut self, sleep: &mut Sleep) {
        for handshake in &mut self.handshakes {
            handshake.plan_sleep(sleep);
        }
        if let Some(left) = self.rest_left() {
            return sleep.at_most(left);
        }
        let Some(door) = &self.door else { return };
        for socket in door.sockets() {
            sleep.watch(socket);
        }
        let has_strangers = door.sockets().count() > 1;
        if has_strangers {
            sleep.at_most(RETRY);
        }
    }
}

impl Listener {
    pub(crate) fn new(setup: Arc<Setup>, address: SocketAddr) -> Result<Self> {
        if setup.token.is_none() && !address.ip().to_canonical().is_loopback() {
            return Err(Error::invalid(format!(
                "other hosts can reach that address, so it needs a token; give the listener and its \
                 clients the same random one, in {TOKEN_VARIABLE} or Options::token, or listen on \
                 127.0.0.1"
            )));
        }
        let door = Door::open(address)?;
        let address = door.address();
        let acceptor = Acceptor {
            secret: setup.secret(),
            setup,
            door: Some(door),
            failed_at: None,
            handshakes: Vec::new(),
            waiting: VecDeque::new(),
        };
        Ok(Self { progress: Progress::start(acceptor)?, address })
    }

    /// The address, with the port that was picked.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next client that has proved the token. Up to 128 can connect, and send, before they are accepted.
    pub async fn accept(&self) -> Result<Endpoint> {
        self.progress.until(|acceptor| acceptor.waiting.pop_front()).await
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.progress.update_and_wake(Acceptor::close);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}
