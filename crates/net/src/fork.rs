//! Sockets that a forked child doesn't keep open.
//!
//! A child's copy of a socket would hide its parent's death from the other end, and PyTorch's data loaders are such
//! children. `O_CLOEXEC` doesn't help, since they never exec.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use allcomm_types::lock;

/// The descriptors of all that is [`NotInherited`].
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// A thread that forks holds the lock meanwhile, so the child's copy of the set is whole.
    static HELD: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { RefCell::new(None) };
}

/// A socket whose descriptor refers to `/dev/null` in a forked child.
#[derive(Debug)]
pub struct NotInherited<T: AsFd>(T);

impl<T: AsFd> NotInherited<T> {
    /// Takes over a `socket`.
    pub fn new(socket: T) -> Self {
        static HOOKED: Once = Once::new();
        HOOKED.call_once(|| {
            // SAFETY: the handlers are plain functions. The child's makes only calls that are async-signal-safe.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        lock(&DESCRIPTORS).insert(socket.as_fd().as_raw_fd());
        Self(socket)
    }
}

impl<T: AsFd> Deref for NotInherited<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for NotInherited<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for NotInherited<T> {
    /// The socket is closed only after this, so the set never has a number that something else has been given.
    fn drop(&mut self) {
        lock(&DESCRIPTORS).remove(&self.0.as_fd().as_raw_fd());
    }
}

extern "C" fn before_fork() {
    // This fails only on a thread that is ending, whose child then keeps the sockets.
    let _ = HELD.try_with(|held| held.replace(Some(lock(&DESCRIPTORS))));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let Ok(Some(descriptors)) = HELD.try_with(RefCell::take) else { return };
    // SAFETY: each descriptor stays open, so its owner can still close it. The child has no other thread that could use one.
    unsafe {
        let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for &descriptor in descriptors.iter() {
            libc::dup3(null, descriptor, libc::O_CLOEXEC);
        }
        libc::close(null);
    }
}
