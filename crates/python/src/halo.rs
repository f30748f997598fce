//! The halos of grids and meshes.

use std::mem;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use allcomm_engine::raw::{self, Communicator, Ownership, Place, Raw};
use allcomm_types::{Datatype, Error, Layout, Result, lock};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::arguments::parse_operator;
use crate::array::{Access, Array, no_array, should_enqueue};
use crate::handle::{Handle, refuse_thread};
use crate::owner::Owner;
use crate::wait::{call, mistake};

#[pyclass(frozen, weakref, module = "allcomm._native")]
pub struct Halo {
    /// The plan is gone once the communicator has been closed.
    plan: Mutex<Option<raw::Halo>>,
    world: Handle,
    /// The thread that makes the exchanges. Those of different halos never meet.
    owner: Owner,
    /// The addresses of the fields that an exchange was started with, until it is finished.
    started_with: Mutex<Vec<usize>>,
    element: Datatype,
    layout: Layout,
}

impl Halo {
    pub fn new(world: Handle, plan: raw::Halo) -> Self {
        Self {
            element: plan.element(),
            layout: plan.layout().clone(),
            plan: Mutex::new(Some(plan)),
            world,
            owner: Owner::default(),
            started_with: Mutex::default(),
        }
    }

    /// Returns the communicator for one exchange, which only the owner's thread may make.
    fn world_for_exchange(&self, py: Python) -> PyResult<Arc<Communicator>> {
        let world = self.world.world(py)?;
        if !self.owner.admits_this_thread() && world.size() > 1 {
            return Err(refuse_thread(py, &world, "this halo's exchanges"));
        }
        Ok(world)
    }

    /// Describes an `array` for the engine, once it is known to have the halo's element type.
    fn raw<'a>(&self, world: &Communicator, array: &'a Array, access: Access) -> PyResult<Raw<'a>> {
        if array.element != self.element {
            let message =
                format!("the array holds {}, and the halo {}", array.element, self.element);
            return Err(PyTypeError::new_err(message));
        }
        array.raw(world, self.layout.order(), access)
    }

    fn raws<'a>(
        &self,
        world: &Communicator,
        fields: &'a [Array],
        access: Access,
    ) -> PyResult<Vec<Raw<'a>>> {
        fields.iter().map(|field| self.raw(world, field, access)).collect()
    }

    /// Describes the array of the whole grid, which only the `root` has.
    fn raw_whole<'a>(
        &self,
        world: &Communicator,
        whole: Option<&'a Array>,
        root: usize,
        access: Access,
    ) -> PyResult<Raw<'a>> {
        match whole {
            Some(whole) if world.rank() == root => self.raw(world, whole, access),
            _ => Ok(no_array(Place::Host)),
        }
    }

    /// Refuses other `fields` than those of the start, which would be given those fields' ghosts. The
    /// engine reports a finish with no start, and one with more or fewer fields.
    fn check_finish(&self, fields: &[Array]) -> PyResult<()> {
        let started_with = mem::take(&mut *lock(&self.started_with));
        for (index, (address, field)) in started_with.into_iter().zip(fields).enumerate() {
            if field.address != address {
                return Err(mistake(format!(
                    "field {index} is not the one that the exchange was started with; pass finish \
                     the same arrays, in the same order"
                )));
            }
        }
        Ok(())
    }

    /// Makes a call on the plan, which may wait.
    fn with_plan(
        &self,
        py: Python,
        body: impl FnOnce(&mut raw::Halo) -> Result<()>,
    ) -> PyResult<()> {
        call(py, || {
            let Ok(mut plan) = self.plan.try_lock() else {
                return Err(Error::invalid("another thread is using the halo"));
            };
            match plan.as_mut() {
                Some(plan) => body(plan),
                None => Err(Error::invalid("the communicator has been closed")),
            }
        })
    }
}

#[pymethods]
impl Halo {
    /// Makes the halo of a mesh, for cells that have the type of the array `like`.
    #[new]
    fn indexed(
        handle: &Bound<Handle>,
        like: Array,
        owned: usize,
        ghosts: Vec<usize>,
    ) -> PyResult<Self> {
        let element = like.element;
        let py = handle.py();
        let handle = handle.get();
        handle.collective(py, |world| {
            let plan = world.indexed_halo(element, owned, &ghosts)?;
            Ok(Self::new(handle.sibling(world), plan))
        })
    }

