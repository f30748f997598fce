//! The driver's calls for copies.

use std::ptr;

use allcomm_cuda_sys as sys;
use allcomm_types::Result;

use super::status::call;
use crate::driver::{Direction, RawStream, Rows, RowsOnHost};

/// The driver hands a shorter upload to the compute engine, which processes take turns on: with
/// four on one H200 it takes 556 us. As two rows it goes to a copy engine, and takes 17 us.
const INLINED_BELOW: usize = 32 << 10;

/// Enqueues one copy.
///
/// # Safety
/// The context is current, the stream is live, and both ranges stay valid until the copy is over.
#[inline]
pub(super) unsafe fn copy(
    api: &sys::Cuda,
    direction: Direction,
    src: *const u8,
    dst: *mut u8,
    bytes: usize,
    stream: RawStream,
) -> Result<()> {
    let raw = stream.0 as sys::CUstream;
    // SAFETY: the caller keeps the context current, the stream live, and both ranges valid.
    unsafe {
        match direction {
            Direction::Up if bytes < INLINED_BELOW && bytes != 1 => {
                upload_as_rows(api, src, dst, bytes, raw)
            }
            Direction::Up => call!(api, cuMemcpyHtoDAsync_v2(dst as _, src.cast(), bytes, raw)),
            Direction::Down => call!(api, cuMemcpyDtoHAsync_v2(dst.cast(), src as _, bytes, raw)),
            Direction::Within => call!(api, cuMemcpyDtoDAsync_v2(dst as _, src as _, bytes, raw)),
        }
    }
}

/// Enqueues a short upload as two rows. An odd length ends with a second copy, of the last two bytes.
///
/// # Safety
/// The context is current, the stream is live, and both ranges stay valid until the copy is over. `bytes` is not 1.
unsafe fn upload_as_rows(
    api: &sys::Cuda,
    src: *const u8,
    dst: *mut u8,
    bytes: usize,
    stream: sys::CUstream,
) -> Result<()> {
    let upload_two_rows = |offset: usize, row: usize| {
        let rows = Rows { bytes: row, stride: row as isize, count: 2 };
        let copy = describe(
            Direction::Up,
            src.wrapping_add(offset),
            dst.wrapping_add(offset),
            rows,
            RowsOnHost::Alike,
        );
        // SAFETY: the caller keeps the context and the stream, and both rows lie in its ranges.
        unsafe { call!(api, cuMemcpy2DAsync_v2(&copy, stream)) }
    };
    if bytes > 0 {
        upload_two_rows(0, bytes / 2)?;
    }
    if bytes % 2 == 1 {
        upload_two_rows(bytes - 2, 1)?;
    }
    Ok(())
}

/// Describes a copy of `rows` to the driver. Their stride is not negative.
pub(super) fn describe(
    direction: Direction,
    src: *const u8,
    dst: *mut u8,
    rows: Rows,
    on_host: RowsOnHost,
) -> sys::CUDA_MEMCPY2D {
    let (src_stride, dst_stride) = rows.strides(direction, on_host);
    let (src_memory, dst_memory) = match direction {
        Direction::Up => (sys::CU_MEMORYTYPE_HOST, sys::CU_MEMORYTYPE_DEVICE),
        Direction::Down => (sys::CU_MEMORYTYPE_DEVICE, sys::CU_MEMORYTYPE_HOST),
        Direction::Within => (sys::CU_MEMORYTYPE_DEVICE, sys::CU_MEMORYTYPE_DEVICE),
    };
    // Of each side's two addresses, the driver reads the one of that side's memory type.
    sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: src_memory,
        srcHost: src.cast(),
        srcDevice: src as _,
        srcArray: ptr::null_mut(),
        srcPitch: src_stride as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: dst_memory,
        dstHost: dst.cast(),
        dstDevice: dst as _,
        dstArray: ptr::null_mut(),
        dstPitch: dst_stride as usize,
        WidthInBytes: rows.bytes,
        Height: rows.count,
    }
}
