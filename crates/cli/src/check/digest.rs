//! Seeds and fingerprints that all ranks work out alike.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Returns a hash that is the same in every process of one binary.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
