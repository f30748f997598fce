//! Telling a GPU's memory from the host's, in a program that may never load CUDA.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use allcomm_cuda_sys::{self as sys, CUdeviceptr, CUpointer_attribute, CUresult};

type GetAttributes = unsafe extern "C" fn(
    c_uint,
    *mut CUpointer_attribute,
    *mut *mut c_void,
    CUdeviceptr,
) -> CUresult;

/// `cuPointerGetAttributes` of the driver that the program loaded, which need have no other function.
static GET_ATTRIBUTES: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// A function that gives the GPU whose memory an address is in, if the program has loaded the CUDA driver.
/// This never loads or starts the driver itself, but until it has found one it searches the disk.
pub fn gpu_holding() -> Option<fn(*const u8) -> Option<usize>> {
    if GET_ATTRIBUTES.load(Ordering::Acquire).is_null() {
        // SAFETY: it loads nothing. The handle is kept, so the driver stays.
        let function = unsafe {
            let driver = libc::dlopen(sys::NAME.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if driver.is_null() {
                driver
            } else {
                libc::dlsym(driver, c"cuPointerGetAttributes".as_ptr())
            }
        };
        if function.is_null() {
            return None;
        }
        GET_ATTRIBUTES.store(function, Ordering::Release);
    }
    Some(ask_driver)
}

fn ask_driver(address: *const u8) -> Option<usize> {
    let mut asked =
        [sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
    let (mut kind, mut ordinal): (c_uint, c_int) = (0, 0);
    let mut values = [(&raw mut kind).cast::<c_void>(), (&raw mut ordinal).cast()];
    // SAFETY: `gpu_holding` found the function, and each value has its attribute's type. For host memory,
    // or before the driver is started, `kind` stays 0.
    unsafe {
        let function = GET_ATTRIBUTES.load(Ordering::Acquire);
        std::mem::transmute::<*mut c_void, GetAttributes>(function)(
            2,
            asked.as_mut_ptr(),
            values.as_mut_ptr(),
            address as _,
        )
    };
    (kind == sys::CU_MEMORYTYPE_DEVICE).then_some(ordinal as usize)
}
