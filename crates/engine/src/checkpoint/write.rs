//! Writing a field to a file.
//!
//! Rank 0 makes the partial file, all ranks fill and flush it, and rank 0 adds the header and renames it. With the header last, NumPy
//! won't take a leftover for an array.

use std::ffi::c_uint;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use allcomm_net::random_bytes;
use allcomm_types::{Error, ErrorKind, Layout, Order, Result, zeroed_vec};
use rustix::process::{Resource, getrlimit};

use super::field::Field;
use super::files::failed;
use super::npy::Description;
use super::replacement::{Replacement, Target};
use super::slabs::Slabs;
use crate::engine::calls::Engine;
use crate::model::call::Call;
use crate::model::outcome::Outcome;
use crate::redistribution::ways::Direction;

/// Collective. Stores the `field` at `path`.
///
/// # Safety
/// The ranks have agreed on `call`, and the field's array can be read.
pub(crate) unsafe fn run(
    engine: &mut Engine,
    call: &Call,
    path: &Path,
    field: &Field,
) -> Outcome<()> {
    let rank = engine.comm().rank;
    let cell_size = field.cell.size();
    // In the other order a cell's scalars would lie far apart.
    let order = if field.cell.shape.is_empty() { field.whole.order() } else { field.cell.order };
    let layout = Layout::new(field.whole.shape(), order);
    let slabs = Slabs::new(&layout, cell_size, engine.comm().size());

    let Draft { target, header, len } =
        engine.refuse_if_any_failed(Draft::new(path, field, order))?;
    let mut buffer = engine.refuse_if_any_failed(zeroed_vec::<u8>(slabs.capacity * cell_size))?;
    let token = engine.team().broadcast(u64::from_ne_bytes(random_bytes()), 0)?;
    let begin = || {
        let replacement = Replacement::begin(&target, token)?;
        // Writes that extend a file take a lock on its length.
        replacement.file.set_len(len).map_err(failed("writing", path))?;
        Ok(replacement)
    };
    let replacement = engine.refuse_if_any_failed((rank == 0).then(begin).transpose())?;
    let mut sink = engine.refuse_if_any_failed(Sink::open(&target.partial(token), path))?;

    for slab in slabs.of_rank(rank) {
        let buffer = &mut buffer[..slab.len * cell_size];
        // SAFETY: the ranks have agreed, and the caller lets us read the array.
        unsafe { field.trade(engine, call, Direction::Forward, &slab, buffer) }?;
        let written = sink.write(buffer, (header.len() + slab.first * cell_size) as u64);
        engine.refuse_if_any_failed(written.map_err(failed("writing", path)))?;
    }
    engine.refuse_if_any_failed(sink.flush_and_close().map_err(failed("flushing", path)))?;

    let commit = |replacement: Replacement| {
        replacement.file.write_all_at(&header, 0).map_err(failed("writing", path))?;
        replacement.commit()
    };
    engine.refuse_if_any_failed(replacement.map_or(Ok(()), commit))?;
    engine.count_as(field.owned_bytes());
    Ok(())
}

/// What each rank works out before any file is made.
struct Draft {
    target: Target,
    header: Vec<u8>,
    /// The bytes of the whole file.
    len: u64,
}

impl Draft {
    fn new(path: &Path, field: &Field, order: Order) -> Result<Self> {
        let header = Description::of(field)?.header(order)?;
        let len = (header.len() + field.whole.len() * field.cell.size()) as u64;
        // A write past this limit would kill the process with `SIGXFSZ`.
        if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| len > limit) {
            let message = format!(
                "{} would have {len} bytes, but `ulimit -f` allows {limit}",
                path.display()
            );
            return Err(Error::new(ErrorKind::Io, message));
        }
        Ok(Self { target: Target::find(path)?, header, len })
    }
}

/// One rank's handle on the partial file.
///
/// It sends each slab on its way to the disk at once, and waits for the one before. So the disk works during the next round, and
/// the last flush has only one slab and the disk's own cache left to wait for.
struct Sink {
    file: File,
    /// The bytes of the file that the last slab has filled.
    last: Range<u64>,
}

impl Sink {
    /// Opens the `partial` file for the program's `path`.
    fn open(partial: &Path, path: &Path) -> Result<Self> {
        match File::options().write(true).open(partial) {
            Ok(file) => Ok(Self { file, last: 0..0 }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let message = format!(
                    "this rank can't see the file that rank 0 has made beside {}; all ranks must see one file system there, and \
                     for a relative path be in one folder",
                    path.display()
                );
                Err(Error::new(ErrorKind::Io, message))
            }
            Err(error) => Err(failed("writing", path)(error)),
        }
    }

    fn write(&mut self, bytes: &[u8], at: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, at)?;
        let before = std::mem::replace(&mut self.last, at..at + bytes.len() as u64);
        self.write_out(&self.last, libc::SYNC_FILE_RANGE_WRITE)?;
        self.write_out(&before, libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER)
    }

    fn write_out(&self, bytes: &Range<u64>, flags: c_uint) -> io::Result<()> {
        // To the kernel, a length of 0 means the rest of the file.
        if bytes.is_empty() {
            return Ok(());
        }
        let len = bytes.end - bytes.start;
        // SAFETY: the call takes no address, and the descriptor is open.
        if unsafe {
            libc::sync_file_range(self.file.as_raw_fd(), bytes.start as _, len as _, flags)
        } == 0
        {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            // Where the call is lacking or forbidden, the last flush does all the work.
            Some(
                libc::ENOSYS
                | libc::EOPNOTSUPP
                | libc::EINVAL
                | libc::ESPIPE
                | libc::EPERM
                | libc::EINTR,
            ) => Ok(()),
            // The kernel reports a failed write only once, so the last flush would miss it.
            _ => Err(error),
        }
    }

    fn flush_and_close(self) -> io::Result<()> {
        self.file.sync_data()
    }
}
