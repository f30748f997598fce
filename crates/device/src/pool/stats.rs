//! What has been asked of a pool.

/// One quantity's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Allocated and not yet freed.
    pub current: usize,
    /// The most that `current` has been.
    pub peak: usize,
    /// All that has ever been allocated.
    pub total: usize,
}

impl Tally {
    fn add(&mut self, amount: usize) {
        self.current += amount;
        self.peak = self.peak.max(self.current);
        self.total = self.total.saturating_add(amount);
    }
}

/// The allocations made through a pool or one of its scopes. Empty ones are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Their sizes as requested, before any rounding.
    pub bytes: Tally,
    /// Their number.
    pub count: Tally,
}

impl PoolStats {
    pub(super) fn allocated(&mut self, bytes: usize) {
        self.bytes.add(bytes);
        self.count.add(1);
    }

    pub(super) fn freed(&mut self, bytes: usize) {
        self.bytes.current -= bytes;
        self.count.current -= 1;
    }
}
