//! Asks MPI about a type: how large it is, and how it was made.

use std::ffi::c_int;

use mpi::ffi::{self, MPI_Datatype};

use crate::errors::SUCCESS;

// `handles.c` defines this.
unsafe extern "C" {
    #[link_name = "allcomm_combiner"]
    safe fn combiner_of(mpis: c_int) -> Combiner;
}

/// The constructor that made a type.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[allow(dead_code, reason = "C makes the values")]
pub enum Combiner {
    Predefined,
    /// The type is a duplicate, perhaps resized.
    Same,
    Contiguous,
    Vector,
    Hvector,
    Indexed,
    Hindexed,
    IndexedBlock,
    HindexedBlock,
    Struct,
    Subarray,
    Darray,
}

/// The sizes of a type.
#[derive(Clone, Copy)]
pub struct Measure {
    /// The bytes of data in an element.
    pub size: usize,
    /// The bytes from one element to the next.
    pub extent: isize,
    /// The type is known to be predefined, and to have no gaps.
    pub is_plain: bool,
}

impl Measure {
    pub const BYTE: Self = Self::plain(1);

    #[inline]
    pub const fn plain(size: usize) -> Self {
        Self { size, extent: size as isize, is_plain: true }
    }

    /// Returns `None` for a type that MPI refuses.
    ///
    /// # Safety
    /// The handle is null or live.
    pub unsafe fn of(datatype: MPI_Datatype) -> Option<Self> {
        // SAFETY: the constant is never written.
        if datatype == unsafe { ffi::RSMPI_DATATYPE_NULL } || datatype.0 as usize == 0 {
            return None;
        }
        let mut size = 0;
        let mut lower_bound = 0;
        let mut extent = 0;
        // SAFETY: the caller's handle is not null, so it is live. Every output can be written.
        let is_known = unsafe {
            ffi::PMPI_Type_size_x(datatype, &mut size) == SUCCESS
                && ffi::PMPI_Type_get_extent_x(datatype, &mut lower_bound, &mut extent) == SUCCESS
        };
        if !is_known {
            return None;
        }
        let size = usize::try_from(size).ok()?;
        // SAFETY: the caller's handle is not null, so it is live.
        let is_plain =
            size == extent as usize && unsafe { TypeEnvelope::of(datatype) }.is_predefined();
        Some(Self { size, extent: extent as isize, is_plain })
    }
}

/// The constructor that made a type, and how many arguments of each kind it had.
pub struct TypeEnvelope {
    pub combiner: Combiner,
    ints: usize,
    addresses: usize,
    large_counts: usize,
    types: usize,
}

/// The arguments of the constructor that made a type.
pub struct Contents {
    /// All the numbers, in the constructor's order.
    pub numbers: Vec<isize>,
    /// The types, of which the derived ones are to be freed.
    pub types: Vec<MPI_Datatype>,
}

impl TypeEnvelope {
    /// # Safety
    /// The type is live.
    pub unsafe fn of(datatype: MPI_Datatype) -> Self {
        let mut ints = 0;
        let mut addresses = 0;
        let large_counts = &mut 0i64;
        let mut types = 0;
        let mut combiner = 0;
        // SAFETY: the caller's type is live, and every output can be written.
        unsafe {
            // The older form refuses a type that was made with large counts.
            #[cfg(large_counts)]
            ffi::PMPI_Type_get_envelope_c(
                datatype,
                &mut ints,
                &mut addresses,
                large_counts,
                &mut types,
                &mut combiner,
            );
            #[cfg(not(large_counts))]
            ffi::PMPI_Type_get_envelope(
                datatype,
                &mut ints,
                &mut addresses,
                &mut types,
                &mut combiner,
            );
        }
        Self {
            combiner: combiner_of(combiner),
            ints: ints as usize,
            addresses: addresses as usize,
            large_counts: *large_counts as usize,
            types: types as usize,
        }
    }

    pub fn is_predefined(&self) -> bool {
        self.combiner == Combiner::Predefined
    }

    /// # Safety
    /// `datatype` is the live, derived type that has this envelope.
    pub unsafe fn contents(&self, datatype: MPI_Datatype) -> Contents {
        let mut ints: Vec<c_int> = vec![0; self.ints];
        let mut addresses: Vec<isize> = vec![0; self.addresses];
        let large_counts = &mut vec![0i64; self.large_counts];
        let mut types = vec![datatype; self.types];
        // SAFETY: the caller's type is live and derived, and each list is as long as its envelope says.
        // An `MPI_Aint` is as wide as an address.
        unsafe {
            #[cfg(large_counts)]
            ffi::PMPI_Type_get_contents_c(
                datatype,
                self.ints as _,
                self.addresses as _,
                self.large_counts as _,
                self.types as _,
                ints.as_mut_ptr(),
                addresses.as_mut_ptr().cast(),
                large_counts.as_mut_ptr(),
                types.as_mut_ptr(),
            );
            #[cfg(not(large_counts))]
            ffi::PMPI_Type_get_contents(
                datatype,
                self.ints as _,
                self.addresses as _,
                self.types as _,
                ints.as_mut_ptr(),
                addresses.as_mut_ptr().cast(),
                types.as_mut_ptr(),
            );
        }
        let mut numbers = Vec::from_iter(ints.iter().map(|&int| int as isize));
        numbers.extend(addresses);
        let large_counts_at = match self.combiner {
            // They follow the number of axes.
            Combiner::Subarray => 1,
            // They follow the number of ranks, the rank and the number of axes.
            Combiner::Darray => 3,
            _ => numbers.len(),
        };
        let large_counts = large_counts.iter().map(|&count| count as isize);
        numbers.splice(large_counts_at..large_counts_at, large_counts);
        Contents { numbers, types }
    }
}
