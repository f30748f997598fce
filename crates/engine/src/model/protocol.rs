//! The number by which ranks tell that they have different builds, before they read anything else of each other's.

use allcomm_types::{Error, ErrorKind, Result};

use super::mismatch::RankList;

/// The version of all that ranks send each other and lay out in shared memory. A release that changes any of that raises it.
pub(crate) const PROTOCOL: u8 = 4;

/// Fails unless every rank's protocol, in rank order, is this build's.
pub(crate) fn compare(protocols: impl Iterator<Item = u8>) -> Result<()> {
    let protocols = Vec::from_iter(protocols);
    let ranks = Vec::from_iter((0..protocols.len()).filter(|&rank| protocols[rank] != PROTOCOL));
    let Some(&first) = ranks.first() else { return Ok(()) };
    let theirs = protocols[first];
    let message = format!(
        "the build of allcomm on {} speaks protocol {theirs}, but this one protocol {PROTOCOL}; \
         install the same build for all ranks",
        RankList(&ranks)
    );
    Err(Error::new(ErrorKind::Mismatch, message).blaming(ranks))
}

#[test]
fn the_ranks_of_another_build_are_named() {
    assert!(compare([PROTOCOL; 3].into_iter()).is_ok());
    let error = compare([PROTOCOL, 0, 0].into_iter()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    assert_eq!(error.ranks(), [1, 2]);
    assert!(error.to_string().contains("on ranks 1-2 speaks protocol 0"), "{error}");
}
