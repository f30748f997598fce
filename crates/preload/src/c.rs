//! The C entry points. Each is as safe to call as the MPI function that it stands in for.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_void};
use std::panic::catch_unwind;
use std::ptr;

use allcomm_engine::raw::Collective::{
    AllGather, AllReduce, AllToAll, Broadcast, Reduce, ReduceScatter,
};
use mpi::ffi::{self, MPI_Comm as Comm, MPI_Datatype as Type, MPI_Op as Op};

use crate::call::Call;
use crate::handles::IN_PLACE;
use crate::intercept::intercept;
use crate::layer;

type Src = *const c_void;
type Dst = *mut c_void;

/// Defines `$name`, for which `$describe` makes the [`Call`], and `$real` is called with `$passed`.
macro_rules! entry {
    ($name:ident, $real:ident, ($($argument:ident: $type:ty),*) on $comm:ident, $pointers:expr,
     |$types:pat_param| $describe:expr, |$src:pat_param, $dst:pat_param| $passed:tt) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name($($argument: $type,)* $comm: Comm) -> c_int {
            // A C++ program's error handler may throw.
            unsafe extern "C-unwind" {
                fn $real($($argument: $type,)* $comm: Comm) -> c_int;
            }
            // SAFETY: the program's promise to MPI.
            unsafe { intercept($comm, $pointers, |$types| $describe, |$src, $dst| $real $passed) }
        }
    };
}

macro_rules! reduction {
    ($collective:ident, $name:ident, $real:ident, $count:ty $(, $root:ident)?) => {
        entry!(
            $name, $real, (src: Src, dst: Dst, count: $count, datatype: Type, op: Op $(, $root: c_int)?) on comm, (src, dst),
            |types| Call::reduction(types, $collective, (count as _, datatype), op, None$(.or(Some($root)))?),
            |src, dst| (src, dst, count, datatype, op, $($root,)? comm)
        );
    };
}

macro_rules! exchange {
    ($collective:ident, $name:ident, $real:ident, $count:ty) => {
        entry!(
            $name, $real, (src: Src, sent: $count, from: Type, dst: Dst, received: $count, to: Type) on comm, (src, dst),
            |types| {
                let sent = (src != IN_PLACE.cast_const()).then_some((sent as _, from));
                Call::movement(types, $collective, sent, (received as _, to), None)
            },
            |src, dst| (src, sent, from, dst, received, to, comm)
        );
    };
}

macro_rules! broadcast {
    ($name:ident, $real:ident, $count:ty) => {
        entry!(
            $name, $real, (buffer: Dst, count: $count, datatype: Type, root: c_int) on comm, (IN_PLACE, buffer),
            |types| Call::movement(types, Broadcast, None, (count as _, datatype), Some(root)),
            |_, buffer| (buffer, count, datatype, root, comm)
        );
    };
}

reduction!(AllReduce, MPI_Allreduce, PMPI_Allreduce, c_int);
reduction!(Reduce, MPI_Reduce, PMPI_Reduce, c_int, root);
reduction!(ReduceScatter, MPI_Reduce_scatter_block, PMPI_Reduce_scatter_block, c_int);
exchange!(AllGather, MPI_Allgather, PMPI_Allgather, c_int);
exchange!(AllToAll, MPI_Alltoall, PMPI_Alltoall, c_int);
broadcast!(MPI_Bcast, PMPI_Bcast, c_int);
entry!(MPI_Barrier, PMPI_Barrier, () on comm, (IN_PLACE, ptr::null_mut()), |_| Ok(Call::BARRIER), |_, _| (comm));

/// MPI 4's, which mpi4py prefers, and which match those above on another rank.
#[cfg(large_counts)]
mod large {
    use super::*;

    reduction!(AllReduce, MPI_Allreduce_c, PMPI_Allreduce_c, ffi::MPI_Count);
    reduction!(Reduce, MPI_Reduce_c, PMPI_Reduce_c, ffi::MPI_Count, root);
    reduction!(
        ReduceScatter,
        MPI_Reduce_scatter_block_c,
        PMPI_Reduce_scatter_block_c,
        ffi::MPI_Count
    );
    exchange!(AllGather, MPI_Allgather_c, PMPI_Allgather_c, ffi::MPI_Count);
    exchange!(AllToAll, MPI_Alltoall_c, PMPI_Alltoall_c, ffi::MPI_Count);
    broadcast!(MPI_Bcast_c, PMPI_Bcast_c, ffi::MPI_Count);
}

fn starting(real: impl FnOnce() -> c_int) -> c_int {
    layer::expect_own_mpi();
    let code = real();
    catch_unwind(layer::after_init).map_or(ffi::MPI_ERR_INTERN as c_int, |_| code)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPI_Init(argc: *mut c_int, argv: *mut *mut *mut c_char) -> c_int {
    // SAFETY: the program's promise to MPI.
    starting(|| unsafe { ffi::PMPI_Init(argc, argv) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPI_Init_thread(
    argc: *mut c_int,
    argv: *mut *mut *mut c_char,
    required: c_int,
    provided: *mut c_int,
) -> c_int {
    // SAFETY: the program's promise to MPI.
    starting(|| unsafe { ffi::PMPI_Init_thread(argc, argv, required, provided) })
}
