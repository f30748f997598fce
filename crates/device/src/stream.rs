//! Streams.

use std::any::Any;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use allcomm_types::{Error, ErrorKind, Result};

use crate::background::{is_background, wait_for_capture};
use crate::capture::Capture;
use crate::device::Device;
use crate::driver::{Direction, RawStream};
use crate::event::Event;
use crate::fork::Owner;

/// A queue of work on a GPU. Every device array belongs to one. Cloning is cheap.
///
/// If a communicator's enqueued work fails, its stream fails with it: waits for the stream, copies of its arrays and calls
/// that take them return the error from then on.
#[derive(Clone, Debug)]
pub struct Stream(Arc<StreamState>);

#[derive(Debug)]
struct StreamState {
    device: Device,
    raw: RawStream,
    owner: StreamOwner,
    /// A lock that keeps a capture from beginning under a copy to or from the host, whose memory a graph couldn't keep.
    copies: RwLock<()>,
    /// Whether code that is not ours may read its arrays.
    is_handed_out: AtomicBool,
}

/// Who destroys a stream.
#[derive(Debug)]
enum StreamOwner {
    /// We do, with its last clone.
    Allcomm,
    /// Another library's object does, which the stream keeps alive.
    Object { _kept: Owner },
    /// Another library does, at any time after the last use. Nobody destroys the default stream.
    Unknown,
}

impl Device {
    /// CUDA's default stream.
    pub fn default_stream(&self) -> Stream {
        Stream::new(self, RawStream::default(), StreamOwner::Unknown)
    }

    /// A new stream, which doesn't synchronise with the default one.
    pub fn new_stream(&self) -> Result<Stream> {
        let raw = self.driver().create_stream()?;
        self.ledger().open(raw);
        Ok(Stream::new(self, raw, StreamOwner::Allcomm))
    }
}

impl Stream {
    fn new(device: &Device, raw: RawStream, owner: StreamOwner) -> Self {
        let is_handed_out = AtomicBool::new(!matches!(owner, StreamOwner::Allcomm));
        let copies = RwLock::default();
        Self(Arc::new(StreamState { device: device.clone(), raw, owner, copies, is_handed_out }))
    }

    /// Wraps another library's `CUstream` or `cudaStream_t`, without owning it.
    ///
    /// `cudaStreamPerThread` names another stream in each thread, and arrays move between threads. So it
    /// gives the [default stream](Device::default_stream), which CUDA keeps in order with all of those.
    ///
    /// # Safety
    /// It belongs to `device`'s primary context, and outlives the result, its clones and the arrays
    /// made on them.
    pub unsafe fn from_raw(device: &Device, stream: *mut c_void) -> Self {
        Self::new(device, RawStream::from_foreign(stream as usize), StreamOwner::Unknown)
    }

    /// Wraps another library's stream, and keeps its `owner` alive.
    ///
    /// # Safety
    /// The stream belongs to `device`'s primary context, and stays live for as long as `owner` does.
    #[doc(hidden)]
    pub unsafe fn from_owner(
        device: &Device,
        raw: RawStream,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let owner = StreamOwner::Object { _kept: Owner::new(owner) };
        Self::new(device, RawStream::from_foreign(raw.0), owner)
    }

    /// The `CUstream`, for launching kernels of your own.
    ///
    /// allcomm can't give such a kernel an error. So from now on a failure of enqueued work on this stream ends the
    /// process, unless the program has set `Config::will_synchronize`. The same holds once it has taken the address of an
    /// array on this stream.
    ///
    /// # Panics
    /// Without that setting, if enqueued work on the stream has already failed, and no call has returned the error.
    pub fn as_raw(&self) -> *mut c_void {
        self.hand_out();
        self.0.raw.0 as *mut c_void
    }

    /// Notes that code that is not ours is about to get the means to read the stream's arrays. It panics as
    /// [`as_raw`](Self::as_raw) does.
    #[inline]
    pub(crate) fn hand_out(&self) {
        if let Err(error) = self.try_hand_out() {
            panic!("{error}");
        }
    }

    /// [`hand_out`](Self::hand_out), for a caller that can return the error.
    #[inline]
    pub(crate) fn try_hand_out(&self) -> Result<()> {
        if self.is_handed_out() || self.device().origin().is_inherited() {
            return Ok(());
        }
        self.device().ledger().hand_out(self.raw())?;
        self.0.is_handed_out.store(true, Ordering::Release);
        Ok(())
    }

    #[inline]
    fn is_handed_out(&self) -> bool {
        self.0.is_handed_out.load(Ordering::Acquire)
    }

    /// Readies this stream for an array that comes from `old`, whose address the program may have.
    pub(crate) fn take_over_from(&self, old: &Stream) -> Result<()> {
        self.wait_for(old)?;
        if old.is_handed_out() {
            self.try_hand_out()?;
        }
        Ok(())
    }

    /// Fails if enqueued work in `source` has failed, and has a later failure of that work reach this stream too.
    #[doc(hidden)]
    pub fn depend_on(&self, source: RawStream) -> Result<()> {
        let ledger = self.device().ledger();
        ledger.check(&[source])?;
        ledger.inherit(self.raw(), source);
        Ok(())
    }

