//! An endpoint's state: the message being written, those that wait, and how the connection ends.
//!
//! The work lives here and not in the user's futures, so dropping one of those never cuts a message short.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result};

use crate::model::frame::Frame;
use crate::model::options::Options;
use crate::progress::StateMachine;
use crate::protocol::matching::{Matcher, SendSide};
use crate::protocol::operation::{Operation, poll};
use crate::protocol::writer::Writer;
use crate::sys::process::{LINGER, Lingering};
use crate::sys::sleep::Sleep;
use crate::transport::channel::{Channel, RawBuffer, Tag};
use crate::transport::context::make_current;
use crate::transport::link::Link;

/// How long UCX gets to give up a transfer once the endpoint has ended.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// How often to look at a GPU that is being waited for.
const GPU_POLL: Duration = Duration::from_micros(100);

/// What a call asks the writer to do.
pub(crate) enum Outgoing {
    Message(Vec<Frame>),
    Close,
}

/// A call that waits for the writer.
struct Queued {
    id: u64,
    outgoing: Outgoing,
}

/// A call that the writer has done with. It gives the writer back.
struct Written {
    writer: Writer,
    id: u64,
    was_close: bool,
    outcome: Result<Vec<Frame>>,
}

pub(crate) struct Connection {
    /// This comes first, so that UCX has let go of all memory before the operations that own it are dropped.
    link: Option<Link>,
    channel: Arc<Channel>,
    /// Each call of the user's has an id, and this is the latest.
    last_id: u64,
    queue: VecDeque<Queued>,
    /// The writer is here while it is idle, and otherwise in `writing`.
    writer: Option<Writer>,
    writing: Operation<Written>,
    /// This has a place for the outcome of each send that still has its future.
    sent: HashMap<u64, Option<Result<Vec<Frame>>>>,
    matcher: Matcher,
    /// The receive of the peer's close notice, until that has ended.
    close_notice: Operation<Result<usize>>,
    /// This side has asked to close.
    is_closing: bool,
    /// This side's close has succeeded.
    has_closed: bool,
    /// The user has dropped the endpoint.
    is_dropped: bool,
    /// This keeps the process from exiting until a dropped endpoint has closed.
    lingering: Option<Lingering>,
    /// At this time, whatever UCX has not ended is ended by force.
    deadline: Option<Instant>,
}

fn closed() -> Error {
    Error::invalid("the endpoint has been closed")
}

fn peer_closed() -> Error {
    Error::new(ErrorKind::PeerLeft, "the peer has closed the endpoint")
}

