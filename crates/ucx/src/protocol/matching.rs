//! Matches the peer's messages with receives.
//!
//! A message that finds a receive *posted* is read straight into its frames. One that finds none is
//! *unexpected*. UCX would keep its sender waiting, in a rendezvous or at the end of the writer's window, so
//! it is read into host memory while there is room, and copied when its receive comes. The peer's close and
//! any failure wait behind the unexpected messages, so reading ahead changes nothing that a receive returns.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allcomm_types::{Error, ErrorKind, Result, zeroed_vec};

use crate::model::frame::Frame;
use crate::model::header::FrameInfo;
use crate::model::options::Options;
use crate::protocol::operation::{Operation, poll};
use crate::protocol::reader::Reader;
use crate::protocol::staging;
use crate::transport::channel::Channel;

/// The most unexpected bytes that are kept. A frame among them fits one staging slot.
const MAX_UNEXPECTED_BYTES: usize = staging::PIECE;

/// The most unexpected messages that are kept.
const MAX_UNEXPECTED_MESSAGES: usize = 512;

/// The most frames whose sizes an error lists.
const MAX_LISTED_FRAMES: usize = 16;

/// The bytes that a frame counts as at least, which covers its bookkeeping.
const MIN_FRAME_COST: usize = 128;

/// How long after one receive the next is waited for, so that a loop of them needs no copies.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(2);

/// What the peer sent next.
enum Arrival {
    Message {
        frames: Vec<Frame>,
        /// The id of the receive that it was read for, unless any may have it.
        receive: Option<u64>,
    },
    /// The buffers of this `receive` don't fit the message, which stays.
    Mismatch {
        error: Error,
        receive: u64,
    },
    /// There was no memory for a message. The endpoint still works.
    Discarded(Error),
    Closing,
}

/// The receive that gets the next message.
struct Posted {
    id: u64,
    /// Without buffers, it gets frames from the allocators.
    buffers: Option<Vec<Frame>>,
}

/// A message that was read before its receive came.
struct Unexpected {
    infos: Vec<FrameInfo>,
    /// These are on the host, wherever the peer's were.
    frames: Vec<Frame>,
}

/// What the reader has read in one turn.
enum Read {
    Header(Vec<FrameInfo>),
    ClosingHeader,
    Matched(Arrival),
    Unexpected(Unexpected),
}

/// The end of a turn, which gives the reader back.
struct Turn {
    reader: Reader,
    read: Result<Read>,
}

/// What the matcher needs to know of the connection's other half.
#[derive(Clone, Copy)]
pub(crate) struct SendSide {
    pub is_sending: bool,
    /// This side's close has succeeded.
    pub has_closed: bool,
}

pub(crate) struct Matcher {
    channel: Arc<Channel>,
    options: Arc<Options>,
    /// The ids of the receives that still have their futures.
    receives: VecDeque<u64>,
    posted: Option<Posted>,
    last_arrival: Instant,
    /// The reader is here while it is idle, and otherwise in `reading`.
    reader: Option<Reader>,
    /// What the unexpected messages count as, by [`cost`].
    unexpected_bytes: usize,

    // The rest hold the peer's messages, from the oldest to the newest.
    /// This is ready for a receive to take.
    arrived: Option<Result<Arrival>>,
    /// An unexpected message is being copied to its receive's frames.
    copying: Operation<Result<Arrival>>,
    unexpected: VecDeque<Unexpected>,
    reading: Operation<Turn>,
    /// The header of a message whose frames are still with UCX.
    header: Option<Vec<FrameInfo>>,
    /// The peer's closing header, or why nothing more can be read.
    end: Option<Result<Arrival>>,
}

impl Matcher {
    pub fn new(channel: Arc<Channel>, options: Arc<Options>) -> Self {
        Self {
            reader: Some(Reader::new(channel.clone(), options.limits)),
            channel,
            options,
            receives: VecDeque::new(),
            posted: None,
            last_arrival: Instant::now(),
            arrived: None,
            copying: None,
            unexpected: VecDeque::new(),
            unexpected_bytes: 0,
            reading: None,
            header: None,
            end: None,
        }
    }

    pub fn register(&mut self, id: u64) {
        self.receives.push_back(id);
    }

    /// Forgets a receive, and returns its buffers if they were posted and not used.
    pub fn cancel(&mut self, id: u64) -> Option<Vec<Frame>> {
        self.receives.retain(|&other| other != id);
        self.posted.take_if(|posted| posted.id == id)?.buffers
    }

    /// Returns what receive `id` gets, once that is known. Until then it is posted, if no other is. The end
    /// is given to every later receive too, but a clean one only if `may_end`.
    pub fn test(
        &mut self,
        id: u64,
        buffers: &mut Option<Vec<Frame>>,
        may_end: bool,
    ) -> Option<Result<Option<Vec<Frame>>>> {
        let Some(arrival) = self.take_arrival(id, may_end) else {
            if self.posted.is_none() {
                self.posted = Some(Posted { id, buffers: buffers.take() });
            }
            return None;
        };
        let unused_buffers = self.cancel(id).or(buffers.take());
        Some(self.deliver(arrival, unused_buffers))
    }

