//! The arrays of sequences, on the host or on a GPU, and how they are compared.

use std::error::Error;
use std::fmt::Debug;

use allcomm::{Buffer, BufferMut, DeviceArray, HostArray, Layout, Owned, Plain, Result, Stream};

/// The outcome of a sequence. An error is the library's, or says what was expected and found.
pub type Outcome = Result<(), Box<dyn Error>>;

/// The place of a sequence's arrays: the [`Host`], or the GPU of a [`Stream`].
pub trait Storage {
    type Array<T: Plain>: Owned<T> + BufferMut<T> + Buffer<T, Array = Self::Array<T>>;

    /// Makes an array that holds `elements` in that `layout`.
    fn shaped<T: Plain>(&self, elements: &[T], layout: Layout) -> Result<Self::Array<T>>;

    /// Copies the elements of an `array` to the host.
    fn elements<T: Plain>(array: &Self::Array<T>) -> Result<Vec<T>>;

    /// Makes an array of one axis.
    fn array<T: Plain>(&self, elements: &[T]) -> Result<Self::Array<T>> {
        self.shaped(elements, elements.len().into())
    }

    /// Makes a destination of `len` elements, which are all [`BLANK`].
    fn blank(&self, len: usize) -> Result<Self::Array<u64>> {
        self.array(&vec![BLANK; len])
    }

    /// Checks that an `array` holds the `expected` elements.
    fn holds<T: Plain + PartialEq + Debug>(array: &Self::Array<T>, expected: &[T]) -> Outcome {
        equal_elements(&Self::elements(array)?, expected)
    }
}

pub struct Host;

impl Storage for Host {
    type Array<T: Plain> = HostArray<T>;

    fn shaped<T: Plain>(&self, elements: &[T], layout: Layout) -> Result<Self::Array<T>> {
        let mut array = HostArray::from(elements.to_vec());
        array.reshape(layout)?;
        Ok(array)
    }

    fn elements<T: Plain>(array: &Self::Array<T>) -> Result<Vec<T>> {
        Ok(array.to_vec())
    }
}

impl Storage for Stream {
    type Array<T: Plain> = DeviceArray<T>;

    fn shaped<T: Plain>(&self, elements: &[T], layout: Layout) -> Result<Self::Array<T>> {
        let mut array = DeviceArray::from_slice(self, elements)?;
        array.reshape(layout)?;
        Ok(array)
    }

    fn elements<T: Plain>(array: &Self::Array<T>) -> Result<Vec<T>> {
        array.to_vec()
    }
}

/// A destination holds this before a call.
pub const BLANK: u64 = u64::MAX;

fn value(rank: usize, index: usize) -> u64 {
    (rank as u64 + 1) << u32::BITS | index as u64
}

/// Returns the first `len` values of `rank`. Each shows its rank and its index.
pub fn values(rank: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| value(rank, index)).collect()
}

/// Returns the sums of the values of the first so many `ranks`.
pub fn sums(ranks: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (0..ranks).map(|rank| value(rank, index)).sum()).collect()
}

/// Returns the values of each of the `ranks`, one after another.
pub fn gathered(ranks: impl IntoIterator<Item = usize>, len: usize) -> Vec<u64> {
    ranks.into_iter().flat_map(|rank| values(rank, len)).collect()
}

/// Checks that a value is the `expected` one. `what` names it in the error.
pub fn equal<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Outcome {
    if found != expected {
        return Err(format!("{what}: expected {expected:?}, found {found:?}").into());
    }
    Ok(())
}

pub fn equal_elements<T: PartialEq + Debug>(found: &[T], expected: &[T]) -> Outcome {
    let len = found.len();
    equal("the length", len, expected.len())?;
    match (0..len).find(|&index| found[index] != expected[index]) {
        Some(index) => equal(&format!("element {index} of {len}"), &found[index], &expected[index]),
        None => Ok(()),
    }
}

/// Checks that a call has failed, with an error that has all of these `words`.
pub fn fails_with<T>(what: &str, outcome: Result<T>, words: &[&str]) -> Outcome {
    let Err(error) = outcome else {
        return Err(format!("{what}: expected an error, found success").into());
    };
    let message = error.to_string();
    if !words.iter().all(|word| message.contains(word)) {
        return Err(format!("{what}: expected an error with {words:?}, found {message:?}").into());
    }
    Ok(())
}
