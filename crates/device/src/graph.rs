//! A stream's work, captured once and launched many times.

use allcomm_types::{Error, Result};

use crate::capture::Capture;
use crate::driver::{RawGraph, RawStream};
use crate::stream::Stream;

/// A capture that is under way. Dropping it ends it, and throws the work away.
#[derive(Debug)]
pub struct Recording(Option<Stream>);

impl Recording {
    /// From now on, work on `stream` is recorded and not run. See [`Capture::owner`] for the `owner`.
    pub fn begin(stream: &Stream, owner: Option<usize>) -> Result<Self> {
        if stream.raw() == RawStream::default() {
            return Err(Error::invalid(
                "the default stream can't be captured; make one with Device::new_stream",
            ));
        }
        // SAFETY: the stream is borrowed, and so live.
        let begin = || unsafe { stream.device().driver().begin_capture(stream.raw()) };
        stream.between_copies(begin)?;
        let recording = Self(Some(stream.clone()));
        // SAFETY: the stream is borrowed, and so live.
        let capture = unsafe { Capture::of(stream.device(), stream.raw()) }?;
        if let Some(capture) = capture
            && let Some(owner) = owner
        {
            capture.set_owner(owner);
        }
        Ok(recording)
    }

    /// Ends it, and makes the work ready to launch.
    pub fn finish(mut self) -> Result<Executable> {
        Executable::new(self.0.take().expect("only this and the drop take it"))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Some(stream) = self.0.take() {
            let _ = Executable::new(stream);
        }
    }
}

/// An instantiated graph, and the stream that it runs on.
#[derive(Debug)]
pub struct Executable {
    stream: Stream,
    raw: RawGraph,
}

impl Executable {
    /// Ends the capture of `stream`.
    fn new(stream: Stream) -> Result<Self> {
        // SAFETY: this owns the stream, so it is live.
        let raw = unsafe { stream.device().driver().end_capture(stream.raw()) }?;
        Ok(Self { stream, raw })
    }

    /// The stream that was captured.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Enqueues the work.
    pub fn launch(&self) -> Result<()> {
        // SAFETY: both handles are live. The graph keeps the memory that safe code has made it use.
        unsafe { self.stream.device().driver().launch_graph(self.raw, self.stream.raw()) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: this was its only owner. The driver lets its launches finish.
        unsafe { self.stream.device().driver().destroy_graph(self.raw) }
    }
}
