//! A send or a receive over UCX, and how it is withdrawn.
//!
//! A transfer that fails ends the connection to its peer, so that no later one can take its place. A send then counts as
//! done, as over Unix sockets, and a receive stays unfinished. Whoever waits learns of that peer's notice or its loss, which
//! says more than UCX's code. A receive that is still being tested seconds later returns an error of its own.
//!
//! Dropping a transfer gives its memory back, by the first of these steps that works:
//!
//! 1. A receive that nothing has matched is cancelled.
//! 2. The receiver of a send is asked to throw it away, and a transfer that has been matched is left to finish. Both need
//!    only the other rank's watcher.
//! 3. That rank has been stopped or lost, so the connection to it is closed.
//! 4. UCX doesn't know that the transfer depended on that connection, so all of UCX is closed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result};
use allcomm_ucx_sys::bindings::{UCS_ERR_MESSAGE_TRUNCATED, ucs_status_t};
use allcomm_ucx_sys::{Request, Started, check};

use super::network::{ANSWER_TIME, UcxNetwork};
use super::session::{Direction, Session};
use crate::transport::interface::Pending;

/// How long UCX gets to end the transfers of a connection that has been closed.
const CLOSING_TIME: Duration = Duration::from_millis(200);

/// The most times that one test has UCX progress, while that finds something to do.
const STEPS_PER_TEST: usize = 16;

/// How long a receive from a rank that has gone leaves it to the wait to find out why.
const EXPLANATION_TIME: Duration = Duration::from_secs(3);

/// What a transfer is, as far as its failure and its withdrawal care.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A send on the packet channel, whose tag goes on being used.
    Packet {
        to: u16,
    },
    Send {
        to: u16,
        tag: u64,
    },
    /// It receives from one rank, or with `None` from any.
    Receive {
        from: Option<u16>,
    },
}

#[derive(Clone, Copy, Debug)]
enum State {
    UnderWay(Request),
    /// It has received so many bytes.
    Complete(usize),
    /// It is a receive that has failed, and uses no memory any more.
    Failed,
}

#[derive(Debug)]
pub(super) struct UcxTransfer {
    network: Arc<UcxNetwork>,
    role: Role,
    state: State,
    /// When a test first found that the rank which it receives from has gone.
    deserted_since: Option<Instant>,
}

impl Role {
    fn direction(self) -> Direction {
        match self {
            Self::Packet { .. } | Self::Send { .. } => Direction::Send,
            Self::Receive { .. } => Direction::Receive,
        }
    }

    fn peer(self) -> Option<usize> {
        match self {
            Self::Packet { to } | Self::Send { to, .. } => Some(to.into()),
            Self::Receive { from } => from.map(usize::from),
        }
    }

    fn state_after_failure(self) -> State {
        match self.direction() {
            Direction::Send => State::Complete(0),
            Direction::Receive => State::Failed,
        }
    }

    /// Puts a transfer's failure with that `status` down to its peer's connection, or else returns it.
    #[cold]
    fn blame(self, session: &mut Session, status: ucs_status_t) -> Result<()> {
        let is_truncated = status == UCS_ERR_MESSAGE_TRUNCATED;
        match self.peer() {
            // The receiver has thrown the transfer away, or reports the error itself.
            _ if is_truncated && self.direction() == Direction::Send => Ok(()),
            Some(peer) if peer != session.rank && !is_truncated => {
                session.note_failure(peer, status);
                Ok(())
            }
            _ => check(status, "a transfer over UCX has failed"),
        }
    }
}

