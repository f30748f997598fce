//! Moving a distributed array from one decomposition to another.

use std::sync::Mutex;

use allcomm_engine::raw::{self, Communicator, Ownership, Raw, TypedField};
use allcomm_types::{Datatype, Error, Order, Result};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::{Access, Array, should_enqueue};
use crate::cells::{Cell, field_of};
use crate::handle::Handle;
use crate::request::Operation;
use crate::wait::{self, call};

/// Which way a call goes: forward is from the blocks that the ranks have to those that they want.
#[pyclass(frozen, module = "allcomm._native", rename_all = "UPPERCASE")]
pub enum Direction {
    Forward,
    Backward,
}

impl Direction {
    fn raw(&self) -> raw::Direction {
        match self {
            Self::Forward => raw::Direction::Forward,
            Self::Backward => raw::Direction::Backward,
        }
    }
}

/// The attributes of an `allcomm.Block`.
#[derive(FromPyObject)]
struct Block {
    #[pyo3(attribute("_bounds"))]
    bounds: Vec<(usize, usize)>,
    #[pyo3(attribute("_slowest_first"))]
    slowest_first: Vec<usize>,
    #[pyo3(attribute("_is_fortran"))]
    is_fortran: bool,
    ghosts: Vec<usize>,
    padding: Vec<usize>,
}

impl Block {
    fn array_order(&self) -> Order {
        if self.is_fortran { Order::Fortran } else { Order::C }
    }

    fn raw(&self) -> raw::Block {
        raw::Block {
            cells: self.bounds.iter().map(|&(start, stop)| start..stop).collect(),
            order: self.slowest_first.clone(),
            array_order: self.array_order(),
            ghosts: self.ghosts.clone(),
            padding: self.padding.clone(),
        }
    }
}

/// The sources and the destinations of one call, as the engine takes them.
struct Fields<'a> {
    sources: Vec<Raw<'a>>,
    destinations: Vec<Raw<'a>>,
}

#[pyclass(frozen, weakref, module = "allcomm._native")]
pub struct Redistribution {
    /// The plan is gone once the communicator has been closed.
    plan: Mutex<Option<raw::Redistribution>>,
    world: Handle,
    element: Datatype,
    cell: Cell,
    have: Block,
    want: Block,
}

impl Redistribution {
    /// Describes `arrays` that hold a `block`, for the engine.
    fn raws<'a>(
        &self,
        world: &Communicator,
        block: &Block,
        arrays: &'a [Array],
        access: Access,
    ) -> PyResult<Vec<Raw<'a>>> {
        let describe = |array: &'a Array| {
            let TypedField { raw, element } =
                field_of(world, array, self.cell.shape.len(), block.array_order(), access)?;
            if element != self.element {
                let message = format!("the array holds {element}, and the plan {}", self.element);
                return Err(PyTypeError::new_err(message));
            }
            Ok(raw)
        };
        arrays.iter().map(describe).collect()
    }

    fn describe<'a>(
        &self,
        world: &Communicator,
        direction: &Direction,
        sources: &'a [Array],
        destinations: &'a [Array],
    ) -> PyResult<Fields<'a>> {
        let (from, to) = match direction {
            Direction::Forward => (&self.have, &self.want),
            Direction::Backward => (&self.want, &self.have),
        };
        Ok(Fields {
            sources: self.raws(world, from, sources, Access::Read)?,
            destinations: self.raws(world, to, destinations, Access::Write)?,
        })
    }

    fn with_plan<T>(&self, body: impl FnOnce(&mut raw::Redistribution) -> T) -> Result<T> {
        let Ok(mut plan) = self.plan.try_lock() else {
            return Err(Error::invalid("another thread is using the redistribution"));
        };
        plan.as_mut().map(body).ok_or_else(|| Error::invalid("the communicator has been closed"))
    }
}

#[pymethods]
impl Redistribution {
    /// Makes the plan, for cells that have the type of the array `like`.
    #[new]
    fn new(handle: &Bound<Handle>, like: Array, have: Block, want: Block) -> PyResult<Self> {
        let cell = Cell::like(&like);
        let element = cell.element()?;
        let py = handle.py();
        let handle = handle.get();
        handle.collective(py, |world| {
            let plan = Mutex::new(Some(world.redistribution(element, &have.raw(), &want.raw())?));
            Ok(Self { plan, world: handle.sibling(world), element, cell, have, want })
        })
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

    /// Moves the cells. On a GPU the work may only be enqueued.
    fn run(
        &self,
        py: Python,
        direction: &Direction,
        sources: Vec<Array>,
        destinations: Vec<Array>,
    ) -> PyResult<()> {
        let world = self.world.for_collective(py)?;
        let fields = self.describe(&world, direction, &sources, &destinations)?;
        let from = fields.sources.into_iter();
        let to = fields.destinations.into_iter();
        call(py, || {
            let arrays = sources.iter().chain(&destinations);
            let is_enqueued = !sources.is_empty() && should_enqueue(&world, arrays)?;
            self.with_plan(|plan| {
                if is_enqueued {
                    // SAFETY: the arrays have the plan's type, and their library frees them in the order of their stream, and
                    // so after the work.
                    unsafe { plan.enqueue(direction.raw(), from, to, Ownership::Foreign) }
                } else {
                    // SAFETY: the arrays have the plan's type, and are held until the call is over.
                    unsafe { plan.run(direction.raw(), from, to) }
                }
            })?
        })
    }

    fn start(
        &self,
        py: Python,
        direction: &Direction,
        sources: Vec<Array>,
        destinations: Vec<Array>,
    ) -> PyResult<Operation> {
        let world = self.world.for_collective(py)?;
        Operation::start(py, (sources, destinations), |(sources, destinations)| {
            let fields = self.describe(&world, direction, sources, destinations)?;
            let from = fields.sources.into_iter();
            let to = fields.destinations.into_iter();
            let started = self.with_plan(|plan| {
                // SAFETY: the arrays have the plan's type, and the operation holds them until it is over.
                wait::start(py, || unsafe { plan.start(direction.raw(), from, to) })
            });
            started.map_err(|error| wait::exception(py, error))?
        })
    }
}
