//! Most scalars are on the caller's stack, which saves asking the loader and the GPU's driver where they are.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

/// With no limit on its size, the main stack is said to reach down to memory that may be mapped later.
/// Linux keeps twice this much clear.
const DEPTH: usize = 64 << 20;

thread_local! {
    static STACK: Range<usize> = find();
}

/// Whether `address` is known to be on this thread's stack.
#[inline]
pub fn holds(address: *const u8) -> bool {
    STACK.with(|stack| stack.contains(&address.addr()))
}

#[cold]
fn find() -> Range<usize> {
    let (mut attributes, mut start, mut size) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: every output can be written, and the attributes are used only once they have been made.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
    let end = start.addr() + size;
    end - size.min(DEPTH)..end
}
