//! How a client and a listener come to have a [`Link`].
//!
//! 1. Each proves the secret to the other, on a TCP connection that stays as the lifeline. UCX has seen nothing yet.
//! 2. Each makes a worker, and sends an *introduction* on the lifeline: the number of its protocol, and its worker's address.
//!    A listener that turns the client away sends an empty address, and then its reason.
//! 3. The client connects its endpoint, and says hello through UCX.
//! 4. The listener hears that, connects its own endpoint, and says hello too. Since it comes second, UCX answers on the
//!    client's socket, so a client that can't be called back can still connect.
//! 5. Each seals its worker. An end says hello only once all its connections are made, so the other needs to accept no more.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allcomm_net::frame::{self, Fields};
use allcomm_net::{Dial, NotInherited, Secret, TOKEN_VARIABLE, Visitor, keep_alive, random_bytes};
use allcomm_types::{Error, ErrorKind, Result};
use allcomm_ucx_sys::Worker;

use crate::model::options::Options;
use crate::protocol::operation::{Operation, poll};
use crate::sys::sleep::Sleep;
use crate::transport::channel::{Channel, RawBuffer, SendMode, Tag};
use crate::transport::context::{Contexts, make_current};
use crate::transport::lifeline::Lifeline;
use crate::transport::link::Link;

/// The number of the protocol goes up with each change to what is on the wire. It is always an introduction's first field.
const PROTOCOL: u8 = 1;

/// The default of `Options::connect_timeout`. It allows for four lost SYNs, or a very busy listener.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// How many turns UCX gets to give up the transfers of a handshake that is dropped. It needs two or three.
const TURNS_TO_GIVE_UP: usize = 100;

/// What all the connections of one `Ucx` are made with.
#[derive(Debug)]
pub(crate) struct Setup {
    pub contexts: &'static Contexts,
    pub options: Arc<Options>,
    /// The secret of the user's token, if there is one.
    pub token: Option<Secret>,
    pub link_timeout: Option<Duration>,
}

impl Setup {
    pub fn secret(&self) -> Secret {
        self.token.clone().unwrap_or_else(Secret::public)
    }

    /// Makes the worker for a connection that has proved the secret.
    fn make_worker(&self, stream: &TcpStream) -> Result<Worker> {
        let failed = |error| Error::io("setting up the connection's socket", error);
        if let Some(limit) = self.link_timeout {
            keep_alive(stream, limit).map_err(failed)?;
        }
        let local = stream.local_addr().map_err(failed)?;
        let _current = make_current(&self.contexts.direct)?;
        Worker::new(&self.contexts.for_lifeline(local.ip())?)
    }

    /// Makes the link of the connection to which its client has given that `id`.
    fn make_link(&self, worker: Worker, stream: NotInherited<TcpStream>, id: u64) -> Link {
        let key = self.secret().derive(&[&id.to_le_bytes()]).number("an endpoint's tags");
        // SAFETY: the link owns both. Whoever holds it uses the channel under one lock, and only while it has the link.
        let channel = unsafe { Channel::new(&worker, key, self.contexts.direct.clone()) };
        Link::new(worker, channel, Lifeline::new(stream))
    }

    /// Explains why the secret could not be proved.
    fn dial_failed(&self, error: io::Error) -> Error {
        // The kernel's own refusals have a code.
        if error.kind() != io::ErrorKind::PermissionDenied || error.raw_os_error().is_some() {
            return not_taken(error);
        }
        let problem = match self.token {
            Some(_) => "the listener has another token, or none",
            None => "the listener needs a token, and this side has none",
        };
        Error::invalid(format!(
            "{problem}; give both ends the same one, in {TOKEN_VARIABLE} or Options::token"
        ))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Client,
    Listener,
}

enum Stage {
    /// The client is proving the secret. It has no link yet.
    Dialling {
        dial: Dial,
        id: u64,
    },
    Introducing,
    AwaitingIntroduction,
    /// The listener has yet to connect.
    AwaitingHello {
        client_address: Vec<u8>,
    },
    Greeting,
}

/// What has come of one step.
enum Step {
    Waits,
    Moved,
    Done,
}

pub(crate) struct Handshake {
    setup: Arc<Setup>,
    role: Role,
    since: Instant,
    stage: Stage,
    link: Option<Link>,
    /// The hellos that are under way.
    transfers: Operation<Result<()>>,
}

fn not_taken(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("no listener took the call ({why})"))
}

