//! Making the ranks' decisions, and their failures, common to all of them.

use allcomm::{Communicator, Error, ErrorKind, Op, Result};

/// Some ranks, and unless they are all of them, the job's number for each.
type Group<'a> = (&'a Communicator, Option<&'a [usize]>);

/// Returns `local` if it is a success on all ranks, and they all have the same named value.
pub(crate) fn confirm<T>(
    (ranks, numbers): Group,
    (name, value): (&str, usize),
    local: Result<T>,
) -> Result<T> {
    let mut least = [value, !value, if local.is_err() { ranks.rank() } else { usize::MAX }];
    ranks.all_reduce_in_place(&mut least, Op::Min)?;
    if least[0] != !least[1] {
        return Err(differing((ranks, numbers), name, value)?);
    }
    let failed_rank = least[2];
    if failed_rank == usize::MAX {
        return local;
    }
    let mut cause = local.as_ref().err().map(Error::to_string).unwrap_or_default().into_bytes();
    cause.resize(1024, 0);
    ranks.broadcast(&mut cause, failed_rank)?;
    let failed_rank = numbers.map_or(failed_rank, |numbers| numbers[failed_rank]);
    let message = format!(
        "rank {failed_rank} failed: {}",
        String::from_utf8_lossy(&cause).trim_end_matches('\0')
    );
    local.and(Err(Error::new(ErrorKind::PeerFailed, message).blaming([failed_rank])))
}

/// The error for ranks whose `value`s are known to differ.
#[cold]
pub(crate) fn differing((ranks, numbers): Group, name: &str, value: usize) -> Result<Error> {
    let values = ranks.all_gather_shaped(&[value], 0)?;
    let odd = values.iter().position(|&other| other != values[0]).unwrap_or(0);
    let theirs = values[odd];
    let first = values[0];
    let [odd, leader] = [odd, 0].map(|rank| numbers.map_or(rank, |numbers| numbers[rank]));
    let message = format!(
        "rank {odd}'s {name} is {theirs}, but rank {leader}'s is {first}; all must be the same"
    );
    Ok(Error::new(ErrorKind::Mismatch, message).blaming([odd]))
}
