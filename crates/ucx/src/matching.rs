//! Matches the peer's messages with receives.
//!
//! A message that finds a receive *posted* is read straight into its frames. One that finds none is
//! *unexpected*. UCX would keep its sender waiting, in a rendezvous or at the end of the writer's window, so
//! it is read into host memory while there is room, and copied when its receive comes. The peer's close and
//! any failure wait behind the unexpected messages, so reading ahead changes nothing that a receive returns.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allcomm_device::{DeviceBuffer, PinnedArray};
use allcomm_types::{Error, ErrorKind, Result, zeroed_vec};

use crate::frame::Frame;
use crate::header::Entry;
use crate::job::{Job, poll};
use crate::options::Options;
use crate::reader::Reader;
use crate::staging;
use crate::wire::Wire;

/// The most unexpected bytes, and messages, that are kept. A frame among them fits one staging slot.
const MAX_BYTES: usize = staging::PIECE;
const MAX_MESSAGES: usize = 512;

/// The bytes that a frame counts as at least, which covers its bookkeeping.
const MIN_FRAME: usize = 128;

/// How long after one receive the next is waited for, so that a loop of them needs no copies.
const READ_AHEAD_DELAY: Duration = Duration::from_millis(2);

/// What the peer sent next.
enum Arrival {
    /// With the number of the receive that it was read for.
    Message(Vec<Frame>, Option<u64>),
    /// The buffers of this receive don't fit the message, which stays.
    Misfit(Error, u64),
    /// A message for which there was no memory. The endpoint still works.
    Skipped(Error),
    Closing,
}

/// What one turn of the reader yields.
enum Read {
    Header(Option<Vec<Entry>>),
    Matched(Arrival),
    Unexpected(Vec<Entry>, Vec<Frame>),
}

pub(crate) struct Matcher {
    wire: Arc<Wire>,
    options: Arc<Options>,
    /// The numbers of the receives that still have their futures.
    receives: VecDeque<u64>,
    /// The receive that gets the next message, and its buffers unless it is blind.
    posted: Option<(u64, Option<Vec<Frame>>)>,
    last_arrival: Instant,
    // What follows holds the peer's messages, from the oldest to the newest.
    arrived: Option<Result<Arrival>>,
    copying: Job<Result<Arrival>>,
    unexpected: VecDeque<(Vec<Entry>, Vec<Frame>)>,
    unexpected_bytes: usize,
    reading: Job<(Reader, Result<Read>)>,
    /// Of a message whose frames are still with UCX.
    header: Option<Vec<Entry>>,
    /// The peer's closing header, or why nothing more can be read.
    end: Option<Result<Arrival>>,
    reader: Option<Reader>,
}

