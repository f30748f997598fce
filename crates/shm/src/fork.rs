//! Makes a rank's own array behave under `fork` as ordinary memory does.
//!
//! A child would otherwise share it with its parent, and write into the parent's job. So just before a
//! fork each array is copied, and the child moves the copy to the array's address.

use std::cell::RefCell;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, Once};

use allcomm_types::lock;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};

struct Array {
    address: usize,
    len: usize,
    /// During a fork, unless there was no memory for it.
    copy: Option<usize>,
}

static ARRAYS: Mutex<Vec<Array>> = Mutex::new(Vec::new());

thread_local! {
    /// Held by the thread that forks, from before the fork to after it.
    static FORKING: RefCell<Option<MutexGuard<'static, Vec<Array>>>> = const { RefCell::new(None) };
}

/// # Safety
/// The bytes start on a page, share their last page with nothing else, and stay mapped until
/// [`unregister`].
pub(crate) unsafe fn register(address: *mut u8, len: usize) {
    static HOOKED: Once = Once::new();
    // SAFETY: the handlers are plain functions.
    HOOKED
        .call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) });
    if len > 0 {
        lock(&ARRAYS).push(Array { address: address.expose_provenance(), len, copy: None });
    }
}

pub(crate) fn unregister(address: *mut u8) {
    lock(&ARRAYS).retain(|array| array.address != address.addr());
}

extern "C" fn before() {
    let _ = FORKING.try_with(|forking| {
        let mut arrays = lock(&ARRAYS);
        for Array { address, len, copy } in arrays.iter_mut() {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel picks the copy's address, and a registered array is mapped.
            *copy = unsafe {
                mm::mmap_anonymous(null_mut(), *len, access, MapFlags::PRIVATE).ok().map(|copy| {
                    copy.copy_from_nonoverlapping(*address as _, *len);
                    copy as usize
                })
            };
        }
        forking.replace(Some(arrays));
    });
}

extern "C" fn parent() {
    let Ok(Some(mut arrays)) = FORKING.try_with(RefCell::take) else { return };
    for Array { len, copy, .. } in arrays.iter_mut() {
        // SAFETY: `before` mapped it, and nothing in this process has its address.
        let _ = copy.take().map(|copy| unsafe { mm::munmap(copy as _, *len) });
    }
}

extern "C" fn child() {
    let Ok(Some(mut arrays)) = FORKING.try_with(RefCell::take) else { return };
    for Array { address, len, copy } in arrays.drain(..) {
        // SAFETY: the pages at `address` hold only the array, whose contents the copy has. With no copy,
        // a write faults in the child, which is better than reaching the parent.
        unsafe {
            let put =
                |copy| mm::mremap_fixed(copy as _, len, len, MremapFlags::MAYMOVE, address as _);
            if copy.is_none_or(|copy| put(copy).is_err()) {
                let _ = mm::mprotect(address as _, len, MprotectFlags::READ);
            }
        }
    }
}
