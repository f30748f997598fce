//! The C and Fortran entry points. Each is as safe to call as the MPI function that it stands in for.
//!
//! All but those that start MPI come from `calls.txt`. A Fortran one hands its own arguments to MPI's Fortran function, so only a
//! call that we take over or stage is ever converted.

#![allow(
    non_snake_case,
    unused_variables,
    unused_parens,
    clippy::useless_conversion,
    clippy::redundant_closure,
    clippy::too_many_arguments,
    reason = "the names and the signatures are MPI's, and the bodies are generated"
)]

use std::ffi::{c_char, c_int, c_void};
use std::panic::catch_unwind;
use std::ptr::null_mut;

use allcomm_engine::raw::{Blocks, Collective};
use mpi::ffi::{
    self, MPI_Comm, MPI_Datatype, MPI_File, MPI_Group, MPI_Info, MPI_Op, MPI_Request, MPI_Status,
    MPI_Win,
};

use crate::call::Representation::{External, Native};
use crate::call::{Call, Form, Handles, Kind};
use crate::completion::{self, Until};
use crate::libraries::Function;
use crate::refusal::{self, Owner};
use crate::requests::{self, Requests};
use crate::staging::Swaps;
use crate::{communicators, creation, errors, fortran, intercept, layer};

type Address = *mut c_void;

/// Defines `$name`, whose `$body` may call the function of that `$symbol` as `$real`.
macro_rules! in_c {
    ($name:ident, $symbol:literal, $real:ident, ($($argument:ident: $type:ty,)*) $body:block) => {
        /// # Safety
        /// The arguments are valid for the MPI function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            // A C++ program's error handler may throw.
            unsafe extern "C-unwind" {
                #[link_name = $symbol]
                fn $real($($argument: $type),*) -> c_int;
            }
            // SAFETY: the body needs only what MPI's function needs of the program's arguments.
            unsafe { $body }
        }
    };
}

/// This is [`in_c`] for a function that the loaded release of MPI may lack.
#[cfg(open_mpi)]
macro_rules! in_c_if_found {
    ($name:ident, $symbol:literal, $real:ident, ($($argument:ident: $type:ty,)*) $body:block) => {
        /// # Safety
        /// The arguments are valid for the MPI function of this name.
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            type Real = unsafe extern "C-unwind" fn($($type),*) -> c_int;
            static FUNCTION: Function = Function::new($symbol);
            let Some(address) = FUNCTION.find() else { return errors::lacking($symbol) };
            // SAFETY: MPI's function of that symbol has the arguments of this one.
            let $real = unsafe { std::mem::transmute::<Address, Real>(address) };
            // SAFETY: the body needs only what MPI's function needs of the program's arguments.
            unsafe { $body }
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
        /// # Safety
        /// The arguments are valid for the Fortran function of that symbol.
        unsafe extern "C-unwind" fn body($($argument: Address,)* error: *mut c_int, $($($length: usize,)*)?) {
            let $real = |$($argument: Address),*| {
                static FUNCTION: Function = Function::new($symbol);
                let Some(address) = FUNCTION.find() else { return errors::lacking($symbol) };
                let mut code = 0;
                // SAFETY: MPI's function takes the arguments of this one, by address, and they are the program's.
                unsafe {
                    type Real = unsafe extern "C-unwind" fn($($argument: Address,)* &mut c_int, $($($length: usize,)*)?);
                    std::mem::transmute::<Address, Real>(address)($($argument,)* &mut code, $($($length,)*)?)
                };
                code
            };
            // SAFETY: the body needs only what MPI's function needs of the program's arguments. The last
            // is for MPI to write, unless `mpi_f08` has left it out.
            unsafe {
                let code = $body;
                if !error.is_null() {
                    *error = code;
                }
            }
        }
    };
    (@name $name:literal, ($($argument:ident,)* $(; $($length:ident,)*)?)) => {
        const _: () = {
            /// # Safety
            /// The arguments are valid for the MPI function of this name.
            #[unsafe(export_name = $name)]
            unsafe extern "C-unwind" fn entry($($argument: Address,)* error: *mut c_int, $($($length: usize,)*)?) {
                // SAFETY: all these names stand for the one function, whose arguments the program passes.
                unsafe { body($($argument,)* error, $($($length,)*)?) }
            }
        };
    };
}

include!(concat!(env!("OUT_DIR"), "/entries.rs"));

/// Makes the `real` call that starts MPI, and then starts the layer.
fn starting(real: impl FnOnce() -> c_int) -> c_int {
    layer::expect_own_mpi();
    let code = real();
    match catch_unwind(layer::after_init) {
        Ok(()) => code,
        Err(_panic) => ffi::MPI_ERR_INTERN as c_int,
    }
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
