//! Gives a block on the host as one run of bytes: where it lies if it is one, and else in a packed copy.

use std::ffi::c_int;
use std::ptr;

use allcomm_engine::interpose::ByteRun;
use allcomm_types::{Error, ErrorKind, HostScratch, Result};
use mpi::ffi;

use crate::blocks::Block;
use crate::errors::SUCCESS;
use crate::handles::Arithmetic;

/// Up to this many bytes, packing a derived type is quicker than finding out whether it has gaps.
const ALWAYS_PACKED: usize = 2 << 10;

/// Who can read and write a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Cpu,
    /// The block may be on a GPU that we don't know, so MPI makes the copy.
    OnlyMpi,
}

/// Which way a copy between a block and its packed form goes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Pack,
    Unpack,
}

impl Way {
    /// Copies `len` bytes between a `run` of a block and their `packed` place.
    ///
    /// # Safety
    /// Both have that many bytes on the host, and don't overlap. The one that is copied to can be written.
    #[inline(always)]
    unsafe fn copy(self, run: *mut u8, packed: *mut u8, len: usize) {
        // SAFETY: the caller vouches for both ranges, and that they are apart.
        unsafe {
            match self {
                Self::Pack => packed.copy_from_nonoverlapping(run, len),
                Self::Unpack => run.copy_from_nonoverlapping(packed, len),
            }
        }
    }
}

impl Block {
    /// Returns the address of its data, if those are known to be one run.
    #[inline(always)]
    pub fn as_run(&self) -> Option<*mut u8> {
        let len = self.len();
        if self.measure.is_plain || len == 0 {
            return Some(self.address);
        }
        let has_gaps_between_elements =
            self.count > 1 && self.measure.extent != self.measure.size as isize;
        if len <= ALWAYS_PACKED || has_gaps_between_elements {
            return None;
        }
        Some(self.address.wrapping_offset(self.type_map().as_run()?))
    }

    /// Copies its first `len` bytes of data to `packed`.
    ///
    /// # Safety
    /// The block has that many bytes, which whoever can `reach` it can read. `packed` has room for
    /// them, apart from the block.
    #[inline(always)]
    pub unsafe fn pack(&self, packed: *mut u8, len: usize, reach: Reach) -> Result<()> {
        // SAFETY: the caller vouches that the block can be read, and `packed` written.
        unsafe { self.copy(Way::Pack, packed, len, reach) }
    }

    /// Fills its first `len` bytes of data from `packed`.
    ///
    /// # Safety
    /// The block has that many bytes, which whoever can `reach` it can write. `packed` has as many,
    /// apart from the block.
    #[inline(always)]
    pub unsafe fn unpack(&self, packed: *mut u8, len: usize, reach: Reach) -> Result<()> {
        // SAFETY: the caller vouches that `packed` can be read, and the block written.
        unsafe { self.copy(Way::Unpack, packed, len, reach) }
    }

    /// # Safety
    /// The block and `packed` are apart, and each has `len` bytes that can be copied that `way`.
    #[inline(always)]
    unsafe fn copy(&self, way: Way, packed: *mut u8, len: usize, reach: Reach) -> Result<()> {
        if self.measure.is_plain && reach == Reach::Cpu {
            // SAFETY: the block is one run on the host, and the caller vouches for both ranges.
            unsafe { way.copy(self.address, packed, len) };
            return Ok(());
        }
        if len == 0 {
            return Ok(());
        }
        // MPI packs only whole elements, and MPICH refuses to pack from `MPI_BOTTOM`.
        let suits_mpi = len.is_multiple_of(self.measure.size)
            && (reach == Reach::OnlyMpi || !self.address.is_null());
        if suits_mpi && let Ok(len) = c_int::try_from(len) {
            // SAFETY: the caller vouches for both, and `len` is a whole number of elements.
            return unsafe { self.copy_by_mpi(way, packed, len) };
        }
        // SAFETY: the caller vouches for both.
        unsafe { self.copy_each_run(way, packed, len) };
        Ok(())
    }

