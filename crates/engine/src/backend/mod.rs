//! The routes: what moves and folds the data of a call, once it is known where that must go.

pub(crate) mod device;
pub(crate) mod host;
pub(crate) mod pairwise;
pub(crate) mod segments;
