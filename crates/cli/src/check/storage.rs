//! The arrays of sequences, on the host or on a GPU, and how they are compared.

use std::error::Error;

use allcomm::{Buffer, BufferMut, DeviceArray, HostArray, Layout, Owned, Plain, Result, Stream};

pub type Outcome = Result<(), Box<dyn Error>>;

/// Where a sequence's arrays are.
pub trait Storage {
    type Array<T: Plain>: Owned<T> + BufferMut<T> + Buffer<T, Array = Self::Array<T>>;
    fn store<T: Plain>(&self, values: &[T], layout: Layout) -> Result<Self::Array<T>>;
    fn load<T: Plain>(array: &Self::Array<T>) -> Result<(Vec<T>, Layout)>;
}

pub struct Host;

impl Storage for Host {
    type Array<T: Plain> = HostArray<T>;

    fn store<T: Plain>(&self, values: &[T], layout: Layout) -> Result<Self::Array<T>> {
        let mut array = HostArray::from(values.to_vec());
        array.reshape(layout).map(|()| array)
    }

    fn load<T: Plain>(array: &Self::Array<T>) -> Result<(Vec<T>, Layout)> {
        Ok((array.to_vec(), array.layout().clone()))
    }
}

impl Storage for Stream {
    type Array<T: Plain> = DeviceArray<T>;

    fn store<T: Plain>(&self, values: &[T], layout: Layout) -> Result<Self::Array<T>> {
        let mut array = DeviceArray::from_slice(self, values)?;
        array.reshape(layout).map(|()| array)
    }

    fn load<T: Plain>(array: &Self::Array<T>) -> Result<(Vec<T>, Layout)> {
        Ok((array.to_vec()?, array.layout().clone()))
    }
}

/// What a destination holds before a call.
pub const BLANK: u64 = u64::MAX;

pub fn values(rank: usize, len: usize) -> Vec<u64> {
    (0..len as u64).map(|index| (rank as u64 + 1) << 32 | index).collect()
}

pub fn sums(ranks: impl Iterator<Item = usize>, len: usize) -> Vec<u64> {
    let add = |sum: Vec<u64>, rank| sum.iter().zip(values(rank, len)).map(|(a, b)| a + b).collect();
    ranks.fold(vec![0; len], add)
}

pub fn equal<T: PartialEq + std::fmt::Debug>(what: &str, found: T, expected: T) -> Outcome {
    match found == expected {
        true => Ok(()),
        false => Err(format!("{what}: expected {expected:?}, found {found:?}").into()),
    }
}

pub fn holds<S: Storage>(array: &S::Array<u64>, expected: &[u64]) -> Outcome {
    holds_values::<S, u64>(array, expected)
}

pub fn holds_values<S: Storage, T: Plain + PartialEq + std::fmt::Debug>(
    array: &S::Array<T>,
    expected: &[T],
) -> Outcome {
    let found = S::load(array)?.0;
    equal("the length", found.len(), expected.len())?;
    let wrong = (0..found.len()).find(|&at| found[at] != expected[at]).unwrap_or(0);
    equal(&format!("element {wrong} of {}", found.len()), found.get(wrong), expected.get(wrong))
}

pub fn flat<S: Storage, T: Plain>(storage: &S, values: &[T]) -> Result<S::Array<T>> {
    storage.store(values, values.len().into())
}
