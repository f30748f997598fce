//! The C and Fortran entry points. Each is as safe to call as the MPI function that it stands in for.
//!
//! All but those that start MPI come from `calls.txt`. A Fortran one hands its own arguments to MPI's Fortran function, so only a
//! call that we take over or stage is ever converted.

#![allow(
    non_snake_case,
    unused_variables,
    unused_parens,
    clippy::useless_conversion,
    clippy::redundant_closure
)]

use std::ffi::{c_char, c_int, c_void};
use std::panic::catch_unwind;
use std::ptr::null_mut;

use mpi::ffi::{
    self, MPI_Comm, MPI_Datatype, MPI_File, MPI_Group, MPI_Info, MPI_Op, MPI_Request, MPI_Status,
    MPI_Win,
};

use crate::call::{Call, Form, Handles, Kind};
use crate::intercept::intercept;
use crate::libraries::Function;
use crate::refusal::{self, Owner};
use crate::requests::{self, Requests};
use crate::staging::Swaps;
use crate::{communicators, creation, errors, fortran, layer};

type Address = *mut c_void;

/// Defines `$name`, whose `$body` may call the function of that `$symbol` as `$real`.
macro_rules! in_c {
    ($name:ident, $symbol:literal, $real:ident, ($($argument:ident: $type:ty,)*) $body:block) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            // A C++ program's error handler may throw.
            unsafe extern "C-unwind" {
                #[link_name = $symbol]
                fn $real($($argument: $type),*) -> c_int;
            }
            // SAFETY: the program's promise to MPI.
            unsafe { $body }
        }
    };
}

/// [`in_c`] for a function that the loaded release of MPI may lack.
#[cfg(open_mpi)]
macro_rules! in_c_if_found {
    ($name:ident, $symbol:literal, $real:ident, ($($argument:ident: $type:ty,)*) $body:block) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            type Real = unsafe extern "C-unwind" fn($($type),*) -> c_int;
            static FUNCTION: Function = Function::new($symbol);
            let Some(address) = FUNCTION.find() else { return errors::lacking($symbol) };
            // SAFETY: the function has the arguments of this one, and the program's promise to MPI holds.
            unsafe {
                let $real = std::mem::transmute::<Address, Real>(address);
                $body
            }
        }
    };
}

/// Defines the `$names`, whose `$body` may call MPI's Fortran function of that `$symbol` as `$real`. After the arguments and a
/// semicolon come the lengths of any strings, which Fortran passes by value after the error code.
macro_rules! in_fortran {
    ([$($name:literal),*], $symbol:literal, $real:ident, $arguments:tt $body:block) => {
        const _: () = {
            in_fortran!(@body $symbol, $real, $arguments $body);
            $(in_fortran!(@name $name, $arguments);)*
        };
    };
    (@body $symbol:literal, $real:ident, ($($argument:ident,)* $(; $($length:ident,)*)?) $body:block) => {
        #[allow(clippy::too_many_arguments)]
        unsafe extern "C-unwind" fn body($($argument: Address,)* error: *mut c_int, $($($length: usize,)*)?) {
            let $real = |$($argument: Address),*| {
                static FUNCTION: Function = Function::new($symbol);
                let Some(address) = FUNCTION.find() else { return errors::lacking($symbol) };
                let mut code = 0;
                // SAFETY: it takes the arguments of this function, by address.
                unsafe {
                    type Real = unsafe extern "C-unwind" fn($($argument: Address,)* &mut c_int, $($($length: usize,)*)?);
                    std::mem::transmute::<Address, Real>(address)($($argument,)* &mut code, $($($length,)*)?)
                };
                code
            };
            // SAFETY: the program's promise to MPI. `mpi_f08` may leave the last argument out.
            unsafe {
                let code = $body;
                error.as_mut().map(|error| *error = code)
            };
        }
    };
    (@name $name:literal, ($($argument:ident,)* $(; $($length:ident,)*)?)) => {
        const _: () = {
            #[unsafe(export_name = $name)]
            unsafe extern "C-unwind" fn entry($($argument: Address,)* error: *mut c_int, $($($length: usize,)*)?) {
                // SAFETY: the program's promise to MPI.
                unsafe { body($($argument,)* error, $($($length,)*)?) }
            }
        };
    };
}

include!(concat!(env!("OUT_DIR"), "/entries.rs"));

fn starting(real: impl FnOnce() -> c_int) -> c_int {
    layer::expect_own_mpi();
    let code = real();
    catch_unwind(layer::after_init).map_or(ffi::MPI_ERR_INTERN as c_int, |_| code)
}

in_c!(MPI_Init, "PMPI_Init", real, (argc: *mut c_int, argv: *mut *mut *mut c_char,) { starting(|| real(argc, argv)) });
in_c!(
    MPI_Init_thread, "PMPI_Init_thread", real,
    (argc: *mut c_int, argv: *mut *mut *mut c_char, required: c_int, provided: *mut c_int,)
    { starting(|| real(argc, argv, required, provided)) }
);

#[cfg(open_mpi)]
in_fortran!(
    ["mpi_init", "mpi_init_", "mpi_init__", "MPI_INIT", "ompi_init_f"], c"pmpi_init_", real, ()
    { MPI_Init(null_mut(), null_mut()) }
);
#[cfg(open_mpi)]
in_fortran!(
    ["mpi_init_thread", "mpi_init_thread_", "mpi_init_thread__", "MPI_INIT_THREAD", "ompi_init_thread_f"],
    c"pmpi_init_thread_", real, (required, provided,)
    { MPI_Init_thread(null_mut(), null_mut(), *required.cast(), provided.cast()) }
);
#[cfg(not(open_mpi))]
in_fortran!(["mpi_init_f08_"], c"mpi_init_f08_", real, () { MPI_Init(null_mut(), null_mut()) });
#[cfg(not(open_mpi))]
in_fortran!(
    ["mpi_init_thread_f08_"], c"mpi_init_thread_f08_", real, (required, provided,)
    { MPI_Init_thread(null_mut(), null_mut(), *required.cast(), provided.cast()) }
);
