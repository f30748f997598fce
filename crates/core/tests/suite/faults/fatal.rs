//! The driver for faults that end a communicator or a job, each in a launch of its own.
//!
//! An assertion in a rank would pass for the failure that the job is expected to end in. So the
//! ranks only print what they see, and the parent judges.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{fs, thread};

use allcomm::{Config, Error, ErrorKind};
use allcomm_launch::{Job, Outcome, Starter};

use super::stage::{Effect, LENGTHS, Rank, Stage, UNTOUCHED};
use crate::common::parents_folder;

/// A fault of one rank, and what it must lead to.
#[derive(Clone, Copy)]
pub struct Fault {
    /// The rank at fault, or the last if there are fewer.
    pub culprit: usize,
    /// What the culprit does after three good calls. Returning ends `main` with 0.
    pub act: fn(Rank),
    /// What the other ranks do meanwhile.
    pub others: fn(Rank),
    pub env: &'static [(&'static str, &'static str)],
    pub unchecked: bool,
    /// The program starts and finalizes MPI itself, through the `mpi` crate.
    pub owns_mpi: bool,
    /// Each rank runs under a script that outlives it, so that the launcher misses its end.
    pub hidden: bool,
    /// Every other rank's [`call`] fails with one of these, blaming the culprit.
    pub kinds: &'static [ErrorKind],
    /// What the job says, with `#` for the culprit.
    pub words: &'static [&'static str],
    pub succeeds: bool,
    /// Seconds from the fault to the end of the job's last process.
    pub ends_within: f64,
}

/// The defaults of a fault.
pub const FAULT: Fault = Fault {
    culprit: 1,
    act: drop,
    others: call,
    env: &[],
    unchecked: false,
    owns_mpi: false,
    hidden: false,
    kinds: &[],
    words: &[],
    succeeds: false,
    ends_within: 15.0,
};

/// A wrapper that outlives a rank that fails, so that the launcher misses the rank's end.
const OUTLIVING_SCRIPT: &[&str] = &["sh", "-c", r#""$@" || exec sleep 300"#, "sh"];

/// Such a wrapper for our own launcher, which learns that a job has failed only from a rank's exit. It hides only SIGKILL.
const HIDING_A_KILL: &[&str] =
    &["sh", "-c", r#""$@"; status=$?; [ $status = 137 ] && exec sleep 300; exit $status"#, "sh"];

/// How soon the cause must arrive, with many jobs on two cores.
const AT_ONCE: Duration = Duration::from_secs(3);

/// The wrapper that hides a rank's death from this `starter`.
pub fn outliving_script(starter: Starter) -> &'static [&'static str] {
    if starter == Starter::Mpirun { OUTLIVING_SCRIPT } else { HIDING_A_KILL }
}

/// Makes a call that should fail, and reports it. The error goes no further.
pub fn call(rank: Rank) {
    let me = rank.world.rank();
    let start = Instant::now();
    let Effect { result, value } = rank.make(rank.stage.call(LENGTHS[1]));
    let Err(error) = result else { return say(&format!("rank {me} got a result")) };
    if error.kind() != ErrorKind::Timeout && start.elapsed() > AT_ONCE {
        return say(&format!("rank {me} heard only after {:?}", start.elapsed()));
    }
    let kind = error.kind();
    let is_the_end =
        |later: Error| later.kind() == kind && later.to_string().contains("no longer works");
    let ended = rank.world.barrier().is_err_and(is_the_end);
    let blamed = error.ranks();
    let untouched = value == Some(UNTOUCHED);
    say(&format!("rank {me} got {kind:?} {blamed:?} untouched={untouched} ended={ended}: {error}"));
}

/// Stays away from the library for longer than any job's deadline.
pub fn compute<T>(_held: T) {
    thread::sleep(Duration::from_secs(300));
}

/// Writes a line in one piece.
pub fn say(line: &str) {
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).unwrap();
}

