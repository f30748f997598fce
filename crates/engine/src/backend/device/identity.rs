//! Filling a device array with an operator's identity, for the first rank of an exclusive scan.

use allcomm_device::Device;
use allcomm_device::driver::{Direction, RawStream};
use allcomm_types::Result;
use allcomm_types::plan::Plan;

use crate::model::call::Call;

/// Enqueues that, if this rank [gets it](Plan::gets_identity). The driver sets only bytes, so unless all of an
/// element's are equal, the first element is set and then doubled.
///
/// # Safety
/// `plan` is valid until the work is over, and `stream` is live.
pub(crate) unsafe fn fill(
    call: &Call,
    plan: &Plan,
    (device, stream): (&Device, RawStream),
) -> Result<()> {
    if !plan.gets_identity() || plan.block == 0 {
        return Ok(());
    }
    let (identity, size) = call.identity();
    let driver = device.driver();
    let mut filled = 0;
    // SAFETY: the caller's promise, and all that is written lies in the block.
    unsafe {
        for run in identity[..size].chunk_by(u8::eq) {
            let len = if run.len() == size { plan.block } else { run.len() };
            driver.fill(plan.dst.wrapping_add(filled), run[0], len, stream)?;
            filled += len;
        }
        while filled < plan.block {
            let len = filled.min(plan.block - filled);
            driver.copy(Direction::Within, plan.dst, plan.dst.wrapping_add(filled), len, stream)?;
            filled += len;
        }
    }
    Ok(())
}