    /// Takes what has arrived, if receive `id` may have it.
    fn take_arrival(&mut self, id: u64, may_end: bool) -> Option<Result<Arrival>> {
        match self.arrived.as_ref()? {
            Ok(Arrival::Closing) => may_end.then_some(Ok(Arrival::Closing)),
            Err(error) => Some(Err(error.clone())),
            Ok(Arrival::Message { receive: Some(owner), .. })
            | Ok(Arrival::Mismatch { receive: owner, .. })
                if *owner != id && self.receives.contains(owner) =>
            {
                None
            }
            // The receive whose buffers didn't fit has been dropped.
            Ok(Arrival::Mismatch { receive, .. }) if *receive != id => {
                self.arrived = None;
                None
            }
            Ok(_) => self.arrived.take(),
        }
    }

    /// Returns what a receive gets of an `arrival`. If it has `unused_buffers`, the message was read for
    /// another receive, which has since been dropped, and is copied into them.
    fn deliver(
        &mut self,
        arrival: Result<Arrival>,
        unused_buffers: Option<Vec<Frame>>,
    ) -> Result<Option<Vec<Frame>>> {
        let frames = match arrival? {
            Arrival::Message { frames, .. } => frames,
            Arrival::Mismatch { error, .. } => return Err(error),
            Arrival::Discarded(error) => return Err(error.during("a message was discarded")),
            Arrival::Closing => return Ok(None),
        };
        let Some(mut buffers) = unused_buffers else { return Ok(Some(frames)) };
        if let Err(error) = copy(&frames, &mut buffers) {
            self.arrived = Some(Ok(Arrival::Message { frames, receive: None }));
            return Err(error);
        }
        Ok(Some(buffers))
    }

    /// Returns whether anything happened.
    pub fn advance(&mut self, send_side: SendSide) -> bool {
        let mut moved = false;
        loop {
            if let Some(arrival) = self.match_posted().or_else(|| poll(&mut self.copying)) {
                self.arrive(arrival, send_side);
                return true;
            }
            self.start_reading(send_side);
            let Some(Turn { reader, read }) = poll(&mut self.reading) else { return moved };
            self.reader = Some(reader);
            moved = true;
            match read {
                Ok(Read::Header(infos)) => self.header = Some(infos),
                Ok(Read::ClosingHeader) => self.end = Some(Ok(Arrival::Closing)),
                Ok(Read::Matched(arrival)) => {
                    self.arrive(Ok(arrival), send_side);
                    return true;
                }
                Ok(Read::Unexpected(message)) => {
                    self.unexpected_bytes += cost(&message.infos);
                    self.unexpected.push_back(message);
                }
                Err(error) => self.end = Some(Err(error)),
            }
            if self.end.is_some() {
                self.reader = None;
            }
        }
    }

    /// Makes an `arrival` ready for a receive. An error ends the channel.
    fn arrive(&mut self, mut arrival: Result<Arrival>, send_side: SendSide) {
        if let Err(error) = &arrival {
            if send_side.has_closed && self.channel.is_end_of_stream(error) {
                arrival = Ok(Arrival::Closing);
            } else {
                self.channel.end(error.clone());
            }
        }
        self.arrived = Some(arrival);
        self.last_arrival = Instant::now();
    }

    /// Starts the oldest message on its way to the posted receive, or returns what that gets at once.
    fn match_posted(&mut self) -> Option<Result<Arrival>> {
        if self.posted.is_none() || self.arrived.is_some() || self.copying.is_some() {
            return None;
        }
        let oldest = self.unexpected.front().map(|message| &message.infos).or(self.header.as_ref());
        let Some(infos) = oldest else { return self.end.take() };
        let posted = self.posted.take()?;
        if let Some(buffers) = &posted.buffers
            && let Err(error) = check_fit(buffers, infos.iter().map(|info| info.size))
        {
            return Some(Ok(Arrival::Mismatch { error, receive: posted.id }));
        }
        match self.unexpected.pop_front() {
            Some(message) => self.hand_over(message, posted).map(Ok),
            None => {
                self.read_for(posted);
                None
            }
        }
    }

    /// Returns the frames that the `posted` receive gets a message in.
    fn frames_for(&self, posted: Posted, infos: &[FrameInfo]) -> Result<Vec<Frame>> {
        match posted.buffers {
            Some(buffers) => Ok(buffers),
            None => infos.iter().map(|&info| self.options.allocate(info)).collect(),
        }
    }

    /// Starts reading the message whose header has come, straight into the frames of the `posted` receive.
    fn read_for(&mut self, posted: Posted) {
        let Some(infos) = self.header.take() else { return };
        let Some(mut reader) = self.reader.take() else { return };
        let receive = Some(posted.id);
        let mut frames = self.frames_for(posted, &infos);
        let channel = self.channel.clone();
        self.reading = Some(Box::pin(async move {
            // With no memory for its frames, the message is skipped.
            if let Err(error) = reader.read_frames(&infos, frames.as_deref_mut().ok()).await {
                channel.end(error.clone());
                return Turn { reader, read: Err(error) };
            }
            let arrival = match frames {
                Ok(frames) => Arrival::Message { frames, receive },
                Err(error) => Arrival::Discarded(error),
            };
            Turn { reader, read: Ok(Read::Matched(arrival)) }
        }));
    }

