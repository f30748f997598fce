//! An endpoint's state: the message being written, those that wait, and how the connection ends.
//!
//! The work lives here and not in the user's futures, so dropping one of those never cuts a message short.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result};

use crate::driver::Task;
use crate::job::{Job, poll};
use crate::matching::Matcher;
use crate::wire::{Bytes, Peer, Tag, Wire};
use crate::worker::Worker;
use crate::writer::Writer;
use crate::{Frame, Ucx};

/// The default of `Options::connect_timeout`. It allows for four lost SYNs, or a very busy listener.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a dropped endpoint goes on delivering what was sent.
const LINGER: Duration = Duration::from_secs(5);

/// How long UCX gets to give up a transfer once the endpoint has ended.
const PURGE: Duration = Duration::from_secs(2);

/// How often to look at a GPU that is being waited for.
const GPU_POLL: Duration = Duration::from_micros(100);

pub(crate) enum Outgoing {
    Connect,
    Message(Vec<Frame>),
    Close,
}

pub(crate) struct Connection {
    /// Comes first, so that UCX has let go of all memory before the jobs that own it are dropped.
    worker: Option<Worker>,
    wire: Arc<Wire>,
    numbers: u64,
    queue: VecDeque<(u64, Outgoing)>,
    writer: Option<Writer>,
    writing: Job<(Writer, u64, bool, Result<Vec<Frame>>)>,
    /// A place for the outcome of each send that still has its future.
    sent: HashMap<u64, Option<Result<Vec<Frame>>>>,
    matcher: Matcher,
    goodbye: Job<Result<usize>>,
    /// This side has asked to close.
    is_closing: bool,
    has_said_goodbye: bool,
    is_dropped: bool,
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
    /// A request in `peer` is live.
    pub fn new(ucx: &Ucx, worker: Worker, peer: Peer) -> Result<Self> {
        let direct = &ucx.context.direct;
        let _current = direct.as_ref().map(|device| device.make_current()).transpose()?;
        let timeout = ucx.options.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
        let connecting = matches!(peer, Peer::At(_)).then(|| (Instant::now(), timeout));
        // SAFETY: the wire is kept until after the worker, and is used only while that is there.
        let wire = unsafe { Wire::open(&worker, peer, direct.clone()) }?;
        let (listening, nothing) = (wire.clone(), Bytes::host(std::ptr::dangling(), 0));
        Ok(Self {
            worker: Some(worker),
            numbers: 0,
            queue: VecDeque::new(),
            writer: Some(Writer::new(wire.clone())),
            writing: None,
            sent: HashMap::new(),
            matcher: Matcher::new(wire.clone(), ucx.options.clone()),
            goodbye: Some(Box::pin(async move {
                // SAFETY: there are no bytes.
                unsafe { listening.receive(Tag::Goodbye, nothing) }.await
            })),
            wire,
            is_closing: false,
            has_said_goodbye: false,
            is_dropped: false,
            deadline: None,
            connecting,
        })
    }

    fn next_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub fn enqueue(&mut self, outgoing: Outgoing) -> u64 {
        let (number, closes) = (self.next_number(), matches!(outgoing, Outgoing::Close));
        let refusal = match self.wire.ended.get() {
            Some(_) if closes && (self.peer_has_closed() || self.has_said_goodbye) => {
                Some(Ok(Vec::new()))
            }
            _ if self.is_closing && !closes => Some(Err(closed())),
            ended => ended.cloned().map(Err),
        };
        if refusal.is_none() {
            self.queue.push_back((number, outgoing));
        }
        self.is_closing |= closes;
        self.sent.insert(number, refusal);
        number
    }

    pub fn take_sent(&mut self, number: u64) -> Option<Result<Vec<Frame>>> {
        self.sent.get(&number)?.as_ref()?;
        self.sent.remove(&number).flatten()
    }

    /// Its future is gone. A message that has not begun is withdrawn, and one that has goes on.
    pub fn abandon(&mut self, number: u64) {
        self.matcher.withdraw(number);
        self.sent.remove(&number);
        self.queue
            .retain(|(other, outgoing)| *other != number || matches!(outgoing, Outgoing::Close));
    }

    /// The endpoint is gone.
    pub fn linger(&mut self) {
        let number = self.enqueue(Outgoing::Close);
        self.sent.remove(&number);
        (self.is_dropped, self.deadline) = (true, Some(Instant::now() + LINGER));
    }

    pub fn begin_receive(&mut self) -> u64 {
        let number = self.next_number();
        self.matcher.begin(number);
        number
    }

    pub fn take_received(
        &mut self,
        number: u64,
        buffers: &mut Option<Vec<Frame>>,
    ) -> Option<Result<Option<Vec<Frame>>>> {
        // A reader that exits at the end must first have let the peer's close succeed.
        self.matcher.test(number, buffers, self.goodbye.is_none())
    }

