//! Taking a tensor from another library, and giving one to it.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::slice;

use allcomm_types::{ElementType, Error, Result};

use super::abi::{self, DataType, Description, Legacy, Version, Versioned};
use super::tensor::{Location, Tensor, dense_strides};
use crate::fork::Owner;

/// A producer's tensor, whose deleter runs when this is dropped.
enum Imported {
    Legacy(*mut Legacy),
    Versioned(*mut Versioned),
}

// SAFETY: DLPack lets any thread call a deleter, and nothing else is done with the pointer.
unsafe impl Send for Imported {}
// SAFETY: a shared reference gives no access to the pointer; only the drop uses it.
unsafe impl Sync for Imported {}

impl Drop for Imported {
    fn drop(&mut self) {
        // SAFETY: the tensor is ours until this call, which is made once.
        unsafe {
            match *self {
                Self::Legacy(managed) => {
                    if let Some(delete) = (*managed).deleter {
                        delete(managed);
                    }
                }
                Self::Versioned(managed) => {
                    if let Some(delete) = (*managed).deleter {
                        delete(managed);
                    }
                }
            }
        }
    }
}

/// What a consumer's pointer leads to. It starts with the structure that the consumer knows.
#[repr(C)]
struct Exported<M> {
    managed: M,
    _shape: Vec<i64>,
    _strides: Vec<i64>,
    _tensor: Tensor,
}

/// The deleter of our own tensors.
///
/// # Safety
/// `managed` came from `export`, and is not used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: `export` made it from a box of this type, and the consumer is done with it.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

fn refused(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the DLPack tensor can't be used: {why}"))
}

impl Tensor {
    /// Takes over a `DLManagedTensorVersioned`. Its deleter runs once: when the result and any array made
    /// of it are dropped, or at once on an error.
    ///
    /// # Safety
    /// `managed` is null, or points to a valid tensor that the caller owns. Work that writes its elements
    /// is complete, and while a slice of them is borrowed nothing else uses them in a way that conflicts.
    pub unsafe fn from_versioned(managed: *mut c_void) -> Result<Self> {
        let managed = NonNull::new(managed.cast::<Versioned>())
            .ok_or_else(|| refused("it is null"))?
            .as_ptr();
        let owner = Imported::Versioned(managed);
        // SAFETY: it is not null, so the caller has handed over a valid tensor. The later fields are read
        // only in the version that has them.
        unsafe {
            let Version { major, minor } = (*managed).version;
            if major != abi::VERSION.major {
                return Err(refused(format!("its version is {major}.{minor}, not 1")));
            }
            Self::import((*managed).tensor, (*managed).flags, owner)
        }
    }

    /// [`from_versioned`](Self::from_versioned), for a `DLManagedTensor`.
    ///
    /// # Safety
    /// `managed` is null, or points to a valid tensor that the caller owns. Work that writes its elements
    /// is complete, and while a slice of them is borrowed nothing else uses them in a way that conflicts.
    pub unsafe fn from_legacy(managed: *mut c_void) -> Result<Self> {
        let managed =
            NonNull::new(managed.cast::<Legacy>()).ok_or_else(|| refused("it is null"))?.as_ptr();
        let no_flags = 0;
        // SAFETY: it is not null, so the caller has handed over a valid tensor.
        unsafe { Self::import((*managed).tensor, no_flags, Imported::Legacy(managed)) }
    }

    /// # Safety
    /// The shape and the strides of `tensor` are each null or have an entry for every axis, and `owner` keeps its elements.
    unsafe fn import(tensor: Description, flags: u64, owner: Imported) -> Result<Self> {
        let Description { device_type, device_id, ndim, data_type, .. } = tensor;
        let location = match (device_type, usize::try_from(device_id)) {
            (abi::CPU | abi::CUDA_HOST, _) => Location::Host,
            (abi::CUDA, Ok(ordinal)) => Location::Device(ordinal),
            _ => return Err(refused(format!("it is on device {device_id} of type {device_type}"))),
        };
        let mut elements = ElementType::ALL.iter().copied();
        let Some(element) = elements.find(|&element| abi::data_type(element) == data_type) else {
            let DataType { code, bits, lanes } = data_type;
            return Err(refused(format!(
                "no element type has code {code}, {bits} bits and {lanes} lane(s)"
            )));
        };
        let list = |first: *const i64| match ndim {
            0 => Some(&[][..]),
            // SAFETY: the list is not null, so the caller promises an entry for each axis.
            1.. if !first.is_null() => Some(unsafe { slice::from_raw_parts(first, ndim as usize) }),
            _ => None,
        };
        let shape = list(tensor.shape)
            .and_then(|shape| shape.iter().map(|&len| usize::try_from(len).ok()).collect())
            .ok_or_else(|| refused("its shape is missing or negative"))?;
        let strides = list(tensor.strides).map(<[_]>::to_vec);
        let address = (tensor.data as usize).wrapping_add(tensor.byte_offset as usize);
        let tensor = Self {
            address,
            location,
            element,
            shape,
            strides,
            is_read_only: flags & abi::READ_ONLY != 0,
            viewed_on: Default::default(),
            owner: Owner::new(owner),
        };
        if tensor.address == 0 && !tensor.shape.contains(&0) {
            return Err(refused("it has elements, but no data"));
        }
        Ok(tensor)
    }

    /// A `DLManagedTensorVersioned`, whose new owner must call its deleter once.
    pub fn into_versioned(self) -> *mut c_void {
        let flags = if self.is_read_only { abi::READ_ONLY } else { 0 };
        let version = abi::VERSION;
        let context = ptr::null_mut();
        self.export(|tensor| Versioned { version, context, deleter: Some(delete), flags, tensor })
    }

    /// A `DLManagedTensor`, whose new owner must call its deleter once. It can't be marked read-only, so
    /// a tensor that is gets an error.
    pub fn into_legacy(self) -> Result<*mut c_void> {
        self.expect_writable()?;
        Ok(self.export(|tensor| Legacy { tensor, context: ptr::null_mut(), deleter: Some(delete) }))
    }

    fn export<M>(self, wrap: impl FnOnce(Description) -> M) -> *mut c_void {
        let shape: Vec<_> = self.shape.iter().map(|&len| len as i64).collect();
        let strides =
            self.strides.clone().unwrap_or_else(|| dense_strides(&self.shape, Default::default()));
        let (device_type, device_id) = match self.location {
            Location::Host => (abi::CPU, 0),
            Location::Device(ordinal) => (abi::CUDA, ordinal as i32),
        };
        let managed = wrap(Description {
            data: self.address as *mut c_void,
            device_type,
            device_id,
            ndim: shape.len() as i32,
            data_type: abi::data_type(self.element),
            shape: shape.as_ptr(),
            strides: strides.as_ptr(),
            // Some consumers ignore it.
            byte_offset: 0,
        });
        Box::into_raw(Box::new(Exported {
            managed,
            _shape: shape,
            _strides: strides,
            _tensor: self,
        }))
        .cast()
    }
}
