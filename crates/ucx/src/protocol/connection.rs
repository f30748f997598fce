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
use crate::progress::Task;
use crate::protocol::matching::Matcher;
use crate::protocol::operation::{Operation, poll};
use crate::protocol::writer::Writer;
use crate::sys::descriptors;
use crate::sys::process::{LINGER, Lingering};
use crate::transport::channel::{Channel, Peer, RawBuffer, Tag};
use crate::transport::context::{Context, make_current};
use crate::transport::worker::Worker;

/// The default of `Options::connect_timeout`. It allows for four lost SYNs, or a very busy listener.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long UCX gets to give up a transfer once the endpoint has ended.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

/// How often to look at a GPU that is being waited for.
const GPU_POLL: Duration = Duration::from_micros(100);

pub(crate) enum Outgoing {
    Connect,
    Message(Vec<Frame>),
    Close,
}

pub(crate) struct Connection {
    /// Comes first, so that UCX has let go of all memory before the operations that own it are dropped.
    worker: Option<Worker>,
    channel: Arc<Channel>,
    last_id: u64,
    queue: VecDeque<(u64, Outgoing)>,
    writer: Option<Writer>,
    writing: Operation<(Writer, u64, bool, Result<Vec<Frame>>)>,
    /// A place for the outcome of each send that still has its future.
    sent: HashMap<u64, Option<Result<Vec<Frame>>>>,
    matcher: Matcher,
    /// The receive of the peer's close notice.
    close_notice: Operation<Result<usize>>,
    /// This side has asked to close.
    is_closing: bool,
    /// This side's close has succeeded.
    has_closed: bool,
    is_dropped: bool,
    /// Keeps the process from exiting until a dropped endpoint has closed.
    lingering: Option<Lingering>,
    deadline: Option<Instant>,
    /// While a client connects: since when, and for how long it may.
    connecting: Option<(Instant, Duration)>,
}

fn closed() -> Error {
    Error::invalid("the endpoint has been closed")
}

fn peer_closed() -> Error {
    Error::new(ErrorKind::PeerLeft, "the peer has closed the endpoint")
}

fn no_answer(timeout: Duration) -> Error {
    let message = format!(
        "no UCX listener answered within {timeout:?}; check the address and port, and that the \
         listener's process is running, or raise Options::connect_timeout"
    );
    Error::new(ErrorKind::Timeout, message)
}

