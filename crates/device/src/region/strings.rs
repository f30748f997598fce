//! Triton's layout for `BYTES`: each string is a little-endian `u32` length, and then its bytes.

use allcomm_types::{Error, Result};

/// Lays strings out as Triton's `BYTES` type does, ready to [fill](super::Region::fill) a region.
///
/// ```
/// let numbers = (0..16).map(|number| number.to_string());
/// assert_eq!(allcomm_device::encode_strings(numbers)?.len(), 86);
/// # Ok::<(), allcomm_types::Error>(())
/// ```
pub fn encode_strings(strings: impl IntoIterator<Item: AsRef<[u8]>>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (index, string) in strings.into_iter().enumerate() {
        let string = string.as_ref();
        let len = u32::try_from(string.len())
            .map_err(|_| Error::invalid(format!("string {index} is 4 GiB or longer")))?;
        bytes.extend(len.to_le_bytes().iter().chain(string));
    }
    Ok(bytes)
}

/// The bytes that are fetched at a time, unless a string is longer.
const AHEAD: usize = 64 << 10;

/// Reads `count` strings from `available` bytes, of which `fetch(at, len)` copies some.
pub(super) fn decode(
    count: usize,
    available: usize,
    mut fetch: impl FnMut(usize, usize) -> Result<Vec<u8>>,
) -> Result<Vec<Vec<u8>>> {
    let mut fetched = Vec::new();
    let mut at = 0;
    let mut next = |index: usize, len: usize| {
        let left = available - at;
        if len > left {
            let message =
                format!("string {index} is cut short: it needs {len} bytes, of {left} left");
            return Err(Error::invalid(message));
        }
        if at + len > fetched.len() {
            fetched.extend(fetch(fetched.len(), len.max(AHEAD).min(available - fetched.len()))?);
        }
        at += len;
        Ok(fetched[at - len..at].to_vec())
    };
    let string = |index| {
        let len = next(index, size_of::<u32>())?
            .try_into()
            .map(u32::from_le_bytes)
            .expect("it is four bytes");
        next(index, len as usize)
    };
    (0..count).map(string).collect()
}
