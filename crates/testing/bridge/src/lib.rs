//! The C functions that `tests/test_interop.py` calls. Any error ends the process.

use std::ffi::c_void;

use allcomm_device::dlpack::Tensor;
use allcomm_device::{Device, Region};

fn device() -> Device {
    Device::open(0).unwrap()
}

/// A region that holds the 4 x 4 numbers from 0, as a tensor: of the region itself, or of what reading it
/// back `on_host` gives.
#[unsafe(no_mangle)]
pub extern "C" fn export_region(on_host: bool, versioned: bool) -> *mut c_void {
    let region = Region::create("numbers", &device(), 72).unwrap();
    region.fill(8, &[&Vec::from_iter((0..16u8).map(f32::from))]).unwrap();
    let tensor = match on_host {
        true => region.read::<f32>(8, [4, 4]).map(Tensor::from),
        false => {
            region.view::<f32>(&device().default_stream(), 8, [4, 4]).and_then(Tensor::try_from)
        }
    };
    if versioned {
        tensor.unwrap().into_versioned()
    } else {
        tensor.unwrap().into_legacy().unwrap()
    }
}

/// Takes over a tensor of 16 `f32`, copies it through a region to `values`, and returns its address.
///
/// # Safety
/// `managed` is a valid tensor of that kind.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn import_tensor(
    managed: *mut c_void,
    versioned: bool,
    values: &mut [f32; 16],
) -> *const u8 {
    let import = if versioned { Tensor::from_versioned } else { Tensor::from_legacy };
    // SAFETY: the caller's promise.
    let tensor = unsafe { import(managed) }.unwrap();
    let region = Region::create("theirs", &device(), 64).unwrap();
    region.fill(0, &[&tensor]).unwrap();
    values.copy_from_slice(&region.read(0, tensor.layout().unwrap()).unwrap());
    tensor.as_ptr()
}

/// Writes the handle of the one live region, and returns false if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn live_handle(text: &mut [u8; 88]) -> bool {
    Region::live().first().map(|region| text.copy_from_slice(region.handle().as_bytes())).is_some()
}
