//! A send or a receive over UCX, and how it is withdrawn.
//!
//! A transfer that fails because its peer has gone stays unfinished. Whoever waits for it then learns of that peer's notice
//! or its loss, which says more than UCX's code. Only a packet counts as sent, since nobody waits for one.
//!
//! Dropping a transfer gives its memory back, by the first of these steps that works:
//!
//! 1. A receive that nothing has matched is cancelled.
//! 2. The receiver of a send is asked to throw it away, and a transfer that has been matched is left to finish. Both need
//!    only the other rank's watcher.
//! 3. That rank has been stopped or lost, so the connection to it is closed.
//! 4. UCX doesn't know that the transfer depended on that connection, so all of UCX is closed.

use std::sync::Arc;
use std::time::Duration;

use allcomm_types::Result;
use allcomm_ucx_sys::bindings::UCS_ERR_MESSAGE_TRUNCATED;
use allcomm_ucx_sys::{Request, Started, check};

use super::network::{ANSWER_TIME, UcxNetwork};
use super::session::{Direction, Session};
use crate::transport::interface::Pending;

/// How long UCX gets to end the transfers of a connection that has been closed.
const CLOSING_TIME: Duration = Duration::from_millis(200);

/// The most times that one test has UCX progress, while that finds something to do.
const STEPS_PER_TEST: usize = 16;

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
    /// It has failed, and uses no memory any more.
    Stuck,
}

#[derive(Debug)]
pub(super) struct UcxTransfer {
    network: Arc<UcxNetwork>,
    role: Role,
    state: State,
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
        if matches!(self, Self::Packet { .. }) { State::Complete(0) } else { State::Stuck }
    }
}

impl UcxTransfer {
    /// Takes over what has been `started` in the network's session.
    ///
    /// # Safety
    /// A request in it is that session's, goes in the direction of the `role`, and has no other owner.
    #[inline]
    pub unsafe fn new(network: &Arc<UcxNetwork>, role: Role, started: Started) -> Self {
        let state = match started {
            Started::Done => State::Complete(0),
            Started::UnderWay(request) => State::UnderWay(request),
            Started::Failed(_) => role.state_after_failure(),
        };
        Self { network: network.clone(), role, state }
    }

    /// Makes progress, and returns the number of bytes that have come once the transfer is complete.
    #[inline]
    fn poll(&mut self) -> Result<Option<usize>> {
        if let State::UnderWay(request) = self.state {
            self.advance(request)?;
        }
        match self.state {
            State::Complete(len) => Ok(Some(len)),
            State::UnderWay(_) | State::Stuck => Ok(None),
        }
    }

    #[inline]
    fn advance(&mut self, request: Request) -> Result<()> {
        let mut session = self.network.session();
        let Some(session) = &mut *session else {
            self.state = self.role.state_after_failure();
            return Ok(());
        };
        for _ in 0..STEPS_PER_TEST {
            // SAFETY: a network has only ever one session, and the state changes once the request is found complete.
            match unsafe { session.take_if_complete(request, self.role.direction()) } {
                None if session.progress() => continue,
                None => {}
                Some(Ok(len)) => self.state = State::Complete(len),
                Some(Err(status)) => {
                    self.state = self.role.state_after_failure();
                    if status == UCS_ERR_MESSAGE_TRUNCATED
                        && self.role.direction() == Direction::Receive
                    {
                        return check(status, "receiving over UCX");
                    }
                }
            }
            break;
        }
        Ok(())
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
