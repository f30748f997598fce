//! Reading a field from a file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use allcomm_types::{Datatype, Error, ErrorKind, Layout, Result, digest, zeroed_vec};

use super::field::Field;
use super::files::{failed, regular_file};
use super::npy::{Description, Storage};
use super::slabs::{Slab, Slabs};
use crate::engine::calls::Engine;
use crate::model::call::Call;
use crate::model::outcome::{Outcome, Stop};
use crate::redistribution::ways::Direction;

/// Collective. Fills the `field` from the file at `path`.
///
/// # Safety
/// The ranks have agreed on `call`, and the field's array can be written.
pub(crate) unsafe fn run(
    engine: &mut Engine,
    call: &Call,
    path: &Path,
    field: &Field,
) -> Outcome<()> {
    let source = Source::open(path, field);
    let source = source.map_err(|error| error.during(format_args!("reading {}", path.display())));
    let source = engine.refuse_if_any_failed(source)?;
    expect_one_file(engine, path, &source)?;

    let layout = Layout::new(field.whole.shape(), source.storage.order);
    let cell_size = field.cell.size();
    let slabs = Slabs::new(&layout, cell_size, engine.comm().size());
    let mut buffer = engine.refuse_if_any_failed(zeroed_vec::<u8>(slabs.capacity * cell_size))?;
    for slab in slabs.of_rank(engine.comm().rank) {
        let buffer = &mut buffer[..slab.len * cell_size];
        let filled = source.read(&slab, buffer);
        engine.refuse_if_any_failed(
            filled.map_err(failed("the field may be partly filled: reading", path)),
        )?;
        // SAFETY: the ranks have agreed, the caller lets us write the array, and `read` has left only values in the buffer.
        unsafe { field.trade(engine, call, Direction::Backward, &slab, buffer) }?;
    }
    engine.count_as(field.owned_bytes());
    Ok(())
}

/// Collective. Refuses to mix the cells of different files, as each node's own disk might have at one path.
fn expect_one_file(engine: &mut Engine, path: &Path, source: &Source) -> Outcome<()> {
    let versions = engine.gather_from_all(digest((source.storage, source.len, source.modified)))?;
    let Some(other) = versions.iter().position(|&version| version != versions[0]) else {
        return Ok(());
    };
    let message = format!(
        "ranks 0 and {other} see different files at {}, by their times, lengths or headers; all ranks must see one file \
         system there, and nothing may replace the file meanwhile",
        path.display()
    );
    Err(Stop::Refused(Error::new(ErrorKind::Mismatch, message).blaming([other])))
}

/// An open file that is known to hold the whole of a field.
struct Source<'a> {
    field: &'a Field<'a>,
    file: File,
    storage: Storage,
    len: u64,
    modified: SystemTime,
}

impl<'a> Source<'a> {
    fn open(path: &Path, field: &'a Field) -> Result<Self> {
        let description = Description::of(field)?;
        regular_file(path)?;
        let file = File::open(path)?;
        let storage = description.find_in(&file)?;
        let metadata = file.metadata()?;
        let len = metadata.len();
        let needed = storage.start + (field.whole.len() * field.cell.size()) as u64;
        // Like NumPy, this ignores whatever follows the array.
        if len < needed {
            let message = format!(
                "the file is cut short: it has {len} bytes, and its header calls for {needed}"
            );
            return Err(Error::new(ErrorKind::Io, message));
        }
        Ok(Self { field, file, storage, len, modified: metadata.modified()? })
    }

    /// Fills `cells` with those of a `slab`, as values of the field's type.
    fn read(&self, slab: &Slab, cells: &mut [u8]) -> io::Result<()> {
        let cell = self.field.cell;
        if self.storage.order != cell.order && cell.scalars() > 1 {
            self.read_by_planes(slab, cells)?;
        } else {
            self.file
                .read_exact_at(cells, self.storage.start + (slab.first * cell.size()) as u64)?;
        }
        if self.storage.is_swapped {
            swap_bytes(cells, cell.scalar);
        }
        // SAFETY: the slice has so many scalars.
        unsafe { cell.scalar.repair(cells.as_mut_ptr(), cells.len() / cell.scalar.size()) };
        Ok(())
    }

    /// In the other order a cell's axes are the slowest. So the file is a series of *planes*, each with one scalar of every cell.
    fn read_by_planes(&self, slab: &Slab, cells: &mut [u8]) -> io::Result<()> {
        let cell = self.field.cell;
        let size = cell.scalar.size();
        let mut scalars = vec![0; slab.len * size];
        for plane in 0..cell.scalars() {
            let first = plane * self.field.whole.len() + slab.first;
            self.file.read_exact_at(&mut scalars, self.storage.start + (first * size) as u64)?;
            let at = place_in_c_order(plane, &cell.shape) * size;
            for (room, scalar) in
                cells.chunks_exact_mut(cell.size()).zip(scalars.chunks_exact(size))
            {
                room[at..at + size].copy_from_slice(scalar);
            }
        }
        Ok(())
    }
}

/// The place in C order of the element that has this `place` in Fortran order, in an array of that `shape`.
fn place_in_c_order(mut place: usize, shape: &[usize]) -> usize {
    let mut in_c_order = 0;
    for &len in shape {
        in_c_order = in_c_order * len + place % len;
        place /= len;
    }
    in_c_order
}

/// Reverses the bytes of each `scalar`, or of each of its two parts if it is complex.
fn swap_bytes(bytes: &mut [u8], scalar: Datatype) {
    let is_complex = matches!(scalar, Datatype::Number(number) if number.is_complex());
    let size = if is_complex { scalar.size() / 2 } else { scalar.size() };
    for part in bytes.chunks_exact_mut(size) {
        part.reverse();
    }
}
