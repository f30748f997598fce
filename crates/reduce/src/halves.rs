//! 16-bit floats as the `f32` in which they accumulate, for a fold that is made in several stages.

use std::slice;

use allcomm_types::ElementType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Converts `bytes` of 16-bit floats of type `element` at `src` to twice as many bytes of `f32` at `wide`.
///
/// # Safety
/// Both are aligned for their types, initialised for those lengths, and disjoint. Nothing else writes either meanwhile.
pub unsafe fn widen(element: ElementType, src: *const u8, wide: *mut u8, bytes: usize) {
    let len = bytes / size_of::<f16>();
    // SAFETY: the caller promises `len` aligned floats there, which nothing else uses.
    let wide = unsafe { slice::from_raw_parts_mut(wide.cast::<f32>(), len) };
    if element == ElementType::F16 {
        // SAFETY: the caller promises `len` aligned elements there, which nothing writes.
        unsafe { slice::from_raw_parts(src.cast::<f16>(), len) }.convert_to_f32_slice(wide);
    } else {
        // SAFETY: the caller promises `len` aligned elements there, which nothing writes.
        unsafe { slice::from_raw_parts(src.cast::<bf16>(), len) }.convert_to_f32_slice(wide);
    }
}

/// Rounds the `f32` at `wide` to `bytes` of 16-bit floats of type `element` at `dst`.
///
/// # Safety
/// `wide` has twice that many bytes of floats, and `dst` has room, which need hold no values yet. Both are aligned for their
/// types and disjoint, and nothing else uses either meanwhile.
pub unsafe fn narrow(element: ElementType, wide: *const u8, dst: *mut u8, bytes: usize) {
    let len = bytes / size_of::<f16>();
    // A slice has to be of values.
    // SAFETY: the caller promises the room.
    unsafe { dst.write_bytes(0, bytes) };
    // SAFETY: the caller promises `len` aligned floats there, which nothing writes.
    let wide = unsafe { slice::from_raw_parts(wide.cast::<f32>(), len) };
    if element == ElementType::F16 {
        // SAFETY: the caller promises that the room is aligned and ours alone, and it now holds zeros.
        unsafe { slice::from_raw_parts_mut(dst.cast::<f16>(), len) }.convert_from_f32_slice(wide);
    } else {
        // SAFETY: the caller promises that the room is aligned and ours alone, and it now holds zeros.
        unsafe { slice::from_raw_parts_mut(dst.cast::<bf16>(), len) }.convert_from_f32_slice(wide);
    }
}
