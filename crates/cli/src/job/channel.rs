//! What each kind of job provides.

use allcomm::ThreadLevel;

/// What the ranks of a job are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Threads,
    /// They are processes, which may or may not have MPI.
    Processes,
}

/// The MPI that a job runs on.
pub struct MpiLibrary {
    /// Its name and version.
    pub name: String,
    pub thread_level: ThreadLevel,
}

/// One rank's way to reach the others. A failure ends the job, so no method returns one.
///
/// The gathers and the broadcast are collective, and all ranks pass them the same number of bytes.
pub trait Channel {
    fn kind(&self) -> Kind;

    /// Describes the job's MPI, if it has one.
    fn mpi(&self) -> Option<MpiLibrary> {
        None
    }

    fn rank(&self) -> usize;

    fn ranks(&self) -> usize;

    /// Returns the `bytes` of every rank, joined in rank order.
    fn all_gather(&self, bytes: &[u8]) -> Vec<u8>;

    /// Does the same among the ranks of this node.
    fn all_gather_in_node(&self, bytes: &[u8]) -> Vec<u8>;

    /// Copies the root's `bytes` to the other ranks.
    fn broadcast(&self, bytes: &mut [u8], root: usize);

    /// Returns once every rank has called it.
    fn barrier(&self) {
        self.all_gather(&[0]);
    }

    /// Replaces each value with the largest that any rank has at that index. It is collective.
    fn maximize(&self, values: &mut [f64]);

    /// Sends a *signal*, which is a message with no content.
    fn send_signal(&self, to: usize);

    /// Returns the sender of a signal that has arrived, if one has.
    fn probe_signal(&self) -> Option<usize>;

    /// Waits for a signal from any rank.
    fn receive_signal(&self);

    /// Does what must not be left undone while this rank waits for the others in some other way.
    fn keep_moving(&self) {
        self.probe_signal();
    }

    /// Ends the whole job with a status of 1.
    fn abort(&self) -> ! {
        // SAFETY: `_exit` has no preconditions. The exit handlers that it skips would free what
        // other threads still use, or wait for other ranks.
        unsafe { libc::_exit(1) }
    }
}

/// Replaces each of the `values` with the one of `theirs` at its index, if that is larger.
pub fn keep_larger(values: &mut [f64], theirs: &[f64]) {
    for (largest, &value) in values.iter_mut().zip(theirs) {
        *largest = largest.max(value);
    }
}
