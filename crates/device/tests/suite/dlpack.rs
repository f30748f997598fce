//! DLPack against structures written out here from its header, as a C producer would fill them.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allcomm_device::dlpack::{Location, Tensor};
use allcomm_device::{DeviceArray, Region};
use allcomm_sim::Sim;
use allcomm_types::{HostArray, Layout, Order, Result};

use crate::own_process::alone;

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    deletions: *const AtomicUsize,
    deleter: Option<unsafe extern "C" fn(*mut Versioned)>,
    flags: u64,
    data: *const f32,
    device: [i32; 2],
    ndim: i32,
    dtype: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// A deleter that only counts its calls.
///
/// # Safety
/// The tensor and its count of deletions are live.
unsafe extern "C" fn count(managed: *mut Versioned) {
    // SAFETY: `import` keeps both alive.
    unsafe { (*(*managed).deletions).fetch_add(1, Relaxed) };
}

/// Imports a (2, 1, 3) tensor of the numbers from 0, after a `change`, and gives it to `take`.
fn import<T>(
    change: impl FnOnce(&mut Versioned),
    take: impl FnOnce(Tensor) -> Result<T>,
) -> Result<T> {
    let deletions = AtomicUsize::new(0);
    let mut data = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    let mut managed = Versioned {
        version: [1, 3],
        deletions: &deletions,
        deleter: Some(count),
        flags: 0,
        data: data.as_mut_ptr(),
        device: [1, 0],
        ndim: 3,
        dtype: [2, 32, 1, 0],
        shape: [2, 1, 3].as_ptr(),
        strides: ptr::null(),
        byte_offset: 0,
    };
    change(&mut managed);
    // SAFETY: it is a valid tensor, unless in a way that is checked.
    let outcome = unsafe { Tensor::from_versioned((&raw mut managed).cast()) }.and_then(|tensor| {
        assert_eq!(deletions.load(Relaxed), 0);
        take(tensor)
    });
    assert_eq!(deletions.load(Relaxed), 1);
    outcome
}

#[test]
fn the_offset_counts_and_only_real_gaps_are_strided() {
    let read = |tensor: Tensor| Ok((tensor.layout()?.order(), tensor.as_slice::<f32>()?.to_vec()));
    let (_, values) = import(|managed| managed.byte_offset = 8, read).unwrap();
    assert_eq!(values, [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    for (strides, order) in
        [([3, -77, 1], Some(Order::C)), ([1, 0, 2], Some(Order::Fortran)), ([4, 3, 1], None)]
    {
        assert_eq!(
            import(|managed| managed.strides = strides.as_ptr(), read).ok().map(|(order, _)| order),
            order
        );
    }
}

#[test]
fn what_cannot_be_used_is_refused_and_still_deleted() {
    type Change = fn(&mut Versioned);
    let table: [(Change, &str); 11] = [
        (|managed| managed.version = [2, 0], "version is 2.0"),
        (|managed| managed.device = [10, 0], "of type 10"),
        (|managed| managed.device = [2, 0], "on a GPU"),
        (|managed| managed.dtype = [6, 8, 1, 0], "code 6"),
        (|managed| managed.dtype = [2, 32, 4, 0], "4 lane"),
        (|managed| managed.dtype = [0, 32, 1, 0], "holds i32"),
        (|managed| managed.ndim = -1, "shape"),
        (|managed| managed.shape = [2, -1, 3].as_ptr(), "negative"),
        (|managed| managed.data = ptr::null(), "no data"),
        (|managed| managed.byte_offset = 2, "aligned"),
        (|managed| managed.flags = 1, "read-only"),
    ];
    for (change, words) in table {
        let error =
            import(change, |mut tensor| tensor.as_mut_slice::<f32>().map(drop)).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    assert!(import(|managed| managed.flags = 1, Tensor::into_legacy).is_err());
}

#[test]
fn an_export_is_what_a_c_consumer_expects() {
    let array = HostArray::<f32>::zeros(Layout::new([2, 3], Order::Fortran)).unwrap();
    let address = array.as_ptr();
    let managed = Tensor::from(array).into_versioned().cast::<Versioned>();
    // SAFETY: it is ours until its deleter.
    unsafe {
        let Versioned { version, data, device, ndim, dtype, shape, strides, .. } = *managed;
        assert_eq!((version[0], data, device, ndim, dtype), (1, address, [1, 0], 2, [2, 32, 1, 0]));
        assert_eq!([shape, strides].map(|list| *list.cast::<[i64; 2]>()), [[2, 3], [1, 2]]);
        (*managed).deleter.unwrap()(managed);
    }
}

#[test]
fn a_region_goes_out_and_comes_back_as_the_same_memory() {
    // Another test that lists the regions would keep this one for a moment.
    alone(export_and_import_a_region);
}

fn export_and_import_a_region() {
    let stream = Sim::sharing(3).device().new_stream().unwrap();
    let is_live = || Region::live().iter().any(|region| region.name() == "tensor");
    type Way = (fn(Tensor) -> *mut c_void, unsafe fn(*mut c_void) -> Result<Tensor>);
    let ways: [Way; 2] = [
        (Tensor::into_versioned, Tensor::from_versioned),
        (|tensor| tensor.into_legacy().unwrap(), Tensor::from_legacy),
    ];
    for (export, import) in ways {
        let region = Region::create("tensor", stream.device(), 72).unwrap();
        let view = region.view::<f32>(&stream, 8, [4, 4]).unwrap();
        // SAFETY: it was just exported.
        let tensor = unsafe { import(export(view.try_into().unwrap())) }.unwrap();
        assert_eq!((tensor.location(), tensor.shape()), (Location::Device(0), &[4, 4][..]));
        let mut array: DeviceArray<f32> = tensor.into_device_array(&stream).unwrap();
        array.copy_from_slice(&[5.0; 16]).unwrap();
        assert_eq!(region.read::<f32>(4, 2).unwrap()[..], [0.0, 5.0]);
        drop(region);
        assert!(is_live());
        drop(array);
        assert!(!is_live());
    }
}
