//! Starting a launcher, and reading what it prints, under a deadline.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

pub const LAUNCHER: &str = env!("CARGO_BIN_EXE_allcomm-run");

/// The longest wait for a line. Every rank that should be ended sleeps for longer.
const DEADLINE: Duration = Duration::from_secs(30);

/// A script that says when it has started, and then waits to be ended.
pub const SLEEPS: &str = "echo ready; exec sleep 100";

/// A launcher with these `options`, whose ranks run a shell `script`.
pub fn launcher(options: &str, script: &str) -> Command {
    let mut command = Command::new(LAUNCHER);
    command.args(options.split_whitespace()).args(["sh", "-c", script]);
    command
}

/// A launcher that is running in a process group of its own.
pub struct Launch {
    child: Child,
    /// Both streams come through one pipe, which closes only when every process of the job has gone.
    lines: Receiver<String>,
}

/// How a launcher has ended.
#[derive(Debug)]
pub struct Ended {
    /// It has none if it was killed.
    pub status: Option<i32>,
    /// The lines that had not been read before.
    pub lines: Vec<String>,
}

impl Launch {
    pub fn start(command: &mut Command) -> Self {
        let (reader, writer) = io::pipe().unwrap();
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let restore_signals = || {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                // SAFETY: the default action runs no code of ours.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: `signal` is async-signal-safe. The tests may have been started with those ignored.
        let child = unsafe { command.pre_exec(restore_signals) }.process_group(0).spawn().unwrap();
        // The command would otherwise keep the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            BufReader::new(reader).lines().try_for_each(|line| sender.send(line.unwrap()))
        });
        Self { child, lines }
    }

    #[track_caller]
    pub fn line(&self) -> String {
        self.lines.recv_timeout(DEADLINE).expect("a line should come")
    }

    /// Reads a line from each of so many `ranks`, which must be the `expected` one.
    #[track_caller]
    pub fn expect(&self, ranks: usize, expected: &str) {
        for _ in 0..ranks {
            assert_eq!(self.line().trim(), expected);
        }
    }

    pub fn write(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        let mut lines = Vec::new();
        loop {
            match self.lines.recv_timeout(DEADLINE) {
                Ok(line) => lines.push(line),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => panic!("the job has not ended: {lines:?}"),
            }
        }
        Ended { status: self.child.wait().unwrap().code(), lines }
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.signal_group(Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

impl Ended {
    /// Checks the exit `status`, and that the last line has this `text` in it.
    #[track_caller]
    pub fn assert_says(&self, status: i32, text: &str) {
        let has_text = self.lines.last().is_some_and(|line| line.contains(text));
        assert!(self.status == Some(status) && has_text, "expected {status}, {text:?}: {self:?}");
    }

    /// Checks the exit `status`, and that these are all the `lines`, once sorted.
    #[track_caller]
    pub fn assert_prints(mut self, status: i32, lines: &[&str]) {
        self.lines.sort();
        assert_eq!(self.lines, lines);
        assert_eq!(self.status, Some(status));
    }
}

/// Runs a launcher to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Ended {
    Launch::start(command).finish()
}