    /// The GPU that it runs on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Waits for all work enqueued so far, and returns the error of any that has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.wait()?;
        self.device().ledger().check(&[self.raw()])
    }

    /// Waits for all work enqueued so far, whatever its results.
    fn wait(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device().driver().synchronize_stream(self.raw()) }
    }

    /// Whether all work enqueued so far is complete, or the error of any that has failed. Never waits.
    pub fn is_idle(&self) -> Result<bool> {
        Ok(self.has_drained()? && self.device().ledger().try_check(&[self.raw()])?)
    }

    /// Whether all work enqueued so far is over, whatever its results.
    pub(crate) fn has_drained(&self) -> Result<bool> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device().driver().stream_is_idle(self.raw()) }
    }

    /// Puts this stream's later work behind all that is enqueued on `other`, which is on the same GPU.
    /// Call it before dropping an array that a kernel on another stream than its own still uses.
    ///
    /// It returns the error of enqueued work on `other` that has failed, if other code could read this stream's arrays
    /// and so [`as_raw`](Self::as_raw) would panic.
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        self.queue_behind(other)?;
        let ledger = self.device().ledger();
        ledger.inherit(self.raw(), other.raw());
        // Nothing later asks the ledger before other code reads such a stream.
        if self.is_handed_out() {
            ledger.hand_out(self.raw())?;
        }
        Ok(())
    }

    /// [`wait_for`](Self::wait_for), where the later work uses none of the results on `other`.
    pub(crate) fn queue_behind(&self, other: &Stream) -> Result<()> {
        if self.device() != other.device() {
            return Err(Error::invalid("the two streams are on different GPUs"));
        }
        if self == other {
            return self.device().origin().check();
        }
        let event = Event::new(self.device())?;
        event.record(other)?;
        // SAFETY: the handle lives as long as `self`.
        unsafe { event.hold(self.raw()) }
    }

    /// Whether using it now would join or ruin a graph capture.
    pub(crate) fn is_captured(&self) -> bool {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device().driver().stream_is_captured(self.raw()) }
    }

    /// Has any capture of this stream keep the memory at `address`. It comes before work on that memory which no wait follows,
    /// and which may so become part of a graph.
    pub(crate) fn lend_to_capture(&self, address: *const u8) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        let capture = unsafe { Capture::of(self.device(), self.raw()) }?;
        if let Some(capture) = capture {
            capture.keep_memory(address);
        }
        Ok(())
    }

    /// Like [`synchronize`](Self::synchronize), for waits that the program didn't ask for. It keeps
    /// away from a captured stream, by waiting for the whole GPU.
    pub(crate) fn drain(&self) -> Result<()> {
        if self.is_captured() { self.device().driver().synchronize() } else { self.wait() }
    }

    pub(crate) fn expect_on(&self, ordinal: usize) -> Result<()> {
        self.device().origin().check()?;
        let ours = self.device().ordinal();
        if ours == ordinal {
            return Ok(());
        }
        Err(Error::invalid(format!("the memory is on GPU {ordinal}, the stream on {ours}")))
    }

    /// Whether its handle stays valid for as long as any clone is kept.
    pub(crate) fn is_durable(&self) -> bool {
        !matches!(self.0.owner, StreamOwner::Unknown) || self.raw() == RawStream::default()
    }

    /// Whether the two are known to be one stream. A destroyed stream's handle may be given to another.
    #[inline]
    pub(crate) fn is(&self, other: &Stream) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self == other && self.is_durable() && other.is_durable())
    }

    #[doc(hidden)]
    #[inline]
    pub fn raw(&self) -> RawStream {
        self.0.raw
    }

    /// Enqueues a copy.
    ///
    /// # Safety
    /// Both ranges are valid, and free of conflicting access, until the copy is complete.
    #[doc(hidden)]
    pub unsafe fn copy(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        if bytes == 0 || src == dst {
            return Ok(());
        }
        // SAFETY: the handle lives as long as `self`, and the caller keeps both ranges for the copy.
        unsafe { self.device().driver().copy(direction, src, dst, bytes, self.raw()) }
    }

    /// Runs `body` while no other thread is in [`copy_now`](Self::copy_now).
    pub(crate) fn between_copies(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.device().origin().check()?;
        let _alone = self.0.copies.write().unwrap_or_else(PoisonError::into_inner);
        body()
    }

    /// Copies, and waits for the stream.
    ///
    /// # Safety
    /// Both ranges are valid, and free of conflicting access, during the call.
    pub(crate) unsafe fn copy_now(
        &self,
        direction: Direction,
        src: *const u8,
        dst: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        self.device().origin().check()?;
        let _copying = loop {
            let copying = self.0.copies.read().unwrap_or_else(PoisonError::into_inner);
            if !self.is_captured() {
                break copying;
            }
            drop(copying);
            if !is_background() {
                let message = "the stream is being captured, so a copy can't wait for it";
                return Err(Error::new(ErrorKind::Device, message));
            }
            wait_for_capture(|| self.is_captured())?;
        };
        // SAFETY: the caller keeps both ranges until this returns, when the stream has drained or died.
        unsafe { self.copy(direction, src, dst, bytes) }?;
        self.synchronize()
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.raw() == other.raw() && self.device() == other.device()
    }
}

impl Eq for Stream {}

impl Drop for StreamState {
    fn drop(&mut self) {
        if matches!(self.owner, StreamOwner::Allcomm) && !self.device.origin().is_inherited() {
            self.device.ledger().close(self.raw);
            // SAFETY: this was its last user. The driver lets enqueued work finish.
            unsafe { self.device.driver().destroy_stream(self.raw) }
        }
    }
}

impl Event {
    /// Moves the mark to the present end of `stream`.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is borrowed, and so live.
        unsafe { self.record_raw(stream.raw()) }
    }
}