impl Matcher {
    pub fn new(wire: Arc<Wire>, options: Arc<Options>) -> Self {
        Self {
            reader: Some(Reader::new(wire.clone(), options.limits)),
            wire,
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

    pub fn begin(&mut self, number: u64) {
        self.receives.push_back(number);
    }

    /// Forgets a receive, and returns its buffers if they were posted and not used.
    pub fn withdraw(&mut self, number: u64) -> Option<Vec<Frame>> {
        self.receives.retain(|&other| other != number);
        self.posted.take_if(|(whose, _)| *whose == number)?.1
    }

    /// What receive `number` gets, once that is known. Until then it is posted, if no other is. The end is
    /// given to every later receive too, but a clean one only if `may_end`.
    pub fn test(
        &mut self,
        number: u64,
        buffers: &mut Option<Vec<Frame>>,
        may_end: bool,
    ) -> Option<Result<Option<Vec<Frame>>>> {
        let Some(arrival) = self.take_arrival(number, may_end) else {
            self.posted.get_or_insert_with(|| (number, buffers.take()));
            return None;
        };
        Some(match (arrival, self.withdraw(number).or(buffers.take())) {
            (Err(error) | Ok(Arrival::Misfit(error, _)), _) => Err(error),
            (Ok(Arrival::Skipped(error)), _) => Err(error.during("a message was discarded")),
            (Ok(Arrival::Closing), _) => Ok(None),
            (Ok(Arrival::Message(frames, _)), None) => Ok(Some(frames)),
            (Ok(Arrival::Message(frames, _)), Some(buffers)) => copy(&frames, buffers)
                .map(Some)
                .inspect_err(|_| self.arrived = Some(Ok(Arrival::Message(frames, None)))),
        })
    }

    fn take_arrival(&mut self, number: u64, may_end: bool) -> Option<Result<Arrival>> {
        match self.arrived.as_ref()? {
            Ok(Arrival::Closing) => may_end.then_some(Ok(Arrival::Closing)),
            Err(error) => Some(Err(error.clone())),
            Ok(Arrival::Message(_, Some(whose)) | Arrival::Misfit(_, whose))
                if *whose != number && self.receives.contains(whose) =>
            {
                None
            }
            Ok(Arrival::Misfit(_, whose)) if *whose != number => {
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
            (self.reader, moved) = (Some(reader), true);
            match read {
                Ok(Read::Header(Some(entries))) => self.header = Some(entries),
                Ok(Read::Header(None)) => self.end = Some(Ok(Arrival::Closing)),
                Ok(Read::Matched(arrival)) => return self.arrive(Ok(arrival), has_closed),
                Ok(Read::Unexpected(entries, frames)) => {
                    self.unexpected_bytes += cost(&entries);
                    self.unexpected.push_back((entries, frames));
                }
                Err(error) => self.end = Some(Err(error)),
            }
            self.reader.take_if(|_| self.end.is_some());
        }
    }

    fn arrive(&mut self, arrival: Result<Arrival>, has_closed: bool) -> bool {
        self.arrived = Some(match arrival {
            Err(error) if has_closed && self.wire.is_the_end(&error) => Ok(Arrival::Closing),
            other => other.inspect_err(|error| self.wire.end(error.clone())),
        });
        self.last_arrival = Instant::now();
        true
    }

    /// Starts the oldest message on its way to the posted receive, or returns what it gets instead.
    fn match_posted(&mut self) -> Option<Result<Arrival>> {
        if self.posted.is_none() || self.arrived.is_some() || self.copying.is_some() {
            return None;
        }
        let oldest = self.unexpected.front().map(|(entries, _)| entries).or(self.header.as_ref());
        let Some(entries) = oldest else { return self.end.take() };
        let (number, buffers) = self.posted.take()?;
        let sizes = entries.iter().map(|entry| entry.size);
        if let Some(Err(error)) = buffers.as_ref().map(|buffers| expect_fit(buffers, sizes)) {
            return Some(Ok(Arrival::Misfit(error, number)));
        }
        let (wire, options) = (self.wire.clone(), &*self.options);
        let allocate_all = |entries: &[Entry]| {
            entries.iter().map(|&entry| allocate(options, entry)).collect::<Result<Vec<_>>>()
        };
        let message = move |frames| Arrival::Message(frames, Some(number));
        let Some((entries, held)) = self.unexpected.pop_front() else {
            let (entries, mut reader) = self.header.take().zip(self.reader.take())?;
            let mut frames = buffers.map_or_else(|| allocate_all(&entries), Ok);
            self.reading = Some(Box::pin(async move {
                let read = reader.read_frames(&entries, frames.as_deref_mut().ok()).await;
                let arrival = frames.map_or_else(Arrival::Skipped, message);
                let read = read.inspect_err(|error| wire.end(error.clone()));
                (reader, read.map(|()| Read::Matched(arrival)))
            }));
            return None;
        };
        self.unexpected_bytes -= cost(&entries);
        if buffers.is_none() && entries.iter().all(|&entry| gets_a_vec(options, entry)) {
            return Some(Ok(message(held)));
        }
        let mut frames = match buffers.map_or_else(|| allocate_all(&entries), Ok) {
            Ok(frames) => frames,
            Err(error) => return Some(Ok(Arrival::Skipped(error))),
        };
        self.copying = Some(Box::pin(async move {
            for (frame, held) in frames.iter_mut().zip(held) {
                staging::fill(&wire, frame, held.as_slice()?).await?;
            }
            Ok(message(frames))
        }));
        None
    }

    /// Starts on the next header, or on the frames of an unexpected message.
    fn start_reading(&mut self, is_sending: bool) {
        if self.header.is_none() && self.unexpected.len() < MAX_MESSAGES {
            let Some(mut reader) = self.reader.take() else { return };
            self.reading = Some(Box::pin(async move {
                let header = reader.read_header().await;
                (reader, header.map(Read::Header))
            }));
        } else if let Some(delay) = self.read_ahead_delay()
            // While a send waits, so may the receive that would come after it.
            && (delay.is_zero() || is_sending && self.arrived.is_none())
        {
            let sizes = self.header.iter().flatten().map(|entry| entry.size);
            let frames = sizes.map(|size| zeroed_vec::<u8>(size).map(Frame::from));
            let Ok(mut frames) = frames.collect::<Result<Vec<_>>>() else {
                return self.last_arrival = Instant::now();
            };
            let (entries, mut reader) =
                self.header.take().zip(self.reader.take()).expect("a header leaves it idle");
            self.reading = Some(Box::pin(async move {
                let read = reader.read_frames(&entries, Some(&mut frames)).await;
                (reader, read.map(|()| Read::Unexpected(entries, frames)))
            }));
        }
    }

    /// How soon the next message is read as an unexpected one, if there is one and it has room.
    pub fn read_ahead_delay(&self) -> Option<Duration> {
        let has_room = cost(self.header.as_ref()?) <= MAX_BYTES - self.unexpected_bytes;
        (has_room && self.wire.ended.get().is_none())
            .then(|| READ_AHEAD_DELAY.saturating_sub(self.last_arrival.elapsed()))
    }

    /// Whether a receive is waiting, and only UCX can give it anything.
    pub fn awaits_ucx(&self, awaits_close: bool) -> bool {
        let has_more = !self.unexpected.is_empty() || self.copying.is_some();
        (self.reading.is_some() || awaits_close) && !self.receives.is_empty() && !has_more
    }

    /// Drops the reader, once the worker is gone. Receives get `why` after what has arrived.
    pub fn stop(&mut self, why: Error) {
        (self.reading, self.reader, self.header) = (None, None, None);
        self.end.get_or_insert(Err(why));
    }
}

/// What a message counts as against [`MAX_BYTES`].
fn cost(entries: &[Entry]) -> usize {
    entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.size.max(MIN_FRAME)))
}

fn expect_fit(buffers: &[Frame], sizes: impl Iterator<Item = usize> + Clone) -> Result<()> {
    let room = buffers.iter().map(Frame::len);
    if room.clone().eq(sizes.clone()) {
        return Ok(());
    }
    let (theirs, ours) = (Vec::from_iter(sizes.take(16)), Vec::from_iter(room.take(16)));
    let message = format!("the message's frames have {theirs:?} bytes, but the buffers {ours:?}");
    Err(Error::new(ErrorKind::Mismatch, message))
}

/// For a message that was read for a receive that has since been dropped.
fn copy(frames: &[Frame], mut buffers: Vec<Frame>) -> Result<Vec<Frame>> {
    expect_fit(&buffers, frames.iter().map(Frame::len))?;
    buffers.iter_mut().zip(frames).try_for_each(|(buffer, frame)| buffer.copy_from(frame))?;
    Ok(buffers)
}

/// Whether [`allocate`] would make a plain `Vec<u8>`.
fn gets_a_vec(options: &Options, entry: Entry) -> bool {
    let on_host = !entry.on_device || options.device_frames_on_host;
    on_host && options.allocators[0].is_none() && options.device.is_none()
}

/// A frame for a blind receive.
fn allocate(options: &Options, Entry { on_device, size }: Entry) -> Result<Frame> {
    let on_device = on_device && !options.device_frames_on_host;
    let frame = match (&options.allocators[usize::from(on_device)], &options.device, on_device) {
        (Some(allocate), ..) => catch_unwind(AssertUnwindSafe(|| allocate(size)))
            .unwrap_or_else(|_| Err(Error::invalid("the allocator panicked")))?,
        (None, Some(device), true) => DeviceBuffer::new(&device.default_stream(), size)?.into(),
        (None, Some(device), false) => {
            PinnedArray::<u8>::uninitialized(device.pinned_pool(), size)?.into()
        }
        (None, None, false) => zeroed_vec::<u8>(size)?.into(),
        (None, None, true) => {
            let message = "it has a device frame, and this side has no GPU; set Options::device, or \
                           Options::device_frames_on_host";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
    };
    match frame.len() == size {
        true => Ok(frame),
        false => {
            Err(Error::invalid(format!("asked for {size} bytes, the allocator made {frame:?}")))
        }
    }
}
