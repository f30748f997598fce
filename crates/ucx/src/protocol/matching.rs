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

/// The most unexpected bytes, and messages, that are kept. A frame among them fits one staging slot.
const MAX_UNEXPECTED_BYTES: usize = staging::PIECE;
const MAX_UNEXPECTED_MESSAGES: usize = 512;

/// The bytes that a frame counts as at least, which covers its bookkeeping.
const MIN_FRAME_COST: usize = 128;

/// How long after one receive the next is waited for, so that a loop of them needs no copies.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(2);

/// What the peer sent next.
enum Arrival {
    /// With the id of the receive that it was read for.
    Message(Vec<Frame>, Option<u64>),
    /// The buffers of this receive don't fit the message, which stays.
    Mismatch(Error, u64),
    /// A message for which there was no memory. The endpoint still works.
    Discarded(Error),
    Closing,
}

/// What one turn of the reader yields.
enum ReadResult {
    Header(Option<Vec<FrameInfo>>),
    Matched(Arrival),
    Unexpected(Vec<FrameInfo>, Vec<Frame>),
}

pub(crate) struct Matcher {
    channel: Arc<Channel>,
    options: Arc<Options>,
    /// The ids of the receives that still have their futures.
    receives: VecDeque<u64>,
    /// The receive that gets the next message, and its buffers if it brings any.
    posted: Option<(u64, Option<Vec<Frame>>)>,
    last_arrival: Instant,
    // What follows holds the peer's messages, from the oldest to the newest.
    arrived: Option<Result<Arrival>>,
    copying: Operation<Result<Arrival>>,
    unexpected: VecDeque<(Vec<FrameInfo>, Vec<Frame>)>,
    unexpected_bytes: usize,
    reading: Operation<(Reader, Result<ReadResult>)>,
    /// Of a message owner frames are still with UCX.
    header: Option<Vec<FrameInfo>>,
    /// The peer's closing header, or why nothing more can be read.
    end: Option<Result<Arrival>>,
    reader: Option<Reader>,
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
        self.posted.take_if(|(owner, _)| *owner == id)?.1
    }

    /// What receive `id` gets, once that is known. Until then it is posted, if no other is. The end is
    /// given to every later receive too, but a clean one only if `may_end`.
    pub fn test(
        &mut self,
        id: u64,
        buffers: &mut Option<Vec<Frame>>,
        may_end: bool,
    ) -> Option<Result<Option<Vec<Frame>>>> {
        let Some(arrival) = self.take_arrival(id, may_end) else {
            self.posted.get_or_insert_with(|| (id, buffers.take()));
            return None;
        };
        Some(match (arrival, self.cancel(id).or(buffers.take())) {
            (Err(error) | Ok(Arrival::Mismatch(error, _)), _) => Err(error),
            (Ok(Arrival::Discarded(error)), _) => Err(error.during("a message was discarded")),
            (Ok(Arrival::Closing), _) => Ok(None),
            (Ok(Arrival::Message(frames, _)), None) => Ok(Some(frames)),
            (Ok(Arrival::Message(frames, _)), Some(buffers)) => copy(&frames, buffers)
                .map(Some)
                .inspect_err(|_| self.arrived = Some(Ok(Arrival::Message(frames, None)))),
        })
    }

    fn take_arrival(&mut self, id: u64, may_end: bool) -> Option<Result<Arrival>> {
        match self.arrived.as_ref()? {
            Ok(Arrival::Closing) => may_end.then_some(Ok(Arrival::Closing)),
            Err(error) => Some(Err(error.clone())),
            Ok(Arrival::Message(_, Some(owner)) | Arrival::Mismatch(_, owner))
                if *owner != id && self.receives.contains(owner) =>
            {
                None
            }
            Ok(Arrival::Mismatch(_, owner)) if *owner != id => {
                self.arrived = None;
                None
            }
            Ok(_) => self.arrived.take(),
        }
    }

    /// Returns whether anything happened. `has_closed` says that this side's close has succeeded.
    pub fn advance(&mut self, is_sending: bool, has_closed: bool) -> bool {
        let mut moved = false;
        loop {
            if let Some(arrival) = self.match_posted().or_else(|| poll(&mut self.copying)) {
                return self.arrive(arrival, has_closed);
            }
            self.start_reading(is_sending);
            let Some((reader, read)) = poll(&mut self.reading) else { return moved };
            self.reader = Some(reader);
            moved = true;
            match read {
                Ok(ReadResult::Header(Some(infos))) => self.header = Some(infos),
                Ok(ReadResult::Header(None)) => self.end = Some(Ok(Arrival::Closing)),
                Ok(ReadResult::Matched(arrival)) => return self.arrive(Ok(arrival), has_closed),
                Ok(ReadResult::Unexpected(infos, frames)) => {
                    self.unexpected_bytes += cost(&infos);
                    self.unexpected.push_back((infos, frames));
                }
                Err(error) => self.end = Some(Err(error)),
            }
            self.reader.take_if(|_| self.end.is_some());
        }
    }

    fn arrive(&mut self, arrival: Result<Arrival>, has_closed: bool) -> bool {
        self.arrived = Some(match arrival {
            Err(error) if has_closed && self.channel.is_end_of_stream(&error) => {
                Ok(Arrival::Closing)
            }
            other => other.inspect_err(|error| self.channel.end(error.clone())),
        });
        self.last_arrival = Instant::now();
        true
    }

    /// Starts the oldest message on its way to the posted receive, or returns what it gets instead.
    fn match_posted(&mut self) -> Option<Result<Arrival>> {
        if self.posted.is_none() || self.arrived.is_some() || self.copying.is_some() {
            return None;
        }
        let oldest = self.unexpected.front().map(|(infos, _)| infos).or(self.header.as_ref());
        let Some(infos) = oldest else { return self.end.take() };
        let (id, buffers) = self.posted.take()?;
        let sizes = infos.iter().map(|info| info.size);
        if let Some(Err(error)) = buffers.as_ref().map(|buffers| expect_fit(buffers, sizes)) {
            return Some(Ok(Arrival::Mismatch(error, id)));
        }
        let channel = self.channel.clone();
        let options = &*self.options;
        let allocate_all = |infos: &[FrameInfo]| {
            infos.iter().map(|&info| options.allocate(info)).collect::<Result<Vec<_>>>()
        };
        let message = move |frames| Arrival::Message(frames, Some(id));
        let Some((infos, held)) = self.unexpected.pop_front() else {
            let (infos, mut reader) = self.header.take().zip(self.reader.take())?;
            let mut frames = buffers.map_or_else(|| allocate_all(&infos), Ok);
            self.reading = Some(Box::pin(async move {
                let read = reader.read_frames(&infos, frames.as_deref_mut().ok()).await;
                let arrival = frames.map_or_else(Arrival::Discarded, message);
                let read = read.inspect_err(|error| channel.end(error.clone()));
                (reader, read.map(|()| ReadResult::Matched(arrival)))
            }));
            return None;
        };
        self.unexpected_bytes -= cost(&infos);
        if buffers.is_none() && infos.iter().all(|&info| options.allocates_vec(info)) {
            return Some(Ok(message(held)));
        }
        let mut frames = match buffers.map_or_else(|| allocate_all(&infos), Ok) {
            Ok(frames) => frames,
            Err(error) => return Some(Ok(Arrival::Discarded(error))),
        };
        self.copying = Some(Box::pin(async move {
            for (frame, held) in frames.iter_mut().zip(held) {
                staging::fill(&channel, frame, held.as_slice()?).await?;
            }
            Ok(message(frames))
        }));
        None
    }

    /// Starts on the next header, or on the frames of an unexpected message.
    fn start_reading(&mut self, is_sending: bool) {
        if self.header.is_none() && self.unexpected.len() < MAX_UNEXPECTED_MESSAGES {
            let Some(mut reader) = self.reader.take() else { return };
            self.reading = Some(Box::pin(async move {
                let header = reader.read_header().await;
                (reader, header.map(ReadResult::Header))
            }));
        } else if let Some(delay) = self.read_ahead_delay()
            // While a send waits, so may the receive that would come after it.
            && (delay.is_zero() || is_sending && self.arrived.is_none())
        {
            let sizes = self.header.iter().flatten().map(|info| info.size);
            let frames = sizes.map(|size| zeroed_vec::<u8>(size).map(Frame::from));
            let Ok(mut frames) = frames.collect::<Result<Vec<_>>>() else {
                // Out of memory: the message stays with UCX, and is tried again after the delay.
                self.last_arrival = Instant::now();
                return;
            };
            let (infos, mut reader) =
                self.header.take().zip(self.reader.take()).expect("a header leaves it idle");
            self.reading = Some(Box::pin(async move {
                let read = reader.read_frames(&infos, Some(&mut frames)).await;
                (reader, read.map(|()| ReadResult::Unexpected(infos, frames)))
            }));
        }
    }

    /// How soon the next message is read as an unexpected one, if there is one and it has room.
    pub fn read_ahead_delay(&self) -> Option<Duration> {
        let has_room = cost(self.header.as_ref()?) <= MAX_UNEXPECTED_BYTES - self.unexpected_bytes;
        (has_room && self.channel.ended.get().is_none())
            .then(|| READ_AHEAD_DELAY.saturating_sub(self.last_arrival.elapsed()))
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

/// What a message counts as against [`MAX_UNEXPECTED_BYTES`].
fn cost(infos: &[FrameInfo]) -> usize {
    infos.iter().fold(0, |sum, info| sum.saturating_add(info.size.max(MIN_FRAME_COST)))
}

fn expect_fit(buffers: &[Frame], sizes: impl Iterator<Item = usize> + Clone) -> Result<()> {
    let room = buffers.iter().map(Frame::len);
    if room.clone().eq(sizes.clone()) {
        return Ok(());
    }
    let theirs = Vec::from_iter(sizes.take(16));
    let ours = Vec::from_iter(room.take(16));
    let message = format!("the message's frames have {theirs:?} bytes, but the buffers {ours:?}");
    Err(Error::new(ErrorKind::Mismatch, message))
}

/// For a message that was read for a receive that has since been dropped.
fn copy(frames: &[Frame], mut buffers: Vec<Frame>) -> Result<Vec<Frame>> {
    expect_fit(&buffers, frames.iter().map(Frame::len))?;
    buffers.iter_mut().zip(frames).try_for_each(|(buffer, frame)| buffer.copy_from(frame))?;
    Ok(buffers)
}
