//! The Fortran entry points that would otherwise miss the C ones.

/// An argument, which Fortran passes by address, as C wants it.
macro_rules! convert {
    (buffer $it:ident) => { buffer($it) };
    (output $it:ident) => { $it.cast() };
    (int $it:ident) => { *$it.cast::<c_int>() };
    (datatype $it:ident) => { PMPI_Type_f2c(convert!(int $it)) };
    (op $it:ident) => { PMPI_Op_f2c(convert!(int $it)) };
    (comm $it:ident) => { mpi::ffi::RSMPI_Comm_f2c(convert!(int $it)) };
}

/// Defines a symbol that calls a C entry point, with some leading arguments and then its own.
macro_rules! entry {
    ($symbol:expr, ($($argument:ident: $kind:ident),*) $function:ident [$($leading:expr),*]) => {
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

#[cfg(open_mpi)]
mod open_mpi;

/// MPICH's call the C ones, but for these of `mpi_f08`.
#[cfg(not(open_mpi))]
mod mpich {
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;

    use crate::c;

    entry!("mpi_init_f08_", () MPI_Init [null_mut(), null_mut()]);
    entry!("mpi_init_thread_f08_", (required: int, provided: output) MPI_Init_thread [null_mut(), null_mut()]);
    entry!("mpi_barrier_f08_", (comm: comm) MPI_Barrier []);
}