/// Tells a client that has proved the secret why it gets no endpoint.
pub(crate) fn turn_away(visitor: &Visitor, reason: &str) {
    // This fails only if the client has given up already.
    let _ = frame::send(&visitor.stream, &[&[PROTOCOL][..], &[], reason.as_bytes()]);
}

/// Returns the worker's address in an `introduction`.
fn address_in(introduction: Fields) -> Result<Vec<u8>> {
    let refused = |why: String| Err(Error::new(ErrorKind::PeerFailed, why));
    match &Vec::from_iter(introduction.iter().map(Vec::as_slice))[..] {
        [[PROTOCOL], address] if !address.is_empty() => Ok(address.to_vec()),
        [[PROTOCOL], [], reason] => Err(not_taken(String::from_utf8_lossy(reason))),
        [[theirs], ..] if *theirs != PROTOCOL => refused(format!(
            "the peer speaks protocol {theirs}, and this side speaks {PROTOCOL}; build both with one \
             release of allcomm-ucx"
        )),
        _ => refused("the peer has the token, but is no endpoint of allcomm-ucx".into()),
    }
}

async fn say_hello(channel: &Channel) -> Result<()> {
    channel.flush().await?;
    // SAFETY: UCX touches no memory for an empty buffer.
    unsafe { channel.send(Tag::Hello, RawBuffer::EMPTY, SendMode::Standard) }.await
}

async fn hear_hello(channel: &Channel) -> Result<()> {
    // SAFETY: UCX touches no memory for an empty buffer.
    unsafe { channel.receive(Tag::Hello, RawBuffer::EMPTY) }.await.map(drop)
}

impl Handshake {
    /// Begins a client's side.
    pub fn call(setup: Arc<Setup>, address: SocketAddr) -> Result<Self> {
        let id = u64::from_le_bytes(random_bytes());
        let dial = Dial::start(address, id).map_err(not_taken)?;
        Ok(Self::new(setup, Role::Client, Stage::Dialling { dial, id }, None))
    }

    /// Begins a listener's side. An error is this process's own, and the visitor is told of it.
    pub fn answer(setup: Arc<Setup>, visitor: Visitor) -> Result<Self> {
        let worker = match setup.make_worker(&visitor.stream) {
            Ok(worker) => worker,
            Err(error) => {
                turn_away(&visitor, &format!("it failed in {error}"));
                return Err(error);
            }
        };
        let link = setup.make_link(worker, visitor.stream, visitor.id);
        Ok(Self::new(setup, Role::Listener, Stage::Introducing, Some(link)))
    }

    fn new(setup: Arc<Setup>, role: Role, stage: Stage, link: Option<Link>) -> Self {
        Self { setup, role, since: Instant::now(), stage, link, transfers: None }
    }

    /// Does all that can be done without waiting. It is over once this returns the sealed link, or an error.
    pub fn advance(&mut self) -> Result<Option<Link>> {
        let _current = make_current(&self.setup.contexts.direct)?;
        loop {
            match self.step()? {
                Step::Done => return Ok(self.link.take()),
                _ if self.time_left().is_zero() => return Err(self.timed_out()),
                Step::Moved => {}
                Step::Waits => return Ok(None),
            }
        }
    }

    fn step(&mut self) -> Result<Step> {
        let Some(link) = &mut self.link else { return self.prove_secret() };
        match self.stage {
            Stage::Introducing => {
                let introduction = [vec![PROTOCOL], link.address()?];
                // If the peer has hung up, the read that follows says why.
                let _ = frame::send(link.lifeline.stream(), &introduction);
                self.stage = Stage::AwaitingIntroduction;
                Ok(Step::Moved)
            }
            Stage::AwaitingIntroduction => match link.lifeline.read().map_err(not_taken)? {
                Some(introduction) => self.begin_hellos(address_in(introduction)?),
                None => Ok(Step::Waits),
            },
            _ => self
                .advance_hellos()
                .map_err(|error| self.ucx_failed(ErrorKind::Unavailable, error)),
        }
    }

    fn prove_secret(&mut self) -> Result<Step> {
        let Stage::Dialling { dial, .. } = &mut self.stage else { return Ok(Step::Waits) };
        if !dial.advance(&self.setup.secret()).map_err(|error| self.setup.dial_failed(error))? {
            return Ok(Step::Waits);
        }
        if let Stage::Dialling { dial, id } = std::mem::replace(&mut self.stage, Stage::Introducing)
        {
            let stream = dial.into_stream();
            let worker = self.setup.make_worker(&stream)?;
            self.link = Some(self.setup.make_link(worker, stream, id));
        }
        Ok(Step::Moved)
    }

