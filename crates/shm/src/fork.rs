//! Makes a rank's own array behave under `fork` as ordinary memory does.
//!
//! A child would otherwise share it with its parent, and write into the parent's job. So just before a
//! fork each array is copied, and the child moves the copy to the array's address.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Mutex, MutexGuard, Once};

use allcomm_types::lock;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

/// A registered array, which is mapped and has its pages to itself.
struct Array {
    address: usize,
    len: usize,
    /// The address of its copy during a fork, unless there was no memory for one.
    copy: Option<usize>,
}

static ARRAYS: Mutex<Vec<Array>> = Mutex::new(Vec::new());

thread_local! {
    /// The thread that forks holds the lock here, from before the fork to after it.
    static FORKING: RefCell<Option<MutexGuard<'static, Vec<Array>>>> = const { RefCell::new(None) };
}

/// Has forked children get a private copy of the `len` bytes at `address`.
///
/// # Safety
/// The bytes start on a page, share their last page with nothing else, and stay mapped until [`unregister`].
pub(crate) unsafe fn register(address: *mut u8, len: usize) {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        // SAFETY: the handlers are plain functions.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    if len > 0 {
        lock(&ARRAYS).push(Array { address: address.expose_provenance(), len, copy: None });
    }
}

pub(crate) fn unregister(address: *mut u8) {
    lock(&ARRAYS).retain(|array| array.address != address.addr());
}

fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

impl Array {
    fn make_copy(&mut self) {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let mapped = unsafe { mm::mmap_anonymous(null_mut(), self.len, access, MapFlags::PRIVATE) };
        let Ok(copy) = mapped else { return };
        // SAFETY: `register` was promised that the array is mapped, and the new pages are as long.
        unsafe { copy.copy_from_nonoverlapping(pointer(self.address), self.len) };
        self.copy = Some(copy.expose_provenance());
    }

    fn discard_copy(&mut self) {
        if let Some(copy) = self.copy.take() {
            // SAFETY: `make_copy` mapped it, and nothing else in this process has its address.
            let _ = unsafe { mm::munmap(pointer(copy), self.len) };
        }
    }

    fn replace_by_copy(self) {
        let array = pointer(self.address);
        if let Some(copy) = self.copy {
            let flags = MremapFlags::MAYMOVE;
            // SAFETY: `register` was promised that the pages hold only the array, whose contents the copy has.
            if unsafe { mm::mremap_fixed(pointer(copy), self.len, self.len, flags, array) }.is_ok()
            {
                return;
            }
        }
        // With no copy, a write faults in the child, which is better than reaching the parent.
        // SAFETY: `register` was promised that the pages hold only the array.
        let _ = unsafe { mm::mprotect(array, self.len, MprotectFlags::READ) };
    }
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|forking| {
        let mut arrays = lock(&ARRAYS);
        for array in arrays.iter_mut() {
            array.make_copy();
        }
        forking.replace(Some(arrays));
    });
}

extern "C" fn in_parent() {
    let Ok(Some(mut arrays)) = FORKING.try_with(RefCell::take) else { return };
    for array in arrays.iter_mut() {
        array.discard_copy();
    }
}

extern "C" fn in_child() {
    let Ok(Some(mut arrays)) = FORKING.try_with(RefCell::take) else { return };
    for array in arrays.drain(..) {
        array.replace_by_copy();
    }
}
