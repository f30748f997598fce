//! A communicator: what it knows, its groups, and its end.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use allcomm_engine::raw::{Collective, Communicator, Route};
use allcomm_types::{Error, Result, lock};
use pyo3::prelude::*;

use crate::exit::note_failure;
use crate::owner::Owner;
use crate::wait::{call, duration, exception, mistake};

#[pyclass(frozen, module = "allcomm._native")]
pub struct Handle {
    world: Mutex<Option<Arc<Communicator>>>,
    /// The thread that makes its collectives.
    owner: Arc<Owner>,
    /// What a call raises if there is no communicator.
    why_absent: Option<String>,
}

pub fn named(name: &str) -> PyResult<Collective> {
    Collective::named(name).ok_or_else(|| mistake(format!("no collective is called {name}")))
}

/// Ends the communicator and fails the job, because a second thread has made one of its `calls`.
///
/// Refusing only this call would leave the rank one call behind the others. And if the owner is just the thread that came
/// first, its calls may have met the wrong ones already.
#[cold]
pub fn refuse_thread(py: Python, world: &Communicator, calls: &str) -> PyErr {
    let message = format!(
        "a second thread has made one of {calls}, so the ranks may pair the wrong calls; give each \
         thread a duplicate() of the communicator, or call claim() on the thread whose turn it is"
    );
    note_failure(message.clone());
    let refused = call(py, || {
        let error = Error::invalid(message);
        world.give_up(&error);
        Err::<(), _>(error)
    });
    refused.expect_err("the call only fails")
}

impl Handle {
    pub fn new(world: Arc<Communicator>) -> Self {
        Self { world: Mutex::new(Some(world)), owner: Arc::default(), why_absent: None }
    }

    /// Another handle on its communicator, `world`, with the same owner.
    pub fn sibling(&self, world: &Communicator) -> Self {
        Self { owner: self.owner.clone(), ..Self::new(world.share()) }
    }

    /// A share for one call, so that other threads can make theirs, or close it.
    #[inline]
    pub fn world(&self, py: Python) -> PyResult<Arc<Communicator>> {
        let world = lock(&self.world).clone();
        world.ok_or_else(|| {
            let why = self.why_absent.as_deref().unwrap_or("the communicator has been closed");
            exception(py, Error::invalid(why))
        })
    }

    /// A share for one collective, which only the owner's thread may make.
    #[inline]
    pub fn for_collective(&self, py: Python) -> PyResult<Arc<Communicator>> {
        let world = self.world(py)?;
        if !self.owner.admits_this_thread() && world.size() > 1 {
            return Err(refuse_thread(py, &world, "this communicator's collectives"));
        }
        Ok(world)
    }

    /// Makes a collective.
    pub fn collective<T: Send>(
        &self,
        py: Python,
        body: impl FnOnce(&Communicator) -> Result<T>,
    ) -> PyResult<T> {
        let world = self.for_collective(py)?;
        call(py, move || body(&world))
    }

    /// Makes any other call, which may wait.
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
    /// One with no communicator, whose calls all raise and say `why`.
    #[staticmethod]
    fn absent(why: String) -> Self {
        Self { world: Mutex::new(None), owner: Arc::default(), why_absent: Some(why) }
    }

    /// Makes this thread the one that makes the collectives.
    fn claim(&self) {
        self.owner.claim();
    }

    /// Lets any thread make them, for a caller that keeps them in order itself.
    fn admit_all_threads(&self) {
        self.owner.admit_all();
    }

    /// The rank, the size, the ranks of this node and the number of nodes.
    fn place(&self, py: Python) -> PyResult<(usize, usize, Vec<usize>, usize)> {
        self.world(py).map(|it| (it.rank(), it.size(), it.node_ranks().into(), it.node_count()))
    }

    fn gpu(&self, py: Python) -> PyResult<usize> {
        self.call(py, |world| Ok(world.device()?.ordinal()))
    }

    fn info(&self, py: Python) -> PyResult<String> {
        self.collective(py, |world| Ok(world.info()?.to_string()))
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
        self.collective(py, |world| world.duplicate().map(Self::new))
    }

    fn split(&self, py: Python, color: usize, key: isize) -> PyResult<Self> {
        self.collective(py, |world| world.split(color, key).map(Self::new))
    }

    fn split_by_node(&self, py: Python) -> PyResult<Self> {
        self.collective(py, |world| world.split_by_node().map(Self::new))
    }

    fn subset(&self, py: Python, ranks: Vec<usize>) -> PyResult<Option<Self>> {
        self.collective(py, |world| Ok(world.subset(&ranks)?.map(Self::new)))
    }

    /// Takes part in a collective that this rank can't make, and raises.
    fn refuse(&self, py: Python, name: &str, why: &str) -> PyResult<()> {
        let collective = named(name)?;
        self.collective(py, |world| Err(world.refuse(collective, Error::invalid(why))))
    }

    /// Raises on every rank unless all are in the collective of that `name` and pass the same `terms`.
    fn agree_on(&self, py: Python, name: &str, terms: &str) -> PyResult<()> {
        let collective = named(name)?;
        self.collective(py, |world| world.agree_on(collective, terms))
    }

    /// Replaces the timeout of later collectives, until it is called with `None`.
    fn set_timeout(&self, py: Python, seconds: Option<f64>) -> PyResult<()> {
        self.world(py)?.set_timeout(duration(seconds)?);
        Ok(())
    }

    fn discard_rest(&self, py: Python) -> PyResult<()> {
        self.call(py, |world| {
            world.discard_rest();
            Ok(())
        })
    }

    fn synchronize(&self, py: Python) -> PyResult<()> {
        self.call(py, Communicator::synchronize)
    }

    /// A signal's handler may call it.
    fn abort(&self, py: Python, why: &str) {
        let world = lock(&self.world).clone();
        py.detach(move || world.map(|world| world.give_up(&Error::invalid(why))));
    }

    pub fn close(&self, py: Python) {
        let world = lock(&self.world).take();
        py.detach(|| drop(world));
    }
}
