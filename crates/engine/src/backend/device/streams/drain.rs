//! Waiting in the driver for a call's streams, before the host uses its arrays.

use allcomm_device::Device;
use allcomm_device::driver::RawStream;
use allcomm_types::Result;

/// Waits for the `streams` of a call's source and destination, and fails if enqueued work in them has.
///
/// # Safety
/// The streams are live.
pub(crate) unsafe fn drain(device: &Device, streams: [RawStream; 2]) -> Result<()> {
    let [source, destination] = streams;
    // SAFETY: the caller keeps the stream live.
    unsafe { device.driver().synchronize_stream(source) }?;
    if destination != source {
        // SAFETY: the caller keeps the stream live.
        unsafe { device.driver().synchronize_stream(destination) }?;
    }
    device.ledger().check(&streams)
}
