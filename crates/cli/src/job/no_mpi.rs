//! What takes the place of `plain_mpi.rs` in a build without MPI.

use super::channel::Channel;

/// Returns no channel, since MPI never runs.
pub fn channel() -> Option<&'static dyn Channel> {
    None
}
