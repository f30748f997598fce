//! Events, by which streams and the host wait for a point in a stream.

use allcomm_types::Result;

use crate::device::Device;
use crate::driver::{RawEvent, RawStream};

/// A mark in a stream. Before it is first recorded, it counts as reached.
#[derive(Debug)]
pub struct Event {
    device: Device,
    raw: RawEvent,
}

impl Event {
    /// A new event.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), raw: device.driver().create_event()? })
    }

    /// Moves the mark to the present end of a `stream` that is known by its handle.
    ///
    /// # Safety
    /// `stream` is live.
    pub unsafe fn record_raw(&self, stream: RawStream) -> Result<()> {
        // SAFETY: this keeps the event, and the caller keeps the stream live.
        unsafe { self.device.driver().record_event(self.raw, stream) }
    }

    /// Makes later work on `stream` wait for the mark.
    ///
    /// # Safety
    /// `stream` is live.
    pub unsafe fn hold(&self, stream: RawStream) -> Result<()> {
        // SAFETY: this keeps the event, and the caller keeps the stream live.
        unsafe { self.device.driver().stream_wait_event(stream, self.raw) }
    }

    /// Whether the GPU has reached the mark.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device.driver().event_is_done(self.raw) }
    }

    /// Waits until the GPU reaches the mark.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { self.device.driver().synchronize_event(self.raw) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this was its only owner. The driver lets pending waits finish.
        unsafe { self.device.driver().destroy_event(self.raw) }
    }
}
