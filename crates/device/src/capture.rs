//! Keeping alive what a CUDA graph uses, whoever captures it.
//!
//! Each capture that our work joins gets a [`Capture`], which the driver holds until the graph, all its copies and
//! all their launches are over. It holds the objects that the work needs. It also knows the arrays' addresses, so an
//! array that is dropped first hands its memory to the capture instead of freeing it.

use std::any::Any;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use allcomm_types::{Result, lock};

use crate::device::Device;
use crate::driver::RawStream;

type Kept = Arc<dyn Any + Send + Sync>;

/// What one graph needs.
#[derive(Debug)]
pub struct Capture {
    id: u64,
    /// The id of the communicator that began it, or zero.
    owner: AtomicUsize,
    /// An address within each array that the graph uses.
    addresses: Mutex<BTreeSet<usize>>,
    kept: Mutex<Vec<Kept>>,
}

type Captures = Mutex<Vec<Weak<Capture>>>;

impl Capture {
    /// The capture that work on `stream` would join, if any.
    ///
    /// # Safety
    /// `stream` is live.
    #[inline]
    pub unsafe fn of(device: &Device, stream: RawStream) -> Result<Option<Arc<Self>>> {
        // SAFETY: the caller keeps the stream live.
        let Some(id) = unsafe { device.driver().capture_id(stream) }? else { return Ok(None) };
        if let Some(known) = device.captures().into_iter().find(|capture| capture.id == id) {
            return Ok(Some(known));
        }
        let capture = Arc::new(Self {
            id,
            owner: AtomicUsize::new(0),
            addresses: Mutex::default(),
            kept: Mutex::default(),
        });
        // SAFETY: the caller keeps the stream live, and it is being captured.
        unsafe { device.driver().attach_to_capture(stream, Box::new(capture.clone())) }?;
        let mut all = lock(device.attachments().captures.get_or_init(Captures::default));
        all.retain(|capture| capture.strong_count() > 0);
        all.push(Arc::downgrade(&capture));
        Ok(Some(capture))
    }

    /// A number that is different for each capture of a process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The id of the communicator that began the capture, or `None` if the program did.
    pub fn owner(&self) -> Option<usize> {
        Some(self.owner.load(Relaxed)).filter(|&owner| owner != 0)
    }

    pub(crate) fn set_owner(&self, communicator: usize) {
        self.owner.store(communicator, Relaxed);
    }

    /// Keeps `object` for as long as the graph can run.
    pub fn keep(&self, object: Kept) {
        let mut kept = lock(&self.kept);
        if !kept.iter().any(|other| Arc::ptr_eq(other, &object)) {
            kept.push(object);
        }
    }

    /// Keeps the array, region or tensor that `address` lies in for as long as the graph can run.
    pub fn keep_memory(&self, address: *const u8) {
        lock(&self.addresses).insert(address as usize);
    }
}

/// The captures that use some memory.
pub(crate) struct Users(Vec<Arc<Capture>>);

impl Users {
    /// Drops the memory's `owner` after the last of them.
    pub fn keep(self, owner: impl Any + Send + Sync) {
        let owner: Kept = Arc::new(owner);
        for capture in &self.0 {
            lock(&capture.kept).push(owner.clone());
        }
    }
}

impl Device {
    #[inline]
    fn captures(&self) -> Vec<Arc<Capture>> {
        match self.attachments().captures.get::<Captures>() {
            Some(all) if !self.origin().is_inherited() => {
                lock(all).iter().filter_map(Weak::upgrade).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The graphs that use memory in `range`, if any do.
    #[inline]
    pub(crate) fn graphs_using(&self, range: Range<usize>) -> Option<Users> {
        let mut users = self.captures();
        users.retain(|capture| lock(&capture.addresses).range(range.clone()).next().is_some());
        if users.is_empty() { None } else { Some(Users(users)) }
    }
}
