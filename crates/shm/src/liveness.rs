//! Whether another process of the node has died.
//!
//! It is asked by name, so it costs no descriptor, and a forked child can't stand in for its parent
//! as it would by inheriting a lock.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// A process, told apart from later ones with its pid. All zeros stands for one that can't be named.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Process {
    pid_namespace: u64,
    pid: i32,
    started: u64,
}

struct Stat {
    pid: i32,
    is_zombie: bool,
    started: u64,
}

fn stat(process: &str) -> Option<Stat> {
    let text = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    // The second field is a name in brackets, which may itself hold spaces and brackets.
    let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
    let state = *fields.first()?;
    let threads = *fields.get(17)?;
    let started = fields.get(19)?;
    Some(Stat {
        pid: text.split(' ').next()?.parse().ok()?,
        // A process whose first thread has ended is shown as a zombie too.
        is_zombie: state == "Z" && matches!(threads, "0" | "1"),
        started: started.parse().ok()?,
    })
}

impl Process {
    pub fn this() -> Self {
        let find = || {
            // `/proc` may be that of another pid namespace.
            let Stat { pid, started, .. } =
                stat("self").filter(|stat| stat.pid as u32 == std::process::id())?;
            let pid_namespace = fs::metadata("/proc/self/ns/pid").ok()?.ino();
            Some(Self { pid_namespace, pid, started })
        };
        find().unwrap_or_default()
    }

    /// Whether this process can tell that `other` is dead.
    pub fn outlives(self, other: Self) -> bool {
        let Some(pid) =
            Pid::from_raw(other.pid).filter(|_| self.pid_namespace == other.pid_namespace)
        else {
            return false;
        };
        match stat(&other.pid.to_string()) {
            Some(stat) => stat.is_zombie || stat.started != other.started,
            // `/proc` may hide it.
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
