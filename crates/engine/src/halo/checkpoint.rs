//! Writing a field's owned cells to a file and reading them back, wherever the caller's array is.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use allcomm_types::{CellType, Result, digest};

use super::gather::OnHost;
use super::handle::Halo;
use crate::checkpoint::field::Field;
use crate::checkpoint::{read, write};
use crate::engine::calls::Engine;
use crate::model::buffer::{Place, Raw};
use crate::model::call::Call;
use crate::model::collective::Collective;
use crate::model::outcome::Outcome;
use crate::model::packing::Packings;

/// The caller's field, made contiguous and put on the host once for all rounds of a call.
struct Staged<'a> {
    on_host: OnHost<'a>,
    /// Holds the copy of a strided field.
    packings: Packings,
    /// The field itself, or one of those copies.
    contiguous: Raw<'a>,
}

impl Halo {
    /// Stores the owned cells of `field` as a `.npy` file at `path`.
    ///
    /// # Safety
    /// The field is valid, `cell` describes the halo's type, and nothing writes the field meanwhile.
    pub unsafe fn write(&self, path: &Path, cell: &CellType, field: Raw) -> Result<()> {
        let call = self.call_on_file(Collective::WriteField, path);
        self.world.perform(&call, |engine| {
            // SAFETY: the caller's field is valid.
            let (_staged, field) = unsafe { self.begin_on_file(engine, &call, path, cell, field) }?;
            // SAFETY: the ranks have agreed on the call, and the array is the caller's or a copy that is still there.
            unsafe { write::run(engine, &call, path, &field) }
        })
    }

    /// Fills the owned cells of `field` from the `.npy` file at `path`.
    ///
    /// # Safety
    /// The field is valid and can be written, `cell` describes the halo's type, and nothing else uses the field meanwhile.
    pub unsafe fn read(&self, path: &Path, cell: &CellType, field: Raw) -> Result<()> {
        let call = self.call_on_file(Collective::ReadField, path);
        self.world.perform(&call, |engine| {
            // SAFETY: the caller's field is valid.
            let (mut staged, field) =
                unsafe { self.begin_on_file(engine, &call, path, cell, field) }?;
            // SAFETY: the ranks have agreed on the call, and the array is the caller's to write, or a copy of ours.
            unsafe { read::run(engine, &call, path, &field) }?;
            // SAFETY: the caller lets us write the field, and the reading is done with the copies.
            let uploaded = unsafe {
                staged.packings.write_back();
                self.upload(&mut staged.on_host)
            };
            engine.refuse_if_any_failed(uploaded)
        })
    }

    fn call_on_file(&self, collective: Collective, path: &Path) -> Call {
        Call {
            element: Some(self.element),
            digest: digest((self.id, path.as_os_str().as_bytes())) as u32,
            ..Call::bare(collective)
        }
    }

    /// Agrees on `call`, and describes the `array` as a field, which can be used for as long as its staging lasts.
    ///
    /// # Safety
    /// The array is valid, and can be read.
    unsafe fn begin_on_file<'a>(
        &self,
        engine: &mut Engine,
        call: &Call,
        path: &Path,
        cell: &'a CellType,
        array: Raw<'a>,
    ) -> Outcome<(Staged<'a>, Field<'a>)> {
        let terms = format!("halo=that from call {}\npath={}", self.id, path.display());
        // SAFETY: the caller's array is valid, and can be read.
        let staged = engine.agree(call, unsafe { self.stage(array) }, &terms)?;
        let (block, whole) = self.place_in_whole(engine)?;
        let array = Raw::flat(staged.contiguous.address, array.len, Place::Host);
        Ok((staged, Field { cell, block, whole, array }))
    }

    /// # Safety
    /// The `array` is valid, and can be read.
    unsafe fn stage<'a>(&self, array: Raw<'a>) -> Result<Staged<'a>> {
        // SAFETY: the caller's array is valid, and can be read.
        let mut on_host = unsafe { self.on_host("field", array, &self.layout) }?;
        let mut contiguous = on_host.raw();
        let mut packings = Packings::default();
        if contiguous.place == Place::Strided {
            // SAFETY: it can be read. As a destination it is copied all the same, and only a read writes the copy back.
            packings = unsafe { Packings::new(&self.element, None, Some(&mut contiguous)) };
        }
        if contiguous.place != Place::Host {
            return Err(contiguous.place.unusable());
        }
        Ok(Staged { on_host, packings, contiguous })
    }
}
