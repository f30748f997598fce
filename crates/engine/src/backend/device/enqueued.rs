//! Keeps watch over NCCL work that no call is waiting for.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use allcomm_device::driver::RawStream;
use allcomm_device::{Device, Event};
use allcomm_types::{Error, Result, lock};

use crate::progress::deadline::Deadline;
use crate::sys::exit::abort;
use crate::sys::limits::Limits;
use crate::sys::output::warn;

const TICK: Duration = Duration::from_millis(100);

/// Asks NCCL whether a transfer has failed.
type Health = Box<dyn Fn() -> Result<()> + Send>;

pub(crate) struct Enqueued {
    /// The end of the latest work.
    pub end: Event,
    count: AtomicU64,
    /// `None` once the watch has ended.
    health: Mutex<Option<Health>>,
}

impl Enqueued {
    /// Starts a thread that ends the job if the work fails, or stands still past the timeout.
    pub(super) fn watch(device: &Device, limits: Limits, health: Health) -> Result<Arc<Self>> {
        let (end, health) = (Event::new(device)?, Mutex::new(Some(health)));
        let enqueued = Arc::new(Self { end, count: AtomicU64::new(0), health });
        let watched = enqueued.clone();
        let thread = thread::Builder::new().name("allcomm-stream".into());
        thread
            .spawn(move || watched.keep_watch(limits))
            .map_err(|error| Error::io("starting a thread", error))?;
        Ok(enqueued)
    }

    /// Notes the work just enqueued on `on`, and puts `other` behind it too.
    ///
    /// # Safety
    /// The streams are live.
    pub unsafe fn note(&self, [other, on]: [RawStream; 2]) -> Result<()> {
        self.count.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe {
            self.end.record_raw(on)?;
            if other == on { Ok(()) } else { self.end.hold(other) }
        }
    }

    /// On return the thread no longer uses the NCCL communicator.
    pub fn stop(&self) {
        *lock(&self.health) = None;
    }

    fn keep_watch(&self, limits: Limits) {
        let (mut seen, mut waited, mut deadline) = (0, Duration::ZERO, Deadline::default());
        loop {
            thread::sleep(TICK);
            let health = lock(&self.health);
            let Some(health) = health.as_ref() else { return };
            let is_done = health().and_then(|()| self.end.is_done());
            let is_done = is_done.unwrap_or_else(|error| {
                abort(1, &format!("an enqueued collective failed, so the job ends: {error}"))
            });
            if std::mem::replace(&mut seen, self.count.load(Relaxed)) != seen || is_done {
                (waited, deadline) = Default::default();
                continue;
            }
            waited += TICK;
            if let Ok(Some(overdue)) = deadline.check(limits, waited, None) {
                let why = format!("an enqueued collective is unfinished after {:?}", overdue.limit);
                if overdue.is_final {
                    abort(1, &format!("Timeout: {why} (ALLCOMM_TIMEOUT), so the job ends"));
                }
                warn(&why);
            }
        }
    }
}
