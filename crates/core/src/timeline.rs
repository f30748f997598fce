//! Writes the timeline of all ranks to one file, in the JSON trace format that Perfetto opens.
//!
//! Each process adds its events as it ends, under a lock on the file. That needs no other rank, so a job
//! that fails still leaves what it can. Nodes that share no file system each get a file of their own.

use std::fmt::Write;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use allcomm_types::{Error, Result, trace};

use crate::link::lock;
use crate::mpi::runtime;

struct Timeline {
    file: File,
    /// A moment, and how many microseconds it is after the start of the job's timeline.
    anchor: (Instant, f64),
}

static TIMELINE: Mutex<Option<Timeline>> = Mutex::new(None);

const END: &str = "\n]\n";

/// The wall clock in nanoseconds, which is what relates one node's events to another's.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

/// Starts recording, unless this process already is. One rank of each node `empties` the file.
pub(crate) fn start(path: &Path, origin: u64, empties: bool) -> Result<()> {
    let mut timeline = lock(&TIMELINE);
    if timeline.is_none() {
        let file = OpenOptions::new().write(true).create(true).truncate(empties).open(path);
        let doing = || format!("opening {} (ALLCOMM_TRACE)", path.display());
        let anchor = (Instant::now(), (now() as i64 - origin as i64) as f64 / 1e3);
        *timeline =
            Some(Timeline { file: file.map_err(|error| Error::io(&doing(), error))?, anchor });
        trace::start_recording();
    }
    Ok(())
}

/// Adds this process's events, once.
pub(crate) fn finish(rank: usize) {
    let timeline = lock(&TIMELINE).take();
    if let Some(Err(error)) = timeline.map(|timeline| timeline.append(rank)) {
        runtime::warn(&format!("rank {rank} can't write to ALLCOMM_TRACE: {error}"));
    }
}

impl Timeline {
    fn append(self, rank: usize) -> io::Result<()> {
        let (events, dropped) = trace::take_timeline();
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let note =
            if dropped == 0 { String::new() } else { format!(", after {dropped} dropped events") };
        let mut text = format!(
            r#"{{"ph":"M","name":"process_name","pid":{rank},"args":{{"name":"rank {rank}{note}"}}}}"#
        );
        for trace::Event { name, thread, start, duration } in events {
            let (at, duration) = (self.anchor.1 + micros(start - self.anchor.0), micros(duration));
            let place =
                format_args!(r#""pid":{rank},"tid":{thread},"ts":{at:.3},"dur":{duration:.3}"#);
            let _ = write!(text, ",\n{{\"ph\":\"X\",\"name\":\"{name}\",{place}}}");
        }
        self.file.lock()?;
        let at = self.file.metadata()?.len().saturating_sub(END.len() as u64);
        let opening = if at == 0 { '[' } else { ',' };
        self.file.write_all_at(format!("{opening}\n{text}{END}").as_bytes(), at)
    }
}
