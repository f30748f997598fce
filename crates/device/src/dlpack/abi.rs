//! DLPack's C structures, and their type codes.

use std::ffi::c_void;

use allcomm_types::ElementType;

/// `DLPackVersion`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Version {
    pub major: u32,
    pub minor: u32,
}

pub(super) const VERSION: Version = Version { major: 1, minor: 0 };

/// The flag of a tensor that must not be written.
pub(super) const READ_ONLY: u64 = 1;

// The values of `DLDeviceType` that we know.
pub(super) const CPU: i32 = 1;
pub(super) const CUDA: i32 = 2;
pub(super) const CUDA_HOST: i32 = 3;

// The values of `DLDataTypeCode` that we know.
const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;

/// `DLDataType`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Description {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub data_type: DataType,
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
    pub version: Version,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Description,
}

/// DLPack's name for an element type.
pub(super) fn data_type(element: ElementType) -> DataType {
    use ElementType::*;
    let code = match element {
        I8 | I16 | I32 | I64 => INT,
        U8 | U16 | U32 | U64 => UINT,
        Bf16 => BFLOAT,
        Complex32 | Complex64 => COMPLEX,
        _ => FLOAT,
    };
    DataType { code, bits: element.size() as u8 * u8::BITS as u8, lanes: 1 }
}
