//! DLPack's C structures, and their type codes.

use std::ffi::c_void;

use allcomm_types::ElementType;

pub(super) const VERSION: [u32; 2] = [1, 0];
pub(super) const READ_ONLY: u64 = 1;

pub(super) const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
pub(super) const CUDA_HOST: i32 = 3;

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Description {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
pub(super) struct Legacy {
    pub tensor: Description,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`. Only the fields up to the deleter are the same in every major version.
#[repr(C)]
pub(super) struct Versioned {
    pub version: [u32; 2],
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Description,
}

/// The code and the bits of an element type.
pub(super) fn data_type(element: ElementType) -> (u8, u8) {
    use ElementType::*;
    let code = match element {
        I8 | I16 | I32 | I64 => 0,
        U8 | U16 | U32 | U64 => 1,
        Bf16 => 4,
        Complex32 | Complex64 => 5,
        _ => 2,
    };
    (code, (element.size() * 8) as u8)
}
