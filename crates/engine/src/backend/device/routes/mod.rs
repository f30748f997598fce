//! The five ways in which device arrays travel.
//!
//! Each implements [`DeviceBackend`](interface::DeviceBackend), and [`choice`] is the one place that knows them all. To add
//! one, write its file here, set it up in `choice.rs`, and give `model/route.rs` its name and the rule that picks it.
//!
//! | route | for ranks that | the data goes |
//! |---|---|---|
//! | [`nccl`] | have a GPU each | through NCCL |
//! | [`peer`] | are threads on one GPU; on request, have a GPU each in one node | by kernels that meet, directly or through slabs |
//! | [`ipc`] | share one GPU | by rank 0's kernels, or as on `peer` if a call is enqueued |
//! | [`ipc_nccl`] | share several GPUs | through a slab on each GPU, and NCCL between them |
//! | [`staged`] | can use none of those | through pinned memory and the host's collectives |

mod arrangement;
pub(super) mod choice;
mod host_rounds;
pub(super) mod interface;
mod ipc;
mod ipc_nccl;
mod nccl;
mod peer;
mod staged;
