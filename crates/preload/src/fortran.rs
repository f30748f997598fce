//! The Fortran entry points, for Open MPI, whose own go straight to `PMPI_*`. MPICH's call the C ones.
//!
//! Each has the four names that compilers make of it, for `mpif.h` and `use mpi`, and the one that `mpi_f08`
//! calls.

use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use mpi::ffi::{PMPI_Comm_f2c, PMPI_Op_f2c, PMPI_Type_f2c};

use crate::c;
use crate::handles::IN_PLACE;

/// The addresses of a common block, under every name that it may have.
fn common_block(name: &str) -> [usize; 4] {
    [format!("{name}_"), format!("{name}__"), name.into(), name.to_uppercase()].map(|name| {
        // SAFETY: the name is a C string.
        CString::new(name)
            .map_or(0, |name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.addr())
    })
}

/// Fortran's `MPI_IN_PLACE` and `MPI_BOTTOM` are variables, known by their addresses.
fn buffer(address: *mut c_void) -> *mut c_void {
    static SPECIAL: LazyLock<[[usize; 4]; 2]> =
        LazyLock::new(|| ["mpi_fortran_in_place", "mpi_fortran_bottom"].map(common_block));
    match SPECIAL.iter().position(|addresses| addresses.contains(&address.addr())) {
        Some(0) if !address.is_null() => IN_PLACE,
        Some(_) => ptr::null_mut(),
        None => address,
    }
}

/// An argument, which Fortran passes by address, as C wants it.
macro_rules! convert {
    (buffer $it:ident) => { buffer($it) };
    (output $it:ident) => { $it.cast() };
    (int $it:ident) => { *$it.cast::<c_int>() };
    (datatype $it:ident) => { PMPI_Type_f2c(convert!(int $it)) };
    (op $it:ident) => { PMPI_Op_f2c(convert!(int $it)) };
    (comm $it:ident) => { PMPI_Comm_f2c(convert!(int $it)) };
}

macro_rules! entries {
    ($($lower:literal $upper:literal $arguments:tt => $function:ident $leading:tt;)*) => {$(
        entries!(@one concat!("mpi_", $lower), $arguments $function $leading);
        entries!(@one concat!("mpi_", $lower, "_"), $arguments $function $leading);
        entries!(@one concat!("mpi_", $lower, "__"), $arguments $function $leading);
        entries!(@one concat!("MPI_", $upper), $arguments $function $leading);
        entries!(@one concat!("ompi_", $lower, "_f"), $arguments $function $leading);
    )*};
    (@one $symbol:expr, ($($argument:ident: $kind:ident),*) $function:ident [$($leading:expr),*]) => {
        const _: () = {
            #[unsafe(export_name = $symbol)]
            unsafe extern "C-unwind" fn entry($($argument: *mut c_void,)* error: *mut c_int) {
                // SAFETY: the program's promise to MPI.
                unsafe {
                    let code = c::$function($($leading,)* $(convert!($kind $argument)),*);
                    if !error.is_null() {
                        *error = code;
                    }
                }
            }
        };
    };
}

entries! {
    "init" "INIT" () => MPI_Init [ptr::null_mut(), ptr::null_mut()];
    "init_thread" "INIT_THREAD" (required: int, provided: output) => MPI_Init_thread [ptr::null_mut(), ptr::null_mut()];
    "barrier" "BARRIER" (comm: comm) => MPI_Barrier [];
    "bcast" "BCAST" (data: buffer, count: int, of: datatype, root: int, comm: comm) => MPI_Bcast [];
    "allreduce" "ALLREDUCE"
        (src: buffer, dst: buffer, count: int, of: datatype, op: op, comm: comm) => MPI_Allreduce [];
    "reduce" "REDUCE"
        (src: buffer, dst: buffer, count: int, of: datatype, op: op, root: int, comm: comm) => MPI_Reduce [];
    "reduce_scatter_block" "REDUCE_SCATTER_BLOCK"
        (src: buffer, dst: buffer, count: int, of: datatype, op: op, comm: comm) => MPI_Reduce_scatter_block [];
    "allgather" "ALLGATHER"
        (src: buffer, sent: int, from: datatype, dst: buffer, received: int, to: datatype, comm: comm) => MPI_Allgather [];
    "alltoall" "ALLTOALL"
        (src: buffer, sent: int, from: datatype, dst: buffer, received: int, to: datatype, comm: comm) => MPI_Alltoall [];
}
