//! What MPI's types and operators are in allcomm's terms.

use std::ffi::{c_int, c_void};

use allcomm_types::{ElementType, Op};
use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op};

pub type OnDelete = unsafe extern "C" fn(MPI_Comm, c_int, *mut c_void, *mut c_void) -> c_int;

// From `handles.c`.
unsafe extern "C" {
    fn allcomm_each_type(add: extern "C" fn(*mut c_void, MPI_Datatype, Kind), to: *mut c_void);
    fn allcomm_create_key(on_delete: OnDelete, key: *mut c_int) -> c_int;
    safe static allcomm_operators: [MPI_Op; 10];
    safe static allcomm_combiner_named: c_int;
    #[link_name = "allcomm_in_place"]
    pub safe static IN_PLACE: *mut c_void;
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes the values")]
enum Kind {
    Signed,
    Unsigned,
    Real,
    Complex,
    Logical,
    Byte,
}

/// In the order of `allcomm_operators`. The last three stand for the logical ones.
const OPS: [Op; 10] = {
    use Op::*;
    [Sum, Max, Min, Prod, BitAnd, BitOr, BitXor, BitAnd, BitOr, BitXor]
};
const FIRST_BITWISE: usize = 4;
const FIRST_LOGICAL: usize = 7;

/// A reduction that allcomm can do.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub element: ElementType,
    pub op: Op,
    /// Each integer must first become 0 or 1.
    pub on_truths: bool,
}

/// The predefined types that allcomm has elements for.
pub struct Types(Vec<(MPI_Datatype, Kind, ElementType)>);

// SAFETY: a handle is only a name.
unsafe impl Send for Types {}
// SAFETY: the table never changes once made, and its handles are only compared.
unsafe impl Sync for Types {}

impl Types {
    /// MPI must be running.
    pub fn new() -> Self {
        extern "C" fn add(types: *mut c_void, datatype: MPI_Datatype, kind: Kind) {
            use ElementType::*;
            let candidates: &[ElementType] = match kind {
                Kind::Signed => &[I8, I16, I32, I64],
                Kind::Unsigned | Kind::Logical | Kind::Byte => &[U8, U16, U32, U64],
                Kind::Real => &[F32, F64],
                Kind::Complex => &[Complex32, Complex64],
            };
            // SAFETY: the type is predefined or null, and `types` is the value below.
            let (size, types) = unsafe { (size_of_type(datatype), &mut *types.cast::<Types>()) };
            let element = candidates.iter().find(|element| Some(element.size()) == size);
            types.0.extend(element.map(|&element| (datatype, kind, element)));
        }
        let mut types = Self(Vec::new());
        // SAFETY: it calls `add` with this pointer, and keeps neither.
        unsafe { allcomm_each_type(add, (&raw mut types).cast()) };
        types
    }

    #[inline]
    fn find(&self, datatype: MPI_Datatype) -> Option<(Kind, ElementType)> {
        self.0.iter().find(|row| row.0 == datatype).map(|row| (row.1, row.2))
    }

    /// `None` also for a pair that MPI forbids, so that MPI reports it.
    #[inline]
    pub fn arithmetic(&self, datatype: MPI_Datatype, op: MPI_Op) -> Option<Arithmetic> {
        let index = allcomm_operators.iter().position(|&known| known == op)?;
        let ((kind, element), op) = (self.find(datatype)?, OPS[index]);
        let allowed = match kind {
            Kind::Logical => index >= FIRST_LOGICAL,
            Kind::Byte => (FIRST_BITWISE..FIRST_LOGICAL).contains(&index),
            _ => op.supports(element),
        };
        // A logical has one pattern of bits for true, whatever its compiler chose.
        let on_truths = index >= FIRST_LOGICAL && kind != Kind::Logical;
        allowed.then_some(Arithmetic { element, op, on_truths })
    }

    /// The bytes of data in one `datatype`, and whether it is predefined and has no gaps.
    ///
    /// # Safety
    /// The handle is null or live.
    #[inline]
    pub unsafe fn measure(&self, datatype: MPI_Datatype) -> Option<(usize, bool)> {
        if let Some((_, element)) = self.find(datatype) {
            return Some((element.size(), true));
        }
        let ([mut a, mut b, mut c], [mut lower, mut extent], mut combiner) = ([0; 3], [0; 2], 0);
        // SAFETY: the caller's promise, and every output can be written.
        unsafe {
            let size = size_of_type(datatype)?;
            // The older form refuses a type that was made with large counts.
            #[cfg(large_counts)]
            ffi::PMPI_Type_get_envelope_c(datatype, &mut a, &mut b, &mut c, &mut 0, &mut combiner);
            #[cfg(not(large_counts))]
            ffi::PMPI_Type_get_envelope(datatype, &mut a, &mut b, &mut c, &mut combiner);
            ffi::PMPI_Type_get_extent_x(datatype, &mut lower, &mut extent);
            Some((size, combiner == allcomm_combiner_named && extent as usize == size))
        }
    }
}

unsafe fn size_of_type(datatype: MPI_Datatype) -> Option<usize> {
    let mut size = 0;
    // SAFETY: the callers pass a null or live handle, and `size` can be written.
    let is_known = unsafe {
        datatype != ffi::RSMPI_DATATYPE_NULL
            && datatype.0 as usize != 0
            && ffi::PMPI_Type_size_x(datatype, &mut size) == 0
    };
    usize::try_from(size).ok().filter(|_| is_known)
}

/// A key for attributes that a duplicate doesn't inherit. MPI must be running.
pub fn create_key(on_delete: OnDelete) -> Option<c_int> {
    let mut key = 0;
    // SAFETY: `key` can be written.
    (unsafe { allcomm_create_key(on_delete, &mut key) } == 0).then_some(key)
}
