//! Whether the nodes have the cores and the memory for what was asked.

use allcomm::Result;
use allcomm_types::units::Bytes;

use crate::job::Job;
use crate::{error, node, output};

/// Collective. Rank 0 prints the warning, whichever node it is about.
pub fn warn_if_oversubscribed(job: &Job) {
    let masks = job.all_gather_in_node(node::allowed_cores());
    let mine = node::oversubscription(&masks, node::cpu_quota()).unwrap_or_default();
    let first = job.all_gather(mine).into_iter().find(|&[ranks, _]| ranks > 0);
    if let Some([ranks, cores]) = first.filter(|_| job.rank == 0) {
        output::complain(format_args!(
            "warning: {ranks} ranks share {cores} core(s), so these times measure the scheduler; \
             use fewer ranks, and bind each to a core of its own"
        ));
    }
}

/// Collective. Refuses a `size` at which each rank needs its `bytes`, if some node lacks them.
pub fn require_memory(job: &Job, name: &str, size: usize, bytes: usize) -> Result<()> {
    let needed = job.all_gather_in_node(bytes).iter().sum::<usize>();
    let memory = node::memory();
    job.together(match needed <= memory {
        true => Ok(()),
        false => Err(error::invalid(format!(
            "{name} of {} needs {} on a node that has {} of memory; keep --sizes under {}",
            Bytes(size),
            Bytes(needed),
            Bytes(memory),
            Bytes((size as f64 * memory as f64 / needed as f64) as usize),
        ))),
    })
}

#[test]
fn a_size_is_refused_if_the_ranks_of_a_node_together_lack_the_memory() {
    allcomm_launch::Job::new(2).test(|| {
        let _world = allcomm::init().unwrap();
        let job = Job::of_processes().unwrap();
        let half = node::memory() / 2;
        require_memory(&job, "gather", 8 << 30, half).unwrap();
        let error = require_memory(&job, "gather", 8 << 30, 2 * half).unwrap_err().to_string();
        assert!(error.ends_with("keep --sizes under 4 GiB"), "{error}");
    });
}
