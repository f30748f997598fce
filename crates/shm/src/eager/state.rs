//! What a rank keeps between [eager calls](crate::eager), and the size of its area for them.

use crate::eager::backlog::Backlog;

pub(crate) const SEGMENTS: usize = 4;

/// The bytes of each.
pub(crate) const SEGMENT: usize = 128 << 10;

/// The records start a rank's area, and its segments start on a page of any size.
pub(crate) const FIRST_SEGMENT: usize = 64 << 10;

/// One rank's position in the protocol.
#[derive(Debug, Default)]
pub(crate) struct Eager {
    /// Where rank 0's area starts in the segment of shared memory.
    pub first: usize,
    pub published: u64,
    pub chain: u64,
    /// The header of the call that was published last.
    pub header: [u64; 3],
    /// The ring is known to have room for the records before this number.
    pub room_until: u64,
    /// The bytes of payloads, with what was skipped at the ends of segments.
    pub written: usize,
    /// The last call that used each segment.
    pub users: [u64; SEGMENTS],
    /// The rank that this one is waiting for, and the number of its record.
    pub awaited: Option<(usize, u64)>,
    /// That wait is for the record's data, and not for room.
    pub awaits_data: bool,
    pub backlog: Option<Box<Backlog>>,
}

impl Eager {
    pub const AREA: usize = FIRST_SEGMENT + SEGMENTS * SEGMENT;

    pub fn new(first: usize) -> Self {
        Self { first, ..Self::default() }
    }
}
