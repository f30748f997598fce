//! Sharing this node's cores among its ranks.
//!
//! The ranks get *all* the cores that the launcher may use, and not one each from the first. So a rank's threads have room, and
//! two small jobs on one machine aren't stacked on the same few cores while the others idle.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// Where a core is. In this order, cores that share memory or a cache are neighbours.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    numa_node: Option<usize>,
    /// The first CPU that has the same third-level cache.
    cache: Option<usize>,
    /// The core's first CPU.
    core: usize,
}

impl Place {
    fn of(cpu: usize) -> Self {
        let folder = format!("/sys/devices/system/cpu/cpu{cpu}");
        let first_cpu_in = |file| {
            let list = fs::read_to_string(format!("{folder}/{file}")).ok()?;
            list.trim().split([',', '-']).next()?.parse().ok()
        };
        let numa_node = fs::read_dir(&folder)
            .into_iter()
            .flatten()
            .find_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        Self {
            numa_node,
            cache: first_cpu_in("cache/index3/shared_cpu_list"),
            core: first_cpu_in("topology/thread_siblings_list").unwrap_or(cpu),
        }
    }
}

/// The physical cores on which this thread may run, each as a list of its CPUs. Those of one NUMA node come together.
///
/// There are none if the kernel doesn't say.
pub fn allowed_cores() -> Vec<Vec<usize>> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cores = BTreeMap::<Place, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        cores.entry(Place::of(cpu)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

/// The CPUs of each of the `ranks`, if each can have a core. Shares differ by one core at most.
pub(crate) fn shares(cores: &[Vec<usize>], ranks: usize) -> Option<Vec<CpuSet>> {
    if cores.len() < ranks {
        return None;
    }
    let first_core = |rank: usize| rank * cores.len() / ranks;
    let share = |rank| {
        let mut set = CpuSet::new();
        for &cpu in cores[first_core(rank)..first_core(rank + 1)].iter().flatten() {
            set.set(cpu);
        }
        set
    };
    Some((0..ranks).map(share).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_whole_cores_and_none_straddles_two_numa_nodes() {
        // Two NUMA nodes have three cores each, and a core's second CPU is numbered ten higher.
        let cores = [0, 2, 4, 1, 3, 5].map(|cpu| vec![cpu, cpu + 10]);
        let cpus_in = |set: &CpuSet| Vec::from_iter((0..16).filter(|&cpu| set.is_set(cpu)));
        let listed = |ranks| Vec::from_iter(shares(&cores, ranks).unwrap().iter().map(cpus_in));
        assert_eq!(listed(2), [[0, 2, 4, 10, 12, 14], [1, 3, 5, 11, 13, 15]]);
        assert_eq!(listed(4), [&[0, 10][..], &[2, 4, 12, 14], &[1, 11], &[3, 5, 13, 15]]);
        assert_eq!(listed(6), cores);
        assert!(shares(&cores, 7).is_none());
    }
}
