//! The memory that ranks of one node share for their work in streams: slabs on the GPU, and the signals of meetings.

pub(super) mod copies;
pub(super) mod flags;
pub(super) mod kernel_status;
pub(super) mod peer_set;
pub(super) mod signals;
pub(super) mod slabs;
