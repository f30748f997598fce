//! The handles of MPI's that the `mpi` crate lacks.

use std::ffi::{c_int, c_void};
use std::{mem, slice};

use mpi::ffi;

// These are in `handles.c`.
unsafe extern "C" {
    pub safe fn allcomm_maxloc() -> ffi::MPI_Op;
    pub safe fn allcomm_minloc() -> ffi::MPI_Op;
    pub safe fn allcomm_double_int() -> ffi::MPI_Datatype;
    pub safe fn allcomm_in_place() -> *mut c_void;
}

/// An element of `MPI_DOUBLE_INT`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct ValueAndRank {
    pub value: f64,
    pub rank: c_int,
}

/// What MPI is told of an operator of the user's.
#[derive(Clone, Copy)]
pub enum Grouping {
    InRankOrder,
    Commutative,
}

/// An operator of the user's that adds doubles. It is made only while MPI is running.
pub struct Sum(ffi::MPI_Op);

impl Sum {
    pub fn new(grouping: Grouping) -> Self {
        let commutes = c_int::from(matches!(grouping, Grouping::Commutative));
        // SAFETY: MPI is running, and zero bits are a valid handle to overwrite.
        unsafe {
            let mut operator = mem::zeroed();
            ffi::MPI_Op_create(Some(add), commutes, &mut operator);
            Self(operator)
        }
    }

    pub fn handle(&self) -> ffi::MPI_Op {
        self.0
    }
}

impl Drop for Sum {
    fn drop(&mut self) {
        // SAFETY: MPI runs until the process exits, and the operator is not used again.
        unsafe { ffi::MPI_Op_free(&mut self.0) };
    }
}

/// Adds `from` to `into`, as an operator for `MPI_Op_create`.
///
/// # Safety
/// `from` and `into` must be separate arrays, each of `*len` doubles.
unsafe extern "C" fn add(
    from: *mut c_void,
    into: *mut c_void,
    len: *mut c_int,
    _datatype: *mut ffi::MPI_Datatype,
) {
    // SAFETY: MPI passes the address of the length.
    let len = unsafe { *len } as usize;
    // SAFETY: MPI passes that many elements of the call's type, which is `f64`.
    let from = unsafe { slice::from_raw_parts(from.cast::<f64>(), len) };
    // SAFETY: `into` has as many, and lies apart from `from`.
    let into = unsafe { slice::from_raw_parts_mut(into.cast::<f64>(), len) };
    for (into, from) in into.iter_mut().zip(from) {
        *into += from;
    }
}
