//! Making the ranks' decisions, and their failures, common to all of them.

use allcomm::{Communicator, Error, ErrorKind, Op, Result};

/// Returns `local` if it is a success on all ranks, and they all have the same named value.
pub(crate) fn confirm<T>(
    ranks: &Communicator,
    (name, value): (&str, usize),
    local: Result<T>,
) -> Result<T> {
    let mut least = [value, !value, if local.is_err() { ranks.rank() } else { usize::MAX }];
    ranks.all_reduce_in_place(&mut least, Op::Min)?;
    if least[0] != !least[1] {
        return Err(differing(ranks, name, value)?);
    }
    let culprit = least[2];
    if culprit == usize::MAX {
        return local;
    }
    let mut cause = local.as_ref().err().map(Error::to_string).unwrap_or_default().into_bytes();
    cause.resize(1024, 0);
    ranks.broadcast(&mut cause, culprit)?;
    let message = format!(
        "rank {culprit} failed: {}",
        String::from_utf8_lossy(&cause).trim_end_matches('\0')
    );
    local.and(Err(Error::new(ErrorKind::PeerFailed, message).blaming([culprit])))
}

/// The error for ranks whose `value`s are known to differ.
#[cold]
pub(crate) fn differing(ranks: &Communicator, name: &str, value: usize) -> Result<Error> {
    let values = ranks.all_gather_shaped(&[value], 0)?;
    let odd = values.iter().position(|&other| other != values[0]).unwrap_or(0);
    let (theirs, first) = (values[odd], values[0]);
    let message =
        format!("rank {odd}'s {name} is {theirs}, but rank 0's is {first}; all must be the same");
    Ok(Error::new(ErrorKind::Mismatch, message).blaming([odd]))
}
