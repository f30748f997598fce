//! MPI communicators of the same ranks, for code that uses MPI itself.

use allcomm_types::{Error, ErrorKind, Result};

use crate::engine::communicator::Communicator;
use crate::model::call::Call;
use crate::model::collective::Collective;
use crate::model::outcome::Stop;
use crate::transport::mpi::handle::{Handle, OwnedHandle};
use crate::transport::mpi::port::MpiTransport;

impl Communicator {
    /// C's handle of an MPI communicator of the same ranks, which lasts as long as this one.
    pub fn raw_handle(&self) -> Result<usize> {
        self.with_lent_handle(|lent| Ok(lent.to_raw()))
    }

    /// Fortran's handle of that same communicator.
    pub fn fortran_handle(&self) -> Result<i32> {
        self.with_lent_handle(|lent| Ok(lent.to_fortran()))
    }

    /// C's handle of a new MPI communicator of the same ranks, which the caller frees.
    pub fn new_handle(&self) -> Result<usize> {
        let heartbeat = &self.member().comm().heartbeat;
        self.with_lent_handle(|lent| {
            heartbeat.blocking(|| lent.duplicate_for_others()).map(Handle::to_raw)
        })
    }

    /// Gives `convert` the MPI communicator that the program may use, which the first such call makes.
    fn with_lent_handle<T>(&self, convert: impl FnOnce(Handle) -> Result<T>) -> Result<T> {
        let call = Call::bare(Collective::Handle);
        let comm = self.member().comm();
        self.perform(&call, |engine| {
            engine.agree(&call, Ok(()), &"")?;
            let Some(port) = MpiTransport::of(comm) else {
                let message =
                    "ranks that are threads, or were started without MPI, have no MPI communicator";
                return Err(Stop::Refused(Error::new(ErrorKind::Unavailable, message)));
            };
            let lent = match &engine.lent {
                Some(lent) => lent.0,
                None => {
                    let made = comm.heartbeat.blocking(|| port.native().duplicate_for_others())?;
                    engine.lent = Some(OwnedHandle(made));
                    made
                }
            };
            Ok(convert(lent)?)
        })
    }
}
