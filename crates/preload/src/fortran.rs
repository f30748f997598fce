//! Fortran's arguments as C has them.

use std::ffi::{c_int, c_void};
use std::slice;

use mpi::ffi::{self, MPI_Request, MPI_Status};

use crate::handles;

/// Open MPI's `MPI_IN_PLACE` and `MPI_BOTTOM` are variables, known by their addresses.
#[cfg(open_mpi)]
#[inline]
pub fn buffer(address: *mut c_void) -> *mut c_void {
    /// The address of a common block, under each name that it may have.
    fn common_block(name: &str) -> [usize; 4] {
        [
            format!("{name}_\0"),
            format!("{name}__\0"),
            format!("{name}\0"),
            name.to_uppercase() + "\0",
        ]
        // SAFETY: the name is a C string.
        .map(|name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr().cast()) }.addr())
    }
    static SPECIAL: std::sync::LazyLock<[[usize; 4]; 2]> = std::sync::LazyLock::new(|| {
        ["mpi_fortran_in_place", "mpi_fortran_bottom"].map(common_block)
    });
    match SPECIAL.iter().position(|addresses| addresses.contains(&address.addr())) {
        Some(0) if !address.is_null() => handles::IN_PLACE,
        Some(_) => std::ptr::null_mut(),
        None => address,
    }
}

/// # Safety
/// It is the address of a handle.
#[cfg(open_mpi)]
#[inline]
pub unsafe fn datatype(handle: *mut c_void) -> ffi::MPI_Datatype {
    // SAFETY: the caller's promise.
    unsafe { ffi::PMPI_Type_f2c(*handle.cast()) }
}

/// A status lies alike in both languages.
pub fn statuses(address: *mut c_void) -> *mut MPI_Status {
    if handles::is_ignored(address.cast()) {
        // SAFETY: the constant is never written.
        unsafe { ffi::RSMPI_STATUSES_IGNORE }
    } else {
        address.cast()
    }
}

/// Makes a `call` of C's on a `number` of requests, or one, which it may have `changed`. Its `outcount` of indices, or one, then count
/// from 1.
///
/// # Safety
/// The addresses are those arguments of the call, or null where it lacks one.
pub unsafe fn with_requests(
    (number, handles, changed): (*mut c_void, *mut c_void, bool),
    [outcount, index]: [*mut c_void; 2],
    call: impl FnOnce(*mut MPI_Request) -> c_int,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let count =
            |at: *mut c_void| at.cast::<c_int>().as_ref().map_or(1, |&count| count.max(0) as usize);
        let handle = |at: usize| handles.cast::<c_int>().add(at);
        let mut requests =
            Vec::from_iter((0..count(number)).map(|at| ffi::RSMPI_Request_f2c(*handle(at))));
        let code = call(requests.as_mut_ptr());
        for (at, &request) in requests.iter().enumerate().filter(|_| changed) {
            *handle(at) = ffi::RSMPI_Request_c2f(request);
        }
        if !index.is_null() && (outcount.is_null() || [0, handles::ERR_IN_STATUS].contains(&code)) {
            let indices = slice::from_raw_parts_mut(index.cast::<c_int>(), count(outcount));
            indices.iter_mut().filter(|index| **index >= 0).for_each(|index| *index += 1);
        }
        code
    }
}
