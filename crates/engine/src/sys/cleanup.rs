//! What can't be freed where it is finished with.

use std::any::Any;
use std::ops::Deref;
use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use allcomm_device::Device;
use allcomm_types::process::Origin;
use allcomm_types::{Error, Result, lock};

use super::exit::run_own_thread;

/// The buffers of a dropped request.
pub type Orphan = Box<dyn Any + Send>;

/// One rank's things that are waiting to be freed, and its threads that are freeing some.
#[derive(Debug, Default)]
pub(crate) struct Cleanup {
    orphans: Mutex<Vec<Orphan>>,
    has_orphans: AtomicBool,
    /// The number of threads that the job's end waits for.
    running: AtomicUsize,
}

impl Cleanup {
    /// Keeps `orphan` for the program's next call. Freeing it runs the program's code, such as a DLPack
    /// deleter, which may take any lock or call back into allcomm.
    pub fn free_later(&self, orphan: Orphan) {
        lock(&self.orphans).push(orphan);
        self.has_orphans.store(true, Relaxed);
    }

    /// Frees the orphans. The calling thread is the program's, and holds none of our locks.
    #[inline]
    pub fn free_orphans(&self) {
        if self.has_orphans.load(Relaxed) && self.has_orphans.swap(false, Relaxed) {
            let orphans = std::mem::take(&mut *lock(&self.orphans));
            drop(orphans);
        }
    }

    /// Runs `body` on a thread of that `name`, which the job's end waits for.
    pub fn spawn(self: &Arc<Self>, name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
        self.running.fetch_add(1, Relaxed);
        let this = self.clone();
        let spawned = thread::Builder::new().name(name.into()).spawn(move || {
            run_own_thread(body);
            this.running.fetch_sub(1, Release);
        });
        if spawned.is_err() {
            self.running.fetch_sub(1, Release);
        }
        spawned.map(drop).map_err(|error| Error::io("starting a thread", error))
    }

    /// Runs a `release` that may wait for a GPU or other ranks, on such a thread. With none to be had, it runs here.
    pub fn in_background<F: FnOnce() + Send + 'static>(self: &Arc<Self>, release: F) {
        let (sender, receiver) = mpsc::channel::<F>();
        // If no thread can be started, the receiver is dropped, and the send gives the closure back.
        let _ = self.spawn("allcomm-release", move || {
            if let Ok(release) = receiver.recv() {
                release();
            }
        });
        if let Err(mpsc::SendError(release)) = sender.send(release) {
            release();
        }
    }

    /// Whether nothing is running in the background.
    pub fn is_done(&self) -> bool {
        self.running.load(Acquire) == 0
    }
}

/// GPU or pinned memory, which is freed in the background, once all streams have done their work so far. They may be
/// waiting for the thread that drops this.
#[derive(Debug)]
pub(crate) struct FreedInBackground<T: Send + 'static> {
    memory: Option<(T, Device)>,
    cleanup: Arc<Cleanup>,
    origin: Origin,
}

impl<T: Send + 'static> FreedInBackground<T> {
    pub fn new(memory: T, device: &Device, cleanup: &Arc<Cleanup>) -> Arc<Self> {
        Arc::new(Self {
            memory: Some((memory, device.clone())),
            cleanup: cleanup.clone(),
            origin: Origin::here(),
        })
    }
}

impl<T: Send + 'static> Deref for FreedInBackground<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.memory.as_ref().expect("only the drop takes it").0
    }
}

impl<T: Send + 'static> Drop for FreedInBackground<T> {
    fn drop(&mut self) {
        let Some((memory, device)) = self.memory.take() else { return };
        if self.origin.is_inherited() {
            std::mem::forget((memory, device));
            return;
        }
        self.cleanup.in_background(move || {
            // A GPU that fails has no work left.
            let _ = device.driver().synchronize();
            drop(memory);
        });
    }
}

#[test]
fn a_panic_on_a_helper_thread_ends_the_process() {
    const IS_CHILD: &str = "PANICS_ON_A_HELPER";
    if std::env::var_os(IS_CHILD).is_some() {
        Arc::<Cleanup>::default().in_background(|| panic!("out of luck"));
        return thread::sleep(std::time::Duration::from_secs(20));
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap()]).env(IS_CHILD, "1");
    let output = child.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{errors}");
    assert!(errors.contains("the thread allcomm-release has panicked"), "{errors}");
}