    fn claim(&self) {
        self.owner.claim();
    }

    /// Drops the plan, unless another thread is using it.
    fn close(&self, py: Python) {
        self.world.close(py);
        py.detach(|| {
            if let Ok(mut plan) = self.plan.try_lock() {
                *plan = None;
            }
        });
    }

    fn shape(&self) -> Vec<usize> {
        self.layout.shape().into()
    }

    /// Makes an exchange, or with an `op` an accumulation. On a GPU it may only be enqueued.
    fn exchange(&self, py: Python, fields: Vec<Array>, op: Option<&str>) -> PyResult<()> {
        let world = self.world_for_exchange(py)?;
        let op = op.map(parse_operator).transpose()?;
        let raws = self.raws(&world, &fields, Access::Write)?.into_iter();
        self.with_plan(py, |plan| {
            if !fields.is_empty() && should_enqueue(&world, &fields)? {
                // SAFETY: the fields have the halo's type, and their library frees them in the order
                // of their stream, and so after the work.
                unsafe { plan.enqueue_exchange(raws, op, Ownership::Foreign) }
            } else {
                // SAFETY: the fields have the halo's type, and are held until the call is over.
                unsafe { plan.exchange(raws, op) }
            }
        })
    }

    /// Starts an exchange, or with an `op` an accumulation.
    fn start(&self, py: Python, fields: Vec<Array>, op: Option<&str>) -> PyResult<()> {
        let world = self.world_for_exchange(py)?;
        let op = op.map(parse_operator).transpose()?;
        let raws = self.raws(&world, &fields, Access::Read)?.into_iter();
        // SAFETY: the fields have the halo's type, and are held until the call has copied their cells.
        self.with_plan(py, |plan| unsafe { plan.start(raws, op) })?;
        *lock(&self.started_with) = fields.iter().map(|field| field.address).collect();
        Ok(())
    }

    fn finish(&self, py: Python, fields: Vec<Array>) -> PyResult<()> {
        let world = self.world_for_exchange(py)?;
        self.check_finish(&fields)?;
        let raws = self.raws(&world, &fields, Access::Write)?.into_iter();
        // SAFETY: the fields have the halo's type, and are held until the call is over.
        self.with_plan(py, |plan| unsafe { plan.finish(raws) })
    }

    fn abandon(&self, py: Python) -> PyResult<()> {
        lock(&self.started_with).clear();
        self.with_plan(py, |plan| {
            plan.abandon();
            Ok(())
        })
    }

    fn gather(&self, py: Python, field: Array, whole: Option<Array>, root: usize) -> PyResult<()> {
        let world = self.world.for_collective(py)?;
        let field = self.raw(&world, &field, Access::Read)?;
        let whole = self.raw_whole(&world, whole.as_ref(), root, Access::Write)?;
        // SAFETY: both have the halo's type, and are held until the call is over. They may overlap.
        self.with_plan(py, |plan| unsafe { plan.gather(field, whole, root) })
    }

    fn scatter(&self, py: Python, whole: Option<Array>, field: Array, root: usize) -> PyResult<()> {
        let world = self.world.for_collective(py)?;
        let field = self.raw(&world, &field, Access::Write)?;
        let whole = self.raw_whole(&world, whole.as_ref(), root, Access::Read)?;
        // SAFETY: both have the halo's type, and are held until the call is over. They may overlap.
        self.with_plan(py, |plan| unsafe { plan.scatter(whole, field, root) })
    }

    fn write(&self, py: Python, path: PathBuf, field: Array) -> PyResult<()> {
        let world = self.world.for_collective(py)?;
        let field = self.raw(&world, &field, Access::Read)?;
        // SAFETY: the field has the halo's type, which is the cell's, and is held until the call is over.
        self.with_plan(py, |plan| unsafe { plan.write(&path, &self.element.into(), field) })
    }

    fn read(&self, py: Python, path: PathBuf, field: Array) -> PyResult<()> {
        let world = self.world.for_collective(py)?;
        let field = self.raw(&world, &field, Access::Write)?;
        // SAFETY: the field has the halo's type, which is the cell's, can be written, and is held until
        // the call is over.
        self.with_plan(py, |plan| unsafe { plan.read(&path, &self.element.into(), field) })
    }
}
