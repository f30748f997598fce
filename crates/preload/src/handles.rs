//! What MPI's constants, types and operators are in allcomm's terms.

use std::ffi::{c_int, c_void};

use allcomm_types::{ElementType, Op, Reduction};
use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op, MPI_Status};

use crate::datatypes::Measure;
use crate::errors::SUCCESS;

pub type OnDelete = unsafe extern "C" fn(MPI_Comm, c_int, *mut c_void, *mut c_void) -> c_int;
pub type OnTypeDelete = extern "C" fn(MPI_Datatype, c_int, *mut c_void, *mut c_void) -> c_int;

// `handles.c` defines these.
unsafe extern "C" {
    fn allcomm_each_type(add: extern "C" fn(*mut c_void, MPI_Datatype, Category), to: *mut c_void);
    fn allcomm_create_key(on_delete: OnDelete, key: *mut c_int) -> c_int;
    fn allcomm_create_type_key(on_delete: OnTypeDelete, key: *mut c_int) -> c_int;
    #[link_name = "allcomm_operators"]
    safe static OPERATOR_HANDLES: [MPI_Op; OPERATORS.len()];
    /// Whether it stands for no status, or no statuses, in either language.
    #[link_name = "allcomm_is_ignored"]
    pub safe fn is_ignored(status: *const MPI_Status) -> bool;
    #[link_name = "allcomm_root"]
    pub safe static ROOT: c_int;
    #[link_name = "allcomm_cartesian"]
    pub safe static CARTESIAN: c_int;
    #[link_name = "allcomm_graph"]
    pub safe static GRAPH: c_int;
    #[link_name = "allcomm_distributed_graph"]
    pub safe static DISTRIBUTED_GRAPH: c_int;
    #[link_name = "allcomm_in_place"]
    pub safe static IN_PLACE: *mut c_void;
}

pub const ERR_IN_STATUS: c_int = ffi::MPI_ERR_IN_STATUS as c_int;
pub const ERR_PENDING: c_int = ffi::MPI_ERR_PENDING as c_int;

/// The category of a predefined type, which decides the operators that MPI allows on it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
#[expect(dead_code, reason = "C makes the values")]
enum Category {
    Signed,
    Unsigned,
    Real,
    Complex,
    Logical,
    Byte,
    // The rest are pairs of a value and its index.
    RealAndInt,
    SignedAndInt,
    TwoReals,
}

/// The family of a predefined operator.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    Numeric,
    Bitwise,
    Logical,
    /// These are `MPI_MAXLOC` and `MPI_MINLOC`.
    Located,
}

/// One of MPI's predefined operators.
#[derive(Clone, Copy)]
struct Operator {
    /// The operator of ours that does its work.
    op: Op,
    family: Family,
}

/// These are in the order of `allcomm_operators` in `handles.c`.
const OPERATORS: [Operator; 12] = [
    Operator { op: Op::Sum, family: Family::Numeric },
    Operator { op: Op::Max, family: Family::Numeric },
    Operator { op: Op::Min, family: Family::Numeric },
    Operator { op: Op::Prod, family: Family::Numeric },
    Operator { op: Op::BitAnd, family: Family::Bitwise },
    Operator { op: Op::BitOr, family: Family::Bitwise },
    Operator { op: Op::BitXor, family: Family::Bitwise },
    Operator { op: Op::BitAnd, family: Family::Logical },
    Operator { op: Op::BitOr, family: Family::Logical },
    Operator { op: Op::BitXor, family: Family::Logical },
    Operator { op: Op::Max, family: Family::Located },
    Operator { op: Op::Min, family: Family::Located },
];

/// The list of types starts with this many of the commonest, none of which is a pair.
const COMMONEST: usize = 10;

/// A reduction of MPI's that allcomm can do.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    pub reduction: Reduction,
    /// The bytes from one operand to the next.
    pub size: usize,
    /// The operator is logical, so each integer must first become 0 or 1.
    pub on_truths: bool,
}

impl Arithmetic {
    /// The size of a pair of an 8-byte value and an `int`, which ends in padding.
    pub const PADDED_PAIR: usize = 16;
    /// The bytes of such a pair before its padding.
    pub const PADDED_PAIR_DATA: usize = 12;

    /// Whether an operand is a [padded pair](Self::PADDED_PAIR).
    #[inline]
    pub fn is_padded(&self) -> bool {
        self.size == Self::PADDED_PAIR && self.reduction.index() == Some(ElementType::I32)
    }
}

/// A predefined type that allcomm has an element for.
#[derive(Clone, Copy)]
struct KnownType {
    datatype: MPI_Datatype,
    category: Category,
    /// The element, which for a pair is that of its value.
    element: ElementType,
}

