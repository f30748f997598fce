//! The first communicator.

use allcomm_engine::raw::{self, Config};
use pyo3::prelude::*;

use crate::handle::Handle;
use crate::wait::{call, duration, exception};

/// What is `None` is left to its variable.
#[pyclass(frozen, module = "allcomm._native")]
pub struct Settings(Config);

#[pymethods]
impl Settings {
    #[new]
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
        config = device.into_iter().fold(config, Config::device);
        Ok(Self(reproducible.into_iter().fold(config, Config::reproducible)))
    }

    /// In seconds, from its variable if none was given. It is infinite if there is no limit.
    fn timeout(&self) -> f64 {
        raw::timeout_of(self.0.clone()).map_or(f64::INFINITY, |timeout| timeout.as_secs_f64())
    }
}

#[pyclass(frozen, module = "allcomm._native")]
pub struct Listener(raw::Listener);

#[pymethods]
impl Listener {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        raw::Listener::new().map(Self).map_err(|error| exception(py, error))
    }

    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    fn out_of_reach(&self, py: Python, addresses: Vec<Vec<u8>>) -> PyResult<Vec<usize>> {
        self.0.out_of_reach(&addresses).map_err(|error| exception(py, error))
    }

    /// `members` are the ranks in the world of those at the `addresses`.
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
        raw::Communicator::init(settings.0.clone(), std::panic::Location::caller()).map(Handle::new)
    })
}

/// The package has checked that the handle is a live one of this MPI's.
#[cfg(feature = "mpi")]
#[pyfunction]
pub fn from_fortran(py: Python, handle: i32, settings: &Settings) -> PyResult<Handle> {
    call(py, || {
        // SAFETY: the package's promise.
        unsafe { raw::Communicator::from_fortran(handle, settings.0.clone()) }.map(Handle::new)
    })
}

#[cfg(feature = "mpi")]
#[pyfunction]
pub fn of_world_ranks(py: Python, ranks: Vec<usize>, settings: &Settings) -> PyResult<Handle> {
    call(py, || raw::Communicator::of_world_ranks(&ranks, settings.0.clone()).map(Handle::new))
}

/// The MPI launcher that has started this process: in words, and with its number of ranks if it gives that.
#[pyfunction]
pub fn mpi_launcher() -> Option<(String, Option<usize>)> {
    let launcher = raw::Launcher::detect()?;
    Some((launcher.to_string(), launcher.ranks()))
}