    fn advance_writing(&mut self) -> bool {
        if self.writer.is_some()
            && let Some((number, outgoing)) = self.queue.pop_front()
        {
            let (mut writer, closes) =
                (self.writer.take().expect("it is idle"), matches!(outgoing, Outgoing::Close));
            let (wire, is_too_late) = (self.wire.clone(), self.peer_has_closed());
            self.writing = Some(Box::pin(async move {
                let outcome = match outgoing {
                    Outgoing::Connect => wire.flush().await.map(|()| Vec::new()),
                    Outgoing::Message(_) if is_too_late => Err(peer_closed()),
                    Outgoing::Message(frames) => writer.write(&frames).await.map(|()| frames),
                    Outgoing::Close => {
                        writer.close().await.map(|()| wire.end(closed())).map(|()| Vec::new())
                    }
                };
                (writer, number, closes, outcome)
            }));
        }
        let Some((writer, number, closes, mut outcome)) = poll(&mut self.writing) else {
            return false;
        };
        self.connecting = None;
        if let Err(error) = &outcome {
            // The peer may have half a message, and must not take the next for the rest of it.
            self.wire.end(error.clone());
        }
        // Two sides that close at once may each cut off the other's goodbye.
        self.hear_goodbye();
        if closes && (self.peer_has_closed() || self.has_said_goodbye) {
            outcome = Ok(Vec::new());
        }
        self.has_said_goodbye |= closes && outcome.is_ok();
        self.writer = Some(writer);
        self.sent.entry(number).and_modify(|place| *place = Some(outcome));
        true
    }

    fn peer_has_closed(&self) -> bool {
        self.wire.peer_has_closed.load(Relaxed)
    }

    fn hear_goodbye(&mut self) -> bool {
        let Some(goodbye) = poll(&mut self.goodbye) else { return false };
        // With a live connection, it fails only for having bytes, and still means that no more will come.
        let is_live = self.wire.ended.get().is_none() && self.wire.health().is_ok();
        self.wire.peer_has_closed.store(goodbye.is_ok() || is_live, Relaxed);
        true
    }

    fn advance_reading(&mut self) -> bool {
        self.matcher.advance(self.writing.is_some(), self.has_said_goodbye)
    }

    /// Ends what UCX has not ended by itself. What has arrived is kept for as long as it can be read.
    fn give_up(&mut self) {
        self.wire.end(Error::new(ErrorKind::Timeout, "the peer did not take what was sent"));
        let error = self.wire.ended.get().expect("it has just ended");
        if self.is_dropped || self.awaits_reading() {
            self.worker = None;
            (self.writing, self.goodbye) = (None, None);
            self.matcher.stop(error.clone());
        }
        self.queue.clear();
        self.sent
            .values_mut()
            .for_each(|place| _ = place.get_or_insert_with(|| Err(error.clone())));
        self.deadline = None;
    }

    fn awaits_reading(&self) -> bool {
        self.matcher.awaits_ucx(self.goodbye.is_some())
    }
}

impl Task for Connection {
    fn advance(&mut self) -> bool {
        if self.worker.is_none() {
            return self.advance_reading();
        }
        let wire = self.wire.clone();
        let _current = wire.direct.as_ref().map(|device| device.make_current());
        wire.awaits_gpu.store(false, Relaxed);
        // First, so that a send leaves at once, and a receive is posted before its message is taken in.
        let mut moved = self.advance_writing() | self.advance_reading();
        if !moved {
            // UCX may complete a request and yet report no progress.
            moved = self.worker.as_mut().is_some_and(Worker::progress);
            moved |= self.advance_writing() | self.advance_reading();
        }
        moved |= self.hear_goodbye();
        if let (false, None, Err(error)) = (moved, wire.ended.get(), wire.health()) {
            wire.end(if self.peer_has_closed() { peer_closed() } else { error });
            moved = true;
        }
        if let Some((_, timeout)) =
            self.connecting.take_if(|(start, timeout)| !moved && start.elapsed() >= *timeout)
        {
            wire.end(no_answer(timeout));
            moved = true;
        }
        let is_stuck = || self.awaits_reading() || self.sent.values().any(Option::is_none);
        match (wire.ended.get(), self.is_dropped) {
            (Some(_), true) => self.deadline = Some(Instant::now()),
            (Some(_), false) if !is_stuck() || wire.awaits_gpu.load(Relaxed) => {
                self.deadline = None
            }
            (Some(_), false) => _ = self.deadline.get_or_insert_with(|| Instant::now() + PURGE),
            _ => {}
        }
        if !moved && self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            self.give_up();
            return true;
        }
        moved
    }

    fn worker(&mut self) -> Option<&mut Worker> {
        self.worker.as_mut()
    }

    fn patience(&self) -> Option<Duration> {
        let waits = [
            self.matcher.read_ahead_delay(),
            self.wire.awaits_gpu.load(Relaxed).then_some(GPU_POLL),
            self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
            self.connecting.map(|(start, timeout)| timeout.saturating_sub(start.elapsed())),
        ];
        waits.into_iter().flatten().min()
    }
}
