//! A thread that does the host's part of enqueued work: the exchange between a download and an upload.
//!
//! Each task has a number. The stream writes that to one word when the task's data is *ready* in pinned memory, and waits
//! for another word to say that the task is *over*. The thread makes no driver call, so it never waits behind a stream. It
//! writes the second word whatever becomes of the task.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, mpsc};

use allcomm_device::driver::{Flag, RawStream, has_reached};
use allcomm_device::{Device, Words};
use allcomm_types::{Error, ErrorKind, Result};

use super::watch::Watch;
use crate::progress::clock::Clock;
use crate::progress::member::Member;

/// The words, in cache lines of their own.
const READY: usize = 0;
const OVER: usize = 32;

/// It is run once, and told whether it may, or else why not. What it holds is dropped only once the stream can go on.
type Task = Box<dyn FnMut(Result<()>) -> Result<()> + Send>;

/// The thread ends once this is dropped and its tasks are over.
#[derive(Debug)]
pub(super) struct Proxy {
    device: Device,
    tasks: mpsc::Sender<(u32, Task)>,
    words: Arc<Words>,
    count: u32,
}

impl Proxy {
    pub fn start(member: &Member, device: &Device, watch: Arc<Watch>) -> Result<Self> {
        let (words, (tasks, queue)) =
            (Arc::new(Words::new(device, 8 * OVER)?), mpsc::channel::<(u32, Task)>());
        let shared = words.clone();
        member.job.cleanup.spawn("allcomm-proxy", move || {
            for (number, mut task) in queue {
                let mut clock = Clock::default();
                while !has_reached(shared.at(READY).load(Acquire), number) && watch.check().is_ok()
                {
                    clock.rest();
                    clock.tick();
                }
                let _ = task(watch.check()).map_err(|error| watch.fail(error));
                shared.at(OVER).store(number, Release);
            }
        })?;
        Ok(Self { device: device.clone(), tasks, words, count: 0 })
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
        self.count = self.count.wrapping_add(1);
        let sent = self.tasks.send((self.count, Box::new(task)));
        sent.map_err(|_| Error::new(ErrorKind::Io, "the thread for enqueued work has ended"))?;
        let ready = [Flag::Write(self.words.on_device(READY), self.count)];
        // SAFETY: the caller's promise, and unpinning the words waits for the stream.
        unsafe { self.device.driver().signal(&ready, stream) }.map(|()| self.count)
    }

    /// Holds the later work on `stream` until task `number` is over.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn hold(&self, stream: RawStream, number: u32) -> Result<()> {
        // SAFETY: as in `run_after`.
        unsafe {
            self.device.driver().signal(&[Flag::Wait(self.words.on_device(OVER), number)], stream)
        }
    }
}
