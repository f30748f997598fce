//! Waiting in the driver for a call's streams, before the host uses its arrays.

use allcomm_device::Device;
use allcomm_device::driver::RawStream;
use allcomm_types::Result;

/// Waits for the `streams` of a call's arrays, and fails if enqueued work in them has. Even then it has waited for them all.
///
/// # Safety
/// The streams are live.
pub(crate) unsafe fn drain(device: &Device, streams: &[RawStream]) -> Result<()> {
    let mut outcome = Ok(());
    for equal in streams.chunk_by(RawStream::eq) {
        // SAFETY: the caller keeps the stream live.
        outcome = outcome.and(unsafe { device.driver().synchronize_stream(equal[0]) });
    }
    outcome?;
    device.ledger().check(streams)
}
