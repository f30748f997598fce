//! Stream memory operations: a stream writes words, and waits for words, with no kernel.

use allcomm_cuda_sys as sys;
use allcomm_types::Result;

use super::status::call;
use crate::driver::{Flag, RawStream};

/// The operations in one call. The driver takes up to 255.
const BATCH: usize = 16;

/// Enqueues the `flags`, in order.
///
/// # Safety
/// The context is current, the stream is live, and each word stays pinned until the stream is past it.
pub(super) unsafe fn signal(api: &sys::Cuda, flags: &[Flag], stream: RawStream) -> Result<()> {
    // With their own flags left at zero, a write comes behind a barrier, and a wait is for at least the value.
    // SAFETY: the structures hold only plain numbers.
    let mut batch: [sys::CUstreamBatchMemOpParams; BATCH] = unsafe { std::mem::zeroed() };
    for flags in flags.chunks(BATCH) {
        for (operation, &flag) in batch.iter_mut().zip(flags) {
            // The two kinds have one layout.
            let (Flag::WriteValue { word, value } | Flag::WaitValue { word, value }) = flag;
            operation.writeValue.operation = match flag {
                Flag::WriteValue { .. } => sys::CU_STREAM_MEM_OP_WRITE_VALUE_32,
                Flag::WaitValue { .. } => sys::CU_STREAM_MEM_OP_WAIT_VALUE_32,
            };
            operation.writeValue.address = word as _;
            operation.writeValue.__bindgen_anon_1.value = value;
        }
        let count = flags.len() as u32;
        // SAFETY: the caller keeps the context, the stream and the words, and so many operations have been filled in.
        unsafe { call!(api, cuStreamBatchMemOp_v2(stream.0 as _, count, batch.as_mut_ptr(), 0)) }?;
    }
    Ok(())
}
