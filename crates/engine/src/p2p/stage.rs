//! The pinned memory that device messages pass through: a *stage* is a few slots, used in turn.
//!
//! Each operation has a stage of its own, so none can wait for memory that another holds. Stages are
//! kept for reuse, because pinning one takes milliseconds.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use allcomm_device::{CopyStream, Device, Pinned};
use allcomm_shm::{Locator, Segment};
use allcomm_types::Result;

use super::wire::{End, MAX_IN_RING};
use crate::sys::cleanup::Cleanup;

/// The slots of a stage.
pub(super) const DEPTH: usize = 4;

/// A stage is offered to the receiver from this fraction of a piece, 128 KiB by default, where the
/// copy that it saves outweighs the round trip that it costs.
const OFFERED_FROM: usize = 8;

/// The most stages that a communicator keeps idle, and the most of its peers' that it maps.
const MOST: usize = 64;

/// Counts the stages that this process can offer. Each costs a descriptor, so there are at most [`MOST`].
static SHARED: AtomicUsize = AtomicUsize::new(0);

/// The fewest bytes in a stage: a page.
const SMALLEST: usize = 4096;

/// A stage, with a stream of its own.
pub(super) struct Stage {
    /// Where another process finds the stage, if it can.
    pub locator: Option<Locator>,
    /// Its size, and whether it was meant to be shared.
    class: (usize, bool),
    pub copies: CopyStream<DEPTH>,
    memory: Pinned,
}

impl Stage {
    fn new(device: &Device, class @ (size, shared): (usize, bool)) -> Result<Self> {
        let share = || {
            let segment = Segment::create(size)?;
            let locator = segment.reserve(0..size).and_then(|()| segment.locator())?;
            // SAFETY: the segment stays mapped until it is dropped.
            unsafe { Pinned::existing(device, segment.as_ptr(), size, segment) }
                .map(|memory| (memory, Some(locator)))
        };
        let (memory, locator) = match shared.then(share) {
            Some(Ok(stage)) => stage,
            _ => (Pinned::new(device, size)?, None),
        };
        let stage = Self { locator, class, copies: CopyStream::new(device.new_stream()?)?, memory };
        SHARED.fetch_add(shared.into(), Relaxed);
        Ok(stage)
    }

    #[inline]
    pub fn slot(&self, index: usize, piece: usize) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(index % DEPTH * piece)
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        SHARED.fetch_sub(self.class.1.into(), Relaxed);
    }
}

/// Another rank's stage.
pub(super) struct PeerStage {
    locator: Locator,
    segment: Arc<Segment>,
    /// Set when a GPU first reads it, to `None` if it can't be pinned.
    pinned: OnceLock<Option<Pinned>>,
}

impl PeerStage {
    pub fn slot(&self, index: usize, piece: usize) -> *mut u8 {
        self.segment.as_ptr().wrapping_add(index % DEPTH * piece)
    }
}

#[derive(Default)]
pub(super) struct Stages {
    #[expect(clippy::vec_box, reason = "the boxes themselves are reused")]
    spare: Vec<Box<Stage>>,
    mapped: Vec<Arc<PeerStage>>,
}

impl Stages {
    /// A stage for `end` if it is on a GPU, whose copies come after the work so far on its stream.
    #[inline]
    pub fn take(&mut self, end: &End, piece: usize, shares: bool) -> Result<Option<Box<Stage>>> {
        let Some((device, stream)) = &end.device else { return Ok(None) };
        let size =
            end.bytes().min(MAX_IN_RING.max(DEPTH * piece)).next_power_of_two().max(SMALLEST);
        let find = |shared| self.spare.iter().rposition(|stage| stage.class == (size, shared));
        let offers = shares && end.bytes() >= piece / OFFERED_FROM;
        let shared = offers && (SHARED.load(Relaxed) < MOST || find(true).is_some());
        let stage = match find(shared) {
            Some(index) => self.spare.swap_remove(index),
            None => Box::new(Stage::new(device, (size, shared))?),
        };
        // SAFETY: the buffer keeps its stream alive.
        match unsafe { stage.copies.follow(*stream) } {
            Ok(()) => Ok(Some(stage)),
            Err(error) => {
                self.spare.push(stage);
                Err(error)
            }
        }
    }

    /// Unless the operation was `clean`, copies may still be under way.
    pub fn give_back(&mut self, stage: Box<Stage>, is_clean: bool, cleanup: &Arc<Cleanup>) {
        if !is_clean {
            let _ = stage.copies.drain();
        }
        // Shared ones are kept for good, because peers hold on to them.
        if stage.class.1 || self.spare.iter().filter(|spare| !spare.class.1).count() < MOST {
            self.spare.push(stage);
        } else {
            // Unpinning may wait for the whole GPU.
            cleanup.in_background(move || drop(stage));
        }
    }

    /// The stage that a packet's `payload` offers, if this rank can use it.
    pub fn map(&mut self, payload: &[u8], device: Option<&Device>) -> Option<Arc<PeerStage>> {
        let locator = bytemuck::try_pod_read_unaligned::<Locator>(payload).ok()?;
        let index =
            self.mapped.iter().position(|stage| stage.locator == locator).or_else(|| {
                let segment =
                    Arc::new(Segment::open(Some(locator).filter(|_| self.mapped.len() < MOST)?)?);
                self.mapped.push(Arc::new(PeerStage { locator, segment, pinned: OnceLock::new() }));
                Some(self.mapped.len() - 1)
            })?;
        let stage = &self.mapped[index];
        if let Some(device) = device {
            let segment = &stage.segment;
            // SAFETY: the segment stays mapped until its last clone is dropped.
            let pin = || unsafe {
                Pinned::existing(device, segment.as_ptr(), segment.size(), segment.clone())
            };
            stage.pinned.get_or_init(|| pin().ok()).as_ref()?;
        }
        Some(stage.clone())
    }
}
