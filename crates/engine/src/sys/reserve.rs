//! Memory that is held back, so that running out of it can still be reported.

use std::collections::TryReserveError;

/// This is enough for the error, the close notices, and the program's own report.
const BYTES: usize = 4 << 20;

/// Memory to free when a queue of small allocations has taken the very last of the rest. It is never touched, so it costs only
/// address space.
#[derive(Debug, Default)]
pub(crate) struct Reserve(Vec<u8>);

impl Reserve {
    /// Allocates the reserve, unless it is held already.
    #[inline]
    pub fn hold(&mut self) -> Result<(), TryReserveError> {
        self.0.try_reserve_exact(BYTES)
    }

    pub fn release(&mut self) {
        self.0 = Vec::new();
    }
}
