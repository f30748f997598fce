//! What MPI's constants, types and operators are in allcomm's terms.

use std::ffi::{c_int, c_void};

use allcomm_types::{ElementType, Op, Reduction};
use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op, MPI_Status};

use crate::datatypes::Measure;

pub type OnDelete = unsafe extern "C" fn(MPI_Comm, c_int, *mut c_void, *mut c_void) -> c_int;

// From `handles.c`.
unsafe extern "C" {
    fn allcomm_each_type(add: extern "C" fn(*mut c_void, MPI_Datatype, Kind), to: *mut c_void);
    fn allcomm_create_key(on_delete: OnDelete, key: *mut c_int) -> c_int;
    safe static allcomm_operators: [MPI_Op; 12];
    /// Whether it stands for no status, or no statuses, in either language.
    #[link_name = "allcomm_is_ignored"]
    pub safe fn is_ignored(status: *const MPI_Status) -> bool;
    #[link_name = "allcomm_root"]
    pub safe static ROOT: c_int;
    /// Cartesian, a graph and a distributed graph.
    #[link_name = "allcomm_topologies"]
    pub safe static TOPOLOGIES: [c_int; 3];
    #[link_name = "allcomm_in_place"]
    pub safe static IN_PLACE: *mut c_void;
}

pub const ERR_IN_STATUS: c_int = ffi::MPI_ERR_IN_STATUS as c_int;
pub const ERR_PENDING: c_int = ffi::MPI_ERR_PENDING as c_int;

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
    /// A real and an `int`.
    RealAndInt,
    SignedAndInt,
    TwoReals,
}

/// In the order of `allcomm_operators`. The logical ones and the located ones follow the rest.
const OPS: [Op; 12] = {
    use Op::*;
    [Sum, Max, Min, Prod, BitAnd, BitOr, BitXor, BitAnd, BitOr, BitXor, Max, Min]
};
const FIRST_BITWISE: usize = 4;
const FIRST_LOGICAL: usize = 7;
const FIRST_LOCATED: usize = 10;

/// So many types lead the list, none of them a pair.
const COMMONEST: usize = 10;

/// A reduction that allcomm can do.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub reduction: Reduction,
    /// From one operand to the next.
    pub size: usize,
    /// Each integer must first become 0 or 1.
    pub on_truths: bool,
}

impl Arithmetic {
    /// Whether an operand is 8 bytes of value, 4 of index and 4 of padding.
    #[inline]
    pub fn is_padded(&self) -> bool {
        self.size == 16 && self.reduction.index() == Some(ElementType::I32)
    }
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
                Kind::SignedAndInt => &[I32, I64],
                Kind::Unsigned | Kind::Logical | Kind::Byte => &[U8, U16, U32, U64],
                Kind::Real | Kind::RealAndInt | Kind::TwoReals => &[F32, F64],
                Kind::Complex => &[Complex32, Complex64],
            };
            // SAFETY: the type is predefined or null, and `types` is the value below.
            let (size, types) = unsafe { (Measure::of(datatype), &mut *types.cast::<Types>()) };
            let size = size.map(|Measure { size, .. }| match kind {
                Kind::RealAndInt | Kind::SignedAndInt => size - size_of::<c_int>(),
                Kind::TwoReals => size / 2,
                _ => size,
            });
            let element = candidates.iter().find(|element| Some(element.size()) == size);
            types.0.extend(element.map(|&element| (datatype, kind, element)));
        }
        let mut types = Self(Vec::new());
        // SAFETY: it calls `add` with this pointer, and keeps neither.
        unsafe { allcomm_each_type(add, (&raw mut types).cast()) };
        types
    }

    #[inline(always)]
    fn find(&self, datatype: MPI_Datatype) -> Option<(Kind, ElementType)> {
        self.0.iter().find(|row| row.0 == datatype).map(|row| (row.1, row.2))
    }

    /// `None` also for a pair that MPI forbids, so that MPI reports it.
    #[inline(always)]
    pub fn arithmetic(&self, datatype: MPI_Datatype, op: MPI_Op) -> Option<Arithmetic> {
        let index = allcomm_operators.iter().position(|&known| known == op)?;
        let (kind, element) = self.find(datatype)?;
        let op = OPS[index];
        let second = match kind {
            Kind::RealAndInt | Kind::SignedAndInt => Some(ElementType::I32),
            Kind::TwoReals => Some(element),
            _ => None,
        };
        let allowed = match kind {
            _ if second.is_some() || index >= FIRST_LOCATED => {
                second.is_some() && index >= FIRST_LOCATED
            }
            Kind::Logical => index >= FIRST_LOGICAL,
            Kind::Byte => (FIRST_BITWISE..FIRST_LOGICAL).contains(&index),
            _ => op.supports(element),
        };
        let reduction = allowed.then(|| Reduction::new(element, op).ok())??;
        Some(Arithmetic {
            reduction: second.map_or(reduction, |second| reduction.located(second)),
            size: element.size() << usize::from(second.is_some()),
            // A logical has one pattern of bits for true, whatever its compiler chose.
            on_truths: (FIRST_LOGICAL..FIRST_LOCATED).contains(&index) && kind != Kind::Logical,
        })
    }

    /// [`Measure::of`], without asking MPI about the commonest types.
    ///
    /// # Safety
    /// The handle is null or live.
    #[inline(always)]
    pub unsafe fn measure(&self, datatype: MPI_Datatype) -> Option<Measure> {
        match self.0[..COMMONEST].iter().find(|row| row.0 == datatype) {
            Some(row) => Some(Measure::plain(row.2.size())),
            // SAFETY: the caller's promise.
            None => unsafe { Measure::of(datatype) },
        }
    }
}

/// A key for attributes that a duplicate doesn't inherit. MPI must be running.
pub fn create_key(on_delete: OnDelete) -> Option<c_int> {
    let mut key = 0;
    // SAFETY: `key` can be written.
    (unsafe { allcomm_create_key(on_delete, &mut key) } == 0).then_some(key)
}
