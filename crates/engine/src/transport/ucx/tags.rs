//! The 64 bits by which UCX matches a transfer.
//!
//! From the top: one bit that marks a control message, 47 bits of a hash of the job's key, the group and our own tag, and
//! the sender's rank in the job. Whoever lacks the key can't make a tag that any receive takes.

use crate::model::call::digest;

const SENDER_BITS: u32 = 16;

/// The most ranks that a job can have.
pub(super) const MAX_RANKS: usize = 1 << SENDER_BITS;

/// A *control message* is empty. It asks its receiver to throw away what has come under the rest of its tag.
pub(super) const CONTROL: u64 = 1 << 63;

/// The mask of a receive from one rank, and of one from any.
pub(super) const EXACT: u64 = u64::MAX;
pub(super) const ANY_SENDER: u64 = u64::MAX << SENDER_BITS;

/// The tags of one job.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tags {
    pub key: u64,
}

impl Tags {
    /// The tag of a transfer from the job's rank `sender`, under our own `tag` in the group with that `context`.
    #[inline]
    pub fn of(self, context: u64, tag: i32, sender: usize) -> u64 {
        (digest((self.key, context, tag)) << SENDER_BITS | sender as u64) & !CONTROL
    }

    /// The tag of a fence, which is a control message about a tag that no group uses.
    pub fn fence(self, sender: usize) -> u64 {
        const UNUSED: i32 = -1;
        CONTROL | self.of(0, UNUSED, sender)
    }
}
