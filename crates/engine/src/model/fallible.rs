//! Lists whose length a caller's input sets. Where the standard library would abort, these give an error.

use std::collections::TryReserveError;

use allcomm_types::{Error, Result};

#[cold]
pub(crate) fn out_of_memory(error: TryReserveError) -> Error {
    Error::io("allocating a list on the host", error)
}

/// An empty list with room for `len` items.
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(len).map_err(out_of_memory)?;
    Ok(list)
}

/// Appends `item` to `list`.
pub(crate) fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    list.try_reserve(1).map_err(out_of_memory)?;
    list.push(item);
    Ok(())
}

/// A list of the `items`.
pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut list = with_capacity(items.len())?;
    list.extend(items);
    Ok(list)
}
