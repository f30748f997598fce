//! The blocks of a buffer. A block is what one rank sends to one other, or receives from it.

use std::ffi::c_void;

use mpi::ffi::{self, MPI_Datatype};

use crate::call::Buffer;
use crate::datatypes::Measure;
use crate::handles::Types;
use crate::type_map::TypeMap;

/// So many elements of a type, at an address. The type is live, since a block lasts only for one call.
#[derive(Clone, Copy)]
pub struct Block {
    pub address: *mut u8,
    pub count: usize,
    pub measure: Measure,
    datatype: MPI_Datatype,
}

impl Block {
    /// Makes a block of `count` plain bytes.
    pub fn of_bytes(address: *mut u8, count: usize) -> Self {
        // SAFETY: the constant is never written.
        let datatype = unsafe { ffi::RSMPI_UINT8_T };
        Self { address, count, measure: Measure::BYTE, datatype }
    }

    /// Returns the same elements at another `address`.
    #[inline]
    pub fn at(self, address: *mut c_void) -> Self {
        Self { address: address.cast(), ..self }
    }

    /// Returns the bytes of data in it, without its gaps.
    #[inline]
    pub fn len(&self) -> usize {
        self.count * self.measure.size
    }

    #[inline]
    pub fn datatype(&self) -> MPI_Datatype {
        self.datatype
    }

    /// Returns where its data are, from its address on.
    pub fn type_map(&self) -> TypeMap {
        // SAFETY: a block's type is live, or it has no elements.
        unsafe { crate::decode::type_map(self.datatype, self.count) }
    }
}

impl Buffer {
    /// Returns its first `count` blocks. `None` stands for one that MPI refuses. `measure` gives what
    /// [`Measure::of`] does.
    ///
    /// # Safety
    /// The buffer's lists are that long, and its types are null, or live while the blocks are used.
    #[inline(always)]
    pub unsafe fn blocks(
        self,
        count: usize,
        measure: impl Fn(MPI_Datatype) -> Option<Measure>,
    ) -> impl Iterator<Item = Option<Block>> {
        let has_one_type = !self.datatypes.are_given();
        // A rank that uses no block may have passed any bits as the type.
        let common = if count > 0 && has_one_type { measure(self.datatype) } else { None };
        (0..count).map(
            #[inline(always)]
            move |index| {
                // SAFETY: the caller vouches that each list has an entry for this block.
                let own_count = unsafe { self.counts.at(index) };
                // SAFETY: the caller vouches that each list has an entry for this block.
                let own_offset = unsafe { self.offsets.at(index) };
                // SAFETY: the caller vouches for this list too, and the function converts types.
                let own_type = unsafe { self.datatypes.at(index, ffi::RSMPI_Type_f2c) };

                let count = usize::try_from(own_count.unwrap_or(self.count)).ok()?;
                let measure = match own_type {
                    None => common?,
                    Some(_) if count == 0 => Measure::BYTE,
                    Some(datatype) => measure(datatype)?,
                };
                checked_len(count, measure)?;
                let offset = own_offset.unwrap_or((index as i64).wrapping_mul(self.count)) as isize;
                let unit = if has_one_type { measure.extent } else { 1 };
                let address = self.address.cast::<u8>().wrapping_offset(offset.wrapping_mul(unit));
                Some(Block { address, count, measure, datatype: own_type.unwrap_or(self.datatype) })
            },
        )
    }

    /// Returns so many `blocks` of a buffer that has one count and one type, as one block. Returns
    /// `None` if MPI refuses them.
    ///
    /// # Safety
    /// The buffer's type is null, or live while the block is used.
    #[inline(always)]
    pub unsafe fn whole(&self, blocks: usize, types: &Types) -> Option<Block> {
        let count = usize::try_from(self.count).ok()?.checked_mul(blocks)?;
        // SAFETY: the caller vouches that the type is null or live.
        let measure = unsafe { types.measure(self.datatype) }?;
        let len = checked_len(count, measure)?;
        // With a derived type, a null address may be `MPI_BOTTOM`.
        let is_missing = self.is_in_place() || (self.address.is_null() && measure.is_plain);
        if len > 0 && is_missing {
            return None;
        }
        Some(Block { address: self.address.cast(), count, measure, datatype: self.datatype })
    }
}

/// Returns the bytes in `count` elements, unless no memory is that long.
#[inline(always)]
fn checked_len(count: usize, measure: Measure) -> Option<isize> {
    isize::try_from(count.checked_mul(measure.size)?).ok()
}
