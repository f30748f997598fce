//! Communicators from, and handles for, code that uses MPI itself.

use allcomm_types::Result;

use crate::call::{Call, Collective};
use crate::mpi::{Comm, ffi, handle};
use crate::{Communicator, Config};

/// Working beside other users of MPI. All ranks call these together.
///
/// A communicator that is made from another is a duplicate: it takes no part in the original's
/// traffic, and the original may be freed. Whoever started MPI still finalizes it, and later calls are
/// then errors.
///
/// A *raw handle* is C's `MPI_Comm`, a pointer or an integer, cast to `usize`.
impl Communicator {
    /// A communicator of the ranks of one of the `mpi` crate's. Needs the feature `mpi-08`.
    ///
    /// ```
    /// let universe = mpi::initialize().unwrap();
    /// let world = allcomm::Communicator::from_mpi(&universe.world(), allcomm::Config::new())?;
    /// world.barrier()?;
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    #[cfg(feature = "mpi-08")]
    pub fn from_mpi(parent: &impl mpi::traits::Communicator, config: Config) -> Result<Self> {
        // SAFETY: the crate's communicators are live, if MPI is running.
        unsafe { Self::adopt_foreign(|| parent.as_raw(), config) }
    }

    /// A communicator of the ranks of a raw handle.
    ///
    /// # Safety
    /// `raw` is a communicator of the MPI that allcomm was built with, and has not been freed.
    pub unsafe fn from_raw(raw: usize, config: Config) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt_foreign(|| handle::from_raw(raw), config) }
    }

    /// A communicator of the ranks of a Fortran handle: an `INTEGER`, or the `MPI_VAL` of `mpi_f08`.
    ///
    /// # Safety
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_fortran(fortran: i32, config: Config) -> Result<Self> {
        // SAFETY: the caller's promise, and MPI is running by the time of the conversion.
        unsafe { Self::adopt_foreign(|| ffi::RSMPI_Comm_f2c(fortran), config) }
    }

    unsafe fn adopt_foreign(
        parent: impl FnOnce() -> ffi::MPI_Comm,
        config: Config,
    ) -> Result<Self> {
        // SAFETY: the callers' promise.
        unsafe { Self::adopt(handle::vet(parent).map_err(|e| e.during(Collective::Init))?, config) }
    }

    /// The raw handle of an MPI communicator of the same ranks, for libraries such as ScaLAPACK. It is
    /// apart from allcomm's own traffic, and valid until this communicator is dropped. Don't free it.
    ///
    /// ```
    /// # let world = allcomm::init()?;
    /// assert_eq!(world.raw_handle()?, world.raw_handle()?);
    /// # Ok::<(), allcomm::Error>(())
    /// ```
    pub fn raw_handle(&self) -> Result<usize> {
        self.lend(|comm| handle::to_raw(comm.raw()))
    }

    /// [`raw_handle`](Self::raw_handle), for Fortran.
    pub fn fortran_handle(&self) -> Result<i32> {
        // SAFETY: the communicator is live.
        self.lend(|comm| unsafe { ffi::RSMPI_Comm_c2f(comm.raw()) })
    }

    /// A new communicator of the `mpi` crate's, with the same ranks. Needs the feature `mpi-08`.
    #[cfg(feature = "mpi-08")]
    pub fn to_mpi(&self) -> Result<mpi::topology::SimpleCommunicator> {
        use mpi::raw::FromRaw;
        // SAFETY: it is a live intracommunicator, which nothing else will free.
        let own = |made: Comm| unsafe { FromRaw::from_raw(made.raw()) };
        self.lend(|comm| comm.duplicate_for_others().map(own))?
    }

    fn lend<T>(&self, convert: impl FnOnce(&Comm) -> T) -> Result<T> {
        let call = Call::bare(Collective::Handle);
        self.engine().perform(&call, |engine| {
            engine.agree(&call, Ok(()), &"")?;
            if engine.lent.is_none() {
                engine.lent = Some(engine.comm().duplicate_for_others()?.into_owned());
            }
            Ok(convert(engine.lent.as_ref().expect("it was just made")))
        })
    }
}