impl Connection {
    /// Takes over a `link` whose handshake is done.
    pub fn new(link: Link, options: &Arc<Options>) -> Self {
        let channel = link.channel.clone();
        let listening = channel.clone();
        Self {
            link: Some(link),
            last_id: 0,
            queue: VecDeque::new(),
            writer: Some(Writer::new(channel.clone())),
            writing: None,
            sent: HashMap::new(),
            matcher: Matcher::new(channel.clone(), options.clone()),
            close_notice: Some(Box::pin(async move {
                // SAFETY: UCX touches no memory for an empty buffer.
                unsafe { listening.receive(Tag::CloseNotice, RawBuffer::EMPTY) }.await
            })),
            channel,
            is_closing: false,
            has_closed: false,
            is_dropped: false,
            lingering: None,
            deadline: None,
        }
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Begins a call for the writer, and returns its id.
    pub fn enqueue(&mut self, outgoing: Outgoing) -> u64 {
        let id = self.next_id();
        let closes = matches!(outgoing, Outgoing::Close);
        // This is the outcome of a call that needs no writing.
        let immediate = match self.channel.ended.get() {
            Some(_) if closes && self.either_has_closed() => Some(Ok(Vec::new())),
            _ if self.is_closing && !closes => Some(Err(closed())),
            ended => ended.cloned().map(Err),
        };
        if immediate.is_none() {
            self.queue.push_back(Queued { id, outgoing });
        }
        self.is_closing |= closes;
        self.sent.insert(id, immediate);
        id
    }

    /// Returns the outcome of a call for the writer, once it has one.
    pub fn take_sent(&mut self, id: u64) -> Option<Result<Vec<Frame>>> {
        let outcome = self.sent.get_mut(&id)?.take()?;
        self.sent.remove(&id);
        Some(outcome)
    }

    /// Forgets a call whose future is gone. A message that has not begun is withdrawn, and one that has goes on.
    pub fn cancel(&mut self, id: u64) {
        self.matcher.cancel(id);
        self.sent.remove(&id);
        self.queue.retain(|queued| queued.id != id || matches!(queued.outgoing, Outgoing::Close));
    }

    /// Goes on closing for a while, now that the endpoint is gone.
    pub fn linger(&mut self) {
        let id = self.enqueue(Outgoing::Close);
        self.sent.remove(&id);
        self.is_dropped = true;
        self.deadline = Some(Instant::now() + LINGER);
        if self.link.is_some() {
            self.lingering = Some(Lingering::new());
        }
    }

    /// Begins a receive, and returns its id.
    pub fn begin_receive(&mut self) -> u64 {
        let id = self.next_id();
        self.matcher.register(id);
        id
    }

    /// Returns the outcome of a receive, once it has one.
    pub fn take_received(
        &mut self,
        id: u64,
        buffers: &mut Option<Vec<Frame>>,
    ) -> Option<Result<Option<Vec<Frame>>>> {
        // A reader that exits at the end must first have let the peer's close succeed.
        let may_end = self.close_notice.is_none();
        self.matcher.test(id, buffers, may_end)
    }

    /// Gives the writer the next call, if it is idle.
    fn start_writing(&mut self) {
        if self.writer.is_none() {
            return;
        }
        let Some(Queued { id, outgoing }) = self.queue.pop_front() else { return };
        let mut writer = self.writer.take().expect("it is idle");
        let was_close = matches!(outgoing, Outgoing::Close);
        let channel = self.channel.clone();
        let is_too_late = self.peer_has_closed();
        self.writing = Some(Box::pin(async move {
            let outcome = match outgoing {
                Outgoing::Message(_) if is_too_late => Err(peer_closed()),
                Outgoing::Message(frames) => writer.write(&frames).await.map(|()| frames),
                Outgoing::Close => writer.close().await.map(|()| Vec::new()),
            };
            if was_close && outcome.is_ok() {
                channel.end(closed());
            }
            Written { writer, id, was_close, outcome }
        }));
    }

    /// Returns whether a call has ended.
    fn advance_writing(&mut self) -> bool {
        self.start_writing();
        let Some(Written { writer, id, was_close, mut outcome }) = poll(&mut self.writing) else {
            return false;
        };
        if let Err(error) = &outcome {
            // The peer may have half a message, and must not take the next for the rest of it.
            self.channel.end(error.clone());
        }
        // Two sides that close at once may each cut off the other's close notice.
        self.poll_close_notice();
        if was_close && self.either_has_closed() {
            outcome = Ok(Vec::new());
        }
        self.has_closed |= was_close && outcome.is_ok();
        self.writer = Some(writer);
        if let Some(place) = self.sent.get_mut(&id) {
            *place = Some(outcome);
        }
        true
    }

    fn peer_has_closed(&self) -> bool {
        self.channel.peer_has_closed.load(Relaxed)
    }

    fn either_has_closed(&self) -> bool {
        self.peer_has_closed() || self.has_closed
    }

    /// Returns whether the receive of the peer's close notice has just ended.
    fn poll_close_notice(&mut self) -> bool {
        let Some(close_notice) = poll(&mut self.close_notice) else { return false };
        // With a live connection, it fails only for having bytes, and still means that no more will come.
        self.channel.peer_has_closed.store(close_notice.is_ok() || self.channel.is_live(), Relaxed);
        true
    }

    fn advance_reading(&mut self) -> bool {
        let is_sending = self.writing.is_some();
        self.matcher.advance(SendSide { is_sending, has_closed: self.has_closed })
    }

    /// Ends what UCX has not ended by itself. What has arrived is kept for as long as it can be read.
    fn force_end(&mut self) {
        self.channel.end(Error::new(ErrorKind::Timeout, "the peer did not take what was sent"));
        let error = self.channel.ended.get().expect("it has just ended");
        if self.is_dropped || self.awaits_reading() {
            self.link = None;
            self.lingering = None;
            self.writing = None;
            self.close_notice = None;
            self.matcher.stop(error.clone());
        }
        self.queue.clear();
        for place in self.sent.values_mut() {
            place.get_or_insert_with(|| Err(error.clone()));
        }
        self.deadline = None;
    }

    /// Whether a receive is waiting, and only UCX can give it anything.
    fn awaits_reading(&self) -> bool {
        let awaits_close = self.close_notice.is_some();
        self.matcher.awaits_ucx(awaits_close)
    }

    /// Ends the channel if the peer is gone, and returns whether it has.
    fn notice_lost_peer(&mut self) -> bool {
        if self.channel.ended.get().is_some() {
            return false;
        }
        let Some(Err(error)) = self.link.as_mut().map(Link::check_peer) else { return false };
        self.channel.end(if self.peer_has_closed() { peer_closed() } else { error });
        true
    }

    /// Decides how long UCX gets to give up its transfers, once the channel has ended.
    fn update_deadline(&mut self) {
        if self.channel.ended.get().is_none() {
            return;
        }
        let is_stuck = self.awaits_reading() || self.sent.values().any(Option::is_none);
        if self.is_dropped {
            self.deadline = Some(Instant::now());
        } else if !is_stuck || self.channel.awaits_gpu.load(Relaxed) {
            self.deadline = None;
        } else if self.deadline.is_none() {
            self.deadline = Some(Instant::now() + CANCEL_TIMEOUT);
        }
    }
}

impl StateMachine for Connection {
    fn advance(&mut self) -> bool {
        if self.link.is_none() {
            return self.advance_reading();
        }
        let channel = self.channel.clone();
        let _current = make_current(&channel.direct);
        channel.awaits_gpu.store(false, Relaxed);
        // These come first, so that a send leaves at once, and a receive is posted before its message is taken in.
        let mut moved = self.advance_writing() | self.advance_reading();
        if !moved {
            // UCX may complete a request and yet report no progress.
            moved = self.link.as_mut().is_some_and(Link::progress);
            moved |= self.advance_writing() | self.advance_reading();
        }
        moved |= self.poll_close_notice();
        if !moved {
            moved = self.notice_lost_peer();
        }
        self.update_deadline();
        if !moved && self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.force_end();
            moved = true;
        }
        if let Some(link) = &mut self.link {
            link.close_if_ended();
        }
        moved
    }

    fn is_finished(&self) -> bool {
        self.link.is_none()
    }

    fn plan_sleep(&mut self, sleep: &mut Sleep) {
        if let Some(link) = &mut self.link {
            link.plan_sleep(sleep);
        }
        if let Some(delay) = self.matcher.read_ahead_delay() {
            sleep.at_most(delay);
        }
        if self.channel.awaits_gpu.load(Relaxed) {
            sleep.at_most(GPU_POLL);
        }
        if let Some(deadline) = self.deadline {
            sleep.at_most(deadline.saturating_duration_since(Instant::now()));
        }
    }
}
