//! The exchanges of halos whose fields are on a GPU.
//!
//! Kernels *pack* the cells that a rank sends, and *unpack* those that it receives ([`packed`]). In between, the cells take
//! the path that the communicator's device route has for pairs of ranks:
//!
//! | route | the packed cells travel | in |
//! |---|---|---|
//! | `peer`, `ipc` | through the sender's outboxes, which its neighbours read after a meeting | [`outboxes`] |
//! | `nccl` | in one group of sends and receives | [`work`] |
//! | `staged`, `ipc+nccl` | through pinned memory, and then as the cells of host fields do | [`exchange`] |
//!
//! On the first two paths, the neighbours first *greet* on the host: they exchange headers alone, and so find a mismatch
//! before any work is enqueued. `backend/device/mod.rs` explains what becomes of the work from then on. A start on those paths
//! packs in the fields' streams, and leaves the transfer in a stream of the communicator's own.
//!
//! Between processes that share a GPU, a short exchange or accumulation that both ends wait for launches no kernel at all ([`copied`]).

mod copied;
mod copy_plan;
pub(super) mod exchange;
mod outboxes;
pub(super) mod owned_block;
mod packed;
pub(super) mod work;
