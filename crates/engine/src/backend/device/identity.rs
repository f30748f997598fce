//! Filling a device array with an operator's identity, for the first rank of an exclusive scan.

use allcomm_device::Device;
use allcomm_device::driver::{Direction, RawStream};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::model::call::Call;

/// Enqueues the filling of the destination, if this rank [gets the identity](Plan::gets_identity).
///
/// The driver sets only bytes. So unless all of an element's bytes are equal, the first element is set and then doubled.
///
/// # Safety
/// The destination of `plan` holds a block until the work is over, and `stream` is live.
pub(super) unsafe fn fill(
    call: &Call,
    plan: &Plan,
    device: &Device,
    stream: RawStream,
) -> Result<()> {
    if !plan.gets_identity() || plan.block == 0 {
        return Ok(());
    }
    let identity = call.identity_bytes();
    let driver = device.driver();
    let mut filled = 0;
    for run in identity.chunk_by(u8::eq) {
        let len = if run.len() == identity.len() { plan.block } else { run.len() };
        // SAFETY: the run lies in the block, which the caller keeps, as it does the stream.
        unsafe { driver.fill(plan.dst.wrapping_add(filled), run[0], len, stream) }?;
        filled += len;
    }
    while filled < plan.block {
        let len = filled.min(plan.block - filled);
        let unfilled = plan.dst.wrapping_add(filled);
        // SAFETY: the two ranges are disjoint parts of the block, which the caller keeps, as it does the stream.
        unsafe { driver.copy(Direction::Within, plan.dst, unfilled, len, stream) }?;
        filled += len;
    }
    Ok(())
}
