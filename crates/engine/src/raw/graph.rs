//! Capturing enqueued calls, replaying them, and waiting for work in streams.

use std::sync::Arc;

use allcomm_device::{Executable, Recording, Stream};
use allcomm_types::{Error, Result};

use crate::backend::device::capture_of;
use crate::engine::communicator::Communicator;
use crate::model::call::{Call, Mode};
use crate::model::collective::Collective;

/// A capture that is under way. Dropping it ends it.
#[derive(Debug)]
pub struct Capturing {
    world: Arc<Communicator>,
    /// The number of the call that began it.
    id: u32,
    recording: Recording,
}

/// One rank's graph. It keeps its communicator open.
#[derive(Debug)]
pub struct Graph {
    executable: Executable,
    /// The number of the call that began its capture.
    id: u32,
    world: Arc<Communicator>,
}

impl Communicator {
    /// Collective. Work on `stream` is recorded from now on.
    pub fn begin_capture(&self, stream: &Stream) -> Result<Capturing> {
        let call = Call::bare(Collective::Capture);
        self.perform(&call, |engine| {
            engine.agree(&call, self.expect_free(stream), &"")?;
            engine.set_up_host()?;
            engine.set_up_devices()?.allow_capture()?;
            let id = engine.team().history.number() as u32;
            let recording = Recording::begin(stream, Some(self.member().id()));
            Ok(Capturing { world: self.share(), id, recording: engine.team().all_ok(recording)? })
        })
    }

    /// Fails unless `stream` is on this rank's GPU, and not being captured.
    fn expect_free(&self, stream: &Stream) -> Result<()> {
        self.member().placement.device_at(stream.device().ordinal())?;
        // SAFETY: the stream is borrowed, and so live.
        match unsafe { capture_of(self.member(), &[stream.raw()], Mode::Enqueued) }? {
            Some(_) => Err(Error::invalid("the stream is being captured already")),
            None => Ok(()),
        }
    }

    /// Waits for the work that this rank has enqueued.
    pub fn synchronize(&self) -> Result<()> {
        self.engine()?.synchronize()
    }
}

impl Capturing {
    /// Ends the capture.
    pub fn finish(self) -> Result<Graph> {
        let executable = self.recording.finish().map_err(|error| error.during("capture"))?;
        Ok(Graph { executable, id: self.id, world: self.world })
    }
}

impl Graph {
    /// Collective. Enqueues a replay.
    pub fn launch(&self) -> Result<()> {
        let call = Call { digest: self.id, ..Call::bare(Collective::Launch) };
        self.world.perform(&call, |engine| {
            let note = format_args!("graph=that from call {}", self.id);
            engine.agree(&call, self.world.expect_free(self.stream()), &note)?;
            Ok(engine.launch(&self.executable)?)
        })
    }

    /// The stream that it runs on.
    pub fn stream(&self) -> &Stream {
        self.executable.stream()
    }
}
