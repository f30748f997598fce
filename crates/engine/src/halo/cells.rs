//! Old names, until the code for GPUs has moved.

pub(crate) use super::edge::Edge;

pub(crate) const OWNED: usize = 0;
pub(crate) const GHOSTS: usize = 1;
