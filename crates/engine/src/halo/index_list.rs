//! Lists of cells' indices, at four bytes for each where that is enough.
//!
//! A long exchange is bound by the memory's speed, and indices of eight bytes would be as much to read as the values.

use allcomm_types::{Result, zeroed_vec};

/// Indices, cut into their lower and upper 32 bits.
#[derive(Debug)]
pub(crate) struct IndexList {
    pub low: Vec<u32>,
    /// It is empty if no index can have an upper half.
    pub high: Vec<u32>,
}

impl IndexList {
    /// Whether the index of one of so many `cells` may have an upper half.
    pub fn needs_high(cells: usize) -> bool {
        cells as u64 > 1 << u32::BITS
    }

    /// Room for `len` indices into so many `cells`.
    pub fn zeros(len: usize, cells: usize) -> Result<Self> {
        let high_len = if Self::needs_high(cells) { len } else { 0 };
        Ok(Self { low: zeroed_vec(len)?, high: zeroed_vec(high_len)? })
    }

    pub fn of(indices: &[usize]) -> Result<Self> {
        let cells = indices.iter().max().map_or(0, |last| last + 1);
        let mut list = Self::zeros(indices.len(), cells)?;
        list.set_from(0, indices.iter().copied());
        Ok(list)
    }

    #[inline]
    pub fn set(&mut self, position: usize, index: usize) {
        self.low[position] = index as u32;
        if let Some(high) = self.high.get_mut(position) {
            *high = (index as u64 >> u32::BITS) as u32;
        }
    }

    /// Writes the `indices` from the position `first` on, and returns their number.
    #[inline]
    pub fn set_from(&mut self, first: usize, indices: impl Iterator<Item = usize>) -> usize {
        let mut count = 0;
        if self.high.is_empty() {
            for (low, index) in self.low[first..].iter_mut().zip(indices) {
                *low = index as u32;
                count += 1;
            }
        } else {
            for index in indices {
                self.set(first + count, index);
                count += 1;
            }
        }
        count
    }

    /// The longest stretch from the position `first` on, with at `most` so many entries.
    pub fn stretch_at(&self, first: usize, most: usize) -> Stretch {
        let Some(&high) = self.high.get(first) else { return Stretch { len: most, base: 0 } };
        let len = self.high[first..][..most].iter().take_while(|&&other| other == high).count();
        Stretch { len, base: (u64::from(high) << u32::BITS) as usize }
    }
}

/// Some consecutive entries of a list, whose indices are `base` plus their lower halves.
pub(crate) struct Stretch {
    pub len: usize,
    pub base: usize,
}
