//! The sizes at which rows are timed.

use clap::ValueEnum;

pub const SHORT: usize = 24;
pub const MEDIUM: usize = 100_000;
pub const LONG: usize = 5_000_000;

/// The classes by which the command line picks sizes.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum SizeClass {
    /// Mostly 24 B
    Short,
    /// About 100 KB
    Medium,
    /// About 5 MB
    Long,
}

impl SizeClass {
    pub fn of(bytes: usize) -> Self {
        if bytes < MEDIUM / 2 {
            Self::Short
        } else if bytes < LONG / 2 {
            Self::Medium
        } else {
            Self::Long
        }
    }
}

/// Returns the number of elements in each of the `blocks` that share about so many `bytes`. It is odd, and however many
/// blocks there are, they don't get shorter than a short row's size.
pub fn block_len(bytes: usize, blocks: usize) -> usize {
    let block_bytes = (bytes / blocks).max(bytes.min(SHORT));
    (block_bytes / size_of::<f64>()) | 1
}

#[test]
fn a_block_has_an_odd_length_and_a_short_one_is_not_divided() {
    assert_eq!(block_len(size_of::<f64>(), 1), 1);
    assert_eq!(block_len(SHORT, 8), 3);
    assert_eq!(block_len(MEDIUM, 1), 12_501);
    assert_eq!(block_len(MEDIUM, 8), 1563);
}
