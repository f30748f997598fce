//! What a forked child has of its parent's GPU: handles that do nothing.
//!
//! - In a child, every device's driver is an [`InheritedDriver`], so no call or drop reaches the real one.
//! - Other libraries' objects are held in an [`Owner`], since their drops may call the driver too.
//! - A lock may belong to a thread that the child lacks, so pools, slabs and regions check first.

use std::any::Any;
use std::sync::{Arc, Mutex, TryLockError};

use allcomm_types::process::Origin;
use allcomm_types::{Result, lock};

use crate::driver::{
    Attached, Direction, Driver, Flag, Identity, ImportedMemory, IpcHandle, RawContext, RawEvent,
    RawGraph, RawStream,
};
use crate::kernel::Kernel;

/// Keeps an object alive, and drops it only in the process that handed it over.
#[derive(Debug)]
pub(crate) struct Owner {
    object: Option<Box<dyn Any + Send + Sync>>,
    origin: Origin,
}

impl Owner {
    pub fn new(object: impl Any + Send + Sync) -> Self {
        Self { object: Some(Box::new(object)), origin: Origin::here() }
    }

    /// Hands the object on.
    pub fn take(&mut self) -> Self {
        Self { object: self.object.take(), origin: self.origin }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.object.take());
        }
    }
}

/// Reads a figure from behind a `mutex`. A child never waits for the lock, and gets the default if it was held at the fork.
pub(crate) fn peek<T, F: Default>(origin: Origin, mutex: &Mutex<T>, read: fn(&T) -> F) -> F {
    if !origin.is_inherited() {
        return read(&lock(mutex));
    }
    match mutex.try_lock() {
        Ok(value) => read(&value),
        Err(TryLockError::Poisoned(value)) => read(value.get_ref()),
        Err(TryLockError::WouldBlock) => F::default(),
    }
}

/// A driver as a child sees it: calls fail, and releases do nothing.
#[derive(Debug)]
pub(crate) struct InheritedDriver {
    pub real: Arc<dyn Driver>,
    pub origin: Origin,
}

/// Defines methods that fail, from their names and their types.
macro_rules! refuse {
    ($($($word:ident)+ ($($argument:ty),*) -> $output:ty;)*) => {$(
        $($word)+ (&self, $(_: $argument),*) -> Result<$output> {
            Err(self.origin.check().expect_err("only a child is given this driver"))
        }
    )*};
}

impl Driver for InheritedDriver {
    fn identity(&self) -> &Identity {
        self.real.identity()
    }

    fn other_contexts(&self) -> Vec<usize> {
        Vec::new()
    }

    unsafe fn restore(&self, _: RawContext) {}
    unsafe fn free(&self, _: *mut u8) {}
    unsafe fn close_import(&self, _: *mut u8) {}
    unsafe fn unpin(&self, _: *mut u8) {}
    unsafe fn destroy_stream(&self, _: RawStream) {}
    unsafe fn destroy_event(&self, _: RawEvent) {}
    unsafe fn destroy_graph(&self, _: RawGraph) {}

    refuse! {
        fn bind() -> Option<RawContext>;
        fn synchronize() -> ();
        fn allocate(usize) -> *mut u8;
        unsafe fn export(*mut u8) -> IpcHandle;
        fn import(&IpcHandle) -> ImportedMemory;
        unsafe fn pin(*mut u8, usize) -> ();
        fn create_stream() -> RawStream;
        unsafe fn stream_is_blocking(RawStream) -> bool;
        unsafe fn stream_is_idle(RawStream) -> bool;
        unsafe fn synchronize_stream(RawStream) -> ();
        fn create_event() -> RawEvent;
        unsafe fn record_event(RawEvent, RawStream) -> ();
        unsafe fn stream_wait_event(RawStream, RawEvent) -> ();
        unsafe fn event_is_done(RawEvent) -> bool;
        unsafe fn synchronize_event(RawEvent) -> ();
        unsafe fn copy(Direction, *const u8, *mut u8, usize, RawStream) -> ();
        unsafe fn fill(*mut u8, u8, usize, RawStream) -> ();
        fn load_kernels() -> ();
        unsafe fn launch(Kernel, RawStream) -> ();
        unsafe fn signal(&[Flag], RawStream) -> ();
        unsafe fn address_on_device(*mut u8) -> *mut u8;
        fn enable_peer(usize) -> ();
        unsafe fn stream_id(RawStream) -> u64;
        unsafe fn capture_id(RawStream) -> Option<u64>;
        unsafe fn attach_to_capture(RawStream, Attached) -> ();
        unsafe fn begin_capture(RawStream) -> ();
        unsafe fn end_capture(RawStream) -> RawGraph;
        unsafe fn launch_graph(RawGraph, RawStream) -> ();
    }
}