impl Connection {
    /// # Safety
    /// A connection request in `peer` is unanswered.
    pub unsafe fn new(
        context: &Context,
        options: &Arc<Options>,
        worker: Worker,
        peer: Peer,
    ) -> Result<Self> {
        let _current = make_current(&context.direct)?;
        let timeout = options.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
        let connecting = matches!(peer, Peer::At(_)).then(|| (Instant::now(), timeout));
        // SAFETY: the caller vouches for the request. `Self` drops the worker before the channel, and
        // `advance` makes no call into UCX once the worker is gone.
        let channel = unsafe { Channel::open(&worker, peer, context.direct.clone()) }?;
        let listening = channel.clone();
        Ok(Self {
            worker: Some(worker),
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
            connecting,
        })
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn enqueue(&mut self, outgoing: Outgoing) -> u64 {
        let id = self.next_id();
        let closes = matches!(outgoing, Outgoing::Close);
        let refusal = match self.channel.ended.get() {
            Some(_) if closes && self.either_has_closed() => Some(Ok(Vec::new())),
            _ if self.is_closing && !closes => Some(Err(closed())),
            ended => ended.cloned().map(Err),
        };
        if refusal.is_none() {
            self.queue.push_back((id, outgoing));
        }
        self.is_closing |= closes;
        self.sent.insert(id, refusal);
        id
    }

    pub fn take_sent(&mut self, id: u64) -> Option<Result<Vec<Frame>>> {
        self.sent.get(&id)?.as_ref()?;
        self.sent.remove(&id).flatten()
    }

    /// Its future is gone. A message that has not begun is withdrawn, and one that has goes on.
    pub fn cancel(&mut self, id: u64) {
        self.matcher.cancel(id);
        self.sent.remove(&id);
        self.queue.retain(|(other, outgoing)| *other != id || matches!(outgoing, Outgoing::Close));
    }

    /// The endpoint is gone.
    pub fn linger(&mut self) {
        let id = self.enqueue(Outgoing::Close);
        self.sent.remove(&id);
        self.is_dropped = true;
        self.deadline = Some(Instant::now() + LINGER);
        if self.worker.is_some() {
            self.lingering = Some(Lingering::new());
        }
    }

    pub fn begin_receive(&mut self) -> u64 {
        let id = self.next_id();
        self.matcher.register(id);
        id
    }

    pub fn take_received(
        &mut self,
        id: u64,
        buffers: &mut Option<Vec<Frame>>,
    ) -> Option<Result<Option<Vec<Frame>>>> {
        // A reader that exits at the end must first have let the peer's close succeed.
        self.matcher.test(id, buffers, self.close_notice.is_none())
    }

    fn advance_writing(&mut self) -> bool {
        if self.writer.is_some()
            && let Some((id, outgoing)) = self.queue.pop_front()
        {
            let mut writer = self.writer.take().expect("it is idle");
            let closes = matches!(outgoing, Outgoing::Close);
            let channel = self.channel.clone();
            let is_too_late = self.peer_has_closed();
            self.writing = Some(Box::pin(async move {
                let outcome = match outgoing {
                    Outgoing::Connect => channel.flush().await.map(|()| Vec::new()),
                    Outgoing::Message(_) if is_too_late => Err(peer_closed()),
                    Outgoing::Message(frames) => writer.write(&frames).await.map(|()| frames),
                    Outgoing::Close => {
                        writer.close().await.map(|()| channel.end(closed())).map(|()| Vec::new())
                    }
                };
                (writer, id, closes, outcome)
            }));
        }
        let Some((writer, id, closes, mut outcome)) = poll(&mut self.writing) else {
            return false;
        };
        self.connecting = None;
        if let Err(error) = &outcome {
            // The peer may have half a message, and must not take the next for the rest of it.
            self.channel.end(error.clone());
        }
        // Two sides that close at once may each cut off the other's close notice.
        self.poll_close_notice();
        if closes && self.either_has_closed() {
            outcome = Ok(Vec::new());
        }
        self.has_closed |= closes && outcome.is_ok();
        self.writer = Some(writer);
        self.sent.entry(id).and_modify(|place| *place = Some(outcome));
        true
    }

    fn peer_has_closed(&self) -> bool {
        self.channel.peer_has_closed.load(Relaxed)
    }

    fn either_has_closed(&self) -> bool {
        self.peer_has_closed() || self.has_closed
    }

    fn poll_close_notice(&mut self) -> bool {
        let Some(close_notice) = poll(&mut self.close_notice) else { return false };
        // With a live connection, it fails only for having bytes, and still means that no more will come.
        let is_live = self.channel.ended.get().is_none() && self.channel.check_peer().is_ok();
        self.channel.peer_has_closed.store(close_notice.is_ok() || is_live, Relaxed);
        true
    }

    fn advance_reading(&mut self) -> bool {
        self.matcher.advance(self.writing.is_some(), self.has_closed)
    }

    /// Ends what UCX has not ended by itself. What has arrived is kept for as long as it can be read.
    fn force_end(&mut self) {
        self.channel.end(Error::new(ErrorKind::Timeout, "the peer did not take what was sent"));
        let error = self.channel.ended.get().expect("it has just ended");
        if self.is_dropped || self.awaits_reading() {
            self.worker = None;
            self.lingering = None;
            self.writing = None;
            self.close_notice = None;
            self.matcher.stop(error.clone());
        }
        self.queue.clear();
        self.sent
            .values_mut()
            .for_each(|place| _ = place.get_or_insert_with(|| Err(error.clone())));
        self.deadline = None;
    }

    fn awaits_reading(&self) -> bool {
        self.matcher.awaits_ucx(self.close_notice.is_some())
    }
}

impl Task for Connection {
    fn advance(&mut self) -> bool {
        if self.worker.is_none() {
            return self.advance_reading();
        }
        let channel = self.channel.clone();
        let _current = make_current(&channel.direct);
        channel.awaits_gpu.store(false, Relaxed);
        // First, so that a send leaves at once, and a receive is posted before its message is taken in.
        let mut moved = self.advance_writing() | self.advance_reading();
        if !moved {
            // UCX may complete a request and yet report no progress.
            let mut progress = || self.worker.as_mut().is_some_and(Worker::progress);
            moved = if channel.is_ending() { descriptors::closing(progress) } else { progress() };
            moved |= self.advance_writing() | self.advance_reading();
        }
        moved |= self.poll_close_notice();
        if let (false, None, Err(error)) = (moved, channel.ended.get(), channel.check_peer()) {
            channel.end(if self.peer_has_closed() { peer_closed() } else { error });
            moved = true;
        }
        if let Some((_, timeout)) =
            self.connecting.take_if(|(start, timeout)| !moved && start.elapsed() >= *timeout)
        {
            channel.end(no_answer(timeout));
            moved = true;
        }
        let is_stuck = || self.awaits_reading() || self.sent.values().any(Option::is_none);
        match (channel.ended.get(), self.is_dropped) {
            (Some(_), true) => self.deadline = Some(Instant::now()),
            (Some(_), false) if !is_stuck() || channel.awaits_gpu.load(Relaxed) => {
                self.deadline = None;
            }
            (Some(_), false) => {
                _ = self.deadline.get_or_insert_with(|| Instant::now() + CANCEL_TIMEOUT);
            }
            _ => {}
        }
        if !moved && self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.force_end();
            return true;
        }
        moved
    }

    fn worker(&mut self) -> Option<&mut Worker> {
        self.worker.as_mut()
    }

    fn poll_timeout(&self) -> Option<Duration> {
        let waits = [
            self.matcher.read_ahead_delay(),
            self.channel.awaits_gpu.load(Relaxed).then_some(GPU_POLL),
            self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
            self.connecting.map(|(start, timeout)| timeout.saturating_sub(start.elapsed())),
        ];
        waits.into_iter().flatten().min()
    }
}
