//! A thread that does the host's part of enqueued work: the exchange between a download and an upload.
//!
//! Each task has a number. The stream writes that to one word when the task's data is *ready* in pinned memory, and waits
//! for another word to say that the task is *over*. The thread keeps out of the driver, where it could wait behind that
//! stream. After a failure the watch writes the second word.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, mpsc};

use allcomm_device::Device;
use allcomm_device::driver::{Flag, RawStream, has_reached};
use allcomm_types::{Error, ErrorKind, Result};

use super::affinity::leave_lone_cpu;
use super::watch::{OVER, READY, Watch};
use crate::progress::job::leave_progress_to_others;
use crate::progress::member::Member;
use crate::progress::waits::clock::Clock;

/// It is run once, and told whether it may, or else why not. What it holds is dropped only once the stream can go on.
type Task = Box<dyn FnMut(Result<()>) -> Result<()> + Send>;

/// The thread ends once this is dropped and its tasks are over.
#[derive(Debug)]
pub(crate) struct Proxy {
    device: Device,
    tasks: mpsc::Sender<(u32, Task)>,
    watch: Arc<Watch>,
}

impl Proxy {
    pub fn start(member: &Member, device: &Device, watch: Arc<Watch>) -> Result<Self> {
        let (tasks, queue) = mpsc::channel::<(u32, Task)>();
        let proxy = Self { device: device.clone(), tasks, watch: watch.clone() };
        member.job.cleanup.spawn("allcomm-proxy", move || {
            leave_progress_to_others();
            leave_lone_cpu();
            for (number, mut task) in queue {
                let mut clock = Clock::default();
                while !has_reached(watch.words.at(READY).load(Acquire), number)
                    && watch.check().is_ok()
                {
                    clock.rest();
                    clock.tick();
                }
                match task(watch.check()) {
                    Ok(()) => watch.words.at(OVER).store(number, Release),
                    Err(error) => drop(watch.fail(error)),
                }
            }
        })?;
        Ok(proxy)
    }

    /// Has `task` run after the work so far on `stream`, and returns its number.
    ///
    /// # Safety
    /// The stream is live, and behind all that earlier tasks were run after.
    pub unsafe fn run_after(
        &mut self,
        stream: RawStream,
        task: impl FnMut(Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<u32> {
        let number = self.watch.tasks.fetch_add(1, SeqCst).wrapping_add(1);
        let sent = self.tasks.send((number, Box::new(task)));
        sent.map_err(|_| Error::new(ErrorKind::Io, "the thread for enqueued work has ended"))?;
        let ready = [Flag::Write(self.watch.words.on_device(READY), number)];
        // SAFETY: the caller's promise, and unpinning the words waits for the stream.
        unsafe { self.device.driver().signal(&ready, stream) }.map(|()| number)
    }

    /// Holds the later work on `stream` until task `number` is over.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn hold(&self, stream: RawStream, number: u32) -> Result<()> {
        // SAFETY: as in `run_after`.
        unsafe {
            self.device
                .driver()
                .signal(&[Flag::Wait(self.watch.words.on_device(OVER), number)], stream)
        }
    }
}