    /// # Safety
    /// The block and `packed` are apart, and each has `len` bytes, in whole elements, that MPI can copy
    /// that `way`.
    unsafe fn copy_by_mpi(&self, way: Way, packed: *mut u8, len: c_int) -> Result<()> {
        let block = self.address.cast();
        let packed = packed.cast();
        let count = len / self.measure.size as c_int;
        let datatype = self.datatype();
        let mut position = 0;
        // SAFETY: the caller vouches for both buffers, a block's type is live, and the constant is never written.
        let code = unsafe {
            let comm = ffi::RSMPI_COMM_SELF;
            match way {
                Way::Pack => {
                    ffi::PMPI_Pack(block, count, datatype, packed, len, &mut position, comm)
                }
                Way::Unpack => {
                    ffi::PMPI_Unpack(packed, len, &mut position, block, count, datatype, comm)
                }
            }
        };
        if code != SUCCESS {
            let message = format!("packing a type failed with code {code}");
            return Err(Error::new(ErrorKind::Mpi, message));
        }
        Ok(())
    }

    /// # Safety
    /// The block and `packed` are apart, and each has `len` bytes that the CPU can copy that `way`.
    unsafe fn copy_each_run(&self, way: Way, mut packed: *mut u8, len: usize) {
        // With `MPI_BOTTOM` the offsets are whole addresses, so they don't derive from the block's pointer.
        let base = self.address.expose_provenance();
        for piece in self.type_map().first(len) {
            for start in piece.starts() {
                let run = ptr::with_exposed_provenance_mut(base.wrapping_add_signed(start));
                // SAFETY: the run is among the block's first `len` bytes, for which the caller vouches,
                // and `packed` has moved on by those before it.
                unsafe { way.copy(run, packed, piece.rows.bytes) };
                packed = packed.wrapping_add(piece.rows.bytes);
            }
        }
    }
}

/// The memory of a call's copies, which lasts until this is dropped.
#[derive(Default)]
pub struct Copies(Vec<HostScratch>);

impl Copies {
    /// Returns room for `len` bytes, aligned for any element.
    pub fn room(&mut self, len: usize) -> Result<*mut u8> {
        let refused =
            |_| Error::new(ErrorKind::OutOfMemory, format!("no memory for a copy of {len} bytes"));
        let mut memory = HostScratch::default();
        let address = memory.try_reserve(len).map_err(refused)?;
        self.0.push(memory);
        Ok(address)
    }

    /// Returns a packed copy of `block`.
    ///
    /// # Safety
    /// Whoever can `reach` the block can read it.
    pub unsafe fn pack(&mut self, block: &Block, reach: Reach) -> Result<*mut u8> {
        let room = self.room(block.len())?;
        // SAFETY: the caller's block can be read, and the room is new and as long.
        unsafe { block.pack(room, block.len(), reach) }?;
        Ok(room)
    }
}

/// The place of a reduction's result, where allcomm can't write that to the program's buffer itself.
#[derive(Clone, Copy)]
pub struct ResultCopy {
    pub copy: *mut u8,
    /// The program's buffer.
    pub result: ByteRun,
    /// The elements are pairs that end in padding.
    pub is_padded: bool,
    pub reach: Reach,
}

impl ResultCopy {
    /// Gives the program the result.
    ///
    /// # Safety
    /// The copy holds the whole result, and the program lends its buffer.
    #[inline(always)]
    pub unsafe fn deliver(&self) -> Result<()> {
        let Self { copy, result: ByteRun { address, len }, is_padded, reach } = *self;
        if !is_padded || reach == Reach::OnlyMpi {
            // SAFETY: the program lends that many bytes for its result, and the caller's copy has them.
            return unsafe { Block::of_bytes(address, len).unpack(copy, len, reach) };
        }
        // A program may keep something of its own in the padding.
        for pair in (0..len).step_by(Arithmetic::PADDED_PAIR) {
            let data = Arithmetic::PADDED_PAIR_DATA;
            // SAFETY: the pair lies in the program's result, which is on the host, and in the caller's copy.
            unsafe { address.add(pair).copy_from_nonoverlapping(copy.add(pair), data) };
        }
        Ok(())
    }
}
