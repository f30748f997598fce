//! Under an MPI that does no more than the standard promises: the ranks of an all-reduce get different bits,
//! and `MPI_IN_PLACE` can't be guessed.

use std::ffi::{c_int, c_void};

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

/// Defines functions that take the place of MPI's all-reduce.
macro_rules! replace {
    ($($name:ident),*) => {$(
        /// Calls the real function, and then gives each rank's first `double` other low bits.
        ///
        /// # Safety
        /// The handles are live, and `src` and `dst` each hold `count` elements of the `datatype`.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            src: *const c_void,
            dst: *mut c_void,
            count: c_int,
            datatype: MPI_Datatype,
            op: MPI_Op,
            comm: MPI_Comm,
        ) -> c_int {
            assert!(!could_be_in_place(src), "PMPI_Allreduce got MPI_IN_PLACE");
            // SAFETY: the real function needs the live handles and arrays that the caller promises.
            let code = unsafe { real_all_reduce()(src, dst, count, datatype, op, comm) };
            // SAFETY: nothing writes this constant.
            if datatype == unsafe { ffi::RSMPI_DOUBLE } && count > 0 {
                let mut rank = 0;
                // SAFETY: the call needs a live communicator, which the caller promises.
                unsafe { ffi::MPI_Comm_rank(comm, &mut rank) };
                // SAFETY: the caller promises `count` doubles at `dst`, so there is a first.
                unsafe { *dst.cast::<u64>() ^= rank as u64 };
            }
            code
        }
    )*};
}

replace!(MPI_Allreduce, PMPI_Allreduce);

/// Whether `address` is -1, 0 or 1, which are the values that MPIs give `MPI_IN_PLACE`.
fn could_be_in_place(address: *const c_void) -> bool {
    (-1..=1).contains(&(address.addr() as isize))
}

fn real_all_reduce() -> Reduce {
    // SAFETY: the name is terminated, and MPI's library defines it with this signature.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"PMPI_Allreduce".as_ptr())) }
}

#[test]
fn mpi_all_ranks_get_the_same_bits_and_may_mix_the_forms_of_a_call() {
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
