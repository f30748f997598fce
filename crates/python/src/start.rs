//! The first communicator.

use allcomm_engine::raw::{self, Config};
use pyo3::prelude::*;

use crate::handle::Handle;
use crate::wait::{call, duration, exception};

/// The settings of a new communicator. One that is `None` is left to its variable.
#[pyclass(frozen, module = "allcomm._native")]
pub struct Settings(Config);

#[pymethods]
impl Settings {
    #[new]
    #[pyo3(signature = (*, timeout=None, device=None, reproducible=None, will_synchronize=false))]
    fn new(
        timeout: Option<f64>,
        device: Option<usize>,
        reproducible: Option<bool>,
        will_synchronize: bool,
    ) -> PyResult<Self> {
        let mut config = Config::new().will_synchronize(will_synchronize);
        if timeout.is_some() {
            config = config.timeout(duration(timeout)?);
        }
        if let Some(device) = device {
            config = config.device(device);
        }
        if let Some(reproducible) = reproducible {
            config = config.reproducible(reproducible);
        }
        Ok(Self(config))
    }

    /// Returns the timeout in seconds, from its variable if none was given. No limit is infinity.
    fn timeout(&self) -> f64 {
        raw::timeout_of(self.0.clone()).map_or(f64::INFINITY, |timeout| timeout.as_secs_f64())
    }
}

/// The socket on which a rank waits for the others of its node, in a job with no MPI.
#[pyclass(frozen, module = "allcomm._native")]
pub struct Listener(raw::Listener);

#[pymethods]
impl Listener {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        raw::Listener::new(raw::Reach::Anywhere).map(Self).map_err(|error| exception(py, error))
    }

    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    /// Returns the indices of the `addresses` that are on other nodes.
    fn out_of_reach(&self, py: Python, addresses: Vec<Vec<u8>>) -> PyResult<Vec<usize>> {
        self.0.out_of_reach(&addresses).map_err(|error| exception(py, error))
    }

    /// Joins the ranks at the `addresses`, whose ranks in the world are the `members`.
    fn join(
        &self,
        py: Python,
        addresses: Vec<Vec<u8>>,
        members: Vec<usize>,
        settings: &Settings,
    ) -> PyResult<Handle> {
        call(py, || self.0.join_group(&addresses, &members, settings.0.clone()).map(Handle::new))
    }
}

#[cfg(feature = "mpi")]
#[pyfunction]
pub fn init_mpi(py: Python, settings: &Settings) -> PyResult<Handle> {
    call(py, || {
        raw::Communicator::init_mpi(settings.0.clone(), std::panic::Location::caller()).map(Handle::new)
    })
}

/// Joins the ranks of an MPI communicator. Only `from_mpi4py` calls this, once it has checked that
/// the Fortran `handle` is that of a live intracommunicator.
#[cfg(feature = "mpi")]
#[pyfunction]
pub fn from_fortran(py: Python, handle: i32, settings: &Settings) -> PyResult<Handle> {
    call(py, || {
        // SAFETY: the engine needs a live communicator of this MPI's, which `from_mpi4py` has checked.
        unsafe { raw::Communicator::from_fortran(handle, settings.0.clone()) }.map(Handle::new)
    })
}

#[cfg(feature = "mpi")]
#[pyfunction]
pub fn of_world_ranks(py: Python, ranks: Vec<usize>, settings: &Settings) -> PyResult<Handle> {
    call(py, || raw::Communicator::of_world_ranks(&ranks, settings.0.clone()).map(Handle::new))
}

/// An MPI launcher.
#[pyclass(frozen, get_all, module = "allcomm._native")]
pub struct Launcher {
    /// The launcher and the variable that shows it, for a message.
    description: String,
    /// The number of ranks, if the launcher gives that.
    ranks: Option<usize>,
}

/// Returns the MPI launcher that has started this process, if one has.
#[pyfunction]
pub fn mpi_launcher() -> Option<Launcher> {
    let launcher = raw::Launcher::detect()?;
    Some(Launcher { description: launcher.to_string(), ranks: launcher.ranks() })
}