    fn link(&mut self) -> &mut Link {
        self.link.as_mut().expect("the secret has been proved")
    }

    fn begin_hellos(&mut self, peer_address: Vec<u8>) -> Result<Step> {
        let channel = self.link().channel.clone();
        if self.role == Role::Listener {
            self.transfers = Some(Box::pin(async move { hear_hello(&channel).await }));
            self.stage = Stage::AwaitingHello { client_address: peer_address };
            return Ok(Step::Moved);
        }
        // SAFETY: the address is the introduction of a peer that has proved the secret, and speaks this protocol.
        unsafe { self.link().connect(&peer_address) }
            .map_err(|error| self.ucx_failed(ErrorKind::Unavailable, error))?;
        self.transfers = Some(Box::pin(async move {
            say_hello(&channel).await?;
            hear_hello(&channel).await
        }));
        self.stage = Stage::Greeting;
        Ok(Step::Moved)
    }

    fn advance_hellos(&mut self) -> Result<Step> {
        let moved = self.link().progress();
        let Some(outcome) = poll(&mut self.transfers) else {
            return if moved {
                Ok(Step::Moved)
            } else {
                self.link().check_peer().map(|()| Step::Waits)
            };
        };
        outcome?;
        let stage = std::mem::replace(&mut self.stage, Stage::Greeting);
        let Stage::AwaitingHello { client_address } = stage else {
            self.link().seal()?;
            return Ok(Step::Done);
        };
        // SAFETY: the address is the introduction of a peer that has proved the secret, and speaks this protocol.
        unsafe { self.link().connect(&client_address) }?;
        let channel = self.link().channel.clone();
        self.transfers = Some(Box::pin(async move { say_hello(&channel).await }));
        Ok(Step::Moved)
    }

    fn timeout(&self) -> Duration {
        self.setup.options.connect_timeout.unwrap_or(CONNECT_TIMEOUT)
    }

    fn time_left(&self) -> Duration {
        self.timeout().saturating_sub(self.since.elapsed())
    }

    fn timed_out(&self) -> Error {
        let timeout = self.timeout();
        if matches!(self.stage, Stage::Greeting) {
            let why = format!("nothing came within Options::connect_timeout, {timeout:?}");
            return self.ucx_failed(ErrorKind::Timeout, why);
        }
        let message = format!(
            "no listener answered within {timeout:?}; check the address and port, and that the \
             listener's process is running and has this release, or raise Options::connect_timeout"
        );
        Error::new(ErrorKind::Timeout, message)
    }

    fn ucx_failed(&self, kind: ErrorKind, why: impl std::fmt::Display) -> Error {
        let local = self.link.as_ref().and_then(|link| link.lifeline.stream().local_addr().ok());
        let from = local.map(|local| format!(" from {}", local.ip())).unwrap_or_default();
        let message = format!(
            "the listener answered, but UCX could not connect to it{from} ({why}); UCX needs a second \
             port there, out of UCX_TCP_PORT_RANGE, and UCX_TLS and UCX_NET_DEVICES must leave the \
             two ends a transport in common"
        );
        Error::new(kind, message)
    }

    pub fn plan_sleep(&mut self, sleep: &mut Sleep) {
        sleep.at_most(self.time_left());
        match (&self.stage, &mut self.link) {
            (Stage::Dialling { dial, .. }, _) => sleep.watch(dial.as_fd()),
            // The worker doesn't progress yet, so its events must not wake the thread.
            (Stage::AwaitingIntroduction, Some(link)) => link.lifeline.plan_sleep(sleep),
            (Stage::AwaitingHello { .. } | Stage::Greeting, Some(link)) => link.plan_sleep(sleep),
            _ => sleep.at_most(Duration::ZERO),
        }
    }
}

impl Drop for Handshake {
    /// Withdraws the transfers, of each of which UCX would print a warning.
    fn drop(&mut self) {
        let _current = make_current(&self.setup.contexts.direct);
        let Some(mut link) = self.link.take() else { return };
        link.channel.end(Error::invalid("the handshake was given up"));
        for _ in 0..TURNS_TO_GIVE_UP {
            poll(&mut self.transfers);
            link.progress();
            if link.channel.is_halted() {
                break;
            }
        }
    }
}
