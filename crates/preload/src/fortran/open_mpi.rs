//! The Fortran entry points, for Open MPI, whose own all go straight to `PMPI_*`.
//!
//! Each has the four names that compilers make of it, for `mpif.h` and `use mpi`, and the one that `mpi_f08`
//! calls.

use std::ffi::{CString, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;

use mpi::ffi::{PMPI_Op_f2c, PMPI_Type_f2c};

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

macro_rules! entries {
    ($($lower:literal $upper:literal $arguments:tt => $function:ident $leading:tt;)*) => {$(
        entry!(concat!("mpi_", $lower), $arguments $function $leading);
        entry!(concat!("mpi_", $lower, "_"), $arguments $function $leading);
        entry!(concat!("mpi_", $lower, "__"), $arguments $function $leading);
        entry!(concat!("MPI_", $upper), $arguments $function $leading);
        entry!(concat!("ompi_", $lower, "_f"), $arguments $function $leading);
    )*};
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
