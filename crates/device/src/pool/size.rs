//! A pool's limits.

use allcomm_types::units::{normalize, parse_bytes};
use allcomm_types::{Error, Result};

/// How much memory a pool takes from the driver at first, and at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolSize {
    pub(super) initial: usize,
    pub(super) maximum: usize,
}

impl Default for PoolSize {
    fn default() -> Self {
        Self { initial: 0, maximum: usize::MAX }
    }
}

impl PoolSize {
    /// Nothing at first, and no limit.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes to take at once.
    pub fn initial(self, bytes: usize) -> Self {
        Self { initial: bytes, ..self }
    }

    /// The bytes never to exceed, rounded up to a multiple of 256.
    pub fn maximum(self, bytes: usize) -> Self {
        Self { maximum: bytes, ..self }
    }

    /// Parses the value of `ALLCOMM_POOL_SIZE`.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let plain = normalize(text);
        let (initial, maximum) = plain.split_once("..").unwrap_or((&plain, &plain));
        let bytes =
            |text: &str, unset| if text.is_empty() { Some(unset) } else { parse_bytes(text) };
        match (bytes(initial, 0), bytes(maximum, usize::MAX)) {
            (Some(initial), Some(maximum)) if initial <= maximum => Ok(Self { initial, maximum }),
            _ => Err(Error::invalid(format!(
                "ALLCOMM_POOL_SIZE is {text:?}, but accepts a size such as 512MiB or 1.5 GB, or an \
                 initial and a maximum size such as 64MiB..2GiB"
            ))),
        }
    }
}

#[test]
fn the_variable_gives_one_size_or_two() {
    let sizes = |text| PoolSize::parse(text).map(|size| (size.initial, size.maximum));
    assert_eq!(sizes("512MiB").unwrap(), (512 << 20, 512 << 20));
    assert_eq!(sizes("1.5 GB").unwrap(), (1_500_000_000, 1_500_000_000));
    assert_eq!(sizes("1k .. 2K").unwrap(), (1024, 2048));
    assert_eq!(sizes("..1k").unwrap(), (0, 1024));
    assert_eq!(sizes(" ").unwrap(), (0, usize::MAX));
    for bad in ["lots", "-1", "2k..1k", "1,5GB"] {
        assert!(sizes(bad).unwrap_err().to_string().contains("ALLCOMM_POOL_SIZE"));
    }
}
