//! Copying the ranks' output, with its rank in front of each line.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::mpsc::Sender;
use std::thread;

use allcomm_types::lock;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::stdio;

use crate::event::{Cause, Event};

/// A longer line is broken, so that output with no newlines can't fill the memory.
const LONGEST_LINE: u64 = 1 << 20;

/// The stack of a pipe's thread, of which each rank has two.
const STACK_BYTES: usize = 128 << 10;

/// It is held while lines are written. Both streams often lead to one pipe, which would mix long writes.
static WRITING: Mutex<()> = Mutex::new(());

/// Where a pipe's lines go.
#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    fn write_all(self, mut lines: &[u8]) -> io::Result<()> {
        let _writing = lock(&WRITING);
        let output = match self {
            Self::Stdout => stdio::stdout(),
            Self::Stderr => stdio::stderr(),
        };
        while !lines.is_empty() {
            match rustix::io::write(output, lines) {
                Ok(written) => lines = &lines[written..],
                // Another program that shares the output may have made it non-blocking.
                Err(Errno::AGAIN) => {
                    retry_on_intr(|| poll(&mut [PollFd::new(&output, PollFlags::OUT)], None))?;
                }
                Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

/// Starts to copy a rank's `pipe` to a `stream`, and sends an event when that has ended.
pub(crate) fn start(
    label: String,
    pipe: OwnedFd,
    stream: Stream,
    events: Sender<Event>,
) -> io::Result<()> {
    let work = move || {
        let pipe = File::from(pipe);
        // If the stream has been closed, the pipe is closed too, and so the rank learns of it as it would with no labels.
        if let Err(error) = copy(&label, &pipe, stream)
            && error.kind() != io::ErrorKind::BrokenPipe
        {
            let cause = Cause::error(format!("could not write the ranks' output: {error}"));
            let _ = events.send(Event::End(cause));
        }
        let _ = events.send(Event::OutputEnded);
    };
    thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map(drop)
}

fn copy(label: &str, pipe: &File, stream: Stream) -> io::Result<()> {
    let mut pipe = BufReader::new(pipe);
    let mut lines = Vec::new();
    loop {
        lines.extend(label.as_bytes());
        if pipe.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut lines)? == 0 {
            return Ok(());
        }
        if !lines.ends_with(b"\n") {
            lines.push(b'\n');
        }
        // Lines that have come together are written together, which keeps most tracebacks in one piece.
        if !pipe.buffer().contains(&b'\n') {
            stream.write_all(&lines)?;
            lines.clear();
        }
    }
}
