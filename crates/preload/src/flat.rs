//! A block on the host as one run of bytes: where it lies if it is one, and else a copy.

use std::ffi::c_int;

use allcomm_types::{Error, ErrorKind, Result};
use mpi::ffi;

use crate::blocks::Block;
use crate::datatypes::Layout;

/// Up to this many bytes, packing a derived type is quicker than finding out whether it has gaps.
const JUST_PACKED: usize = 2 << 10;

impl Block {
    /// The address of its data, if those are known to be one run.
    ///
    /// # Safety
    /// Its type is live.
    #[inline(always)]
    pub unsafe fn as_run(&self) -> Option<*mut u8> {
        match self.len() {
            len if self.measure.is_plain || len == 0 => Some(self.address),
            len if len <= JUST_PACKED
                || (self.count > 1 && self.measure.extent != self.measure.size as isize) =>
            {
                None
            }
            // SAFETY: the caller's promise.
            _ => unsafe { Layout::of(self.datatype, self.count) }
                .as_run()
                .map(|at| self.address.wrapping_offset(at)),
        }
    }

    /// Copies its first `len` bytes of data to `packed`, or if it `unpacks` from there. MPI makes a copy of what may be on a
    /// `foreign` GPU.
    ///
    /// # Safety
    /// Both are valid for that.
    #[inline(always)]
    pub unsafe fn transfer(
        &self,
        packed: *mut u8,
        len: usize,
        [unpacks, foreign]: [bool; 2],
    ) -> Result<()> {
        let copy = |ours: *mut u8, packed: *mut u8, len| {
            let (src, dst) = if unpacks { (packed, ours) } else { (ours, packed) };
            // SAFETY: the callers below pass runs of the block, and their places.
            unsafe { dst.copy_from_nonoverlapping(src, len) };
            packed.wrapping_add(len)
        };
        if self.measure.is_plain && !foreign {
            copy(self.address, packed, len);
            return Ok(());
        }
        // SAFETY: the caller's promise, and the constant is never written.
        let code = unsafe {
            let Self { address, datatype, .. } = *self;
            let comm = ffi::RSMPI_COMM_SELF;
            // MPICH refuses to pack from `MPI_BOTTOM`.
            let suits_mpi =
                len.is_multiple_of(self.measure.size) && (foreign || !address.is_null());
            match (c_int::try_from(len), suits_mpi) {
                _ if len == 0 => 0,
                (Ok(len), true) if unpacks => ffi::PMPI_Unpack(
                    packed.cast(),
                    len,
                    &mut 0,
                    address.cast(),
                    len / self.measure.size as c_int,
                    datatype,
                    comm,
                ),
                (Ok(len), true) => ffi::PMPI_Pack(
                    address.cast(),
                    len / self.measure.size as c_int,
                    datatype,
                    packed.cast(),
                    len,
                    &mut 0,
                    comm,
                ),
                _ => {
                    Layout::of(datatype, self.count).first(len).fold(
                        packed,
                        |packed, (at, rows)| {
                            let run = |row: usize| {
                                let offset = at + row as isize * rows.stride;
                                let run = address.expose_provenance().wrapping_add_signed(offset);
                                std::ptr::with_exposed_provenance_mut(run)
                            };
                            (0..rows.count)
                                .fold(packed, |packed, row| copy(run(row), packed, rows.bytes))
                        },
                    );
                    0
                }
            }
        };
        if code == 0 {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Mpi, format!("packing a type failed with code {code}")))
        }
    }
}

/// The memory of a call's copies.
#[derive(Default)]
pub struct Copies(Vec<Vec<u128>>);

impl Copies {
    /// Room for `len` bytes, aligned for any element.
    pub fn room(&mut self, len: usize) -> Result<*mut u8> {
        let mut memory = Vec::<u128>::new();
        let refused =
            |_| Error::new(ErrorKind::OutOfMemory, format!("no memory for a copy of {len} bytes"));
        memory.try_reserve_exact(len.div_ceil(size_of::<u128>())).map_err(refused)?;
        let address = memory.as_mut_ptr().cast();
        self.0.push(memory);
        Ok(address)
    }

    /// The data of `block`, which may be on a `foreign` GPU.
    ///
    /// # Safety
    /// The block can be read.
    pub unsafe fn of(&mut self, block: &Block, foreign: bool) -> Result<*mut u8> {
        let room = self.room(block.len())?;
        // SAFETY: the caller's promise, and the room is as long.
        unsafe { block.transfer(room, block.len(), [false, foreign]) }.map(|()| room)
    }
}
