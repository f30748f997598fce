//! Messages on `MPI_COMM_WORLD`, with nothing added to MPI's own calls.
//!
//! These are called only while MPI is running. Return codes are not read, because an error ends the job.

use std::ffi::c_int;
use std::mem;

use mpi::ffi::{
    self, MPI_Datatype, MPI_Request, RSMPI_COMM_WORLD as WORLD, RSMPI_DOUBLE as DOUBLE,
    RSMPI_STATUS_IGNORE as IGNORE,
};
use mpi::traits::{AsRaw, Equivalence};

/// The tag of every message that needs none.
pub const TAG: c_int = 0;

/// Whether a send may end before its receive has begun.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Standard,
    Synchronous,
}

fn datatype_of<T: Equivalence>() -> MPI_Datatype {
    T::equivalent_datatype().as_raw()
}

pub fn send<T: Equivalence>(src: &[T], to: usize) {
    let count = src.len() as c_int;
    // SAFETY: MPI is running, and the slice has that many elements of the type.
    unsafe {
        ffi::MPI_Send(src.as_ptr().cast(), count, datatype_of::<T>(), to as c_int, TAG, WORLD)
    };
}

pub fn send_synchronous(src: &[f64], to: usize) {
    let count = src.len() as c_int;
    // SAFETY: MPI is running, and the slice has that many doubles.
    unsafe { ffi::MPI_Ssend(src.as_ptr().cast(), count, DOUBLE, to as c_int, TAG, WORLD) };
}

/// Receives from that rank, or with `None` from any. Returns the message's status.
pub fn receive<T: Equivalence>(dst: &mut [T], from: Option<usize>) -> ffi::MPI_Status {
    let count = dst.len() as c_int;
    let address = dst.as_mut_ptr().cast();
    // SAFETY: MPI is running, the slice has room for that many elements of the type, and a status
    // has only integers.
    unsafe {
        let from = from.map_or(ffi::RSMPI_ANY_SOURCE, |rank| rank as c_int);
        let mut status = mem::zeroed();
        ffi::MPI_Recv(address, count, datatype_of::<T>(), from, TAG, WORLD, &mut status);
        status
    }
}

/// Waits for a message from any rank, and returns its status.
pub fn probe() -> ffi::MPI_Status {
    // SAFETY: MPI is running, and a status has only integers.
    unsafe {
        let mut status = mem::zeroed();
        ffi::MPI_Probe(ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG, WORLD, &mut status);
        status
    }
}

/// Returns the number of doubles in the message that has this `status`.
pub fn doubles_in(status: &ffi::MPI_Status) -> usize {
    let mut count = 0;
    // SAFETY: MPI is running, and can write the count.
    unsafe { ffi::MPI_Get_count(status, DOUBLE, &mut count) };
    count as usize
}

pub fn send_receive(src: &[f64], to: usize, dst: &mut [f64], from: usize) {
    // SAFETY: MPI is running, and each count is the length of its slice.
    unsafe {
        ffi::MPI_Sendrecv(
            src.as_ptr().cast(),
            src.len() as c_int,
            DOUBLE,
            to as c_int,
            TAG,
            dst.as_mut_ptr().cast(),
            dst.len() as c_int,
            DOUBLE,
            from as c_int,
            TAG,
            WORLD,
            IGNORE,
        );
    }
}

/// The `values` of one message, and the `rank` at its other end.
pub struct Transfer<Values> {
    pub values: Values,
    pub rank: usize,
    pub tag: c_int,
}

impl<Values> Transfer<Values> {
    pub fn untagged(values: Values, rank: usize) -> Self {
        Self { values, rank, tag: TAG }
    }
}

/// Room for the requests of messages that are under way together, which is kept from call to call.
#[derive(Default)]
pub struct Requests(Vec<MPI_Request>);

impl Requests {
    /// Starts all `receives` and then all `sends`, and waits for them.
    pub fn transfer<'a>(
        &mut self,
        receives: impl IntoIterator<Item = Transfer<&'a mut [f64]>>,
        sends: impl IntoIterator<Item = Transfer<&'a [f64]>>,
        mode: Mode,
    ) {
        self.0.clear();
        for Transfer { values, rank, tag } in receives {
            // SAFETY: the slice stays borrowed until the wait below.
            self.0.push(unsafe { start_receive(values, rank, tag) });
        }
        let start_send = match mode {
            Mode::Standard => ffi::MPI_Isend,
            Mode::Synchronous => ffi::MPI_Issend,
        };
        for Transfer { values, rank, tag } in sends {
            let address = values.as_ptr().cast();
            let count = values.len() as c_int;
            let mut request = no_request();
            // SAFETY: MPI is running, and the slice has that many doubles. It stays borrowed until the wait below.
            unsafe { start_send(address, count, DOUBLE, rank as c_int, tag, WORLD, &mut request) };
            self.0.push(request);
        }
        let count = self.0.len() as c_int;
        // SAFETY: the list has that many requests, which have all been started.
        unsafe { ffi::MPI_Waitall(count, self.0.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE) };
    }
}

pub fn no_request() -> MPI_Request {
    // SAFETY: MPI's constants never change.
    unsafe { ffi::RSMPI_REQUEST_NULL }
}

/// # Safety
/// `dst` must stay allocated and otherwise unused until the request has been waited for.
pub unsafe fn start_receive(dst: &mut [f64], from: usize, tag: c_int) -> MPI_Request {
    let address = dst.as_mut_ptr().cast();
    let count = dst.len() as c_int;
    let mut request = no_request();
    // SAFETY: MPI is running, and the slice has room for that many doubles. The caller leaves it to MPI.
    unsafe { ffi::MPI_Irecv(address, count, DOUBLE, from as c_int, tag, WORLD, &mut request) };
    request
}
