//! Takes messages off the wire.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use allcomm_device::driver::Direction;
use allcomm_device::{DeviceBuffer, PinnedArray};
use allcomm_types::{Error, ErrorKind, Result, zeroed_vec};

use crate::header::{self, Entry, OPENING, malformed};
use crate::staging::{self, PACKET, PIECE, Stage};
use crate::wire::{Bytes, Tag, Wire};
use crate::{Frame, Options, lock};

/// The number of a receive that is waiting for the next message, and its buffers unless it is blind.
pub(crate) type Offer = Arc<Mutex<Option<(u64, Option<Vec<Frame>>)>>>;

/// What the peer sent next.
pub(crate) enum Arrival {
    /// With the number of the receive that it was read for.
    Message(Vec<Frame>, Option<u64>),
    /// The buffers of this receive don't fit the message, which stays.
    Misfit(Error, u64),
    /// A message for which there was no memory. The endpoint still works.
    Skipped(Error),
    Closing,
}

pub(crate) fn expect_fit(
    buffers: &[Frame],
    sizes: impl Iterator<Item = usize> + Clone,
) -> Result<()> {
    let room = buffers.iter().map(Frame::len);
    if room.clone().eq(sizes.clone()) {
        return Ok(());
    }
    let (theirs, ours) = (Vec::from_iter(sizes.take(16)), Vec::from_iter(room.take(16)));
    let message = format!("the message's frames have {theirs:?} bytes, but the buffers {ours:?}");
    Err(Error::new(ErrorKind::Mismatch, message))
}

pub(crate) struct Reader {
    wire: Arc<Wire>,
    options: Arc<Options>,
    offer: Offer,
    packet: Vec<u8>,
    unread: Range<usize>,
    /// The header of a message that no receive has taken yet.
    entries: Option<Vec<Entry>>,
}

impl Reader {
    pub fn new(wire: Arc<Wire>, options: Arc<Options>, offer: Offer) -> Self {
        Self { wire, options, offer, packet: vec![0; PACKET], unread: 0..0, entries: None }
    }

    async fn read_header(&mut self) -> Result<Option<Vec<Entry>>> {
        if let Some(entries) = self.entries.take() {
            return Ok(Some(entries));
        }
        let (mut opening, limits) = ([0; OPENING], self.options.limits);
        self.read_exactly(&mut opening).await?;
        let Some((count, len)) = header::parse_opening(&opening, limits)? else { return Ok(None) };
        let mut table = zeroed_vec(len)?;
        self.read_exactly(&mut table).await?;
        header::parse_table(&table, count, limits).map(Some)
    }

    /// After an error, it is not known where the next message starts.
    pub async fn read(&mut self) -> Result<Arrival> {
        let Some(entries) = self.read_header().await? else { return Ok(Arrival::Closing) };
        let (number, frames) =
            poll_fn(|_| lock(&self.offer).take().map_or(Poll::Pending, Poll::Ready)).await;
        let sizes = entries.iter().map(|entry| entry.size);
        if let Some(Err(error)) = frames.as_ref().map(|frames| expect_fit(frames, sizes)) {
            self.entries = Some(entries);
            return Ok(Arrival::Misfit(error, number));
        }
        let mut frames =
            frames.map_or_else(|| entries.iter().map(|&entry| self.allocate(entry)).collect(), Ok);
        for (index, entry) in entries.into_iter().enumerate().filter(|(_, entry)| entry.size > 0) {
            let frame = frames.as_mut().ok().map(|frames| &mut frames[index]);
            match (frame, staging::is_short(entry)) {
                (Some(frame), true) if !frame.is_on_device() => {
                    self.read_exactly(frame.as_mut_slice()?).await?
                }
                (Some(frame), true) => self.read_short_to_device(frame).await?,
                (None, true) => self.read_exactly(&mut vec![0; entry.size]).await?,
                (Some(frame), false) => self.read_pieces(frame).await?,
                (None, false) => self.skip_pieces(entry.size).await?,
            }
        }
        Ok(frames.map_or_else(Arrival::Skipped, |frames| Arrival::Message(frames, Some(number))))
    }

    fn allocate(&self, Entry { on_device, size }: Entry) -> Result<Frame> {
        let (options, device) = (&self.options, self.options.device.as_ref());
        let on_device = on_device && !options.device_frames_on_host;
        let frame = match (&options.allocators[usize::from(on_device)], device, on_device) {
            (Some(allocate), ..) => {
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| allocate(size)))
                    .unwrap_or_else(|_| Err(Error::invalid("the allocator panicked")))?
            }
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

    async fn read_exactly(&mut self, mut bytes: &mut [u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.unread.is_empty() {
                let room = Bytes::host(self.packet.as_mut_ptr(), PACKET);
                // SAFETY: the packet is not touched meanwhile.
                self.unread = 0..unsafe { self.wire.receive(Tag::Packet, room) }.await?.min(PACKET);
            }
            let len = self.unread.len().min(bytes.len());
            let taken = bytes.split_off_mut(..len).expect("it is that long");
            taken.copy_from_slice(&self.packet[self.unread.start..][..len]);
            self.unread.start += len;
        }
        Ok(())
    }

    async fn read_short_to_device(&mut self, frame: &mut Frame) -> Result<()> {
        let (stream, len) = (frame.stream.as_ref().expect("it is on a GPU"), frame.len());
        let mut stage = Stage::new(stream, len)?;
        let slot = stage.slot(&self.wire, 0, len).await?;
        // SAFETY: the slot is that long and idle, and the frame outlives the stage.
        unsafe {
            self.read_exactly(std::slice::from_raw_parts_mut(slot.address as _, len)).await?;
            stage.copy(0, Bytes { address: frame.address, len, on_device: true }, Direction::Up)?;
        }
        stage.slot(&self.wire, 0, 0).await.map(drop)
    }

    async unsafe fn read_piece(&self, piece: Bytes) -> Result<()> {
        // SAFETY: the callers' promise.
        match unsafe { self.wire.receive(Tag::Piece, piece) }.await? {
            len if len == piece.len => Ok(()),
            len => Err(malformed(format!("a piece of {} bytes has only {len}", piece.len))),
        }
    }

    async fn read_pieces(&self, frame: &mut Frame) -> Result<()> {
        let (wire, len) = (&*self.wire, frame.len());
        let mut stage =
            staging::prepare(wire, frame).await?.map(|it| Stage::new(it, len)).transpose()?;
        for (index, piece) in staging::pieces(frame.address, len, frame.is_on_device()).enumerate()
        {
            // SAFETY: the frame and the stage outlive each transfer, and a slot is refilled after its copy.
            unsafe {
                let Some(stage) = &mut stage else {
                    self.read_piece(piece).await?;
                    continue;
                };
                self.read_piece(stage.slot(wire, index, piece.len).await?).await?;
                stage.copy(index, piece, Direction::Up)?;
            }
        }
        if let Some(stage) = &mut stage {
            stage.slot(wire, 0, 0).await?;
            stage.slot(wire, 1, 0).await?;
        }
        Ok(())
    }

    async fn skip_pieces(&self, len: usize) -> Result<()> {
        let mut scratch = zeroed_vec::<u8>(len.min(PIECE))?;
        for piece in staging::pieces(0, len, false) {
            let room = Bytes::host(scratch.as_mut_ptr(), piece.len);
            // SAFETY: the scratch memory is long enough for any piece, and outlives the transfer.
            unsafe { self.read_piece(room) }.await?;
        }
        Ok(())
    }
}
