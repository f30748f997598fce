//! 16-bit floats as the `f32` in which they accumulate, for a fold that is made in several stages.

use std::slice;

use allcomm_types::ElementType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// Writes the `bytes` of halves at `src` to twice as many at `wide`.
///
/// # Safety
/// Both are aligned, valid for that and apart, and nothing else writes either meanwhile.
pub unsafe fn widen(element: ElementType, src: *const u8, wide: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let wide = slice::from_raw_parts_mut(wide.cast::<f32>(), bytes / 2);
        match element {
            ElementType::F16 => {
                slice::from_raw_parts(src.cast::<f16>(), bytes / 2).convert_to_f32_slice(wide);
            }
            _ => slice::from_raw_parts(src.cast::<bf16>(), bytes / 2).convert_to_f32_slice(wide),
        }
    }
}

/// The reverse of [`widen`], which rounds.
///
/// # Safety
/// As for that, but `dst` need hold no values yet.
pub unsafe fn narrow(element: ElementType, wide: *const u8, dst: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        dst.write_bytes(0, bytes);
        let wide = slice::from_raw_parts(wide.cast::<f32>(), bytes / 2);
        match element {
            ElementType::F16 => {
                slice::from_raw_parts_mut(dst.cast::<f16>(), bytes / 2)
                    .convert_from_f32_slice(wide);
            }
            _ => slice::from_raw_parts_mut(dst.cast::<bf16>(), bytes / 2)
                .convert_from_f32_slice(wide),
        }
    }
}
