//! Taking things away from this process, as a batch system or a container would.

use std::{fs, io};

use super::mapped_bytes;

/// A lowered resource limit, which dropping restores.
pub struct Limit {
    resource: libc::__rlimit_resource_t,
    before: libc::rlimit,
}

impl Limit {
    pub fn no_files() -> Self {
        Self::new(libc::RLIMIT_FSIZE, 4096)
    }

    /// Allows files that are large enough for a node's slots, but not for its area.
    pub fn no_large_files() -> Self {
        Self::new(libc::RLIMIT_FSIZE, 6 << 20)
    }

    /// Leaves room for 32 MiB more than the process has mapped.
    pub fn little_memory() -> Self {
        Self::more_memory(32 << 20)
    }

    /// Leaves room for so many more `bytes`, as `ulimit -v` would.
    pub fn more_memory(bytes: u64) -> Self {
        Self::new(libc::RLIMIT_AS, mapped_bytes() + bytes)
    }

    /// Allows no descriptor beyond those that are open.
    pub fn no_descriptors() -> Self {
        let lowest_free = std::os::fd::AsRawFd::as_raw_fd(&fs::File::open("/dev/null").unwrap());
        Self::new(libc::RLIMIT_NOFILE, lowest_free as u64)
    }

    fn new(resource: libc::__rlimit_resource_t, limit: u64) -> Self {
        let mut before = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls get a valid `rlimit`.
        unsafe {
            succeeds(libc::getrlimit(resource, &mut before));
            succeeds(libc::setrlimit(
                resource,
                &libc::rlimit { rlim_cur: limit.min(before.rlim_max), ..before },
            ));
        }
        Self { resource, before }
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        // SAFETY: it gets a valid `rlimit`.
        succeeds(unsafe { libc::setrlimit(self.resource, &self.before) });
    }
}

/// Denies this thread, and those that it starts, every call that reaches into another process.
pub fn forbid_ptrace() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, operand: u32, skip_if_false: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_false,
        k: operand,
    };
    let deny = step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0);
    let calls = [
        libc::SYS_ptrace,
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_pidfd_getfd,
    ];
    // The filter loads the call's number, and compares it with each of those in turn.
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    filter.extend(calls.iter().flat_map(|&call| [step(BPF_JMP | BPF_JEQ, call as u32, 1), deny]));
    filter.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program, and the last call has nothing to read or write.
    unsafe {
        succeeds(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64));
        let mode = u64::from(libc::SECCOMP_MODE_FILTER);
        succeeds(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program));
        let none = std::ptr::null();
        assert_eq!(libc::process_vm_readv(libc::getpid(), none, 0, none, 0, 0), -1);
    }
}

/// Hides this process's descriptors and memory in `/proc` from its user's other processes.
pub fn forbid_inspection() {
    // SAFETY: it only sets a flag of the process.
    succeeds(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0u64) });
}

/// The size of `/dev/shm`, in bytes.
pub fn shm_size() -> u64 {
    // SAFETY: the path is terminated, and the result is plain integers.
    unsafe {
        let mut volume: libc::statvfs = std::mem::zeroed();
        succeeds(libc::statvfs(c"/dev/shm".as_ptr(), &mut volume));
        volume.f_blocks * volume.f_frsize
    }
}

#[track_caller]
fn succeeds(code: i32) {
    assert_eq!(code, 0, "{}", io::Error::last_os_error());
}
