//! Telling a GPU's memory from the host's, in a program that may never load CUDA.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUpointer_attribute};

/// A function that gives the GPU whose memory an address is in, if the program has loaded the CUDA driver.
/// This never loads or starts the driver itself.
#[inline]
pub fn gpu_holding() -> Option<fn(*const u8) -> Option<usize>> {
    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);
    if !IS_LOADED.load(Ordering::Relaxed) {
        // Asking for the library by name searches the disk, so that waits until something has been loaded.
        let loads = libraries_ever_loaded();
        if LOADS_SEEN.load(Ordering::Relaxed) == loads {
            return None;
        }
        // SAFETY: it loads nothing. The handle is kept, so the driver stays.
        if unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
            .is_null()
        {
            LOADS_SEEN.store(loads, Ordering::Relaxed);
            return None;
        }
        IS_LOADED.store(true, Ordering::Relaxed);
    }
    Some(ask_driver)
}

#[inline]
fn libraries_ever_loaded() -> u64 {
    unsafe extern "C" fn first(
        info: *mut libc::dl_phdr_info,
        _: usize,
        count: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a description, and the pointer below.
        unsafe { *count.cast::<u64>() = (*info).dlpi_adds };
        1
    }
    let mut count = 0u64;
    // SAFETY: the callback writes only `count`.
    unsafe { libc::dl_iterate_phdr(Some(first), ptr::from_mut(&mut count).cast()) };
    count
}

fn ask_driver(address: *const u8) -> Option<usize> {
    let mut asked = [
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let (mut kind, mut ordinal): (c_uint, c_int) = (0, 0);
    let mut answers = [(&raw mut kind).cast::<c_void>(), (&raw mut ordinal).cast()];
    // SAFETY: the driver is loaded, and each answer has its attribute's type. For host memory, or before the
    // driver is started, `kind` stays 0.
    unsafe {
        sys::cuPointerGetAttributes(2, asked.as_mut_ptr(), answers.as_mut_ptr(), address as _)
    };
    (kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint).then_some(ordinal as usize)
}
