//! Whether the nodes have the cores and the memory for what was asked.

use allcomm::Result;
use allcomm_types::units::Bytes;

use crate::job::Job;
use crate::node::Oversubscription;
use crate::{error, node, output};

/// Warns if some node has more ranks than cores. It is collective, and rank 0 prints the warning,
/// whichever node that is about.
pub fn warn_if_oversubscribed(job: &Job) {
    let allowed = job.all_gather_in_node(node::allowed_cores());
    // A node with enough cores reports no ranks.
    let here = node::oversubscription(&allowed, node::cpu_quota()).unwrap_or_default();
    let first = job.all_gather(here).into_iter().find(|found| found.ranks > 0);
    if job.rank == 0
        && let Some(Oversubscription { ranks, cores }) = first
    {
        output::complain(format_args!(
            "warning: {ranks} ranks share {cores} core(s), so these times measure the scheduler; \
             use fewer ranks, and bind each to a core of its own"
        ));
    }
}

/// Refuses a `size` of the benchmark called `name`, if some node lacks the memory for it. It is
/// collective, and each rank passes the bytes that it needs.
pub fn require_memory(job: &Job, name: &str, size: usize, needed_here: usize) -> Result<()> {
    require_memory_for(job, &format!("{name} of {}", Bytes(size)), needed_here, |fitting| {
        format!("keep --sizes under {}", Bytes((size as f64 * fitting) as usize))
    })
}

/// The same for any work, which is called `what`. The `advice` gets the fraction of it that would fit.
pub fn require_memory_for(
    job: &Job,
    what: &str,
    needed_here: usize,
    advice: impl FnOnce(f64) -> String,
) -> Result<()> {
    let needed: usize = job.all_gather_in_node(needed_here).iter().sum();
    let memory = node::memory();
    if needed <= memory {
        return job.together(Ok(()));
    }
    job.together(Err(error::invalid(format!(
        "{what} needs {} on a node that has {} of memory; {}",
        Bytes(needed),
        Bytes(memory),
        advice(memory as f64 / needed as f64),
    ))))
}

#[test]
fn a_size_is_refused_if_the_ranks_of_a_node_together_lack_the_memory() {
    let half = node::memory() / 2;
    let outcome = crate::ranks::Ranks { threads: Some(2) }.run(allcomm::Config::new(), |job, _| {
        require_memory(job, "gather", 8 << 30, half)?;
        let error = require_memory(job, "gather", 8 << 30, 2 * half).unwrap_err().to_string();
        assert!(error.ends_with("keep --sizes under 4 GiB"), "{error}");
        Ok(())
    });
    outcome.unwrap();
}
