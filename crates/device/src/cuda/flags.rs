//! Stream memory operations: a stream writes words, and waits for words, with no kernel.

use allcomm_cuda_sys as sys;
use allcomm_types::Result;

use super::status::call;
use crate::driver::{Flag, RawStream};

/// The operations in one call. The driver takes up to 255.
const BATCH: usize = 16;

/// # Safety
/// The context is current, and the contract of `Driver::signal` holds.
pub(super) unsafe fn signal(api: &sys::Cuda, flags: &[Flag], stream: RawStream) -> Result<()> {
    // SAFETY: these are plain numbers. No flags mean a write behind a barrier, and a wait for at least the value.
    let mut batch: [sys::CUstreamBatchMemOpParams; BATCH] = unsafe { std::mem::zeroed() };
    flags.chunks(BATCH).try_for_each(|flags| {
        for (operation, &flag) in batch.iter_mut().zip(flags) {
            // The two kinds have one layout.
            let (Flag::Write(address, value) | Flag::Wait(address, value)) = flag;
            operation.writeValue.operation = match flag {
                Flag::Write(..) => sys::CU_STREAM_MEM_OP_WRITE_VALUE_32,
                Flag::Wait(..) => sys::CU_STREAM_MEM_OP_WAIT_VALUE_32,
            };
            operation.writeValue.address = address as _;
            operation.writeValue.__bindgen_anon_1.value = value;
        }
        let stream = stream.0 as _;
        let count = flags.len() as u32;
        // SAFETY: the caller's promise, and so many operations have been filled in.
        unsafe { call!(api, cuStreamBatchMemOp_v2(stream, count, batch.as_mut_ptr(), 0)) }
    })
}
