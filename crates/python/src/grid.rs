//! Grids and halos.

use std::sync::{Arc, Mutex};

use allcomm_engine::raw::{self, Axis, Communicator, Decomposition, Place, Raw, Stencil};
use allcomm_types::{Datatype, Error, Layout, Order, Result, lock};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::array::Array;
use crate::collectives::{enqueues, operator};
use crate::handle::{Handle, refuse_thread};
use crate::owner::Owner;
use crate::wait::{call, mistake};

/// How a grid is cut among the ranks.
#[pyclass(frozen, module = "allcomm._native")]
pub struct Cut(Arc<Decomposition>, Py<Handle>);

impl Cut {
    fn expect_axes(&self, given: usize) -> PyResult<()> {
        let axes = self.0.axes().len();
        (given == axes)
            .then_some(())
            .ok_or_else(|| mistake(format!("the grid has {axes} axes, and not {given}")))
    }

    fn expect_rank(&self, rank: usize) -> PyResult<()> {
        let ranks: usize = self.0.axes().iter().map(|axis| axis.ranks).product();
        (rank < ranks)
            .then_some(())
            .ok_or_else(|| mistake(format!("{rank} is not one of the {ranks} ranks")))
    }
}

#[pymethods]
impl Cut {
    /// Each axis is its cells, whether it is periodic, and its ranks or 0.
    #[new]
    fn new(
        handle: Bound<Handle>,
        axes: Vec<(usize, bool, usize)>,
        is_fortran: bool,
    ) -> PyResult<Self> {
        let axis = |(cells, is_periodic, ranks)| Axis { cells, is_periodic, ranks };
        let axes = Vec::from_iter(axes.into_iter().map(axis));
        let order = if is_fortran { Order::Fortran } else { Order::C };
        Ok(Self(
            handle.get().collective(handle.py(), |world| world.grid(&axes, order))?,
            handle.unbind(),
        ))
    }

    /// For each axis: its ranks, the place of `rank` among them, its first cell, and the end of its cells.
    fn block(&self, rank: usize) -> PyResult<Vec<(usize, usize, usize, usize)>> {
        self.expect_rank(rank)?;
        let axes = self.0.axes().iter().zip(self.0.coordinates(rank)).zip(self.0.owned(rank));
        Ok(axes.map(|((axis, at), cells)| (axis.ranks, at, cells.start, cells.end)).collect())
    }

    fn owner(&self, cell: Vec<usize>) -> PyResult<Option<usize>> {
        self.expect_axes(cell.len()).map(|()| self.0.owner(&cell))
    }

    fn neighbour(&self, rank: usize, steps: Vec<isize>) -> PyResult<Option<usize>> {
        self.expect_rank(rank)
            .and(self.expect_axes(steps.len()))
            .map(|()| self.0.neighbour(rank, &steps))
    }

    /// For cells `like` those of an array.
    fn halo(
        &self,
        py: Python,
        like: Array,
        widths: Vec<usize>,
        has_corners: bool,
    ) -> PyResult<Halo> {
        self.expect_axes(widths.len())?;
        let stencil = if has_corners { Stencil::Box } else { Stencil::Star };
        let element = like.element;
        let handle = self.1.get();
        handle.collective(py, |world| {
            Ok(Halo::of(
                handle.sibling(world),
                world.grid_halo(&self.0, element, &widths, stencil)?,
            ))
        })
    }
}

#[pyclass(frozen, weakref, module = "allcomm._native")]
pub struct Halo {
    plan: Mutex<Option<raw::Halo>>,
    world: Handle,
    /// The thread that makes its exchanges. Those of different halos never meet.
    owner: Owner,
    /// The addresses of the fields that the last exchange was started with, until it is finished.
    started_with: Mutex<Vec<usize>>,
    element: Datatype,
    layout: Layout,
}

impl Halo {
    fn of(world: Handle, plan: raw::Halo) -> Self {
        let element = plan.element();
        let layout = plan.layout().clone();
        Self {
            plan: Mutex::new(Some(plan)),
            world,
            owner: Owner::default(),
            started_with: Mutex::default(),
            element,
            layout,
        }
    }

