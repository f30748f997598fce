//! The cores and the memory of the node that this rank runs on.

use std::collections::BTreeMap;
use std::{fs, mem, thread};

use allcomm_types::units::Bytes;

const MAX_CPUS: usize = libc::CPU_SETSIZE as usize;

/// A bit for each core, at the number of its first hardware thread.
pub type CoreMask = [u64; MAX_CPUS / 64];

/// The bytes of memory and swap. What needs more can't run, whatever else the node is doing.
pub fn memory() -> usize {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib = |name| {
        let line = text.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<usize>().ok()
    };
    kib("MemTotal:").map_or(usize::MAX, |total| (total + kib("SwapTotal:").unwrap_or(0)) << 10)
}

/// Refuses `len` values of `size` bytes on each of its `ranks`, if the node can't hold them.
pub fn require_room(len: usize, size: usize, ranks: usize) -> Result<(), String> {
    let memory = memory();
    let limit = memory / ranks / size;
    if len <= limit {
        return Ok(());
    }
    Err(format!(
        "the limit is {limit} values: each takes {size} bytes on each of {ranks} rank(s), and this \
         node has {} of memory",
        Bytes(memory)
    ))
}

/// The hardware threads that this thread may run on. Empty if the kernel doesn't say.
fn allowed_cpus() -> Vec<usize> {
    // SAFETY: zero bits are an empty set, the kernel writes no more than its size, and every
    // number asked for is within it.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        libc::sched_getaffinity(0, size_of_val(&set), &mut set);
        (0..MAX_CPUS).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    }
}

/// The first hardware thread of the core that `cpu` belongs to.
fn core_of(cpu: usize) -> usize {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).unwrap_or_default();
    siblings.trim().split([',', '-']).next().and_then(|first| first.parse().ok()).unwrap_or(cpu)
}

/// The cores that this thread may run on.
pub fn allowed_cores() -> CoreMask {
    let mut mask = CoreMask::default();
    allowed_cpus().into_iter().map(core_of).for_each(|core| mask[core / 64] |= 1 << (core % 64));
    mask
}

/// Binds this thread to the core of its `rank`, as a launcher binds a process, if all `ranks` can have one.
pub fn bind_to_own_core(rank: usize, ranks: usize) {
    let mut cores = BTreeMap::<_, Vec<_>>::new();
    allowed_cpus().into_iter().for_each(|cpu| cores.entry(core_of(cpu)).or_default().push(cpu));
    let Some(cpus) = cores.values().nth(rank).filter(|_| ranks <= cores.len()) else { return };
    // SAFETY: zero bits are an empty set, the numbers came from such a set, and the kernel reads no
    // more than its size.
    unsafe {
        let mut set: libc::cpu_set_t = mem::zeroed();
        cpus.iter().for_each(|&cpu| libc::CPU_SET(cpu, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

/// A container's CPU quota in cores, if it is less than this thread could use.
pub fn cpu_quota() -> Option<usize> {
    thread::available_parallelism().ok().map(usize::from).filter(|&n| n < allowed_cpus().len())
}

/// Some number of a node's ranks and the fewer cores that they are confined to, if there are such.
pub fn oversubscription(masks: &[CoreMask], quota: Option<usize>) -> Option<[usize; 2]> {
    let unite = |a: CoreMask, b: &CoreMask| std::array::from_fn(|word| a[word] | b[word]);
    let all = masks.iter().fold(CoreMask::default(), unite);
    [&all].into_iter().chain(masks).find_map(|&set| {
        let ranks = masks.iter().filter(|mask| unite(set, mask) == set).count();
        let cores = set.iter().map(|word| word.count_ones() as usize).sum::<usize>();
        let cores = cores.min(quota.unwrap_or(cores));
        (1..ranks).contains(&cores).then_some([ranks, cores])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_are_bound_only_if_each_can_have_a_core() {
        let count = |mask: &CoreMask| mask.iter().map(|word| word.count_ones() as usize).sum();
        let bound = |rank, ranks| {
            let bind = move || (bind_to_own_core(rank, ranks), allowed_cores()).1;
            thread::spawn(bind).join().unwrap()
        };
        let cores: usize = count(&allowed_cores());
        let masks = Vec::from_iter((0..cores).map(|rank| bound(rank, cores)));
        assert!(masks.iter().all(|mask| count(mask) == 1));
        assert_eq!(oversubscription(&masks, None), None);
        assert_eq!(bound(0, cores + 1), allowed_cores());
    }

    #[test]
    fn ranks_are_oversubscribed_if_any_of_them_outnumber_their_cores() {
        for (masks, quota, expected) in [
            (&[0b01, 0b10][..], None, None),
            (&[0b11, 0b11], None, None),
            (&[0b11, 0b11], Some(1), Some([2, 1])),
            (&[0b11, 0b11, 0b11], None, Some([3, 2])),
            (&[0b01, 0b10, 0b01], None, Some([3, 2])),
            (&[0b0001, 0b0001, 0b1110], None, Some([2, 1])),
            (&[0, 0], None, None),
        ] {
            let widen = |&bits| std::array::from_fn(|word| if word == 1 { bits } else { 0 });
            let wide: Vec<CoreMask> = masks.iter().map(widen).collect();
            assert_eq!(oversubscription(&wide, quota), expected, "{masks:?}");
        }
    }
}