impl Fault {
    pub fn check(self, stages: &[Stage]) {
        for &stage in stages {
            let fault = Self { culprit: self.culprit.min(stage.ranks() - 1), ..self };
            let mut job = fault.job(stage);
            let temporary = parents_folder();
            if let Some(folder) = &temporary {
                job = job.env("TMPDIR", folder.path());
            }
            // Open MPI's own files go elsewhere, because it leaves them behind when it is killed.
            let for_mpi = parents_folder();
            if let Some(folder) = &for_mpi {
                job = job.env("OMPI_MCA_btl_vader_backing_directory", folder.path());
                job = job.env("OMPI_MCA_btl_sm_backing_directory", folder.path());
            }
            job.test_outcome(
                || fault.play(stage),
                |outcome| {
                    fault.judge(stage, outcome);
                    nothing_is_left(outcome, temporary.as_ref().unwrap().path());
                },
            );
        }
    }

    fn job(self, stage: Stage) -> Job {
        // Finalizing MPI uses up most of a shortened time to end, so no other job may slow it.
        let is_pressed = self.owns_mpi && self.ends_within < FAULT.ends_within;
        let mut job = if is_pressed { stage.job() } else { stage.job().mostly_idle() };
        for (name, value) in self.env {
            job = job.env(name, value);
        }
        if self.hidden {
            job = job.wrap(outliving_script(stage.starter));
        }
        // Setting Open MPI's `odls_base_sigkill_timeout` to 0 would save a second or two. But version
        // 4.1's launcher then hangs now and then, if a rank fails while another is in `MPI_Finalize`.
        job
    }

    fn play(self, stage: Stage) {
        let _universe = if self.owns_mpi { Some(mpi::initialize().unwrap()) } else { None };
        // Libraries load and ranks fall into step, before a short timeout applies.
        stage.join(Config::new().timeout(None).warn_after(None)).unwrap().works();
        let mut config = Config::new();
        if self.unchecked {
            // SAFETY: without the check the ranks' calls must match. A fault only leaves one out.
            config = unsafe { config.unchecked() };
        }
        let rank = stage.join(config).unwrap();
        rank.works();
        for file in files_in_dev_shm() {
            say(&format!("uses {file}"));
        }
        if rank.world.rank() == self.culprit {
            say(&format!("fault at {}", now()));
            (self.act)(rank);
        } else {
            (self.others)(rank);
        }
    }

    fn judge(self, stage: Stage, outcome: &Outcome) {
        let output = outcome.output();
        let culprit = self.culprit;
        let began = after("fault at ", &output).next().expect("the job never got to the fault");
        let took = now() - began.parse::<f64>().unwrap();
        assert!(took < self.ends_within, "the job ended {took:.1} s after the fault");
        assert_eq!(outcome.status.success(), self.succeeds, "{}", outcome.status);
        // An MPI's own UCX may warn of stray sends, which a job that ends in its error doesn't drain.
        if self.succeeds && stage.starter != Starter::Mpirun {
            outcome.assert_ucx_is_silent();
        }
        for words in self.words {
            outcome.assert_mentions(&words.replace('#', &culprit.to_string()));
        }
        if self.kinds.is_empty() {
            return;
        }
        for rank in (0..stage.ranks()).filter(|&rank| rank != culprit) {
            let line =
                |kind| format!("rank {rank} got {kind:?} [{culprit}] untouched=true ended=true");
            let lines: Vec<_> = self.kinds.iter().map(line).collect();
            assert!(lines.iter().any(|line| output.contains(line)), "none of {lines:?}");
        }
    }
}

/// The seconds since 1970, on which all processes agree.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

/// What follows `label`, in each line that has it.
pub fn after<'a>(label: &'a str, text: &'a str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| line.split_once(label)).map(|(_, rest)| rest)
}

/// The files in `/dev/shm` that this process has mapped or open. Listing the folder would show other jobs' too.
fn files_in_dev_shm() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let open =
        fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fd.path().read_link());
    let lines = maps.lines().map(String::from).chain(open.map(|path| path.display().to_string()));
    lines.filter_map(|line| Some(line[line.find("/dev/shm/")?..].into())).collect()
}

fn nothing_is_left(outcome: &Outcome, temporary: &Path) {
    // Namespace hosts have a `/dev/shm` of their own, so there only the names can be judged.
    let is_left = |file: &&str| file.contains("allcomm") || Path::new(file).exists();
    let used = after("uses ", &outcome.stdout).filter(is_left).map(Path::new);
    let made = fs::read_dir(temporary).unwrap().flatten().map(|entry| entry.path());
    let left: Vec<_> = used.map(Path::to_owned).chain(made).collect();
    assert!(left.is_empty(), "the job left {left:?}");
}
