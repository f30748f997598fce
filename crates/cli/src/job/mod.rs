//! The program's own communication between ranks, by which they pool their findings and their times.
//!
//! A [`Job`] runs over one of three kinds of `channel`, none of which uses the library's collectives:
//!
//! | the ranks | their channel |
//! |---|---|
//! | processes under MPI | `plain_mpi` |
//! | threads | a `meeting` under a plain lock |
//! | processes with no MPI | `messages` of the library's, on a communicator that nothing else uses |

mod channel;
mod handle;
mod meeting;
mod messages;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod plain_mpi;

pub use channel::Kind;
pub use handle::Job;
pub use meeting::Meeting;
pub use messages::Messages;
