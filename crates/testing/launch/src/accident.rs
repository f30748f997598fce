//! What can befall a host in the middle of a job.
//!
//! Each accident is a script that takes a host's number, so that a rank in any language can cause it:
//! `$LAUNCH_HOSTS/cut 1`. MPI's launchers don't pass that variable to other hosts.

use std::env;
use std::path::Path;
use std::process::Command;

/// The variable that names the folder of the scripts.
pub(crate) const FOLDER: &str = "LAUNCH_HOSTS";

/// Something that a rank can do to one of its job's [hosts](crate::Job::hosts), its own included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accident {
    /// The packets of the host's `eth0` vanish, both ways. The interface stays up, and no RST or ICMP says so.
    Cut,
    /// Its packets get through again.
    Heal,
    /// All of its processes get SIGKILL, the launcher too. Its kernel closes their connections, unless the link is cut.
    Kill,
}

impl Accident {
    pub(crate) const ALL: [Self; 3] = [Self::Cut, Self::Heal, Self::Kill];

    /// Makes it happen to the `host` with that number, and returns once it has.
    #[track_caller]
    pub fn befall(self, host: usize) {
        let folder = env::var_os(FOLDER).expect("only a job on hosts can have an accident");
        let script = Path::new(&folder).join(self.name());
        let status = Command::new(script).arg(host.to_string()).status();
        assert!(status.as_ref().is_ok_and(|status| status.success()), "{self:?}: {status:?}");
    }

    /// The name of its script.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Cut => "cut",
            Self::Heal => "heal",
            Self::Kill => "kill",
        }
    }

    /// Its script, for the namespaces whose names begin with `prefix`.
    pub(crate) fn script(self, prefix: &str) -> String {
        let command = match self {
            Self::Cut => format!("ip -n {prefix}-switch link set port0-$1 nomaster"),
            Self::Heal => format!("ip -n {prefix}-switch link set port0-$1 master bridge0"),
            // The script first leaves the host, so as to be no victim. All are stopped before any is killed, so that
            // none can report another's end.
            Self::Kill => format!(
                "ip netns exec {prefix}-switch sh -c 'ids=$(ip netns pids $0) && \
                 {{ kill -STOP $ids; kill -KILL $ids; true; }} 2>/dev/null' {prefix}-host$1"
            ),
        };
        format!("#!/bin/sh\nPATH=$PATH:/usr/sbin:/sbin\nexec {command}\n")
    }
}
