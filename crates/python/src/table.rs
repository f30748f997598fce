//! The engine's table of collectives, as Python's package sees it.

use allcomm_engine::raw;
use pyo3::prelude::*;

/// A collective. The class has a constant for each, whose name is the collective's in capitals, such
/// as `Collective.ALL_REDUCE`.
#[pyclass(frozen, module = "allcomm._native")]
pub struct Collective(pub raw::Collective);

impl Collective {
    pub fn add_constants(py: Python) -> PyResult<()> {
        let class = py.get_type::<Self>();
        for &collective in raw::Collective::ALL {
            let name = collective.name().to_uppercase().replace(' ', "_");
            class.setattr(name, Self(collective))?;
        }
        Ok(())
    }
}

#[pymethods]
impl Collective {
    fn __repr__(&self) -> String {
        format!("<the collective {}>", self.0)
    }
}
