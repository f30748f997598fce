//! Writes the timeline of all ranks to one file, in the JSON trace format that Perfetto opens.
//!
//! Each rank adds its events as it ends, under a lock on the file. That needs no other rank, so a job
//! that fails still leaves what it can. Nodes that share no file system each get a file of their own, and
//! so does each rank on a file system that has no locks.

use std::fmt::Write;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use allcomm_types::trace::{Interval, Recorder};
use allcomm_types::{Error, Result};

use super::output::warn;

/// What closes the list of events. Each rank writes over it, and then writes it again.
const END: &str = "\n]\n";

#[derive(Debug)]
pub(crate) struct Timeline {
    path: PathBuf,
    /// The moment at which this rank opened the timeline.
    opened: Instant,
    /// How many microseconds that is after the start of the job's timeline.
    offset: f64,
}

/// The wall clock in nanoseconds, which is what relates one node's events to another's.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

fn open(path: &Path, empties: bool) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(empties).open(path)
}

impl Timeline {
    /// Checks that the file can be written. One rank of each node `empties` it.
    pub fn new(path: &Path, origin: u64, empties: bool) -> Result<Self> {
        let failed =
            |error| Error::io(&format!("opening {} (ALLCOMM_TRACE)", path.display()), error);
        let path = open(path, empties).and_then(|_| std::path::absolute(path)).map_err(failed)?;
        let offset = (now() as i64 - origin as i64) as f64 / 1e3;
        Ok(Self { path, opened: Instant::now(), offset })
    }

    /// Adds the events of `rank`.
    pub fn finish(&self, rank: usize, recorder: &Recorder) -> Result<()> {
        let written = self.append(rank, &self.render(rank, recorder), File::lock);
        let doing = format!("writing {} (ALLCOMM_TRACE)", self.path.display());
        written.map_err(|error| Error::io(&doing, error))
    }

    fn render(&self, rank: usize, recorder: &Recorder) -> String {
        let recorded = recorder.take_recording();
        let dropped = recorded.dropped;
        let micros = |time: Duration| time.as_secs_f64() * 1e6;
        let note =
            if dropped == 0 { String::new() } else { format!(", after {dropped} dropped events") };
        // Perfetto takes process 0 and thread 0 for the kernel's idle task.
        let pid = rank + 1;
        let mut text = format!(
            r#"{{"ph":"M","name":"process_name","pid":{pid},"args":{{"name":"rank {rank}{note}"}}}}"#
        );
        for Interval { name, thread, start, duration } in recorded.events {
            let at = self.offset + micros(start - self.opened);
            let duration = micros(duration);
            let tid = thread + 1;
            let place = format_args!(r#""pid":{pid},"tid":{tid},"ts":{at:.3},"dur":{duration:.3}"#);
            let _ = write!(text, ",\n{{\"ph\":\"X\",\"name\":\"{name}\",{place}}}");
        }
        text
    }

    fn append(&self, rank: usize, text: &str, lock: fn(&File) -> io::Result<()>) -> io::Result<()> {
        let mut file = open(&self.path, false)?;
        if let Err(error) = lock(&file) {
            let mut own = self.path.clone().into_os_string();
            own.push(format!(".{rank}"));
            file = open(own.as_ref(), true)?;
            warn(&format!(
                "ALLCOMM_TRACE can't be locked ({error}), so rank {rank} writes {}",
                own.display()
            ));
        }
        let at = file.metadata()?.len().saturating_sub(END.len() as u64);
        let opening = if at == 0 { '[' } else { ',' };
        file.write_all_at(format!("{opening}\n{text}{END}").as_bytes(), at)
    }
}

#[test]
fn a_rank_that_is_refused_the_lock_writes_a_file_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let timeline = Timeline::new(&folder.path().join("t.json"), now(), true).unwrap();
    timeline.append(0, "0", File::lock).unwrap();
    timeline.append(1, "1", File::lock).unwrap();
    timeline.append(2, "2", |_| Err(io::ErrorKind::Unsupported.into())).unwrap();
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!([read("t.json"), read("t.json.2")], ["[\n0,\n1\n]\n", "[\n2\n]\n"]);
}
