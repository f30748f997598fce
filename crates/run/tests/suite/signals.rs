//! Signals reach each rank once, and no process outlives its job.

use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use crate::launch::{LAUNCHER, Launch, SLEEPS, launcher, run};

/// A script that prints a line for each such `signal`, and goes on for long enough after the first to see a second.
pub fn counts(signal: &str) -> String {
    format!(
        "trap 'echo got; left=${{left:-8}}' {signal}; echo ready
         until [ \"$left\" = 0 ]; do
             (trap '' {signal}; exec sleep 0.05) & wait
             [ -n \"$left\" ] && left=$((left - 1))
         done; echo saved"
    )
}

#[test]
fn idle_a_signal_arrives_once_whether_it_is_sent_to_the_launcher_or_to_its_group() {
    let signals = [
        ("HUP", Signal::HUP, 129),
        ("INT", Signal::INT, 130),
        ("QUIT", Signal::QUIT, 131),
        ("TERM", Signal::TERM, 143),
        ("USR1", Signal::USR1, 0),
        ("USR2", Signal::USR2, 0),
    ];
    let mut jobs = Vec::new();
    for (name, signal, status) in signals {
        for send in [Launch::signal, Launch::signal_group] {
            // Rank 1 leaves the process group.
            let mut command = launcher("-n 2", r#"[ $RANK = 1 ] && set -- setsid "$@"; exec "$@""#);
            let job = Launch::start(command.args(["sh", "sh", "-c", &counts(name)]));
            job.expect(2, "ready");
            send(&job, signal);
            jobs.push((job, status));
        }
    }
    for (job, status) in jobs {
        job.finish().assert_prints(status, &["got", "got", "saved", "saved"]);
    }
}

#[test]
fn idle_a_program_has_its_time_though_another_rank_and_its_own_wrapper_die() {
    let wrapper = r#"[ $RANK = 1 ] && { echo ready; exec sleep 100; }; sh -c "$0"; echo survived"#;
    // That is longer than the processes of a failed job get.
    let program = format!("{}; sleep 2.5; echo done", counts("TERM"));
    let jobs = [Launch::signal, Launch::signal_group].map(|send| {
        let job = Launch::start(launcher("-n 2", wrapper).arg(&program));
        job.expect(2, "ready");
        send(&job, Signal::TERM);
        job
    });
    for job in jobs {
        job.finish().assert_prints(143, &["done", "got", "saved"]);
    }
}

#[test]
fn idle_a_rank_that_stays_is_killed_after_the_grace_or_a_second_interrupt() {
    let script = "trap 'echo got' INT; echo ready; while true; do sleep 0.05 & wait; done";
    let start = |options| {
        let job = Launch::start(&mut launcher(options, script));
        job.expect(1, "ready");
        job.signal(Signal::INT);
        job.expect(1, "got");
        job
    };
    let patient = start("-n 1 --grace 500ms");
    let hurried = start("-n 1 --grace 1h");
    hurried.signal(Signal::INT);
    hurried.finish().assert_prints(130, &[]);
    patient.finish().assert_says(130, "killing what still runs 500ms after the signal");
}

#[test]
fn idle_under_nohup_a_hang_up_ends_nothing() {
    let mut command = Command::new("nohup");
    command.args([LAUNCHER, "-n", "1", "sh", "-c", "echo ready; read word; echo $word"]);
    let mut job = Launch::start(&mut command);
    job.expect(1, "ready");
    job.signal_group(Signal::HUP);
    thread::sleep(Duration::from_millis(300));
    job.write("alive\n");
    job.finish().assert_prints(0, &["alive"]);
}

#[test]
fn idle_no_process_is_left_however_the_launcher_ends() {
    // The grandchild ignores SIGTERM and leaves the session. It holds the job's pipe until it ends.
    let script = format!(r#"setsid sh -c "trap '' TERM; {SLEEPS}" & read word"#);
    let endings = [(None, Some(0)), (Some(Signal::TERM), Some(143)), (Some(Signal::KILL), None)];
    let jobs = endings.map(|(signal, status)| {
        let mut job = Launch::start(&mut launcher("-n 1", &script));
        job.expect(1, "ready");
        match signal {
            Some(signal) => job.signal(signal),
            None => job.write("\n"),
        }
        (job, status)
    });
    for (job, status) in jobs {
        assert_eq!(job.finish().status, status);
    }
}

#[test]
fn ranks_die_with_a_supervisor_that_is_killed() {
    let ended = run(&mut launcher("-n 1", "kill -9 $PPID; exec sleep 100"));
    ended.assert_says(137, "supervisor got signal 9");
}

#[test]
fn idle_the_launchers_other_children_and_a_ranks_orphans_are_not_ranks() {
    let script = r#"(exit 3) & (sleep 1.2; echo spared) & exec "$@""#;
    let rank = "( (sleep 0.05; exit 4) & ); sleep 0.2";
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh", LAUNCHER, "-n", "2", "sh", "-c", rank]);
    run(&mut command).assert_prints(0, &["spared"]);
}

#[test]
#[ignore = "needs namespaces"]
fn hosts_as_a_containers_first_process_it_reaps_orphans_and_heeds_sigterm() {
    // The outer child is the launcher's own once the shell has become that.
    let script = r#"sleep 0.05 & export CHILD=$!; exec "$@""#;
    let rank = "while [ -e /proc/$CHILD ]; do sleep 0.02; done; kill 1; exec sleep 100";
    let mut command = Command::new("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "sh", "-c", script, "sh", LAUNCHER]);
    run(command.args(["-n", "1", "sh", "-c", rank])).assert_prints(143, &[]);
}
