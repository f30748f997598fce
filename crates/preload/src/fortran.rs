//! Converts Fortran's arguments to what C would have passed.

use std::ffi::{c_int, c_void};
use std::slice;

use mpi::ffi::{self, MPI_Request, MPI_Status};

use crate::errors::SUCCESS;
use crate::handles;

/// Converts the address of a buffer. In Fortran, Open MPI's `MPI_IN_PLACE` and `MPI_BOTTOM` are
/// variables in common blocks, known by their addresses.
#[cfg(open_mpi)]
#[inline]
pub fn buffer(address: *mut c_void) -> *mut c_void {
    use std::sync::LazyLock;

    /// Each field has the address of a common block under each name that it may have, or 0.
    struct Sentinels {
        in_place: [usize; 4],
        bottom: [usize; 4],
    }

    fn common_block(name: &str) -> [usize; 4] {
        let spellings = [format!("{name}_"), format!("{name}__"), name.into(), name.to_uppercase()];
        spellings.map(|spelling| {
            let symbol = std::ffi::CString::new(spelling).expect("the name has no NUL");
            crate::libraries::global_symbol(&symbol).map_or(0, |address| address.addr())
        })
    }

    static SENTINELS: LazyLock<Sentinels> = LazyLock::new(|| Sentinels {
        in_place: common_block("mpi_fortran_in_place"),
        bottom: common_block("mpi_fortran_bottom"),
    });

    let Sentinels { in_place, bottom } = &*SENTINELS;
    if address.is_null() || bottom.contains(&address.addr()) {
        std::ptr::null_mut()
    } else if in_place.contains(&address.addr()) {
        handles::IN_PLACE
    } else {
        address
    }
}

/// # Safety
/// `handle` is the address of Fortran's handle of a type.
#[cfg(open_mpi)]
#[inline]
pub unsafe fn datatype(handle: *mut c_void) -> ffi::MPI_Datatype {
    // SAFETY: the caller's address holds a handle, which is an integer.
    unsafe { ffi::PMPI_Type_f2c(*handle.cast()) }
}

/// Converts the address of a status, or of several. A status is laid out alike in both languages.
pub fn statuses(address: *mut c_void) -> *mut MPI_Status {
    if handles::is_ignored(address.cast()) {
        // SAFETY: the constant is never written.
        unsafe { ffi::RSMPI_STATUSES_IGNORE }
    } else {
        address.cast()
    }
}

/// Those arguments of a Fortran call on requests that C has in another form. Each is the address of
/// integers, or null if the call lacks it.
pub struct RequestArguments {
    /// The number of requests, which is otherwise one.
    pub number: *mut c_void,
    pub handles: *mut c_void,
    /// The call may change the handles.
    pub writes_handles: bool,
    /// The number of indices that the call gives, which is otherwise one.
    pub outcount: *mut c_void,
    /// The indices of the requests that it has completed, which Fortran counts from 1.
    pub index: *mut c_void,
}

impl RequestArguments {
    /// Makes C's form of the `call` on C's handles, and converts what it gives back.
    ///
    /// # Safety
    /// The addresses are valid as those arguments of the call.
    pub unsafe fn call_in_c(self, call: impl FnOnce(*mut MPI_Request) -> c_int) -> c_int {
        let handles = self.handles.cast::<c_int>();
        // SAFETY: the caller's `number` is null or an integer.
        let number = unsafe { count_at(self.number) };
        // SAFETY: the caller has that many handles.
        let in_c = |at: usize| unsafe { ffi::RSMPI_Request_f2c(*handles.add(at)) };
        let mut requests = Vec::from_iter((0..number).map(in_c));
        let code = call(requests.as_mut_ptr());
        if self.writes_handles {
            for (at, request) in requests.into_iter().enumerate() {
                // SAFETY: the caller has that many handles, which this call may write.
                unsafe { *handles.add(at) = ffi::RSMPI_Request_c2f(request) };
            }
        }
        let knows_count =
            self.outcount.is_null() || code == SUCCESS || code == handles::ERR_IN_STATUS;
        if !self.index.is_null() && knows_count {
            // SAFETY: the call has written that many indices to the caller's list.
            let indices = unsafe {
                slice::from_raw_parts_mut(self.index.cast::<c_int>(), count_at(self.outcount))
            };
            for index in indices {
                // A negative one is `MPI_UNDEFINED`.
                if *index >= 0 {
                    *index += 1;
                }
            }
        }
        code
    }
}

/// Returns the count at `address`, or 1 if that is null.
///
/// # Safety
/// The address is null, or holds an integer.
unsafe fn count_at(address: *mut c_void) -> usize {
    // SAFETY: the caller's address is null or holds an integer.
    match unsafe { address.cast::<c_int>().as_ref() } {
        Some(&count) => count.max(0) as usize,
        None => 1,
    }
}