    /// Gives an unexpected `message` to the `posted` receive. Returns `None` if a copy has yet to end.
    fn hand_over(&mut self, message: Unexpected, posted: Posted) -> Option<Arrival> {
        let Unexpected { infos, frames: held } = message;
        self.unexpected_bytes -= cost(&infos);
        let receive = Some(posted.id);
        if posted.buffers.is_none() && infos.iter().all(|&info| self.options.allocates_vec(info)) {
            return Some(Arrival::Message { frames: held, receive });
        }
        let mut frames = match self.frames_for(posted, &infos) {
            Ok(frames) => frames,
            Err(error) => return Some(Arrival::Discarded(error)),
        };
        let channel = self.channel.clone();
        self.copying = Some(Box::pin(async move {
            for (frame, held) in frames.iter_mut().zip(held) {
                staging::fill(&channel, frame, held.as_slice()?).await?;
            }
            Ok(Arrival::Message { frames, receive })
        }));
        None
    }

    /// Starts on the next header, or on the frames of an unexpected message.
    fn start_reading(&mut self, send_side: SendSide) {
        if self.header.is_none() && self.unexpected.len() < MAX_UNEXPECTED_MESSAGES {
            let Some(mut reader) = self.reader.take() else { return };
            self.reading = Some(Box::pin(async move {
                let header = reader.read_header().await;
                let read = header.map(|infos| infos.map_or(Read::ClosingHeader, Read::Header));
                Turn { reader, read }
            }));
            return;
        }
        let Some(delay) = self.read_ahead_delay() else { return };
        // While a send waits, so may the receive that would come after it.
        if delay.is_zero() || (send_side.is_sending && self.arrived.is_none()) {
            self.read_ahead();
        }
    }

    /// Starts reading the message whose header has come, as an unexpected one.
    fn read_ahead(&mut self) {
        let sizes = self.header.iter().flatten().map(|info| info.size);
        let frames = sizes.map(|size| zeroed_vec::<u8>(size).map(Frame::from));
        let Ok(mut frames) = frames.collect::<Result<Vec<_>>>() else {
            // With no memory, the message stays with UCX, and is tried again after the delay.
            self.last_arrival = Instant::now();
            return;
        };
        let infos = self.header.take().expect("a header has come");
        let mut reader = self.reader.take().expect("a header leaves the reader idle");
        self.reading = Some(Box::pin(async move {
            let read = reader.read_frames(&infos, Some(&mut frames)).await;
            Turn { reader, read: read.map(|()| Read::Unexpected(Unexpected { infos, frames })) }
        }));
    }

    /// Returns how soon the next message is read as an unexpected one, if there is one and it has room.
    pub fn read_ahead_delay(&self) -> Option<Duration> {
        let has_room = cost(self.header.as_ref()?) <= MAX_UNEXPECTED_BYTES - self.unexpected_bytes;
        if !has_room || self.channel.ended.get().is_some() {
            return None;
        }
        Some(READ_AHEAD_DELAY.saturating_sub(self.last_arrival.elapsed()))
    }

    /// Whether a receive is waiting, and only UCX can give it anything.
    pub fn awaits_ucx(&self, awaits_close: bool) -> bool {
        let has_more = !self.unexpected.is_empty() || self.copying.is_some();
        (self.reading.is_some() || awaits_close) && !self.receives.is_empty() && !has_more
    }

    /// Drops the reader, once the worker is gone. Receives get `why` after what has arrived.
    pub fn stop(&mut self, why: Error) {
        self.reading = None;
        self.reader = None;
        self.header = None;
        self.end.get_or_insert(Err(why));
    }
}

/// Returns what a message counts as against [`MAX_UNEXPECTED_BYTES`].
fn cost(infos: &[FrameInfo]) -> usize {
    infos.iter().fold(0, |sum, info| sum.saturating_add(info.size.max(MIN_FRAME_COST)))
}

/// Checks that each of the `buffers` has exactly the size of its frame.
fn check_fit(buffers: &[Frame], sizes: impl Iterator<Item = usize> + Clone) -> Result<()> {
    let room = buffers.iter().map(Frame::len);
    if room.clone().eq(sizes.clone()) {
        return Ok(());
    }
    let theirs = Vec::from_iter(sizes.take(MAX_LISTED_FRAMES));
    let ours = Vec::from_iter(room.take(MAX_LISTED_FRAMES));
    let message = format!("the message's frames have {theirs:?} bytes, but the buffers {ours:?}");
    Err(Error::new(ErrorKind::Mismatch, message))
}

/// Copies `frames` into `buffers`, if those fit them.
fn copy(frames: &[Frame], buffers: &mut [Frame]) -> Result<()> {
    check_fit(buffers, frames.iter().map(Frame::len))?;
    for (buffer, frame) in buffers.iter_mut().zip(frames) {
        buffer.copy_from(frame)?;
    }
    Ok(())
}
