//! What a rank keeps between [eager calls](crate::eager).

use super::area::AREA_BYTES;
use super::backlog::EagerBacklog;
use super::protocol::Cursor;

/// One record of one rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct RecordId {
    pub rank: usize,
    pub number: u64,
}

/// Why a rank waits for another's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// It receives the record's payload.
    Data,
    /// The record frees the room for its next call, whose payload has `len` bytes.
    Room { len: usize },
}

/// A wait that is under way.
#[derive(Clone, Copy, Debug)]
pub(super) struct EagerWait {
    pub record: RecordId,
    pub need: Need,
}

/// One rank's state in eager calls.
#[derive(Debug, Default)]
pub(crate) struct Eager {
    /// The offset of rank 0's area in the node's shared memory.
    pub(super) first_area: usize,
    pub(super) cursor: Cursor,
    /// A hash of all this rank's eager calls, or zero before the first.
    pub(super) chain: u64,
    /// The header of the call that was published last.
    pub(super) header: [u64; 3],
    pub(super) awaited: Option<EagerWait>,
    /// The first record that is due from the rank that was last found to have stalled.
    pub(super) overdue: Option<RecordId>,
    pub(super) backlog: Option<Box<EagerBacklog>>,
}

impl Eager {
    /// The bytes of shared memory that each rank needs for eager calls.
    pub const AREA: usize = AREA_BYTES;

    /// Makes the state of a rank whose node has its areas from the offset `first_area` on.
    pub fn new(first_area: usize) -> Self {
        Self { first_area, ..Self::default() }
    }
}
