//! Memory that is held back, so that running out of it can still be reported.

use std::collections::TryReserveError;

/// Enough for the error, the close notices, and the program's own report.
const BYTES: usize = 4 << 20;

/// For a queue of small allocations, which can take the very last of the memory. It is never touched, so it costs only
/// address space.
#[derive(Debug, Default)]
pub(crate) struct Reserve(Vec<u8>);

impl Reserve {
    /// Does nothing if it is held already.
    #[inline]
    pub fn hold(&mut self) -> Result<(), TryReserveError> {
        self.0.try_reserve_exact(BYTES)
    }

    pub fn release(&mut self) {
        self.0 = Vec::new();
    }
}
