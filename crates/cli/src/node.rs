//! The cores and the memory of the node that this rank runs on.

use std::collections::BTreeMap;
use std::{array, fs, mem, thread};

use allcomm_types::units::Bytes;
use bytemuck::{Pod, Zeroable};

const MAX_CPUS: usize = libc::CPU_SETSIZE as usize;

const WORD_BITS: usize = u64::BITS as usize;

/// A set of cores, with a bit for each at the number of its first hardware thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Cores([u64; MAX_CPUS / WORD_BITS]);

impl Cores {
    fn insert(&mut self, core: usize) {
        self.0[core / WORD_BITS] |= 1 << (core % WORD_BITS);
    }

    fn union(self, other: Self) -> Self {
        Self(array::from_fn(|word| self.0[word] | other.0[word]))
    }

    fn is_subset_of(self, other: Self) -> bool {
        self.union(other) == other
    }

    fn count(self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }
}

/// Some of a node's ranks, and the smaller number of cores to which they are confined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Oversubscription {
    pub ranks: usize,
    pub cores: usize,
}

/// Returns the bytes of memory and swap. What needs more can't run, whatever else the node is doing.
pub fn memory() -> usize {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib_of = |field| {
        let line = text.lines().find_map(|line| line.strip_prefix(field))?;
        line.split_whitespace().next()?.parse::<usize>().ok()
    };
    let Some(memory_kib) = kib_of("MemTotal:") else { return usize::MAX };
    let swap_kib = kib_of("SwapTotal:").unwrap_or(0);
    (memory_kib + swap_kib) * 1024
}

/// Refuses `len` values of `size` bytes on each of this node's `ranks`, if the node can't hold them.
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

fn empty_cpu_set() -> libc::cpu_set_t {
    // SAFETY: the set is an array of integers, in which zero bits mean no CPU.
    unsafe { mem::zeroed() }
}

/// Returns the hardware threads that this thread may run on, or none if the kernel doesn't say.
fn allowed_cpus() -> Vec<usize> {
    let mut set = empty_cpu_set();
    // SAFETY: the kernel writes no more than the size that it is given.
    unsafe { libc::sched_getaffinity(0, size_of_val(&set), &mut set) };
    // SAFETY: a set has room for every number below `MAX_CPUS`.
    (0..MAX_CPUS).filter(|&cpu| unsafe { libc::CPU_ISSET(cpu, &set) }).collect()
}

/// Returns the first hardware thread of the core that `cpu` belongs to.
fn core_of(cpu: usize) -> usize {
    let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
    let siblings = fs::read_to_string(path).unwrap_or_default();
    let first = siblings.trim().split([',', '-']).next().unwrap_or_default();
    first.parse().unwrap_or(cpu)
}

/// Returns the cores that this thread may run on.
pub fn allowed_cores() -> Cores {
    let mut cores = Cores::default();
    for cpu in allowed_cpus() {
        cores.insert(core_of(cpu));
    }
    cores
}

/// Binds this thread to the core of its `rank`, as a launcher binds a process. It does nothing
/// unless each of the `ranks` can have a core.
pub fn bind_to_own_core(rank: usize, ranks: usize) {
    let mut cpus_by_core = BTreeMap::<usize, Vec<usize>>::new();
    for cpu in allowed_cpus() {
        cpus_by_core.entry(core_of(cpu)).or_default().push(cpu);
    }
    if ranks > cpus_by_core.len() {
        return;
    }
    let Some(cpus) = cpus_by_core.values().nth(rank) else { return };
    let mut set = empty_cpu_set();
    for &cpu in cpus {
        // SAFETY: the number came from a set of this size.
        unsafe { libc::CPU_SET(cpu, &mut set) };
    }
    // SAFETY: the kernel reads no more than the size that it is given.
    unsafe { libc::sched_setaffinity(0, size_of_val(&set), &set) };
}

/// Returns a container's CPU quota in cores, if that is less than this thread could use.
pub fn cpu_quota() -> Option<usize> {
    let usable = thread::available_parallelism().ok()?.get();
    if usable < allowed_cpus().len() { Some(usable) } else { None }
}

/// Looks for ranks that outnumber their cores, given the cores that each rank of a node is
/// `allowed`. It tries the cores of all ranks together, and then those of each rank.
pub fn oversubscription(allowed: &[Cores], quota: Option<usize>) -> Option<Oversubscription> {
    let all = allowed.iter().copied().fold(Cores::default(), Cores::union);
    for &set in [all].iter().chain(allowed) {
        let ranks = allowed.iter().filter(|cores| cores.is_subset_of(set)).count();
        let cores = set.count().min(quota.unwrap_or(usize::MAX));
        // A set is empty only if the kernel hasn't said what is allowed.
        if cores > 0 && cores < ranks {
            return Some(Oversubscription { ranks, cores });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores_after_binding(rank: usize, ranks: usize) -> Cores {
        let thread = thread::spawn(move || {
            bind_to_own_core(rank, ranks);
            allowed_cores()
        });
        thread.join().unwrap()
    }

    #[test]
    fn threads_are_bound_only_if_each_can_have_a_core() {
        let ranks = allowed_cores().count();
        let allowed = Vec::from_iter((0..ranks).map(|rank| cores_after_binding(rank, ranks)));
        assert!(allowed.iter().all(|cores| cores.count() == 1));
        assert_eq!(oversubscription(&allowed, None), None);
        assert_eq!(cores_after_binding(0, ranks + 1), allowed_cores());
    }

    #[test]
    fn ranks_are_oversubscribed_if_any_of_them_outnumber_their_cores() {
        let in_second_word = |&bits: &u64| {
            let mut cores = Cores::default();
            cores.0[1] = bits;
            cores
        };
        for (masks, quota, expected) in [
            (&[0b01, 0b10][..], None, None),
            (&[0b11, 0b11], None, None),
            (&[0b11, 0b11], Some(1), Some(Oversubscription { ranks: 2, cores: 1 })),
            (&[0b11, 0b11, 0b11], None, Some(Oversubscription { ranks: 3, cores: 2 })),
            (&[0b01, 0b10, 0b01], None, Some(Oversubscription { ranks: 3, cores: 2 })),
            (&[0b0001, 0b0001, 0b1110], None, Some(Oversubscription { ranks: 2, cores: 1 })),
            (&[0, 0], None, None),
        ] {
            let allowed = Vec::from_iter(masks.iter().map(in_second_word));
            assert_eq!(oversubscription(&allowed, quota), expected, "{masks:?}");
        }
    }
}
