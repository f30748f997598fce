//! Under an MPI that does no more than the standard promises: the ranks of an all-reduce get different bits,
//! and `MPI_IN_PLACE` can't be guessed.

use std::ffi::{CStr, c_int, c_void};

use allcomm::Op;
use allcomm_launch::Job;
use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op};

type Reduce = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    c_int,
    MPI_Datatype,
    MPI_Op,
    MPI_Comm,
) -> c_int;

/// # Safety
/// As for the function of that `name` in MPI, which has this signature.
unsafe fn reduce(
    name: &CStr,
    (src, dst, count, datatype, op, comm): (
        *const c_void,
        *mut c_void,
        c_int,
        MPI_Datatype,
        MPI_Op,
        MPI_Comm,
    ),
) -> c_int {
    assert!(src.addr().wrapping_add(1) > 2, "{name:?} got MPI_IN_PLACE");
    // SAFETY: the caller's promise, so `dst` holds that many elements.
    unsafe {
        let real: Reduce = std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, name.as_ptr()));
        let code = real(src, dst, count, datatype, op, comm);
        let mut rank = 0;
        ffi::MPI_Comm_rank(comm, &mut rank);
        if name == c"PMPI_Allreduce" && datatype == ffi::RSMPI_DOUBLE && count > 0 {
            *dst.cast::<u64>() ^= rank as u64;
        }
        code
    }
}

/// Defines functions that take the place of MPI's.
macro_rules! replace {
    ($($name:ident => $real:literal,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: *const c_void, b: *mut c_void, c: c_int, d: MPI_Datatype, e: MPI_Op, f: MPI_Comm) -> c_int {
            // SAFETY: the caller takes it for MPI's.
            unsafe { reduce($real, (a, b, c, d, e, f)) }
        }
    )*};
}

replace! {
    MPI_Allreduce => c"PMPI_Allreduce",
    PMPI_Allreduce => c"PMPI_Allreduce",
}

#[test]
fn all_ranks_get_the_same_bits_and_may_mix_the_forms_of_a_call() {
    Job::new(3).env("ALLCOMM_HOST_ROUTE", "mpi").test(|| {
        let world = allcomm::init().unwrap();
        let mut random = fastrand::Rng::with_seed(world.rank() as u64);
        for len in [1, 400, 900, 20_000] {
            let src = Vec::from_iter((0..3 * len).map(|_| random.f64()));
            let mut sums = src.clone();
            if world.rank() == 1 {
                world.all_reduce_in_place(&mut sums, Op::Sum).unwrap();
            } else {
                world.all_reduce(&src, &mut sums, Op::Sum).unwrap();
            }
            let all = world.all_gather_shaped(&sums, 0).unwrap();
            assert!(all.chunks(sums.len()).all(|theirs| theirs == sums), "{len} elements");
        }
    });
}