impl UcxTransfer {
    /// Has `start` start a transfer in the network's session, and takes it over.
    ///
    /// # Safety
    /// A request that `start` returns is that session's, goes in the direction of the `role`, and has no other owner.
    #[inline]
    pub unsafe fn start(
        network: &Arc<UcxNetwork>,
        role: Role,
        start: impl FnOnce(&mut Session) -> Started,
    ) -> Result<Self> {
        let state = match &mut *network.session() {
            None => role.state_after_failure(),
            Some(session) => match start(session) {
                Started::Done => State::Complete(0),
                Started::UnderWay(request) => State::UnderWay(request),
                Started::Failed(status) => {
                    role.blame(session, status)?;
                    role.state_after_failure()
                }
            },
        };
        Ok(Self { network: network.clone(), role, state, deserted_since: None })
    }

    /// Makes progress, and returns the number of bytes that have come once the transfer is complete.
    #[inline]
    fn poll(&mut self) -> Result<Option<usize>> {
        let is_deserted = match self.state {
            State::UnderWay(request) => self.advance(request)?,
            State::Complete(_) => false,
            State::Failed => true,
        };
        if let State::Complete(len) = self.state {
            return Ok(Some(len));
        }
        if is_deserted
            && let Role::Receive { from: Some(from) } = self.role
            && self.deserted_since.get_or_insert_with(Instant::now).elapsed() > EXPLANATION_TIME
        {
            let message = format!("rank {from} of the job has gone in the middle of a transfer");
            return Err(Error::new(ErrorKind::PeerLeft, message));
        }
        Ok(None)
    }

    /// Brings the state up to date, and returns whether the connection to the peer has ended.
    #[inline]
    fn advance(&mut self, request: Request) -> Result<bool> {
        let mut session = self.network.session();
        let Some(session) = &mut *session else {
            self.state = self.role.state_after_failure();
            return Ok(true);
        };
        for _ in 0..STEPS_PER_TEST {
            // SAFETY: a network has only ever one session, and the state changes once the request is found complete.
            match unsafe { session.take_if_complete(request, self.role.direction()) } {
                None if session.progress() => continue,
                None => {}
                Some(Ok(len)) => self.state = State::Complete(len),
                Some(Err(status)) => {
                    self.state = self.role.state_after_failure();
                    self.role.blame(session, status)?;
                }
            }
            break;
        }
        Ok(self.role.peer().is_some_and(|peer| !session.is_connected(peer)))
    }

    /// Takes the steps in this file's header, and returns once UCX has let go of the memory.
    #[cold]
    fn withdraw(&self, request: Request) {
        let Self { network, role, .. } = self;
        let mut is_over = false;
        let mut look = |session: &mut Session| {
            // SAFETY: the request is this session's, and is not looked at again once it has been found complete.
            is_over =
                is_over || unsafe { session.take_if_complete(request, role.direction()) }.is_some();
            is_over
        };
        {
            let mut session = network.session();
            let Some(session) = &mut *session else { return };
            session.cancel(request);
            if look(session) {
                return;
            }
            if let Role::Send { to, tag } = *role {
                session.ask_to_discard(to.into(), tag);
            }
        }
        // A receive from anybody that has been matched is a packet, which needs nothing more of its sender.
        let peer = role.peer();
        let mut ends_within = |limit| network.wait(limit, peer.as_slice(), &mut look);
        let is_peer_lost = peer.is_some_and(|peer| network.has_lost(peer));
        if !is_peer_lost && ends_within(ANSWER_TIME) {
            return;
        }
        if let Some(peer) = peer {
            network.lose(peer, Some("it did not answer when a transfer was given up".into()));
        }
        if !ends_within(CLOSING_TIME) {
            network.abandon("this rank has had to close UCX, to take a buffer back");
        }
    }
}

impl Pending for UcxTransfer {
    #[inline]
    fn test(&mut self) -> Result<bool> {
        Ok(self.poll()?.is_some())
    }

    fn received(&mut self) -> Result<Option<usize>> {
        self.poll()
    }
}

impl Drop for UcxTransfer {
    #[inline]
    fn drop(&mut self) {
        if let State::UnderWay(request) = self.state {
            self.withdraw(request);
        }
    }
}
