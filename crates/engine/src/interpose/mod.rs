//! allcomm under another program's MPI calls: what `allcomm-preload` needs, and no user does.

mod arrival;
mod calls;
mod eager;
mod hooks;
mod interposer;
mod world;

pub use allcomm_device::{gpu_holding, is_managed};
pub use calls::{Arrays, Disposition, Signature};
pub use interposer::{Interposer, Wishes};
pub use world::{Switches, attach, compare_switches, ranks_of_node, report, survey_world};

pub use crate::interpose::eager::{MAX_EAGER, Part};