impl KnownType {
    /// Finds the element of a predefined type of `size` bytes.
    fn new(datatype: MPI_Datatype, category: Category, size: usize) -> Option<Self> {
        use ElementType::*;
        let candidates: &[ElementType] = match category {
            Category::Signed => &[I8, I16, I32, I64],
            Category::SignedAndInt => &[I32, I64],
            Category::Unsigned | Category::Logical | Category::Byte => &[U8, U16, U32, U64],
            Category::Real | Category::RealAndInt | Category::TwoReals => &[F32, F64],
            Category::Complex => &[Complex32, Complex64],
        };
        let value_size = match category {
            Category::RealAndInt | Category::SignedAndInt => size - size_of::<c_int>(),
            Category::TwoReals => size / 2,
            _ => size,
        };
        let &element = candidates.iter().find(|element| element.size() == value_size)?;
        Some(Self { datatype, category, element })
    }

    /// Returns the element of its index, if it is a pair.
    #[inline(always)]
    fn index(&self) -> Option<ElementType> {
        match self.category {
            Category::RealAndInt | Category::SignedAndInt => Some(ElementType::I32),
            Category::TwoReals => Some(self.element),
            _ => None,
        }
    }

    /// Whether MPI allows `operator` on it.
    #[inline(always)]
    fn allows(&self, operator: Operator) -> bool {
        if self.index().is_some() {
            return operator.family == Family::Located;
        }
        match self.category {
            Category::Logical => operator.family == Family::Logical,
            Category::Byte => operator.family == Family::Bitwise,
            _ => operator.family != Family::Located && operator.op.supports(self.element),
        }
    }
}

/// The predefined types that allcomm has elements for, the commonest first.
pub struct Types(Vec<KnownType>);

// SAFETY: a handle is only a name, which any thread can compare.
unsafe impl Send for Types {}
// SAFETY: the table never changes once made, and its handles are only compared.
unsafe impl Sync for Types {}

impl Types {
    /// MPI must be running.
    pub fn new() -> Self {
        extern "C" fn add(types: *mut c_void, datatype: MPI_Datatype, category: Category) {
            // SAFETY: `allcomm_each_type` passes a type that is predefined or null.
            let Some(measure) = (unsafe { Measure::of(datatype) }) else { return };
            // SAFETY: it also passes the pointer that it was given, and nothing else is using the table.
            let Types(known) = unsafe { &mut *types.cast::<Types>() };
            known.extend(KnownType::new(datatype, category, measure.size));
        }
        let mut types = Self(Vec::new());
        // SAFETY: it calls `add` with this pointer, and keeps neither.
        unsafe { allcomm_each_type(add, (&raw mut types).cast()) };
        types
    }

    /// Returns what allcomm does for `op` on `datatype`. That is `None` if it lacks either, and also if
    /// MPI forbids the two together, so that MPI reports it.
    #[inline(always)]
    pub fn arithmetic(&self, datatype: MPI_Datatype, op: MPI_Op) -> Option<Arithmetic> {
        let operator = OPERATORS[OPERATOR_HANDLES.iter().position(|&handle| handle == op)?];
        let known = self.0.iter().find(|known| known.datatype == datatype)?;
        if !known.allows(operator) {
            return None;
        }
        let mut reduction = Reduction::new(known.element, operator.op).ok()?;
        let mut size = known.element.size();
        if let Some(index) = known.index() {
            reduction = reduction.located(index);
            size *= 2;
        }
        // A logical has one pattern of bits for true, whatever its compiler chose.
        let on_truths = operator.family == Family::Logical && known.category != Category::Logical;
        Some(Arithmetic { reduction, size, on_truths })
    }

    /// Returns what [`Measure::of`] does, without asking MPI about the commonest types.
    ///
    /// # Safety
    /// The handle is null or live.
    #[inline(always)]
    pub unsafe fn measure(&self, datatype: MPI_Datatype) -> Option<Measure> {
        match self.0[..COMMONEST].iter().find(|known| known.datatype == datatype) {
            Some(known) => Some(Measure::plain(known.element.size())),
            // SAFETY: the caller's handle is null or live.
            None => unsafe { Measure::of(datatype) },
        }
    }
}

/// Makes a key for attributes that a duplicate doesn't inherit. MPI must be running.
pub fn create_key(on_delete: OnDelete) -> Option<c_int> {
    let mut key = 0;
    // SAFETY: `key` can be written.
    let code = unsafe { allcomm_create_key(on_delete, &mut key) };
    (code == SUCCESS).then_some(key)
}

/// Does what [`create_key`] does, for the attributes of types.
pub fn create_type_key(on_delete: OnTypeDelete) -> Option<c_int> {
    let mut key = 0;
    // SAFETY: `key` can be written.
    let code = unsafe { allcomm_create_type_key(on_delete, &mut key) };
    (code == SUCCESS).then_some(key)
}
