//! Telling a GPU's memory from the host's, in a program that may never load CUDA.

use std::ffi::{c_uint, c_void};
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
        let driver =
            unsafe { libc::dlopen(sys::NAME.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if driver.is_null() {
            return None;
        }
        // SAFETY: the handle is live, and the name ends in a NUL.
        let function = unsafe { libc::dlsym(driver, c"cuPointerGetAttributes".as_ptr()) };
        if function.is_null() {
            return None;
        }
        GET_ATTRIBUTES.store(function, Ordering::Release);
    }
    Some(ask_driver)
}

/// Whether `address`, which [`gpu_holding`] has found on a GPU, is in managed memory, which the CPU can use too.
pub fn is_managed(address: *const u8) -> bool {
    gpu_holding().is_some() && attributes([sys::CU_POINTER_ATTRIBUTE_IS_MANAGED], address) != [0]
}

fn ask_driver(address: *const u8) -> Option<usize> {
    let asked = [sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
    let [kind, ordinal] = attributes(asked, address);
    (kind == sys::CU_MEMORYTYPE_DEVICE).then_some(ordinal as usize)
}

/// Asks the driver for some attributes of `address`. For host memory, or before the driver is started, they are 0.
fn attributes<const N: usize>(
    mut asked: [CUpointer_attribute; N],
    address: *const u8,
) -> [c_uint; N] {
    let mut values = [0; N];
    let mut places = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
    let function = GET_ATTRIBUTES.load(Ordering::Acquire);
    // SAFETY: the callers come after `gpu_holding` has found the function, whose signature this is.
    let get_attributes = unsafe { std::mem::transmute::<*mut c_void, GetAttributes>(function) };
    // SAFETY: there is a place for each attribute, and the callers ask for none that is longer than an `int`.
    unsafe { get_attributes(N as c_uint, asked.as_mut_ptr(), places.as_mut_ptr(), address as _) };
    values
}
