//! Whether another process of the node has died.
//!
//! The process is looked up by its pid. That costs no descriptor, and a forked child can't stand in for its parent, as it
//! would by inheriting a lock.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// A process, told apart from later ones with its pid. All zeros stands for one that can't be named.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Process {
    pid_namespace: u64,
    pid: i32,
    /// When it started, in clock ticks since the machine did.
    started: u64,
}

/// What `/proc/PID/stat` says of a process.
struct Stat {
    pid: i32,
    is_zombie: bool,
    started: u64,
}

/// Reads the [`Stat`] of the process with that folder in `/proc`.
fn stat(process: &str) -> Option<Stat> {
    // These count from the field after the process's name.
    const STATE: usize = 0;
    const THREADS: usize = 17;
    const START_TIME: usize = 19;

    let text = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    // The name is in brackets, and may itself hold spaces and brackets.
    let (pid, _) = text.split_once(' ')?;
    let (_, after_name) = text.rsplit_once(") ")?;
    let fields: Vec<_> = after_name.split(' ').collect();
    let threads: u64 = fields.get(THREADS)?.parse().ok()?;
    Some(Stat {
        pid: pid.parse().ok()?,
        // A process whose first thread has ended is shown as a zombie too.
        is_zombie: fields[STATE] == "Z" && threads <= 1,
        started: fields.get(START_TIME)?.parse().ok()?,
    })
}

impl Process {
    /// This process.
    pub fn this() -> Self {
        Self::look_up_this().unwrap_or_default()
    }

    fn look_up_this() -> Option<Self> {
        let Stat { pid, started, .. } = stat("self")?;
        // `/proc` may be that of another pid namespace.
        if pid as u32 != std::process::id() {
            return None;
        }
        let pid_namespace = fs::metadata("/proc/self/ns/pid").ok()?.ino();
        Some(Self { pid_namespace, pid, started })
    }

    /// Whether this process can tell that `other` is dead.
    pub fn outlives(self, other: Self) -> bool {
        if self.pid_namespace != other.pid_namespace {
            return false;
        }
        let Some(pid) = Pid::from_raw(other.pid) else { return false };
        match stat(&other.pid.to_string()) {
            Some(stat) => stat.is_zombie || stat.started != other.started,
            // `/proc` may hide a process that lives.
            None => test_kill_process(pid) == Err(Errno::SRCH),
        }
    }
}

#[test]
fn a_process_is_dead_from_its_end_whether_or_not_it_is_reaped() {
    let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
    let this = Process::this();
    let Stat { pid, started, .. } = stat(&child.id().to_string()).unwrap();
    let other = Process { pid, started, ..this };
    assert!(!this.outlives(this) && !this.outlives(other) && !this.outlives(Process::default()));
    assert!(this.outlives(Process { started: started + 1, ..other }), "its pid was reused");
    child.kill().unwrap();
    let is_dead = |_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        this.outlives(other)
    };
    assert!((0..10_000).any(is_dead));
    child.wait().unwrap();
    assert!(this.outlives(other) && !this.outlives(Process { pid_namespace: 1, ..other }));
}
