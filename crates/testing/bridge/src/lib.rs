//! The C functions that `tests/test_interop.py` calls. Any error ends the process.

use std::ffi::c_void;

use allcomm_device::dlpack::Tensor;
use allcomm_device::{Device, Region};

/// The number of rows of each tensor, and of columns.
const SIDE: usize = 4;
const LEN: usize = SIDE * SIDE;
const BYTES: usize = LEN * size_of::<f32>();

/// The bytes that come before the numbers in an exported region.
const OFFSET: usize = 8;

/// The length of a region's handle: the 64 bytes of CUDA's, in base 64.
const HANDLE_LEN: usize = 88;

/// Where an exported tensor lies. The numbers are DLPack's.
#[repr(C)]
pub enum Memory {
    /// The tensor is what reading the region back gives.
    Host = 1,
    /// The tensor is the region itself.
    Device = 2,
}

fn device() -> Device {
    Device::open(0).unwrap()
}

/// Makes a region that holds the 4 x 4 numbers from 0, and returns those as a managed tensor.
#[unsafe(no_mangle)]
pub extern "C" fn export_region(memory: Memory, versioned: bool) -> *mut c_void {
    let region = Region::create("numbers", &device(), OFFSET + BYTES).unwrap();
    let numbers = Vec::from_iter((0..LEN).map(|number| number as f32));
    region.fill(OFFSET, &[&numbers]).unwrap();
    let tensor = match memory {
        Memory::Host => Tensor::from(region.read::<f32>(OFFSET, [SIDE, SIDE]).unwrap()),
        Memory::Device => {
            let view = region.view::<f32>(&device().default_stream(), OFFSET, [SIDE, SIDE]);
            Tensor::try_from(view.unwrap()).unwrap()
        }
    };
    if versioned { tensor.into_versioned() } else { tensor.into_legacy().unwrap() }
}

/// Takes over a tensor of 16 `f32`, copies it through a region to `values`, and returns its address.
///
/// # Safety
/// `managed` points to a live `DLManagedTensorVersioned` if `versioned`, and otherwise to a live
/// `DLManagedTensor`. The caller gives it up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn import_tensor(
    managed: *mut c_void,
    versioned: bool,
    values: &mut [f32; LEN],
) -> *const u8 {
    let import = if versioned { Tensor::from_versioned } else { Tensor::from_legacy };
    // SAFETY: `import` needs to own a live tensor of its kind, which the caller promises.
    let tensor = unsafe { import(managed) }.unwrap();
    let region = Region::create("theirs", &device(), BYTES).unwrap();
    region.fill(0, &[&tensor]).unwrap();
    values.copy_from_slice(&region.read(0, tensor.layout().unwrap()).unwrap());
    tensor.as_ptr()
}

/// Writes the handle of the one live region, and returns false if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn live_handle(text: &mut [u8; HANDLE_LEN]) -> bool {
    let regions = Region::live();
    let Some(region) = regions.first() else { return false };
    text.copy_from_slice(region.handle().as_bytes());
    true
}
