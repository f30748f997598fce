//! The transport between the processes of one node that have no MPI, over a Unix socket for each pair.
//!
//! Its transfers only set up shared memory and carry notices, so it is made for simplicity. A thread reads every frame as it
//! comes, and puts it in the rank's mailbox.
//!
//! No socket ever blocks, because a sender may hold its link's lock, and the other process may be stopped. A send writes what
//! its socket takes, and leaves a copy of the rest to the thread. The thread keeps half a frame until more comes, and serves
//! the others meanwhile.

mod connection;
pub(crate) mod switch;
pub(crate) mod transport;
