//! Where an address is. Most are in the heap, the program's data or the caller's stack, which saves asking the loader and the GPU's driver.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::LazyLock;
use std::{fs, ptr};

use crate::handles::IN_PLACE;
use crate::libraries::{self, GpuRuntimes};

/// With no limit on its size, the main stack is said to reach down to memory that may be mapped later.
/// Linux keeps twice this much clear.
const DEPTH: usize = 64 << 20;

thread_local! {
    static STACK: Range<usize> = find_stack();
}

/// Where the heap that `sbrk` moves begins, and the program's own writable data.
static FIXED: LazyLock<(usize, Range<usize>)> = LazyLock::new(|| {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let heap = maps.lines().find(|line| line.ends_with("[heap]"));
    let start = heap.and_then(|line| usize::from_str_radix(line.split('-').next()?, 16).ok());
    (start.unwrap_or(usize::MAX), libraries::data_of_program())
});

/// Whether `address` is known to be on the host without asking anybody.
#[inline]
pub fn is_surely_on_host(address: *mut c_void) -> bool {
    let (heap, data) = &*FIXED;
    let at = address.addr();
    // SAFETY: with 0 it only reads a variable.
    (at >= *heap && at < unsafe { libc::sbrk(0) }.addr())
        || data.contains(&at)
        || STACK.with(|stack| stack.contains(&at))
        || address == IN_PLACE
}

/// The CUDA GPU whose memory `address` is in.
#[inline]
pub fn gpu_of(address: *mut c_void) -> Option<usize> {
    if is_surely_on_host(address) { None } else { GpuRuntimes::cuda()?(address.cast()) }
}

/// Whether a buffer may be on a CUDA GPU. A null one may be `MPI_BOTTOM`, with the addresses in its type.
#[inline]
pub fn may_be_on_gpu(address: *mut c_void) -> bool {
    if address.is_null() { GpuRuntimes::cuda().is_some() } else { gpu_of(address).is_some() }
}

#[cold]
fn find_stack() -> Range<usize> {
    let mut attributes = MaybeUninit::uninit();
    let mut start = ptr::null_mut();
    let mut size = 0;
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
