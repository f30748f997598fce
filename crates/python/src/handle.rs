//! A communicator: what it knows, its groups, and its end.

use std::collections::HashMap;
use std::sync::Mutex;

use allcomm_engine::raw::{Collective, Communicator, Route};
use allcomm_types::{Error, Result, lock};
use pyo3::prelude::*;

use crate::wait::{call, exception, mistake};

#[pyclass(frozen, module = "allcomm._native")]
pub struct Handle(Mutex<Option<Communicator>>);

pub fn named(name: &str) -> PyResult<Collective> {
    Collective::named(name).ok_or_else(|| mistake(format!("no collective is called {name}")))
}

impl Handle {
    pub fn new(world: Communicator) -> Self {
        Self(Mutex::new(Some(world)))
    }

    /// A share for one call, so that other threads can make theirs, or close it.
    #[inline]
    pub fn world(&self, py: Python) -> PyResult<Communicator> {
        let world = lock(&self.0).as_ref().map(Communicator::share);
        world.ok_or_else(|| exception(py, Error::invalid("the communicator has been closed")))
    }

    /// Makes a call, which may wait.
    pub fn call<T: Send>(
        &self,
        py: Python,
        body: impl FnOnce(&Communicator) -> Result<T>,
    ) -> PyResult<T> {
        let world = self.world(py)?;
        call(py, move || body(&world))
    }
}

#[pymethods]
impl Handle {
    /// The rank, the size, the ranks of this node and the number of nodes.
    fn place(&self, py: Python) -> PyResult<(usize, usize, Vec<usize>, usize)> {
        self.world(py).map(|it| (it.rank(), it.size(), it.node_ranks().into(), it.node_count()))
    }

    fn gpu(&self, py: Python) -> PyResult<usize> {
        self.call(py, |world| Ok(world.device()?.ordinal()))
    }

    fn info(&self, py: Python) -> PyResult<String> {
        self.call(py, |world| Ok(world.info()?.to_string()))
    }

    /// The calls and the bytes of each route that has been used.
    fn stats(&self, py: Python) -> PyResult<HashMap<String, (u64, u64)>> {
        let stats = self.call(py, |world| Ok(world.stats()))?;
        let routes = Route::ALL.iter().map(|&route| (route.to_string(), stats.usage(route)));
        let messages = [("sent".into(), stats.sent()), ("received".into(), stats.received())];
        let used = routes.chain(messages).filter(|it| it.1.calls() > 0);
        Ok(used.map(|(name, usage)| (name, (usage.calls(), usage.bytes()))).collect())
    }

    fn duplicate(&self, py: Python) -> PyResult<Self> {
        self.call(py, |world| world.duplicate().map(Self::new))
    }

    fn split(&self, py: Python, color: usize, key: isize) -> PyResult<Self> {
        self.call(py, |world| world.split(color, key).map(Self::new))
    }

    fn split_by_node(&self, py: Python) -> PyResult<Self> {
        self.call(py, |world| world.split_by_node().map(Self::new))
    }

    fn subset(&self, py: Python, ranks: Vec<usize>) -> PyResult<Option<Self>> {
        self.call(py, |world| Ok(world.subset(&ranks)?.map(Self::new)))
    }

    /// Takes part in a collective that this rank can't make, and raises.
    fn refuse(&self, py: Python, name: &str, why: &str) -> PyResult<()> {
        let collective = named(name)?;
        self.call(py, |world| Err(world.refuse(collective, Error::invalid(why))))
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        self.call(py, Communicator::synchronize)
    }

    /// A signal's handler may call it.
    fn abort(&self, py: Python, why: &str) {
        let world = lock(&self.0).as_ref().map(Communicator::share);
        py.detach(move || world.map(|world| world.give_up(&Error::invalid(why))));
    }

    pub fn close(&self, py: Python) {
        let world = lock(&self.0).take();
        py.detach(|| drop(world));
    }
}
