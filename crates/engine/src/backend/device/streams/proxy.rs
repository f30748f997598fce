//! The proxy: a thread that does the host's part of enqueued work, which is the exchange between a download and an upload.
//!
//! Each task has a number. The stream writes that to one word when the task's data is *ready* in pinned memory, and waits
//! for another word to say that the task is *over*. The thread keeps out of the driver, where it could wait behind that
//! stream. After a failure the watch writes the second word.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Arc, mpsc};

use allcomm_device::driver::{Flag, RawStream, has_reached};
use allcomm_types::{Error, ErrorKind, Result};

use super::watch::{TASK_OVER, TASK_READY, Watch};
use crate::backend::device::affinity::leave_lone_cpu;
use crate::progress::job::leave_progress_to_others;
use crate::progress::waits::clock::Clock;

/// A task's body. It is run once, and told whether it may go ahead, or else why not. It is no `FnOnce`, because what it
/// holds must be dropped only once the stream can go on.
type ProxyWork = Box<dyn FnMut(Result<()>) -> Result<()> + Send>;

struct ProxyTask {
    number: u32,
    work: ProxyWork,
}

/// A communicator's handle on its proxy. The thread starts with the first task.
#[derive(Debug)]
pub(super) struct Proxy {
    watch: Arc<Watch>,
    tasks: Option<mpsc::Sender<ProxyTask>>,
}

impl Proxy {
    pub fn new(watch: Arc<Watch>) -> Self {
        Self { watch, tasks: None }
    }

    /// Lets the thread end, once its tasks are over. Dropping the proxy does too.
    pub fn stop(&mut self) {
        self.tasks = None;
    }

    /// Has `work` run after the work so far on `stream`, and returns its task's number.
    ///
    /// # Safety
    /// The stream is live, and behind all that earlier tasks were run after.
    pub unsafe fn run_after(&mut self, stream: RawStream, work: ProxyWork) -> Result<u32> {
        let watch = &self.watch;
        let tasks = match &mut self.tasks {
            Some(tasks) => tasks,
            None => self.tasks.insert(start_thread(watch)?),
        };
        let number = watch.last_task.fetch_add(1, SeqCst).wrapping_add(1);
        if tasks.send(ProxyTask { number, work }).is_err() {
            return Err(Error::new(ErrorKind::Io, "the thread for enqueued work has ended"));
        }
        let ready = Flag::WriteValue { word: watch.words.on_device(TASK_READY), value: number };
        // SAFETY: the caller keeps the stream live, and unpinning the words waits for it.
        unsafe { watch.device().driver().signal(&[ready], stream) }?;
        Ok(number)
    }

    /// Holds the later work on `stream` until task `number` is over.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn hold(&self, stream: RawStream, number: u32) -> Result<()> {
        let over = Flag::WaitValue { word: self.watch.words.on_device(TASK_OVER), value: number };
        // SAFETY: the caller keeps the stream live, and unpinning the words waits for it.
        unsafe { self.watch.device().driver().signal(&[over], stream) }
    }
}

fn start_thread(watch: &Arc<Watch>) -> Result<mpsc::Sender<ProxyTask>> {
    let (tasks, queue) = mpsc::channel();
    let threads_watch = watch.clone();
    watch.member.job.cleanup.spawn("allcomm-proxy", move || serve(&threads_watch, queue))?;
    Ok(tasks)
}

fn serve(watch: &Watch, queue: mpsc::Receiver<ProxyTask>) {
    leave_progress_to_others();
    leave_lone_cpu();
    for ProxyTask { number, mut work } in queue {
        let is_ready = || has_reached(watch.words.at(TASK_READY).load(Acquire), number);
        let mut clock = Clock::default();
        while !is_ready() && watch.check().is_ok() {
            clock.rest();
            clock.tick();
        }
        match work(watch.check()) {
            Ok(()) => watch.words.at(TASK_OVER).store(number, Release),
            Err(error) => {
                watch.fail(error);
            }
        }
    }
}