    fn raw<'a>(
        &self,
        world: &Communicator,
        array: &'a Array,
        is_written: bool,
    ) -> PyResult<Raw<'a>> {
        if array.element != self.element {
            let theirs = array.element;
            let ours = self.element;
            return Err(PyTypeError::new_err(format!(
                "the array holds {theirs}, and the halo {ours}"
            )));
        }
        array.raw(world, self.layout.order(), is_written)
    }

    /// Refuses other `fields` than those of the start, which would be given those fields' ghosts.
    fn check_finish(&self, fields: &[Array]) -> PyResult<()> {
        let started_with = std::mem::take(&mut *lock(&self.started_with));
        // The engine reports a finish with no start, and one with more or fewer fields.
        match started_with.iter().zip(fields).position(|(&start, field)| start != field.address) {
            None => Ok(()),
            Some(index) => Err(mistake(format!(
                "field {index} is not the one that the exchange was started with; pass finish the \
                 same arrays, in the same order"
            ))),
        }
    }

    fn with_plan(
        &self,
        py: Python,
        body: impl FnOnce(&mut raw::Halo) -> Result<()>,
    ) -> PyResult<()> {
        let in_use = |_| Error::invalid("another thread is using the halo");
        let closed = || Error::invalid("the communicator has been closed");
        call(py, || body(self.plan.try_lock().map_err(in_use)?.as_mut().ok_or_else(closed)?))
    }
}

#[pymethods]
impl Halo {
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
            Ok(Self::of(handle.sibling(world), world.indexed_halo(element, owned, &ghosts)?))
        })
    }

    fn claim(&self) {
        self.owner.claim();
    }

    fn close(&self, py: Python) {
        self.world.close(py);
        py.detach(|| self.plan.try_lock().map(|mut plan| drop(plan.take())).ok());
    }

    fn shape(&self) -> Vec<usize> {
        self.layout.shape().into()
    }

    /// The `"whole"` of an exchange, its `"start"` or its `"finish"`. With an `op`, it is an accumulation.
    fn exchange(
        &self,
        py: Python,
        part: &str,
        fields: Vec<Array>,
        op: Option<&str>,
    ) -> PyResult<()> {
        let world = self.world.world(py)?;
        let op = op.map(operator).transpose()?;
        if !self.owner.admits_this_thread() && world.size() > 1 {
            return Err(refuse_thread(py, &world, "this halo's exchanges"));
        }
        if part == "finish" {
            self.check_finish(&fields)?;
        }
        let raws = fields.iter().map(|field| self.raw(&world, field, part != "start"));
        let raws = raws.collect::<PyResult<Vec<_>>>()?.into_iter();
        // SAFETY: the fields have the halo's type and keep their memory until the call is over, or their release is ordered after it.
        self.with_plan(py, |plan| unsafe {
            match part {
                "start" => plan.start(raws, op),
                "finish" => plan.finish(raws),
                _ if !fields.is_empty() && enqueues(&world, &fields)? => {
                    plan.enqueue(raws, op, true)
                }
                _ => plan.exchange(raws, op),
            }
        })?;
        if part == "start" {
            *lock(&self.started_with) = fields.iter().map(|field| field.address).collect();
        }
        Ok(())
    }

    fn abandon(&self, py: Python) -> PyResult<()> {
        lock(&self.started_with).clear();
        self.with_plan(py, |plan| {
            plan.abandon();
            Ok(())
        })
    }

    /// To the root's `whole` if it `gathers`, and else from that.
    fn redistribute(
        &self,
        py: Python,
        gathers: bool,
        field: Array,
        whole: Option<Array>,
        root: usize,
    ) -> PyResult<()> {
        let world = self.world.for_collective(py)?;
        let field = self.raw(&world, &field, !gathers)?;
        let whole =
            whole.as_ref().filter(|_| root == world.rank()).map(|it| self.raw(&world, it, gathers));
        let whole = whole.transpose()?.unwrap_or(Raw::flat(&0u128, 0, Place::Host));
        // SAFETY: both have the halo's type, and keep their memory until the call is over. Each is copied before the other is written.
        self.with_plan(py, |plan| unsafe {
            if gathers { plan.gather(field, whole, root) } else { plan.scatter(whole, field, root) }
        })
    }
}
